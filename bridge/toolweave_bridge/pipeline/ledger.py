"""What the pipeline tells a journal, and what it learns from earlier attempts."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

import msgspec

from toolweave_bridge.pipeline.decisions import Decision, Reason
from toolweave_bridge.pipeline.records import CallRecord

Json = bytes | bytearray


class Origin(msgspec.Struct, gc=False):
    """The request by which a script made a call."""

    number: int
    name: str


class Ledger(Protocol):
    def called(self, record: CallRecord, json: Json, origin: Origin | None, secret: Collection[str]) -> None: ...

    def bound(self, record: CallRecord) -> None:
        """The call's server has connected, and its name has found a tool."""

    def rewritten(self, record: CallRecord, json: Json) -> None:
        """A hook gave the call these arguments."""

    def held(self, record: CallRecord, reason: Reason, source: str | None, expires: int | None) -> None:
        """The call waits for a decision, until `expires` in milliseconds since 1970."""

    def decided(self, call_id: str, decision: Decision) -> object: ...

    def charged(self, record: CallRecord, amounts: Mapping[str, Decimal]) -> None:
        """`amounts` were added to the run's totals."""

    async def intend(self, record: CallRecord, *, idempotent: bool) -> None:
        """Return only once the intent to write is on disk."""

    def ended(self, record: CallRecord, json: bytes | None, error: str | None, source: str | None) -> None:
        """`source` is the earlier call whose place this one took."""


class Recorded(Protocol):
    """JSON that a journal holds. It is fetched only when it is needed."""

    def __len__(self) -> int: ...

    async def load(self) -> bytes: ...


class Effect(NamedTuple):
    """A write of an earlier attempt or run. With no `result`, it may or may not have happened."""

    call_id: str
    tool: str
    digest: str
    result: Recorded | None
    # If set, only calls beneath the one with this id may take it.
    beneath: str | None = None


@dataclass(slots=True, kw_only=True)
class Unfinished:
    """A call that an earlier attempt made and did not see through."""

    record: CallRecord
    # It may have taken effect.
    in_doubt: bool
    idempotent: bool
    decision: Decision | None
    children: int
    # What a person was shown, if one was asked. A decision holds for these alone.
    shown_arguments: bytes | None
    is_approved: bool
    expires: int | None
    is_counted: bool


def digest_of(arguments: Any) -> str:
    """The same for the same arguments in any order."""
    return hashlib.sha256(msgspec.json.encode(arguments, order="sorted")).hexdigest()


class Effects:
    """Each is taken once, by the first call with the same tool and arguments."""

    def __init__(self, effects: Iterable[Effect] = ()) -> None:
        self._waiting: dict[tuple[str | None, str, str], deque[Effect]] = defaultdict(deque)
        self.count = 0
        for effect in effects:
            self._waiting[effect.beneath, effect.tool, effect.digest].append(effect)
            self.count += 1

    @property
    def unreached(self) -> int:
        return sum(len(effects) for (beneath, _, _), effects in self._waiting.items() if not beneath)

    def take(self, root_id: str, tool: str, digest: str) -> Effect | None:
        for beneath in (root_id, None):
            if matching := self._waiting.get((beneath, tool, digest)):
                self.count -= 1
                return matching.popleft()
        return None
