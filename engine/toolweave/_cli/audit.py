"""`toolweave audit`, and the filters that it shares with `session pending`."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import click

from toolweave._audit import export, searching
from toolweave._audit.filters import Filter, read_filter
from toolweave._audit.index import Index
from toolweave._audit.indexer import damaged, index_of, indexing, is_going_on
from toolweave._audit.searching import Item
from toolweave._audit.summaries import CallSummary, SummarisedRun, summarise
from toolweave._cli.address import Address
from toolweave._cli.terminal import one_line, say, warn
from toolweave._core.recorded import RecordedRuns
from toolweave._storage.interface import RunKey
from toolweave_bridge.errors import StorageError
from toolweave_bridge.values.encoding import encode, to_valid_unicode

_TITLES = ("Time (UTC)", "Principal", "Run", "Tool", "Status", "Cost", "Decision", "Arguments")
_ARGUMENT_CHARACTERS, _WIDEST_COLUMN = 200, 50
_REPORT_SECONDS = 5.0


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `read_filter` takes."""
    for option in (
        click.option("--until", "--older-than", metavar="WHEN", help="Up to this day, time or age."),
        click.option("--since", metavar="WHEN", help="From this day, time or age, such as 2027-01-31 or 2h."),
        click.option("--text", help="An argument holds this text, or it is the run's id."),
        click.option("--tool", metavar="NAME", help="A tool's name, or a glob pattern."),
        click.option("--principal", metavar="WHO", help="Such as ann, user=ann, or a JSON object."),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("address", metavar="LOCATION", type=Address)
@with_filters
@click.option("--status", help="That of the run or the call, such as paused, approved or denied.")
@click.option("--format", "form", type=click.Choice(["table", "csv", "jsonl"]), default="table", show_default=True)
@click.option("--reindex", is_flag=True, help="First build the index anew from the journals.")
def audit(address: Address, form: str, reindex: bool, **typed: str | None) -> None:
    """List the calls of a folder, database or session, with who decided each. Secrets are masked."""
    wanted = read_filter(typed)

    async def work() -> None:
        async with _index_at(address, anew=reindex) as index:
            await _print_record(index, wanted, form)

    asyncio.run(work())


def shown_arguments(call: CallSummary) -> str:
    """Give the start of a call's arguments, for a line of a list."""
    is_cut = call.is_cut or len(call.arguments) > _ARGUMENT_CHARACTERS
    return call.arguments[:_ARGUMENT_CHARACTERS] + "…" * is_cut + "  (repeats a secret)" * call.repeats_secret


@asynccontextmanager
async def _index_at(address: Address, *, anew: bool) -> AsyncIterator[Index]:
    """Give an index that is up to date. One session is simply read."""
    if not address.is_many:
        async with index_of(await _runs_of(address)) as index:
            yield index
        return
    reported = time.monotonic()

    def report(share: float) -> None:
        nonlocal reported
        if time.monotonic() > reported + _REPORT_SECONDS:
            reported = time.monotonic()
            warn(f"Reading the journals into the index: {share:.0%}")

    async with indexing(address.typed, anew=anew) as indexer:
        await indexer.sweep(report)
        yield indexer.index


async def _runs_of(address: Address) -> list[SummarisedRun]:
    runs, found = RecordedRuns(session := await address.read()), []
    for run_id in await runs.ids():
        key = RunKey(to_valid_unicode(address.name), run_id)
        try:
            if history := await runs.find(run_id):
                found.append(await summarise(key, history, is_running=await is_going_on(session.storage, history)))
        except StorageError as error:
            found.append(damaged(key, error))
    return found


async def _print_record(index: Index, wanted: Filter, form: str) -> None:
    widths: list[int] = []
    if form == "csv":
        say(export.csv_header(), end="")
    async for page in export.pages_of(index, "record", wanted):
        if form == "csv":
            say(export.csv_rows(page), end="")
        elif form == "jsonl":
            say("\n".join(encode(export.as_row(item)).decode() for item in page))
        else:
            rows = [[one_line(cell) for cell in _cells_of(item)] for item in page]
            # The first page sets the columns, so that a long record need not be held.
            if not widths:
                rows.insert(0, list(_TITLES))
                widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
            say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    if form == "table" and not widths:
        warn("No call matches.")
    if count := await index.run(searching.count, "run", Filter(status="damaged"), sys.maxsize):
        warn(f"Warning: the calls of {count:,} damaged runs are not in the record. `--status damaged` lists those")


def _cells_of(item: Item) -> Sequence[str]:
    run, call = item.run, item.call
    when = export.iso_time(call.time if call else run.began)[:19].replace("T", " ")
    shared = when, "" if run.principal is None else encode(run.principal).decode(), run.key.run
    if not call:
        return *shared, "", run.standing, "", "", run.error or ""
    decisions = (
        f"{export.PAST_TENSE[one.action]} by {one.by or 'the host'}" + (f": {one.reason}" if one.reason else "")
        for one in call.decisions
    )
    cost = export.amount(call.cost, is_money=True) if call.cost else ""
    return *shared, call.tool, call.status, cost, "; ".join(decisions), shown_arguments(call)
