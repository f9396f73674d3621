"""Which values are known to a run, and from which source.

A source is a `[[trust]]`, or an approver's word. What it gave is kept as fingerprints, so a session's lines hold none
of a result's data.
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


def fingerprint(value: Scalar) -> str:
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

    def has(self, source: str, mark: str) -> bool:
        """Say whether a source gave the value with this fingerprint."""
        return False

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
        # The fingerprints that are new to the branch, by source.
        self.learned: dict[str, set[str]] = {}
        # The values that each source has given in this attempt, which need no second look.
        self.seen: dict[str, set[Scalar]] = {}
        # Why a source could not be evaluated.
        self.failures: dict[str, str] = {}
        self._inputs_json = inputs
        self._inputs: set[str] | None = None

    def has(self, source: str, mark: str) -> bool:
        return mark in self.learned.get(source, ()) or self.branch.has(source, mark)

    def new_to_branch(self) -> dict[str, list[str]]:
        """Give what the run has learned, less what an earlier attempt has already added to the branch."""
        has = self.branch.has
        new = {source: [mark for mark in marks if not has(source, mark)] for source, marks in self.learned.items()}
        return {source: marks for source, marks in new.items() if marks}

    def is_input(self, mark: str) -> bool:
        if self._inputs is None:
            self._inputs = set(map(fingerprint, scalars_in(decode(self._inputs_json))))
        return mark in self._inputs

    def add(self, source: str, marks: Iterable[str]) -> list[str]:
        """Learn fingerprints, and give the new ones. Raise `Unevaluable`, and learn none, if they are too many."""
        new = [mark for mark in marks if not self.has(source, mark)]
        if sum(map(len, self.learned.values())) + len(new) > MAX_LEARNED:
            raise Unevaluable(f"the run would know over {MAX_LEARNED:,} new values")
        self.learned.setdefault(source, set()).update(new)
        return new


class KnownTest:
    """The function `known` of one rule's condition. It notes the values for which it is false."""

    def __init__(self, knowledge: Knowledge, sources: Mapping[str, Sequence[str]], reviewers: tuple[str, ...]) -> None:
        """`sources` are by the name of a trust. `reviewers` are those whom a known value might spare the call."""
        self._knowledge, self._sources, self._reviewers = knowledge, sources, reviewers
        self.unknown: list[Unknown] = []
        # If set, it answers true, so that `all` goes on to the other values.
        self.only_notes = False

    def __call__(self, value: Any, given: Any) -> bool:
        listed = list(with_checkpoints(given)) if isinstance(given, list | LazyList) else [given]
        if not all(isinstance(name, str) for name in listed):
            raise WrongType
        names = tuple(sorted(set(listed)))
        if any(name not in self._sources and name not in (USER, INPUTS) for name in names):
            raise Unevaluable("`known` is given a name that no trust has")
        if value is None or isinstance(value, bool):
            return False
        if not isinstance(value, str | int | float):
            raise WrongType
        value = int(value) if isinstance(value, int) else value
        if self._is_known(value, names):
            return True
        for name in names:
            for source in self._sources.get(name, ()):
                if (cause := self._knowledge.failures.get(source)) and not self.only_notes:
                    raise Unevaluable(f"the trust {name!r} failed on a result of this run: {cause}")
        self.unknown.append(Unknown(value, names, self._reviewers))
        return self.only_notes

    def _is_known(self, value: Scalar, names: tuple[str, ...]) -> bool:
        knowledge, mark = self._knowledge, fingerprint(value)
        if any(knowledge.has(source, mark) for name in names for source in self._sources.get(name, ())):
            return True
        if (INPUTS in names and knowledge.is_input(mark)) or (USER in names and knowledge.branch.user_said(value)):
            return True
        vouched_as = {names, (USER,)} if USER in names else {names}
        return any(knowledge.has(source, mark) for source in _approvers_sources(vouched_as, self._reviewers or [None]))


def vouched_for(values: Iterable[Scalar], unknown: Sequence[Unknown], reviewers: Sequence[str]) -> dict[str, set[str]]:
    """Give the fingerprints, by source, of values that an approver who meets these `reviewers` says are known.

    They count as the user's words, and for the very tests that they failed.
    """
    marks: dict[str, set[str]] = {}
    for mark in map(fingerprint, values):
        failed = {one.names for one in unknown if fingerprint(one.value) == mark}
        for source in _approvers_sources({*failed, (USER,)}, [None, *reviewers]):
            marks.setdefault(source, set()).add(mark)
    return marks


def _approvers_sources(name_lists: Iterable[tuple[str, ...]], reviewers: Sequence[str | None]) -> list[str]:
    return [f"approver {digest_of([names, condition])[:16]}" for names in name_lists for condition in reviewers]
