"""One attempt at a run, from its first step to its outcome in the journal."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from toolweave._journal.recovery import pending_calls
from toolweave._lifecycle.commits import history_of
from toolweave._lifecycle.custody import Custody
from toolweave._lifecycle.recalling import recall
from toolweave._lifecycle.recorded import needs_attention
from toolweave._lifecycle.reusing import inherit
from toolweave._runs.direct import DirectRun
from toolweave._runs.order import Order, Services
from toolweave._runs.result import RunError, RunResult
from toolweave._runs.resumed import ResumedRun
from toolweave._runs.run import LEAST_WAIT_SECONDS, Run
from toolweave._runs.script import ScriptRun
from toolweave._runs.text import Ending
from toolweave._storage.interface import Overtaken
from toolweave_bridge.errors import StorageError


def new_run(services: Services, order: Order) -> Run[Any]:
    if order.job.source is None:
        return DirectRun(services, order)
    return ResumedRun(services, order, order.history) if order.history else ScriptRun(services, order)


async def attempt(services: Services, order: Order, custody: Custody) -> RunResult:
    """Run it and record its outcome. Raise `Overtaken` if another process took the run while it queued."""
    order.journal, order.history, order.inherit = custody.journal, custody.history, partial(inherit, custody, order)
    order.recall = partial(recall, custody.cursor, order)
    run = new_run(services, order)
    try:
        ending = await run.finish()
        result = await run.result(ending)
    except asyncio.CancelledError:
        # Nobody gets this run's result, so if it may have written, it stays unfinished for someone to find.
        if not (custody.journal.has_intents or custody.history or order.inheritance):
            ending = Ending(RunError("aborted", "The run's caller was cancelled"))
            with suppress(StorageError):
                await custody.conclude(await run.result(ending), ending, seconds=LEAST_WAIT_SECONDS)
        raise
    if isinstance(custody.journal.failure, Overtaken):
        raise custody.journal.failure
    if not run.is_caught_up:
        return result
    try:
        left = order.limits.timeout - result.usage.wall_ms / 1000
        await custody.conclude(result, ending, seconds=max(left, LEAST_WAIT_SECONDS))
    except StorageError as error:
        return await run.result(Ending(RunError("aborted", str(error))))
    if needs_attention(result) and (history := await history_of(custody.cursor, order.run_id)):
        result.pending = await pending_calls(history)
    return result
