"""`toolweave session pending`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

import click

from toolweave._audit import export
from toolweave._audit.filters import Filter, read_filter
from toolweave._audit.indexer import index_of
from toolweave._audit.searching import Item
from toolweave._cli.address import Address
from toolweave._cli.advice import recorded_advice, why_it_waits
from toolweave._cli.audit import shown_arguments, with_filters
from toolweave._cli.terminal import one_line, say, warn
from toolweave._core import overview
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._journal.history import History
from toolweave._results import RunResult
from toolweave._storage.interface import RunKey
from toolweave_bridge.values.encoding import encode


class _Unfinished(NamedTuple):
    """A run that paused or crashed. Its result has only the waiting calls that match, which `items` has too."""

    address: Address
    history: History
    result: RunResult
    items: list[Item]


@click.command()
@click.argument("address", metavar="SESSION", type=Address)
@with_filters
@click.option("--commands", is_flag=True, help="Print each run's evidence, and the command that goes on with it.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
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
    by_key = {RunKey(str(number), history.start.run_id): (one, history) for number, (one, history) in enumerate(runs)}

    async def each() -> AsyncIterator[tuple[RunKey, History, bool]]:
        for key, (_, history) in by_key.items():
            yield key, history, False

    matches: dict[RunKey, list[Item]] = {}
    async with index_of(each()) as index:
        async for page in export.pages_of(index, "record", wanted):
            for item in page:
                matches.setdefault(item.run.key, []).append(item)
    found = []
    for key, items in matches.items():
        result = await result_of((run := by_key[key])[1])
        waiting = {item.call.id: item for item in items if item.call and item.call.waits}
        if waiting or not result.pending:
            result.pending = [call for call in result.pending if call.id in waiting]
            found.append(_Unfinished(*run, result, list(waiting.values()) or items[-1:]))
    return found


def _lines_of(run: _Unfinished, *, is_among_many: bool) -> Iterator[str]:
    """Give a line for each call that waits, or one for a run that needs no decision."""
    calls = {call.id: call for call in run.result.pending}
    for item in run.items:
        since = export.iso_time(item.call.time if item.call else item.run.began)[:16].replace("T", " ")
        # A database's URL is the same on every line.
        session = f"#{run.address.parts[1]}" if run.address.is_database else run.address.shown
        principal = "" if item.run.principal is None else encode(item.run.principal).decode()
        cells = [since, session * is_among_many, principal]
        if item.call and (call := calls.get(item.call.id)):
            run_id = "" if call.id.startswith(f"{item.run.key.run}/") else item.run.key.run
            cells += [run_id, call.id, why_it_waits(call), f"{call.tool} {shown_arguments(item)}"]
        else:
            cells += [item.run.key.run, "interrupted"]
        yield one_line("  ".join(filter(None, cells)))
