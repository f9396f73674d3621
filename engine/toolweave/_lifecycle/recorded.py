"""What a journal says of its run, with no script run."""

from toolweave._journal.history import History
from toolweave._journal.recovery import pending_calls, restore_budget
from toolweave._runs.result import RunResult, Usage, spending
from toolweave._runs.text import Ending, call_text, script_text
from toolweave._wording.diagnosis import Diagnosis
from toolweave_bridge.catalog import Catalog
from toolweave_bridge.pipeline.budget import Budget
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.encoding import decode


async def result_of(history: History, *, instead: Ending | None = None) -> RunResult:
    """A run that crashed counts as paused."""
    result = await _as_ended(history) or _as_left(history)
    if instead or not history.ended:
        ending, tokens = instead or Ending(is_paused=True), history.limits.output_tokens
        result.status, result.error = ending.status, ending.error
        if history.setting.source is None:
            result.text = call_text(ending, result.calls, tokens, None)
        else:
            diagnosis = Diagnosis(source="", toolbox=Toolbox(Catalog(())), calls=result.calls)
            result.text = script_text(
                ending, result.output, diagnosis, tokens, run_id=result.run_id, can_be_reused=True
            )
    if history.is_unfinished and not instead:
        result.pending = await pending_calls(history)
    return result


def needs_attention(result: RunResult) -> bool:
    """It paused, or something other than its script or its limits cut it off among its writes."""
    is_cut_off = result.error is not None and result.error.kind in ("aborted", "sandbox")
    return result.status == "paused" or (is_cut_off and not all(call.read_only for call in result.calls))


def still_running(run_id: str) -> RunResult:
    text = "The run is still going on. Do not start it again."
    return RunResult(run_id=run_id, status="running", output=[], calls=[], pending=[], usage=Usage(), text=text)


async def _as_ended(history: History) -> RunResult | None:
    if not history.ended:
        return None
    outcome, closing = history.ended.outcome, await history.closing(history.ended)
    with history.decoding():
        value = decode(bytes(closing.value)) if closing.value else None
    return RunResult(
        run_id=history.start.run_id,
        call_id=history.start.call_id,
        status=outcome.status,
        value=value,
        output=closing.output,
        error=outcome.error,
        calls=closing.calls,
        pending=[],
        usage=outcome.usage,
        text=closing.text,
    )


def _as_left(history: History) -> RunResult:
    budget = Budget(history.limits)
    restore_budget(history, budget)
    return RunResult(
        run_id=history.start.run_id,
        call_id=history.start.call_id,
        status="paused",
        output=[],
        calls=[call.record for call in history.calls.values()],
        pending=[],
        usage=Usage(
            wall_ms=history.spent_ms,
            calls=budget.calls,
            bytes_in=budget.bytes_in,
            bytes_out=budget.bytes_out,
            **spending(history.totals),
        ),
        text="",
    )
