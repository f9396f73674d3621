"""Which values are known to a run, and on what authority.

An authority is a `[[trust]]`, or an approver's word. What it gave is kept as fingerprints, so a session's lines hold
none of a result's data.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from toolweave_bridge.decisions import Scalar
from toolweave_bridge.policy.cel.errors import Unevaluable, WrongType
from toolweave_bridge.policy.cel.values import LazyList, with_checkpoints
from toolweave_bridge.policy.links import with_lower_host
from toolweave_bridge.policy.rules import INPUTS, USER
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import decode, digest_of

# Each takes about 35 bytes of the session, which is held in memory.
MAX_LEARNED = 100_000


def fingerprint_of(value: Scalar) -> str:
    """Give a hash that two values share only if they are equal, or differ just in the case of a host name."""
    if isinstance(value, str):
        spelt = f'"{with_lower_host(value)}'
    else:
        spelt = repr(value) if isinstance(value, float) and not value.is_integer() else str(int(value))
    return sha256(spelt.encode(errors="surrogatepass")).hexdigest()[:32]


def scalars_in(value: Any, *, with_keys: bool = False) -> Iterator[Scalar]:
    """Give the texts and numbers in a JSON value, at any depth."""
    waiting = [value]
    while waiting:
        checkpoint()
        if isinstance(value := waiting.pop(), dict):
            waiting += value.values()
            waiting += value if with_keys else ()
        elif isinstance(value, list):
            waiting += value
        elif type(value) in (str, int, float):
            yield value


class BranchKnowledge:
    """What is known on a branch at one of its entries. This base serves a run with no session."""

    def has(self, authority: str, fingerprint: str) -> bool:
        """Say whether an authority gave the value with this fingerprint."""
        return False

    def lacking(self, authority: str, fingerprints: Iterable[str]) -> list[str]:
        """List those of the fingerprints that an authority has not given."""
        return [fingerprint for fingerprint in fingerprints if not self.has(authority, fingerprint)]

    def user_said(self, value: Scalar) -> bool:
        return False


class Unknown(NamedTuple):
    """A value for which `known` was false."""

    value: Scalar
    # The names that `known` was given, and the `reviewers` whose word would count. With none, any approver's would.
    names: tuple[str, ...]
    reviewers: tuple[str, ...]


class Knowledge:
    """What a run knows: what its branch does, its inputs, and what it has learned itself."""

    def __init__(self, inputs: bytes) -> None:
        self.branch = BranchKnowledge()
        # The fingerprints that are new to the branch, by authority.
        self.learned: dict[str, set[str]] = {}
        # The values that each authority has given in this attempt, which need no second look.
        self.seen: dict[str, set[Scalar]] = {}
        # Why an authority could not be evaluated.
        self.failures: dict[str, str] = {}
        self._inputs_json = inputs
        self._inputs: set[str] | None = None

    def has(self, authority: str, fingerprint: str) -> bool:
        return fingerprint in self.learned.get(authority, ()) or self.branch.has(authority, fingerprint)

    def new_to_branch(self) -> dict[str, list[str]]:
        """Give what the run has learned, less what an earlier attempt has already added to the branch."""
        new = {authority: self.branch.lacking(authority, learned) for authority, learned in self.learned.items()}
        return {authority: fingerprints for authority, fingerprints in new.items() if fingerprints}

    def is_input(self, fingerprint: str) -> bool:
        if self._inputs is None:
            self._inputs = set(map(fingerprint_of, scalars_in(decode(self._inputs_json))))
        return fingerprint in self._inputs

    def add(self, authority: str, fingerprints: Iterable[str]) -> list[str]:
        """Learn fingerprints, and give the new ones. Raise `Unevaluable`, and learn none, if they are too many."""
        unlearned = set(fingerprints).difference(self.learned.get(authority, ()))
        new = self.branch.lacking(authority, unlearned)
        if sum(map(len, self.learned.values())) + len(new) > MAX_LEARNED:
            raise Unevaluable(f"the run would know over {MAX_LEARNED:,} new values")
        self.learned.setdefault(authority, set()).update(new)
        return new


class KnownTest:
    """The function `known` of one rule's condition. It notes the values for which it is false."""

    def __init__(
        self, knowledge: Knowledge, authorities: Mapping[str, Sequence[str]], reviewers: tuple[str, ...]
    ) -> None:
        """`authorities` are by the name of a trust. `reviewers` are those whom a known value might spare the call."""
        self._knowledge, self._authorities, self._reviewers = knowledge, authorities, reviewers
        self.unknown: list[Unknown] = []
        # If set, it answers true, so that `all` goes on to the other values.
        self.only_notes = False

    def __call__(self, value: Any, given: Any) -> bool:
        listed = list(with_checkpoints(given)) if isinstance(given, list | LazyList) else [given]
        if not all(isinstance(name, str) for name in listed):
            raise WrongType
        names = tuple(sorted(set(listed)))
        if any(name not in self._authorities and name not in (USER, INPUTS) for name in names):
            raise Unevaluable("`known` is given a name that no trust has")
        if value is None or isinstance(value, bool):
            return False
        if not isinstance(value, str | int | float):
            raise WrongType
        value = int(value) if isinstance(value, int) else value
        if self._is_known(value, names):
            return True
        for name in names:
            for authority in self._authorities.get(name, ()):
                if (cause := self._knowledge.failures.get(authority)) and not self.only_notes:
                    raise Unevaluable(f"the trust {name!r} failed on a result of this run: {cause}")
        self.unknown.append(Unknown(value, names, self._reviewers))
        return self.only_notes

    def _is_known(self, value: Scalar, names: tuple[str, ...]) -> bool:
        knowledge, fingerprint = self._knowledge, fingerprint_of(value)
        if any(
            knowledge.has(authority, fingerprint) for name in names for authority in self._authorities.get(name, ())
        ):
            return True
        if (INPUTS in names and knowledge.is_input(fingerprint)) or (
            USER in names and knowledge.branch.user_said(value)
        ):
            return True
        vouched_as = {names, (USER,)} if USER in names else {names}
        return any(
            knowledge.has(authority, fingerprint)
            for authority in _approvers_authorities(vouched_as, self._reviewers or [None])
        )


def vouched_for(values: Iterable[Scalar], unknown: Sequence[Unknown], reviewers: Sequence[str]) -> dict[str, set[str]]:
    """Give the fingerprints, by authority, of values that an approver who meets these `reviewers` says are known.

    They count as the user's words, and for the very tests that they failed. Say that an account failed
    `known(x, ["payees"])`, and a reviewer from finance vouches for it. It then passes that test and any that names
    `user`, both in rules that finance reviews and in those that nobody does. A requester's word passes only the latter.
    """
    fingerprints: dict[str, set[str]] = {}
    for fingerprint in map(fingerprint_of, values):
        failed = {one.names for one in unknown if fingerprint_of(one.value) == fingerprint}
        for authority in _approvers_authorities({*failed, (USER,)}, [None, *reviewers]):
            fingerprints.setdefault(authority, set()).add(fingerprint)
    return fingerprints


def _approvers_authorities(name_lists: Iterable[tuple[str, ...]], reviewers: Sequence[str | None]) -> list[str]:
    return [f"approver {digest_of([names, condition])[:16]}" for names in name_lists for condition in reviewers]
