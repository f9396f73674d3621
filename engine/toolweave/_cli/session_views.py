"""How sessions and recorded runs look in a terminal."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from toolweave._cli.call_tree import call_tree
from toolweave._cli.terminal import one_line, reserve_stdout, say
from toolweave._journal.history import History
from toolweave._journal.lines import Decided
from toolweave._results import RunResult
from toolweave._sessions.outline import outline
from toolweave._sessions.summaries import Summary
from toolweave._sessions.tree import Tree
from toolweave_bridge.values.encoding import encode

_PIPED_WIDTH = 1000


def branch_lines(tree: Tree) -> Iterator[str]:
    assert tree.header
    owner = f" of {encode(tree.header.principal).decode()}" if tree.header.principal is not None else ""
    yield one_line(f"Session {tree.header.id}{owner}")
    for line in outline(tree):
        yield line.lead + one_line(f"{line.entry_id[:64]} {line.label}") + " ← leaf" * line.is_leaf


def print_run(history: History, result: RunResult) -> None:
    start_data, usage = history.start_data, result.usage
    say(f"Run {result.run_id} {result.status}: {usage.wall_ms:,.1f} ms, {usage.fuel:,} fuel\n")
    if start_data.code is not None:
        say("\n".join(f"{number:>4}  {line}" for number, line in enumerate(start_data.code.split("\n"), 1)) + "\n")
    _print(call_tree(f"Calls: {len(result.calls):,}", result.calls, len(result.calls), with_ids=True))
    for decided in decisions_in(history):
        when = datetime.fromtimestamp(decided.time / 1000, UTC).isoformat(timespec="seconds")
        reason = f": {decided.reason}" if decided.reason else ""
        say(one_line(f"{decided.call}: {decided.action} by {decided.by or 'the host'} at {when}{reason}"))
    say(f"\n{result.text}".rstrip())


def decisions_in(history: History) -> list[Decided]:
    return [decided for call in history.calls.values() for decided in call.decisions]


def print_summaries(summaries: Sequence[Summary]) -> None:
    table = Table("Session", "Modified (UTC)", "Entries", "Runs", "Owner", "About", box=None, pad_edge=False)
    for one in summaries:
        owner = "" if one.principal is None else encode(one.principal).decode()
        cells = (one.file, one.modified[:16].replace("T", " "), f"{one.entries:,}", f"{one.runs:,}", owner)
        table.add_row(*(Text(one_line(cell), overflow="fold") for cell in (*cells, one.error or one.title)))
    _print(table)


def _print(renderable: RenderableType) -> None:
    is_terminal = reserve_stdout().isatty()
    console = Console(force_terminal=is_terminal, width=None if is_terminal else _PIPED_WIDTH)
    with console.capture() as captured:
        console.print(renderable)
    reserve_stdout().write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()).encode())
    reserve_stdout().flush()
