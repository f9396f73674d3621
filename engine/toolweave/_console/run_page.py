"""What the page of one run shows, and the files that it offers."""

import asyncio
import base64
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from toolweave._audit.filters import Visible, is_visible
from toolweave._audit.indexer import is_going_on
from toolweave._audit.masking import MAX_WHOLE_BYTES, Mask, decode_up_to
from toolweave._audit.summaries import CallSummary, DecisionSummary, RunSummary, summarise
from toolweave._console.cards import (
    INBOX_CHARACTERS,
    Argument,
    Card,
    ScriptLine,
    as_arguments,
    cards_of,
    masked_scripts,
)
from toolweave._core.recorded import writes_in_plan
from toolweave._core.spec import check_run_id
from toolweave._journal.history import History, read_history
from toolweave._journal.lines import AppliedPlan, OutcomeData
from toolweave._journal.past import PastCall
from toolweave._report.timeline import Bar, bars_of
from toolweave._run_files import HandedFile, files_in
from toolweave._storage.interface import RunKey, Storage, Survey
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.slicing import Pacer, sliced
from toolweave_bridge.values.encoding import encode

CALLS_PER_PAGE = 100
_SHOWN_CHARACTERS, _SCRIPT_LINES = 10_000, 5000


class CallView(NamedTuple):
    """One call on the run's timeline."""

    bar: Bar
    summary: CallSummary
    line: int | None
    result: str | None


class PlanView(NamedTuple):
    """The writes that applying a dry run approves, each as its summary and whole arguments."""

    # Of the outcome that has them.
    hash: str
    writes: list[tuple[CallSummary, list[Argument]]]
    # Those that were too long to keep, and so are not approved.
    left_out: int
    # Part of some write cannot be shown, so the console does not apply the plan.
    is_hidden: bool
    applied: AppliedPlan | None


@dataclass(slots=True, kw_only=True)
class RunView:
    """A run, with one page of its calls."""

    summary: RunSummary
    # The dry run that this one applies.
    applies: AppliedPlan | None
    plan: PlanView | None
    cards: list[Card]
    waiting: int
    calls: list[CallView]
    decisions: list[tuple[CallSummary, DecisionSummary]]
    script: list[ScriptLine]
    more_lines: int
    # The saved scripts that it called, by name.
    saved: dict[str, list[ScriptLine]]
    inputs: str
    text: str
    files: list[HandedFile]


async def visible_run(survey: Survey, key: RunKey, visible: Visible) -> tuple[Storage, History] | None:
    """Read a run. Another principal's is given as None, just like one that never was."""
    try:
        check_run_id(key.run)
        storage = await survey.storage_of(key.session)
        history = await read_history(storage, key.run)
    except UsageError:
        return None
    except StorageError:
        # Nobody can tell whose a damaged run is.
        if visible is None:
            raise
        return None
    return (storage, history) if history and is_visible(history.start_data.principal, visible) else None


async def run_view(key: RunKey, storage: Storage, history: History, page: int, only_call: str) -> RunView:
    """Gather a run's page. With `only_call`, that call alone gets a card, which shows much longer arguments."""
    mask = await Mask.of(history)
    run = await summarise(key, history, is_running=await is_going_on(storage, history), mask=mask)
    summaries = {call.summary.id: call.summary for call in run.calls}
    requests = {call.id: call.request for call in summaries.values() if call.request}
    carded = (
        {only_call: requests[only_call]} if only_call in requests else dict(islice(requests.items(), CALLS_PER_PAGE))
    )
    scripts = await masked_scripts(history, mask)
    calling = {_outermost(history.calls[one]).line for one in requests}
    outcome, inputs = await _latest_outcome(history), history.start_data.host_inputs
    return RunView(
        summary=run.summary,
        applies=history.start_data.plan,
        plan=await _plan_of(storage, history, outcome, run.summary, summaries, mask),
        cards=await cards_of(key, history, mask, scripts, carded, MAX_WHOLE_BYTES if only_call else INBOX_CHARACTERS),
        waiting=len(requests),
        calls=await _page_of_calls(history, summaries, mask, page),
        decisions=[(call, decision) for call in summaries.values() for decision in call.decisions],
        script=[ScriptLine(at, line, at in calling) for at, line in enumerate(scripts.own[:_SCRIPT_LINES], 1)],
        more_lines=max(0, len(scripts.own) - _SCRIPT_LINES),
        saved={name: _saved_lines(lines) for name, lines in scripts.saved.items()},
        inputs="" if inputs == b"{}" else await _shown(inputs, mask),
        text=await sliced(mask.text, outcome.text) if history.outcome else "",
        files=[replace(file, name=mask.text(file.name)) for file in files_in(outcome.output)],
    )


def _saved_lines(lines: list[str]) -> list[ScriptLine]:
    if len(lines) > _SCRIPT_LINES:
        lines = [*lines[:_SCRIPT_LINES], f"… and {len(lines) - _SCRIPT_LINES:,} more lines"]
    return [ScriptLine(number, line, False) for number, line in enumerate(lines, 1)]


async def file_of(history: History, number: int) -> tuple[str, bytes] | None:
    """Give the name and bytes of one of the run's files. Raise `UsageError` if it holds a secret."""
    files = files_in((await _latest_outcome(history)).output)
    if not 0 <= number < len(files):
        return None
    mask, content = await Mask.of(history), base64.b64decode(files[number].data)
    if await sliced(mask.finds, content.decode(errors="replace")):
        raise UsageError("This file holds one of the run's secrets, so the console does not hand it over")
    return mask.text(files[number].name), content


async def _shown(json: bytes, mask: Mask) -> str:
    """Give the start of some JSON, masked."""
    value, is_whole = decode_up_to(8 * _SHOWN_CHARACTERS, json)
    text = encode(await sliced(mask.data, value)).decode()
    is_cut = not is_whole or len(text) > _SHOWN_CHARACTERS
    return f"{text[:_SHOWN_CHARACTERS]}… ({len(json):,} bytes in all)" if is_cut else text


async def _latest_outcome(history: History) -> OutcomeData:
    if not history.outcomes:
        return OutcomeData(text="", calls=[], output=[])
    return await history.outcome_data(history.outcomes[-1])


async def _page_of_calls(history: History, summaries: dict[str, CallSummary], mask: Mask, page: int) -> list[CallView]:
    bars, views = await asyncio.to_thread(bars_of, history, [call.record for call in history.calls.values()]), []
    for bar in bars[page * CALLS_PER_PAGE : (page + 1) * CALLS_PER_PAGE]:
        call = history.calls[bar.call.id]
        result = None if call.result is None else await _shown(await call.result.load(), mask)
        views.append(CallView(bar, summaries[bar.call.id], 0 if call.parent else call.line, result))
    return views


def _outermost(call: PastCall) -> PastCall:
    """Give the call of the run's own script that a call is, or is beneath."""
    return _outermost(call.parent) if call.parent else call


async def _plan_of(
    storage: Storage,
    history: History,
    outcome: OutcomeData,
    run: RunSummary,
    summaries: dict[str, CallSummary],
    mask: Mask,
) -> PlanView | None:
    if not (run.applied_by and history.outcome):
        return None
    planned = [call for call in outcome.calls if call.status == "planned"]
    writes, is_hidden, pacer = [], False, Pacer()
    for record in writes_in_plan(planned):
        if pacer.must_wait:
            await pacer.wait()
        shown = await mask.arguments_of(history.calls[record.id])
        writes.append((summaries[record.id], as_arguments(shown.value)))
        is_hidden |= shown.repeats_secret or not shown.is_whole
    applying = await read_history(storage, run.applied_by)
    applied = applying.start_data.plan if applying else None
    return PlanView(history.outcome.hash, writes, len(planned) - len(writes), is_hidden, applied)
