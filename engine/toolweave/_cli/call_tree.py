"""A run's calls as a tree, drawn with its latest output as they happen."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text
from rich.tree import Tree

from toolweave._cli.prompting import terminal_lock
from toolweave._cli.terminal import one_line
from toolweave_bridge.records import CallRecord, Progress
from toolweave_bridge.values.encoding import encode
from toolweave_sandbox.host.messages import OutputItem

_ROWS = 16
_OUTPUT_LINES = 8
# More than a terminal is wide.
_LINE_LENGTH = 500
_STYLES = {
    "ok": "green",
    "reused": "green",
    "planned": "blue",
    "pending": "cyan",
    "cancelled": "dim",
    "uncertain": "bold yellow",
}


@contextmanager
def live_run() -> Iterator[tuple[Callable[[Progress], None], Callable[[OutputItem], None]]]:
    """Keep a run's calls and latest output drawn on standard error. Give its `progress` and `on_output`."""
    calls: dict[str, CallRecord] = {}
    output: deque[Text] = deque(maxlen=_OUTPUT_LINES)
    began = time.monotonic()

    def on_progress(progress: Progress) -> None:
        calls[progress.call.id] = progress.call

    def on_output(item: OutputItem) -> None:
        text = f"[{item.name or item.type}]" if item.text is None else item.text
        lines = text.rstrip().rsplit("\n", _OUTPUT_LINES)[-_OUTPUT_LINES:]
        output.extend([_line((one_line(line[:_LINE_LENGTH].rstrip().expandtabs()), "")) for line in lines])

    def draw() -> Group:
        listed = list(calls.values())
        counts = ", ".join(f"{count:,} {status}" for status, count in Counter(c.status for c in listed).items())
        title = f"{time.monotonic() - began:.1f} s, calls: {counts or 'none'}"
        # The output comes first, since a terminal with few lines cuts off the end.
        return Group(*output, call_tree(title, listed, _ROWS))

    with Live(console=Console(stderr=True), get_renderable=draw, refresh_per_second=8) as live:

        @contextmanager
        def cleared() -> Iterator[None]:
            live.transient = True
            live.stop()
            try:
                yield
            finally:
                live.start()

        terminal_lock.clear_display = cleared
        yield on_progress, on_output
        # The result, which is printed next, has all of it.
        output.clear()
        live.transient = not calls


def call_tree(title: str, calls: Sequence[CallRecord], rows: int, *, with_ids: bool = False) -> Tree:
    """Build a tree of `rows` calls and their parents. If not all fit, those that run or went wrong come first."""
    by_id = {call.id: call for call in calls}
    shown: set[str] = set()
    for call in sorted(calls, key=lambda call: call.status in ("ok", "reused"))[:rows]:
        ancestor: CallRecord | None = call
        while ancestor:
            shown.add(ancestor.id)
            ancestor = by_id.get(ancestor.parent_id or "")

    root = Tree(Text(title), guide_style="dim")
    nodes: dict[str | None, Tree] = {}
    left_out: dict[Tree, Counter[str]] = defaultdict(Counter)
    for call in calls:
        parent = nodes.get(call.parent_id, root)
        if call.id in shown:
            nodes[call.id] = parent.add(_label(call, with_ids))
        else:
            left_out[parent][one_line(call.tool)] += 1
    for parent, counts in left_out.items():
        parent.add(_line((", ".join(f"{count:,} more of {tool}" for tool, count in counts.items()), "dim")))
    return root


def _label(call: CallRecord, with_id: bool) -> Text:
    arguments = encode(call.arguments).decode()
    ellipsis = "…" if len(arguments) > 60 else ""
    return _line(
        (f"{one_line(call.id)} " if with_id else "", "dim"),
        (call.status, _STYLES.get(call.status, "red")),
        (f" {one_line(call.tool)}", "bold"),
        (f" {one_line(arguments[:60])}{ellipsis}", "dim"),
        (f" {call.duration_ms:,.1f} ms" if call.duration_ms else "", ""),
        (one_line(f" [{call.verdict}: {call.rule or 'default'}]") if with_id and call.verdict else "", "dim"),
        (f" {one_line(call.error[:200])}" if call.error else "", "red"),
    )


def _line(*parts: tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")
