"""`readOutput`: the whole output of an earlier run of the session."""

from toolweave._journal import closings
from toolweave._journal.outline import Outline
from toolweave._journal.recovery import tools_heard_from
from toolweave._lifecycle.custody import read_known
from toolweave._runs.order import Order
from toolweave._sessions.cursor import Cursor
from toolweave_bridge.errors import StorageError, ToolError, UsageError
from toolweave_bridge.pipeline.guard import watched
from toolweave_sandbox.wire import MAX_VALUE_BYTES


async def recall(cursor: Cursor, order: Order, run_id: str) -> bytes:
    try:
        history = await read_known(cursor, run_id, Outline)
        if not history.ended:
            raise ToolError(f"Run {run_id} has not ended")
        with history.decoding():
            closing = closings.read_raw(await history.ended.data.load())
            texts = await closings.texts_of(closing)
    except (UsageError, StorageError):
        raise ToolError(f"This session has no output of a run {run_id[:64]!r}") from None
    output = [part for text in texts for part in (b",", text)][1:]
    parts = [b'{"value":', closing.value or b"null", b',"output":[', *output, b"]}"]
    if sum(map(len, parts)) > MAX_VALUE_BYTES:
        raise ToolError(f"The output of run {run_id} takes more than 64 MiB")
    # That run may have been on another branch, and have printed whatever its branch had received.
    began_with = cursor.tree.sources.get(history.start.entry, ())
    await order.branch.note_sources(
        watched(order.policies, {*tools_heard_from(history), *closing.sources, *began_with})
    )
    return b"".join(parts)
