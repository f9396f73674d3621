"""Writing a journal. Lines queue, so that hashing and writing them can wait until the VM is busy."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from decimal import Decimal

import msgspec

from toolweave._journal import lines
from toolweave._journal.codec import EncodedLine, as_data, encode_lines, encode_long_line
from toolweave._storage.interface import Chunk, ClaimedJournal
from toolweave._storage.pieces import PIECE_BYTES
from toolweave_bridge.charges import Charge, amounts_of
from toolweave_bridge.decisions import Decision, OperatorDecision
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline.interfaces import Hold, ScriptRequest
from toolweave_bridge.policy.policy import RuleSet
from toolweave_bridge.records import CallRecord
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.tools.context import Note
from toolweave_bridge.values.encoding import Json, encode, to_valid_unicode

# Lines about reads may be lost in a crash: no write depends on them until a sync has taken them along.
_QUEUED_BYTES = 1 << 15
_LINE_BYTES = 200
# A database may be slower than a script, and what it has not taken yet waits in memory.
_UNSENT_BYTES = 8 << 20


def clock_ms() -> int:
    """Give the milliseconds since 1970."""
    return time.time_ns() // 1_000_000


class JournalWriter:
    """Writes a run's journal, and is its pipeline's `CallRecorder`.

    After one failure it writes nothing more, and every sync fails.
    """

    def __init__(self, claim: ClaimedJournal, last_hash: bytes = b"") -> None:
        self.hash, self.size = last_hash, claim.size
        self.failure: StorageError | None = None
        self.on_failure: Callable[[StorageError], None] | None = None
        self.on_idle: Callable[[], None] | None = None
        self.has_intents = False
        self.claim = claim
        self._queue: deque[tuple[lines.Line, Json | None]] = deque()
        self._encoded: list[Chunk] = []
        self._queued_bytes = self._synced_size = 0
        self._sent_size = claim.size
        self._syncing: asyncio.Task[None] | None = None
        self._writing: asyncio.Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a long queue is being written. Whoever could add much more should wait for `on_idle`."""
        return self._writing is not None

    def write(self, line: lines.Line, data: Json | None = None) -> None:
        """Queue a line. It reaches storage with the next flush."""
        self._queue.append((line, data))
        self._queued_bytes += _LINE_BYTES + len(data or b"")

    def flush_if_long(self) -> None:
        if self._queued_bytes > _QUEUED_BYTES:
            self.flush()

    def process_queue(self) -> None:
        """Hash or write the queued lines now. Call it while the VM is busy, when that delays nothing."""
        if self._queued_bytes > _QUEUED_BYTES:
            self.flush()
        elif not self._writing:
            self._encode_queue()

    def flush(self) -> None:
        """Hand the queue to storage: at once if it is short, and otherwise over the next turns of the loop."""
        if self._writing:
            return
        if self._queued_bytes > PIECE_BYTES or self._is_far_ahead:
            self._writing = asyncio.Task(self._write_queue())
        else:
            self._encode_queue()
            self._append_encoded()

    async def drain(self) -> None:
        """Return once storage has been handed every line so far."""
        self.flush()
        while self._writing:
            await asyncio.shield(self._writing)
            self.flush()

    @asynccontextmanager
    async def resting(self) -> AsyncIterator[None]:
        """Hold no descriptor during a wait. Raise `ClaimLost` if another process took the journal meanwhile."""
        self.claim.rest()
        yield
        try:
            await self.claim.wake()
        except StorageError as error:
            self._fail(error)
            raise

    async def write_long(self, line: lines.Line, parts: Sequence[Chunk]) -> EncodedLine:
        """Hand storage a line whose data is in parts, after every line so far."""
        await self.drain()
        writing = self._writing = asyncio.get_running_loop().create_future()
        try:
            return await self._append_long(line, parts)
        finally:
            self._writing = None
            if not writing.done():
                writing.set_result(None)

    async def send(self) -> None:
        """Return once a reader would find the lines that storage has been handed."""
        if not (self.claim.is_kept_at_once or self.failure):
            self._sent_size = self.size
            try:
                await self.claim.sync()
            except StorageError as error:
                self._fail(error)

    @property
    def _is_far_ahead(self) -> bool:
        return self.size - self._sent_size > _UNSENT_BYTES and not (self.claim.is_kept_at_once or self.failure)

    async def _write_queue(self) -> None:
        pacer = Pacer()
        try:
            while self._queue or self._is_far_ahead:
                if self._is_far_ahead:
                    await self.send()
                elif pacer.must_wait:
                    self._append_encoded()
                    await pacer.wait()
                else:
                    await self._write_next()
            self._append_encoded()
        finally:
            self._writing = None
        if self.on_idle:
            self.on_idle()

    async def _write_next(self) -> None:
        line, data = self._queue.popleft()
        if data and len(data) > PIECE_BYTES:
            await self._append_long(line, [data])
        else:
            self.hash = encode_lines(self.hash, [(line, data)], self._encoded)

    async def _append_long(self, line: lines.Line, parts: Sequence[Chunk]) -> EncodedLine:
        encoded_line = await encode_long_line(self.hash, line, parts)
        self.hash = encoded_line.hash
        self._encoded += encoded_line.chunks
        self._append_encoded()
        return encoded_line

    def _encode_queue(self) -> None:
        self.hash = encode_lines(self.hash, self._queue, self._encoded)
        self._queue.clear()

    def _append_encoded(self) -> None:
        chunks, self._encoded = self._encoded, []
        if not self._queue:
            self._queued_bytes = 0
        if chunks and not self.failure:
            self.size += sum(map(len, chunks))
            try:
                self.claim.append(chunks)
            except StorageError as error:
                self._fail(error)

    def check(self) -> None:
        """Raise `StorageError` if writing has failed."""
        if self.failure:
            raise StorageError(*self.failure.args)

    async def sync(self) -> None:
        """Return once every line so far would survive a power cut. Calls that wait at the same time share one sync."""
        await self.drain()
        size = self.size
        while self._synced_size < size and not self.failure:
            self._syncing = self._syncing or asyncio.Task(self._sync_once())
            await asyncio.shield(self._syncing)
        self.check()

    async def close(self, *, is_finished: bool = False) -> None:
        """Write what is queued, and end the claim."""
        try:
            await self.drain()
            if self._syncing:
                await asyncio.shield(self._syncing)
        finally:
            # Nothing may be appended once the claim has ended.
            if self._writing:
                self._writing.cancel()
            await self.claim.close(is_finished=is_finished)

    async def _sync_once(self) -> None:
        size = self.size
        try:
            await self.claim.sync()
            self._synced_size = self._sent_size = size
        except StorageError as error:
            self._fail(error)
        finally:
            self._syncing = None

    def _fail(self, error: StorageError) -> None:
        if not self.failure:
            self.failure = error
            if self.on_failure:
                # Later, since ending the run writes lines of its own.
                asyncio.get_running_loop().call_soon(self.on_failure, error)

    # The rest is the `CallRecorder` protocol.

    def called(self, record: CallRecord, json: Json, request: ScriptRequest | None, secret: Collection[str]) -> None:
        line = lines.Call(call=record.id, parent=record.parent_id, tool=record.tool, read_only=record.read_only)
        if secret:
            line.secret = sorted(secret)
        if request:
            line.request, line.name, line.line = request.number, request.name, request.line
        # The record has decoded short arguments, which shows that they are JSON.
        self.write(line, json if type(record.arguments) is dict and not secret else as_data(json))
        if len(json) > _QUEUED_BYTES or not request:
            self.flush_if_long()

    def bound(self, record: CallRecord) -> None:
        self.write(lines.Bound(call=record.id, tool=record.tool, read_only=record.read_only))

    def rewritten(self, record: CallRecord, json: Json) -> None:
        self.write(lines.Rewrite(call=record.id), json)
        self.flush_if_long()

    def held(self, record: CallRecord, hold: Hold) -> None:
        line = lines.Hold(
            call=record.id,
            verdict=record.verdict,
            rule=record.rule,
            reason=hold.reason,
            reused_from=hold.reused_from,
            expires=hold.expires,
        )
        if hold.reviewers:
            line.reviewers, line.identity = tuple(hold.reviewers), hold.identity.members
        self.write(line, msgspec.json.encode(hold.evidence) if hold.evidence else None)
        self.flush()

    def matched_plan(self, record: CallRecord, digest: str) -> None:
        self.write(lines.InPlan(call=record.id, digest=digest))

    def named(self, record: CallRecord, names: tuple[str, ...], approval_rule: str | None) -> None:
        self.write(lines.Named(call=record.id, names=names, approval_rule=approval_rule))

    def put_under(self, rules: RuleSet) -> None:
        self.write(lines.PolicyChange(policy=rules.hash, policy_file=rules.file_name), rules.json)

    def learned(self, record: CallRecord, authority: str, fingerprints: Collection[str], failure: str | None) -> None:
        self.write(lines.Known(call=record.id, authority=authority, failure=failure), msgspec.json.encode(fingerprints))

    def decided(self, call_id: str, decision: Decision) -> lines.Decided:
        by, reason = (
            decision.by and to_valid_unicode(decision.by),
            decision.reason and to_valid_unicode(decision.reason),
        )
        line = lines.Decided(call=call_id, action=decision.action, time=clock_ms(), by=by, reason=reason)
        line.reviewer = None if decision.reviewer is None else encode(decision.reviewer).decode()
        line.by_operator, line.known = isinstance(decision, OperatorDecision), tuple(decision.known)
        self.write(line, encode(decision.value) if decision.action == "resolve" else None)
        self.flush()
        return line

    def charged(self, record: CallRecord, charges: Sequence[Charge]) -> None:
        lasting = amounts_of(charge for charge in charges if charge.per != "run" and charge.rule)
        own = amounts_of(charge for charge in charges if charge.per == "run")
        self.write(lines.Charged(call=record.id, lasting=tuple(lasting.items())), encode(own))
        self.flush()

    def noted(self, record: CallRecord, note: Note) -> None:
        self.write(lines.Noted(call=record.id, text=note.text, members=note.members))

    def shown(self, tools: Sequence[str]) -> None:
        self.write(lines.Shown(tools=list(tools)))

    async def intend(self, record: CallRecord, *, idempotent: bool, is_hinted_read: bool) -> None:
        self.has_intents = True
        line = lines.Intent(call=record.id, verdict=record.verdict, rule=record.rule)
        line.idempotent, line.hinted_read = idempotent, is_hinted_read
        self.write(line)
        await self.sync()
        try:
            # This process may have been frozen since the intent was accepted.
            self.claim.check_claim()
        except StorageError as error:
            self._fail(error)
            raise

    def ended(
        self, record: CallRecord, json: bytes | None, error: str | None, reused_from: str | None, cost: Decimal | None
    ) -> None:
        line = lines.Result(
            call=record.id,
            verdict=record.verdict,
            rule=record.rule,
            status=record.status,
            ms=record.duration_ms,
            time=clock_ms(),
            ran=record.ran,
            error=error,
            reused_from=reused_from,
            refused_cost=cost if record.status == "denied" else None,
        )
        self.write(line, json)
        if not record.read_only:
            self.flush()
