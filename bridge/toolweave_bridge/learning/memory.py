"""An engine's learned shapes, for each principal, and their copy in the sessions' location.

A call only leaves a sample here. Samples are read a moment later, or when a lookup needs them, and then dropped.
Shapes are a convenience, so whatever goes wrong with them is logged and fails nothing.
"""

import asyncio
import contextvars
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple, Protocol

import msgspec

from toolweave_bridge.declarations.text import preview
from toolweave_bridge.errors import describe
from toolweave_bridge.learning.observed import Observed, Sample, choosing_argument, combined, observe
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import check_depth, digest_of, encode

_VERSION = 1
# Beyond these, what was used longest ago is forgotten.
_MAX_PRINCIPALS, _MAX_BYTES_OF_PRINCIPAL = 256, 1 << 17
_REMEMBERED_SESSIONS = 16
# Of the samples that wait: for one tool, and for all.
_ANY_SAMPLES, _MAX_SAMPLES, _MAX_WAITING_BYTES = 4, 12, 1 << 23
_BYTES_BESIDE_A_SAMPLE, _GLANCED_BYTES = 1 << 10, 1 << 12
# How long samples wait: while they teach something, and once they have ceased to.
_EAGER_SECONDS, _SETTLED_SECONDS = 0.05, 1.0
_STORAGE_SECONDS = 2.0

_logger = logging.getLogger("toolweave")

# Each tool's `Observed` as JSON, which takes a fraction of the memory. The one that was used last comes last.
_Table = dict[str, bytes]
_decode_observed = msgspec.json.Decoder(Observed).decode


class SharedDocuments(Protocol):
    """A session's storage, through which the documents that all sessions of its location share are reached."""

    location: str

    async def read_shared(self, name: str) -> bytes | None: ...

    async def write_shared(self, name: str, data: bytes) -> None: ...

    async def swap_shared(self, name: str, old: bytes | None, new: bytes) -> bool: ...


class ShapeOwner(NamedTuple):
    """Whose shapes a run learns and is shown, and where they are saved."""

    # Of the principal's document.
    name: str
    documents: SharedDocuments | None

    @classmethod
    def of(cls, principal: Mapping[str, Any] | None, documents: SharedDocuments | None) -> "ShapeOwner":
        return cls(f"shapes-{digest_of(principal and dict(principal))[:32]}", documents)


class _Version(msgspec.Struct):
    """What every release's document has."""

    version: int


class _Document(_Version):
    tools: dict[str, msgspec.Raw] = {}


@dataclass(slots=True)
class _Known:
    """What has been learned for one principal."""

    table: _Table = field(default_factory=dict)
    # The sessions whose location has all of it.
    saved_for: set[str] = field(default_factory=set)


class ShapeMemory:
    """Takes samples of results, and gives what they and earlier ones have shown."""

    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}
        self._waiting: dict[tuple[ShapeOwner, ToolBackend], dict[bytes | int, Sample]] = {}
        self._waiting_bytes = 0
        self._unsaved: set[ShapeOwner] = set()
        self._delay = _EAGER_SECONDS
        self._task: asyncio.Task[None] | None = None
        self._changing, self._closing = asyncio.Lock(), asyncio.Event()

    def wants(self, owner: ShapeOwner, backend: ToolBackend, json: bytes) -> bool:
        """Say whether to take a sample of this result. Of a burst of calls, the first few and the odd ones do."""
        samples = self._waiting.get((owner, backend), {})
        has_room = len(samples) < _MAX_SAMPLES and self._waiting_bytes < _MAX_WAITING_BYTES
        return has_room and _likeness(json, len(samples)) not in samples

    def take(self, owner: ShapeOwner, backend: ToolBackend, json: bytes, sample: Sample) -> None:
        """Keep the sample of a result that it `wants`, until it is read."""
        samples = self._waiting.setdefault((owner, backend), {})
        samples[_likeness(json, len(samples))] = sample
        self._waiting_bytes += len(sample.json) + _BYTES_BESIDE_A_SAMPLE
        if not self._task or self._task.done():
            self._task = asyncio.Task(self._keep_up(), context=contextvars.Context())

    async def recall(self, owner: ShapeOwner, backends: Mapping[str, ToolBackend]) -> dict[str, Observed]:
        """Give what has been observed of these tools, under the same keys."""
        await self._read_samples()
        with _logging_failure("read"):
            await self._load(owner)
        table = self._known_of(owner).table
        keys = await sliced(lambda: {name: _key_of(backend) for name, backend in backends.items()})
        return {name: _decode_observed(table[key]) for name, key in keys.items() if key in table}

    async def close(self) -> None:
        """Save what is not saved yet."""
        self._closing.set()
        # An engine may be closed by another event loop than its own.
        if self._task and self._task.get_loop() is asyncio.get_running_loop():
            with _logging_failure("saved"):
                await asyncio.wait_for(self._task, 2 * _STORAGE_SECONDS)
        self._task, self._changing, self._closing = None, asyncio.Lock(), asyncio.Event()

    async def _keep_up(self) -> None:
        """Read the samples and save what they teach, for as long as more come."""
        while self._waiting or self._unsaved:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._delay):
                    await self._closing.wait()
            self._delay = _SETTLED_SECONDS
            await self._read_samples()
            while self._unsaved:
                with _logging_failure("saved"):
                    await self._save(self._unsaved.pop())

    async def _read_samples(self) -> None:
        async with self._changing:
            for owner, backend in list(self._waiting):
                samples = self._waiting.pop((owner, backend)).values()
                self._waiting_bytes -= sum(len(sample.json) + _BYTES_BESIDE_A_SAMPLE for sample in samples)
                known = self._known_of(owner)
                for sample in samples:
                    with _logging_failure("learned"):
                        await self._learn(known, backend, sample)
                if owner.documents and owner.documents.location not in known.saved_for:
                    self._unsaved.add(owner)
                await asyncio.sleep(0)

    async def _learn(self, known: _Known, backend: ToolBackend, sample: Sample) -> None:
        key = _key_of(backend)
        before = known.table.get(key)
        if not (after := await sliced(_taught, before, backend, sample)):
            return
        known.table.pop(key, None)
        known.table[key] = after
        if after != before:
            known.table, self._delay = _trimmed(known.table), _EAGER_SECONDS
            known.saved_for.clear()

    async def _load(self, owner: ShapeOwner) -> _Table | None:
        """Take in what is saved, and give that. Give None if there is no place to save to."""
        if not owner.documents:
            return None
        async with asyncio.timeout(_STORAGE_SECONDS):
            json = await owner.documents.read_shared(owner.name)
        if (saved := _table_in(json)) is not None:
            async with self._changing:
                known = self._known_of(owner)
                known.table = await sliced(_joined, saved, known.table)
        return saved

    async def _save(self, owner: ShapeOwner) -> None:
        saved, known = await self._load(owner), self._known_of(owner)
        if not owner.documents or saved is None:
            return
        if len(known.saved_for) >= _REMEMBERED_SESSIONS:
            known.saved_for.clear()
        # Before the write, during which more may be learned. One that fails is tried again at the next change.
        known.saved_for.add(owner.documents.location)
        if known.table != saved:
            document = _Document(_VERSION, {key: msgspec.Raw(json) for key, json in known.table.items()})
            async with asyncio.timeout(_STORAGE_SECONDS):
                await owner.documents.write_shared(owner.name, msgspec.json.encode(document))

    def _known_of(self, owner: ShapeOwner) -> _Known:
        known = self._known[owner.name] = self._known.pop(owner.name, _Known())
        if len(self._known) > _MAX_PRINCIPALS:
            del self._known[next(iter(self._known))]
        return known


def _likeness(json: bytes, taken: int) -> bytes | int:
    """Give what a result has in common with those that would teach the same: its text, or its count of members."""
    return (
        b"%d %b" % (len(json), json[:_GLANCED_BYTES]) if taken < _ANY_SAMPLES else json.count(b":", 0, _GLANCED_BYTES)
    )


def _key_of(backend: ToolBackend) -> str:
    """Give a tool's key in a table. A tool of the same name with other schemas is another tool."""
    schemas = preview([backend.tool.input_schema, backend.tool.output_schema], 1000)
    return f"{backend.tool.name} {sha256(schemas.encode(errors='replace')).hexdigest()[:8]}"


def _taught(before: bytes | None, backend: ToolBackend, sample: Sample) -> bytes | None:
    if not (new := observe(backend, sample)):
        return before
    known = _decode_observed(before) if before else Observed()
    return encode(combined(known, new, may_vary=bool(choosing_argument(backend))))


def _table_in(json: bytes | None) -> _Table | None:
    """Read a document. One that is damaged counts as empty. Give None for a later release's, which is left alone."""
    if not json or len(json) > 2 * _MAX_BYTES_OF_PRINCIPAL:
        return {}
    try:
        if msgspec.json.decode(json, type=_Version).version > _VERSION:
            return None
        check_depth(json)
        return {key: bytes(raw) for key, raw in msgspec.json.decode(json, type=_Document).tools.items()}
    except (ValueError, RecursionError):
        return {}


def _joined(saved: _Table, own: _Table) -> _Table:
    """Add saved shapes to a table. They are held to the same bounds as a result, since anyone may have written them."""
    table = {key: b"" for key in saved if key not in own} | own
    for key, json in saved.items():
        checkpoint()
        if json != table[key]:
            with suppress(ValueError, RecursionError):
                known = _decode_observed(table[key] or b"{}")
                # The tool is not at hand, and its argument may have chosen the saved shape.
                table[key] = encode(combined(_decode_observed(json), known, may_vary=True))
    return _trimmed({key: json for key, json in table.items() if json not in (b"", b"{}")})


def _trimmed(table: _Table) -> _Table:
    excess, kept = sum(len(key) + len(json) for key, json in table.items()) - _MAX_BYTES_OF_PRINCIPAL, {}
    for key, json in table.items():
        if excess <= 0:
            kept[key] = json
        excess -= len(key) + len(json)
    return kept


@contextmanager
def _logging_failure(verb: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        # The sessions' folder was removed, and its shapes go with it.
        return
    except Exception as error:
        _logger.warning("The shapes of results could not be %s: %s", verb, describe(error))
