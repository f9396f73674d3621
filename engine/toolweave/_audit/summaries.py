"""What the record says of a run and of each of its calls. All of it comes from the run's journal, and is masked."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

import msgspec

from toolweave._audit.masking import Mask, ShownArguments
from toolweave._core.recorded import has_plan, request_ids
from toolweave._core.spec import applying_run_id
from toolweave._journal.history import History
from toolweave._journal.past import PastCall, was_answered
from toolweave._journal.recovery import waiting_calls
from toolweave._results import RunStatus
from toolweave._storage.interface import RunKey
from toolweave_bridge.charges import COST, Scope
from toolweave_bridge.decisions import Action, Reason
from toolweave_bridge.policy.policy import recorded_rules
from toolweave_bridge.policy.rules import DOLLARS, Rule
from toolweave_bridge.principals import Identity
from toolweave_bridge.records import CallStatus
from toolweave_bridge.slicing import Pacer, checkpoint, sliced
from toolweave_bridge.tools.secrecy import MASK
from toolweave_bridge.values.encoding import decode, encode

# Where a run stands, for a person. `interrupted` is a run that stopped short with nobody left to finish it.
Standing = Literal["completed", "failed", "paused", "running", "interrupted", "cancelled", "damaged"]

_MAX_ARGUMENT_CHARACTERS = 16_000
_MAX_SEARCHED_CHARACTERS = 64_000
_NAMED_TOOLS, _ERROR_CHARACTERS = 5, 500


class Cap(msgspec.Struct, frozen=True, array_like=True):
    """One cap of a rule. `key` is that of its total."""

    key: str
    rule: str
    counts: str
    limit: float
    per: Scope
    window: float | None
    # As in "a principal in 24h".
    scope_text: str

    @classmethod
    def all_of(cls, rule: Rule) -> list["Cap"]:
        return [
            cls(rule.total_key(counts), rule.label, counts, limit, rule.per, rule.window, rule.scope_text)
            for counts, limit in rule.caps.items()
        ]

    @property
    def is_money(self) -> bool:
        return self.counts == DOLLARS


class DecisionSummary(msgspec.Struct, kw_only=True):
    """Who decided what about a call, and when."""

    action: Action
    time: int
    by: str | None
    reviewer: dict[str, Any] | None
    reason: str | None


class CallSummary(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One call. Times are milliseconds since 1970."""

    id: str
    tool: str
    status: CallStatus
    # When it ended, or until then when it was made.
    time: int
    # As JSON, or as the start of that.
    arguments: str
    is_cut: bool = False
    repeats_secret: bool = False
    verdict: str | None = None
    rule: str | None = None
    error: str | None = None
    has_executed: bool = False
    cost: float = 0.0
    decisions: list[DecisionSummary] = []
    # For a call that waits: why, the id of that request, and when it expires.
    waits: Reason | None = None
    request: str | None = None
    expires: int | None = None


class RunSummary(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One run, without its calls."""

    key: RunKey
    standing: Standing
    began: int
    principal: dict[str, Any] | None = None
    # The members of the principal that say who it is.
    identity: tuple[str, ...] = ()
    # The tools that it called, as in "orders, refund (3)".
    title: str = ""
    calls: int = 0
    cost: float = 0.0
    error: str | None = None
    is_dry_run: bool = False
    # For a dry run that has a plan: how many writes that has, and the id of the run that would apply it.
    planned: int = 0
    applied_by: str | None = None
    # It has a reviewer's decision, and nobody has gone on with it.
    is_decided: bool = False
    # Someone must go on with it, for that reason or since it was interrupted with nothing to decide.
    is_stalled: bool = False
    is_final: bool = False

    @property
    def who(self) -> dict[str, Any] | None:
        who = Identity(self.identity).of(self.principal)
        return None if who is None else dict(who)


class SummarisedCall(msgspec.Struct):
    """A call's summary, with the text by which it can be found and what it added to each cap."""

    summary: CallSummary
    text: str
    charges: list[tuple[Cap, float]]


class SummarisedRun(msgspec.Struct):
    """All that the index keeps of a run."""

    summary: RunSummary
    calls: list[SummarisedCall] = []


async def summarise(
    key: RunKey, history: History, *, is_running: bool = False, mask: Mask | None = None
) -> SummarisedRun:
    """Summarise a run and its calls. A caller that already has the run's mask passes it."""
    mask, pacer = mask or await Mask.of(history), Pacer()
    run = SummarisedRun(_summary_of(key, history, mask, is_running=is_running))
    caps = await _caps_of(history) if any(call.amounts for call in history.calls.values()) else {}
    requests, reasons = await request_ids(history), waiting_calls(history)
    for count, (call_id, call) in enumerate(history.calls.items(), 1):
        if pacer.must_wait:
            await pacer.wait()
        summary, text = await sliced(_summary_of_call, call, await mask.arguments_of(call), mask)
        # While a run goes on, a write is not yet in doubt, and a new request may get its answer from an approver.
        is_left_over = reasons.get(call_id) == "approval" and count <= history.calls_at_outcome
        if call_id in requests and (is_left_over or not is_running):
            summary.waits, summary.request, summary.expires = reasons[call_id], requests[call_id], call.expires
        if run.summary.standing == "cancelled" and summary.status == "pending":
            summary.status = "cancelled"
        elif is_running and not call.has_ended:
            summary.status = "pending"
        charges = [(caps[name], float(amount)) for name, amount in (call.amounts or {}).items() if name in caps]
        run.calls.append(SummarisedCall(summary, text, charges))
    return run


def _summary_of(key: RunKey, history: History, mask: Mask, *, is_running: bool) -> RunSummary:
    """Summarise a run without its calls."""
    start, data, status = history.start, history.start_data, history.status
    error = history.outcome.line.error if history.outcome else None
    standing, message = _standing_of(history, is_running), error.message if error else None
    # That of a cancelled run is not the script's, and says who cancelled it.
    if message and status is not RunStatus.CANCELLED:
        message = mask.text(message)
    planned = sum(call.record.status == "planned" for call in history.calls.values()) if has_plan(history) else 0
    return RunSummary(
        key=key,
        standing=standing,
        began=start.time,
        principal=data.principal,
        identity=data.identity,
        title=_title_of(history, mask),
        calls=len(history.calls),
        cost=float(history.totals.get(COST, 0)),
        error=message and message[:_ERROR_CHARACTERS],
        is_dry_run=start.dry_run,
        planned=planned,
        applied_by=applying_run_id(start.run_id) if planned else None,
        is_decided=history.is_decided and not is_running,
        is_stalled=not is_running
        and (history.is_decided or (standing == "interrupted" and not waiting_calls(history))),
        is_final=status.is_final,
    )


def decisions_on(call: PastCall) -> list[DecisionSummary]:
    return [
        DecisionSummary(
            action=line.action,
            time=line.time,
            by=line.by,
            reviewer=decode(line.reviewer) if line.reviewer else None,
            reason=line.reason,
        )
        for line in call.decisions
    ]


def _standing_of(history: History, is_running: bool) -> Standing:
    if history.status.is_final:
        final: dict[RunStatus, Standing] = {RunStatus.COMPLETED: "completed", RunStatus.CANCELLED: "cancelled"}
        return final.get(history.status, "failed")
    if is_running:
        return "running"
    if history.status is RunStatus.PAUSED or history.is_decided:
        return "paused"
    return "interrupted" if history.is_unfinished else "failed"


def _title_of(history: History, mask: Mask) -> str:
    calls = history.calls.values()
    counts, latest = Counter(call.record.tool for call in calls), {call.record.tool: call for call in calls}
    named = islice(counts.items(), _NAMED_TOOLS)
    names = [mask.tool_of(latest[tool]) + (f" ({count:,})" if count > 1 else "") for tool, count in named]
    return ", ".join(names) + (" and others" if len(counts) > _NAMED_TOOLS else "")


def _summary_of_call(call: PastCall, shown: ShownArguments, mask: Mask) -> tuple[CallSummary, str]:
    """Give a call's summary, and the text of its arguments."""
    record, arguments = call.record, shown.value
    json, text, size = encode(arguments).decode(), [], 0
    for line in _lines_of(arguments, ""):
        text.append(line[: _MAX_SEARCHED_CHARACTERS - size])
        if (size := size + len(line) + 1) >= _MAX_SEARCHED_CHARACTERS:
            break
    summary = CallSummary(
        id=record.id,
        tool=mask.tool_of(call),
        status=record.status,
        time=call.time,
        arguments=json[:_MAX_ARGUMENT_CHARACTERS],
        is_cut=not shown.is_whole or len(json) > _MAX_ARGUMENT_CHARACTERS,
        repeats_secret=shown.repeats_secret,
        verdict=record.verdict,
        rule=record.rule,
        error=record.error and mask.text(record.error)[:_ERROR_CHARACTERS],
        has_executed=bool(call.intents) or (was_answered(record) and record.status != "reused"),
        cost=float((call.amounts or {}).get(COST, 0)),
        decisions=decisions_on(call),
    )
    return summary, "\n".join(text)


def _lines_of(value: Any, name: str) -> Iterator[str]:
    """Give each value as a person would type it, after the name of its member."""
    checkpoint()
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _lines_of(member, key)
    elif isinstance(value, list):
        for item in value:
            yield from _lines_of(item, name)
    elif value != MASK:
        yield f"{name}: {value if isinstance(value, str) else encode(value).decode()}"


async def _caps_of(history: History) -> dict[str, Cap]:
    """Give the caps of the run's policies by key, each as the latest of them has it."""
    first = history.start_data
    policies = [bytes(first.plan.policy) if first.plan else b"", bytes(first.policy)]
    if history.later_policy:
        policies.append(await history.later_policy.load())
    rules = (rule for json in filter(None, policies) for rule in recorded_rules(json).rules)
    return {cap.key: cap for rule in rules for cap in Cap.all_of(rule)}
