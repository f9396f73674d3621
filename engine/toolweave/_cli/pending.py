"""`toolweave session pending`."""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

import click

from toolweave._audit import export
from toolweave._audit.filters import Filter, read_filter
from toolweave._audit.indexer import index_of
from toolweave._audit.summaries import CallSummary, SummarisedRun, summarise
from toolweave._cli.address import Address
from toolweave._cli.advice import recorded_advice, why_it_waits
from toolweave._cli.audit import shown_arguments, with_filters
from toolweave._cli.terminal import json_option, one_line, say, warn
from toolweave._core import overview
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._journal.history import History
from toolweave._results import RunResult
from toolweave._storage.interface import RunKey
from toolweave_bridge.values.encoding import encode


class _Unfinished(NamedTuple):
    """A run that paused or crashed. Both its result and `waiting` have only the waiting calls that match."""

    address: Address
    history: History
    result: RunResult
    waiting: list[CallSummary]


@click.command()
@click.argument("address", metavar="SESSION", type=Address)
@with_filters
@click.option("--commands", is_flag=True, help="Print each run's evidence, and the command that goes on with it.")
@json_option
def pending(address: Address, commands: bool, as_json: bool, **typed: str | None) -> None:
    """List each call that waits, and each run that crashed. SESSION may be a whole folder or database."""
    found = asyncio.run(_find(address, read_filter(typed)))
    if as_json:
        say(encode([run.result.model_dump(mode="json") | {"session": run.address.shown} for run in found]).decode())
    elif not found:
        warn("No unfinished run matches." if any(typed.values()) else "No run is unfinished.")
    elif commands:
        say("\n\n".join(recorded_advice(run.address, run.result, run.history) for run in found))
    else:
        say("\n".join(line for run in found for line in _lines_of(run, is_among_many=address.is_many)))
        if len(found) == 1:
            say(recorded_advice(found[0].address, found[0].result, found[0].history, lists_calls=False))
        else:
            warn("--commands prints the command that goes on with each run, and `toolweave console` decides many.")


async def _find(address: Address, wanted: Filter) -> list[_Unfinished]:
    """List the unfinished runs that match, oldest first."""
    if address.is_many:
        runs = [(address.member(run.name), run.history) async for run in overview.unfinished_runs(address.typed)]
    else:
        runs = [(address, history) for history in await RecordedRuns(await address.read()).unfinished_histories()]
    runs.sort(key=lambda run: run[1].start.time)
    # Numbered, since two sessions may have a run of one id.
    summaries = [
        await summarise(RunKey(str(at), history.start.run_id), history) for at, (_, history) in enumerate(runs)
    ]
    matches = None if wanted == Filter() else await _matching_calls(summaries, wanted)
    found = []
    for (one, history), run in zip(runs, summaries, strict=True):
        if matches is not None and run.summary.key not in matches:
            continue
        waiting = [call.summary for call in run.calls if call.summary.waits]
        shown = {call.id: call for call in waiting if matches is None or call.id in matches[run.summary.key]}
        if shown or not waiting:
            result = await result_of(history)
            result.pending = [call for call in result.pending if call.id in shown]
            found.append(_Unfinished(one, history, result, list(shown.values())))
    return found


async def _matching_calls(runs: list[SummarisedRun], wanted: Filter) -> dict[RunKey, set[str]]:
    """Give the ids of the calls that match, for each run that does."""
    matches: dict[RunKey, set[str]] = {}
    async with index_of(runs) as index:
        async for page in export.pages_of(index, "record", wanted):
            for item in page:
                matches.setdefault(item.run.key, set()).update([item.call.id] if item.call else [])
    return matches


def _lines_of(run: _Unfinished, *, is_among_many: bool) -> Iterator[str]:
    """Give a line for each call that waits, or one for a run that needs no decision."""
    run_id, principal = run.result.run_id, run.history.start_data.principal
    # A database's URL is the same on every line.
    session = f"#{run.address.name}" if run.address.is_database else run.address.shown

    def line(time: int, *cells: str) -> str:
        since, whose = export.iso_time(time)[:16].replace("T", " "), principal and encode(principal).decode()
        return one_line("  ".join(filter(None, [since, session * is_among_many, whose or "", *cells])))

    pending = {call.id: call for call in run.result.pending}
    for call in run.waiting:
        ids = [call.id] if call.id.partition("/")[0] == run_id else [run_id, call.id]
        yield line(call.time, *ids, why_it_waits(pending[call.id]), f"{call.tool} {shown_arguments(call)}")
    if not run.waiting:
        yield line(run.history.start.time, run_id, "interrupted")
