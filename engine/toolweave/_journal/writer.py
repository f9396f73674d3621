"""Writing a journal. Lines queue, so that hashing and writing them can wait until the VM is busy."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal

from toolweave._journal import records
from toolweave._journal.chain import as_data, seal
from toolweave._storage.interface import Log
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline.decisions import Decision, Reason
from toolweave_bridge.pipeline.ledger import Json, Origin
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.values.encoding import encode, mend

# Lines about reads may be lost in a crash: no write depends on them until a sync has taken them along.
_QUEUED_BYTES = 1 << 15
_LINE_BYTES = 200


def clock_ms() -> int:
    return time.time_ns() // 1_000_000


class Journal:
    """It is the pipeline's `Ledger`. After one failure it writes nothing more, and every sync fails."""

    def __init__(self, log: Log, last_hash: bytes = b"") -> None:
        self.hash, self.size = last_hash, len(log.earlier)
        self.failure: StorageError | None = None
        self.on_failure: Callable[[StorageError], None] | None = None
        self.has_intents = False
        self.log = log
        self._queue: list[tuple[records.Line, Json | None]] = []
        self._sealed: list[Json] = []
        self._queued_bytes = self._synced_size = 0
        self._syncing: asyncio.Task[None] | None = None

    def write(self, line: records.Line, data: Json | None = None) -> None:
        self._queue.append((line, data))
        self._queued_bytes += _LINE_BYTES + len(data or b"")

    def flush_if_long(self) -> None:
        if self._queued_bytes > _QUEUED_BYTES:
            self.flush()

    def work_ahead(self) -> None:
        """Call it while the VM is busy."""
        self._seal_queue()
        self.flush_if_long()

    def flush(self) -> None:
        """Hand the queue to storage."""
        self._seal_queue()
        chunks, self._sealed, self._queued_bytes = self._sealed, [], 0
        if chunks and not self.failure:
            self.size += sum(map(len, chunks))
            try:
                self.log.append(chunks)
            except StorageError as error:
                self._fail(error)

    def _seal_queue(self) -> None:
        for line, data in self._queue:
            self.hash = seal(self.hash, line, data, self._sealed)
        self._queue.clear()

    def check(self) -> None:
        if self.failure:
            raise StorageError(*self.failure.args)

    async def sync(self) -> None:
        """Calls that wait at the same time share one sync."""
        self.flush()
        size = self.size
        while self._synced_size < size and not self.failure:
            self._syncing = self._syncing or asyncio.create_task(self._sync_once())
            await asyncio.shield(self._syncing)
        self.check()

    async def close(self, *, is_finished: bool = False) -> None:
        self.flush()
        try:
            if self._syncing:
                await asyncio.shield(self._syncing)
        finally:
            await self.log.close(is_finished=is_finished)

    async def _sync_once(self) -> None:
        size = self.size
        try:
            await self.log.sync()
            self._synced_size = size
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

    def called(self, record: CallRecord, json: Json, origin: Origin | None, secret: Collection[str]) -> None:
        line = records.Call(call=record.id, parent=record.parent_id, tool=record.tool, read_only=record.read_only)
        if secret:
            line.secret = sorted(secret)
        if origin:
            line.request, line.name = origin.number, origin.name
        self.write(line, as_data(json))
        if len(json) > _QUEUED_BYTES or not origin:
            self.flush_if_long()

    def bound(self, record: CallRecord) -> None:
        self.write(records.Bound(call=record.id, tool=record.tool, read_only=record.read_only))

    def rewritten(self, record: CallRecord, json: Json) -> None:
        self.write(records.Rewrite(call=record.id), json)
        self.flush_if_long()

    def held(self, record: CallRecord, reason: Reason, source: str | None, expires: int | None) -> None:
        self.write(
            records.Hold(
                call=record.id, verdict=record.verdict, rule=record.rule, reason=reason, source=source, expires=expires
            )
        )
        self.flush()

    def decided(self, call_id: str, decision: Decision) -> records.Decided:
        by, reason = decision.by and mend(decision.by), decision.reason and mend(decision.reason)
        line = records.Decided(call=call_id, action=decision.action, time=clock_ms(), by=by, reason=reason)
        self.write(line, encode(decision.value) if decision.action == "resolve" else None)
        self.flush()
        return line

    def charged(self, record: CallRecord, amounts: Mapping[str, Decimal]) -> None:
        self.write(records.Charged(call=record.id), encode(amounts))
        self.flush()

    async def intend(self, record: CallRecord, *, idempotent: bool) -> None:
        self.has_intents = True
        self.write(records.Intent(call=record.id, verdict=record.verdict, rule=record.rule, idempotent=idempotent))
        await self.sync()
        try:
            # This process may have been frozen since the intent was accepted.
            self.log.check_claim()
        except StorageError as error:
            self._fail(error)
            raise

    def ended(self, record: CallRecord, json: bytes | None, error: str | None, source: str | None) -> None:
        line = records.Result(
            call=record.id,
            verdict=record.verdict,
            rule=record.rule,
            status=record.status,
            ms=record.duration_ms,
            time=clock_ms(),
            ran=record.ran,
            error=error,
            source=source,
        )
        self.write(line, json)
        if not record.read_only:
            self.flush()
