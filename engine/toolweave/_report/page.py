"""Gathering what the page shows. It has no script, and the template escapes every value."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import jinja2

from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._journal.history import History
from toolweave._model_text.truncate import cut
from toolweave._report.timeline import Bar, bars_of
from toolweave._results import RunResult
from toolweave._sessions.outline import outline
from toolweave._sessions.state import SessionState
from toolweave_bridge.errors import ToolweaveError
from toolweave_bridge.values.encoding import encode, to_valid_unicode


@dataclass(slots=True, kw_only=True)
class _Run:
    id: str
    # Why its journal cannot be shown. Then it has none of the rest.
    problem: str | None = None
    history: History | None = None
    result: RunResult | None = None
    bars: list[Bar] = field(default_factory=list)
    store_changes: dict[str, str | None] = field(default_factory=dict)
    shown_bytes: int = 0


async def render(state: SessionState) -> str:
    runs = [await _run(state, run_id) for run_id in dict.fromkeys([*state.tree.runs, *await RecordedRuns(state).ids()])]
    usages = [run.result.usage for run in runs if run.result]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("toolweave._report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"json": _json, "cut": cut, "size": _size, "moment": _moment, "count": "{:,}".format}
    environment.filters["tally"] = lambda bars: Counter(bar.call.status for bar in bars).most_common()
    page = environment.get_template("page.html").render(
        header=state.header,
        outline=outline(state.tree),
        runs=runs,
        numbers={run.id: number for number, run in enumerate(runs, 1)},
        totals={name: sum(getattr(usage, name) for usage in usages) for name in ("calls", "bytes_in", "cost")},
        shown_bytes=sum(run.shown_bytes for run in runs),
    )
    return to_valid_unicode(page)


async def _run(state: SessionState, run_id: str) -> _Run:
    try:
        history = await RecordedRuns(state).history(run_id)
    except ToolweaveError as error:
        return _Run(id=run_id, problem=str(error))
    result = await result_of(history)
    if await RecordedRuns(state).is_running(run_id):
        result.status, result.text = "running", ""
    return _Run(
        id=run_id,
        history=history,
        result=result,
        bars=bars_of(history, result.calls),
        store_changes=(await history.outcome_data(history.outcome)).store_changes if history.outcome else {},
        shown_bytes=len(result.text.encode()),
    )


def _json(value: Any) -> str:
    return encode(value).decode()


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB" if count >= 1e3 else f"{count} B"


def _moment(milliseconds: int) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%F %T} UTC"
