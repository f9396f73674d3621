"""Rendering a session's page, with a timeline of each run's calls. It has no script, and every value is escaped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import jinja2

from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._journal.history import History
from toolweave._model_text.truncate import cut
from toolweave._results import RunResult
from toolweave._run_files import files_in
from toolweave._sessions.outline import outline
from toolweave._sessions.state import SessionState
from toolweave._sessions.store import Placements
from toolweave_bridge.errors import ToolweaveError
from toolweave_bridge.records import CallRecord
from toolweave_bridge.values.encoding import encode, to_valid_unicode

# A longer time with no call, as for an approval, is drawn this short.
_MAX_GAP_SHARE = 0.25
_MIN_GAP_MS = 50


class _Bar(NamedTuple):
    """One call on a run's timeline."""

    call: CallRecord
    depth: int
    # In percent of the timeline.
    left: float
    width: float


@dataclass(slots=True, kw_only=True)
class _RunView:
    """What the page shows of one run."""

    id: str
    # Why its journal cannot be shown. Then it has none of the rest.
    problem: str | None = None
    history: History | None = None
    result: RunResult | None = None
    bars: list[_Bar] = field(default_factory=list)
    store_changes: dict[str, str | None] = field(default_factory=dict)
    stored_outside: Placements = field(default_factory=dict)
    shown_bytes: int = 0


async def render(session: SessionState) -> str:
    """Give the session as one HTML page."""
    run_ids = dict.fromkeys([*session.tree.runs, *await RecordedRuns(session).ids()])
    runs = [await _view_of(session, run_id) for run_id in run_ids]
    usages = [run.result.usage for run in runs if run.result]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("toolweave._report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"json": _json, "cut": cut, "size": _size, "moment": _format_time, "count": "{:,}".format}
    environment.filters["files"] = files_in
    environment.filters["tally"] = lambda bars: Counter(bar.call.status for bar in bars).most_common()
    page = environment.get_template("page.html").render(
        header=session.header,
        outline=outline(session.tree),
        runs=runs,
        numbers={run.id: number for number, run in enumerate(runs, 1)},
        totals={name: sum(getattr(usage, name) for usage in usages) for name in ("calls", "bytes_in", "cost")},
        shown_bytes=sum(run.shown_bytes for run in runs),
    )
    return to_valid_unicode(page)


async def _view_of(session: SessionState, run_id: str) -> _RunView:
    try:
        history = await RecordedRuns(session).history(run_id)
    except ToolweaveError as error:
        return _RunView(id=run_id, problem=str(error))
    result = await result_of(history)
    if await RecordedRuns(session).is_running(run_id):
        result.status = "running"
        result.text = ""
    data = await history.outcome_data(history.outcome) if history.outcome else None
    return _RunView(
        id=run_id,
        history=history,
        result=result,
        bars=_bars_of(history, result.calls),
        store_changes=data.store_changes if data else {},
        stored_outside=data.stored_outside if data else {},
        shown_bytes=len(result.text.encode()),
    )


def _json(value: Any) -> str:
    return encode(value).decode()


def _size(count: int) -> str:
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    if count >= 1e3:
        return f"{count / 1e3:.1f} kB"
    return f"{count} B"


def _format_time(milliseconds: int) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%F %T} UTC"


def _bars_of(history: History, calls: Sequence[CallRecord]) -> list[_Bar]:
    """Place each call of a run on its timeline."""
    ends = {c.id: history.calls[c.id].time if c.id in history.calls else history.start.time for c in calls}
    longest_gap = max(_MIN_GAP_MS, _MAX_GAP_SHARE * max((call.duration_ms for call in calls), default=0))
    starts = {}
    # The latest end so far.
    reached = float(history.start.time)
    # The time that is not drawn: all before the run, and the excess of each long gap.
    skipped = float(history.start.time)
    for call in sorted(calls, key=lambda call: ends[call.id] - call.duration_ms):
        start = max(ends[call.id] - call.duration_ms, history.start.time)
        skipped += max(0, start - reached - longest_gap)
        starts[call.id] = start - skipped
        reached = max(reached, start + call.duration_ms)
    scale = 100 / max(reached - skipped, 1)
    return [
        _Bar(call, depth, round(starts[call.id] * scale, 2), round(call.duration_ms * scale, 2))
        for call, depth in _as_tree(calls)
    ]


def _as_tree(calls: Sequence[CallRecord]) -> list[tuple[CallRecord, int]]:
    """Order the calls so that each follows its parent, and give each one's depth."""
    paths: dict[str | None, tuple[int, ...]] = {}
    for number, call in enumerate(calls):
        paths[call.id] = (*paths.get(call.parent_id, ()), number)
    return [(call, len(paths[call.id]) - 1) for call in sorted(calls, key=lambda call: paths[call.id])]
