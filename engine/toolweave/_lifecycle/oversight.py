"""Finding the runs that have not ended, and ending them."""

from toolweave._lifecycle.commits import open_histories
from toolweave._lifecycle.custody import take_known
from toolweave._lifecycle.recorded import result_of
from toolweave._runs.order import Services
from toolweave._runs.result import RunResult
from toolweave._sessions.cursor import Cursor
from toolweave_bridge.errors import StorageError

CANCELLED = "The run was cancelled"
_WIND_DOWN_SECONDS = 10.0


async def unfinished(cursor: Cursor) -> list[RunResult]:
    results, damage = [], []
    async for found in open_histories(cursor):
        if isinstance(found, StorageError):
            damage.append(found)
        elif found.is_unfinished:
            results.append(await result_of(found))
    if damage:
        raise damage[0]
    return results


async def cancel(services: Services | None, cursor: Cursor, run_id: str) -> RunResult:
    """A run that is going on is stopped if this engine has it."""
    wait = 0.0
    for run in services.runs if services else ():
        order = run.order
        if (
            order.run_id == run_id
            and order.journal
            and order.cursor
            and order.cursor.header.identity == cursor.header.identity
        ):
            run.fail("aborted", CANCELLED)
            wait = _WIND_DOWN_SECONDS
    return await seal(cursor, run_id, wait)


async def seal(cursor: Cursor, run_id: str, seconds: float) -> RunResult:
    custody, _ = await take_known(cursor, run_id, seconds)
    async with custody:
        return await custody.seal(CANCELLED)
