"""Reading back the results that a run's branch has received, in which the origins of a call's arguments are sought."""

from contextlib import suppress

from toolweave._core.claimed_run import ClaimedRun
from toolweave._core.commit import find_history
from toolweave._journal.history import History
from toolweave._sessions.branch import SessionBranch
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline.interfaces import SEARCHED_BYTES, Received
from toolweave_bridge.pipeline.run_policy import Branch
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.values.encoding import encode

# Each is a file to open, or a query.
_MAX_RUNS = 200


async def received_results(claimed: ClaimedRun, branch: Branch) -> tuple[list[Received], bool]:
    """Give the latest results of this run and of those before it on its branch, oldest first. Say if they are all."""
    assert isinstance(branch, SessionBranch)
    session, journal = claimed.session, claimed.journal
    await journal.drain()
    await journal.send()
    sizes = {claimed.run_id: journal.size}
    for outcome in branch.earlier_runs():
        sizes.setdefault(outcome.run_id, outcome.journal.bytes)
    runs: list[list[Received]] = []
    room, are_all = SEARCHED_BYTES, len(sizes) <= _MAX_RUNS
    for run_id, size in list(sizes.items())[:_MAX_RUNS]:
        found = None
        # Evidence decides nothing, so a journal that is damaged or gone is only missed.
        with suppress(StorageError):
            if room > 0 and size <= 8 * SEARCHED_BYTES:
                history = await find_history(session, run_id, size if run_id == claimed.run_id else None)
                found = history and await _results_of(history, room)
        results, is_whole = found or ([], False)
        runs.append(results)
        room, are_all = room - size, are_all and is_whole
    return [result for results in reversed(runs) for result in results], are_all


async def _results_of(history: History, room: int) -> tuple[list[Received], bool]:
    """Give the latest of a run's results and errors that fit, and say whether all did."""
    results, pacer = [], Pacer()
    for call in reversed(history.calls.values()):
        if pacer.must_wait:
            await pacer.wait()
        if room <= 0:
            break
        record = call.record
        if record.status in ("ok", "reused", "error"):
            data = await call.result.load() if call.result else encode(record.error)
            results.append(Received(record.id, record.tool, data[:room]))
            room -= len(data)
    return results[::-1], room > 0
