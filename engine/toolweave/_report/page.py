"""Rendering a session's page, with a timeline of each run's calls. It has no script, and every value is escaped."""

from collections import Counter
from dataclasses import dataclass, field

from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._journal.history import History
from toolweave._report.look import template_environment
from toolweave._report.timeline import Bar, bars_of
from toolweave._results import RunResult
from toolweave._run_files import files_in
from toolweave._sessions.outline import outline
from toolweave._sessions.state import SessionState
from toolweave._sessions.store import Placements
from toolweave_bridge.errors import ToolweaveError
from toolweave_bridge.values.encoding import to_valid_unicode


@dataclass(slots=True, kw_only=True)
class _RunView:
    """What the page shows of one run."""

    id: str
    # Why its journal cannot be shown. Then it has none of the rest.
    problem: str | None = None
    history: History | None = None
    result: RunResult | None = None
    bars: list[Bar] = field(default_factory=list)
    store_changes: dict[str, str | None] = field(default_factory=dict)
    stored_outside: Placements = field(default_factory=dict)
    shown_bytes: int = 0


async def render(session: SessionState) -> str:
    """Give the session as one HTML page."""
    run_ids = dict.fromkeys([*session.tree.runs, *await RecordedRuns(session).ids()])
    runs = [await _view_of(session, run_id) for run_id in run_ids]
    usages = [run.result.usage for run in runs if run.result]
    environment = template_environment()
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
        bars=bars_of(history, result.calls),
        store_changes=data.store_changes if data else {},
        stored_outside=data.stored_outside if data else {},
        shown_bytes=len(result.text.encode()),
    )
