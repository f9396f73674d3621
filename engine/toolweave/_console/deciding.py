"""Reading the decisions in a form, telling which of them count, and saying what came of those."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from starlette.datastructures import ImmutableMultiDict

from toolweave._audit.export import PAST_TENSE
from toolweave._audit.masking import Mask
from toolweave._console.access import Reviewer
from toolweave._console.cards import Choice, offered_as_known
from toolweave._console.wording import calls_were
from toolweave._core.recorded import request_ids
from toolweave._journal.history import History
from toolweave._journal.recovery import evidence_of, waiting_calls
from toolweave._results import RunResult, RunStatus
from toolweave_bridge.decisions import ACTIONS, Action, Decision
from toolweave_bridge.errors import UsageError
from toolweave_bridge.policy.reviewers import refusal_of
from toolweave_bridge.principals import Identity
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import decode_untrusted


class Wish(NamedTuple):
    """A decision on the request that a page showed."""

    choice: Choice
    decision: Decision
    makes_known: bool = False


class Judgement(NamedTuple):
    """Which of a reviewer's decisions on one run count."""

    decisions: dict[str, Decision]
    # Why each of the others does not.
    refusals: list[str]
    # The calls that then still wait.
    left: Collection[str]


def wishes_in(form: ImmutableMultiDict[str, str], reviewer: Reviewer, reason: str | None) -> list[Wish]:
    """Read a form's decisions. A card's own button names its call, and the others are for the ticked calls."""
    name, _, own = form.get("do", "").partition(" ")
    if not (action := next((action for action in get_args(Action) if action == name), None)):
        raise UsageError("The form asks for nothing. Load the page again")
    if not (choices := [Choice.read(text) for text in ([own] if own else form.getlist("call"))]):
        raise UsageError("No call is ticked, so nothing was decided")
    value = _typed_result(form.get(f"result-{choices[0].request}", "")) if action == "resolve" else None
    decision, known = reviewer.decides(action, reason=reason, value=value), form.getlist("known")
    return [Wish(choice, decision, choice.request in known) for choice in choices]


async def judge(history: History, wishes: Mapping[str, Wish]) -> Judgement:
    """Check the wishes on a run's calls against what waits now."""
    requests, reasons = await request_ids(history), waiting_calls(history)
    decisions, refusals = {}, Counter[str]()
    mask = await Mask.of(history) if any(wish.makes_known for wish in wishes.values()) else None
    for call_id, (choice, decision, makes_known) in wishes.items():
        if requests.get(call_id) != choice.request:
            refusals[_why_not_waiting(history, call_id, is_waiting=call_id in requests)] += 1
        elif refusal := _refusal_on(history, call_id, decision, ACTIONS[reasons[call_id]]):
            refusals[refusal] += 1
        elif makes_known and mask and decision.action == "approve":
            unknown = (await evidence_of(history, history.calls[call_id])).unknown
            decisions[call_id] = replace(decision, known=offered_as_known(unknown, mask))
        else:
            decisions[call_id] = decision
    refused = [f"{calls_were(count)} not decided by you. {why}." for why, count in refusals.items()]
    return Judgement(decisions, refused, requests.keys() - decisions.keys())


def surprises_in(result: RunResult, judgement: Judgement) -> str:
    """Say what a run did after a decision that its reviewer would not expect. It is empty if there is nothing."""
    statuses = {call.id: call.status for call in result.calls}
    allowed = (call for call, decision in judgement.decisions.items() if decision.action in ("approve", "retry"))
    failed = Counter(status for call in allowed if (status := statuses.get(call, "ok")) not in ("ok", "reused"))
    parts = [f"{calls_were(count)} allowed, but ended as {status}." for status, count in failed.items()]
    if dropped := sum(statuses.get(call) == "cancelled" for call in judgement.left):
        parts.append(f"{calls_were(dropped)} still waiting when the script ended, and will not run.")
    return " ".join([*parts, *(["The run failed."] if result.status == "failed" else [])])


def ending_of(history: History) -> str:
    """Say how a run that cannot go on has ended."""
    error = history.outcome.line.error if history.outcome else None
    return error.message if error and history.status is RunStatus.CANCELLED else "The run has already ended"


def _why_not_waiting(history: History, call_id: str, *, is_waiting: bool) -> str:
    call = history.calls.get(call_id)
    if call and call.decisions:
        last = call.decisions[-1]
        anew = ", and now waits for another decision" if is_waiting else ""
        return f"{call.record.tool} was already {PAST_TENSE[last.action]} by {last.by or 'the host'}{anew}"
    if history.status.is_final:
        return ending_of(history)
    return "It has changed since the page showed it" if is_waiting else "It no longer waits"


def _refusal_on(history: History, call_id: str, decision: Decision, actions: Sequence[str]) -> str | None:
    call = history.calls[call_id]
    if decision.action not in actions:
        is_uncertain = "retry" in actions
        return "It may already have happened, so it takes a decision of its own" if is_uncertain else "It has not run"
    if decision.action != "deny" and call.expires and call.expires <= time.time() * 1000:
        return "The request has expired, and can only be denied"
    hold, principal = call.hold, history.start_data.principal
    refusal = hold and refusal_of(decision, hold.reviewers, principal, Identity(hold.identity))
    return f"It is for another reviewer: {refusal}" if refusal else None


def _typed_result(text: str) -> Any:
    try:
        return decode_untrusted(text.strip().encode() or b"null")
    except NotJson as error:
        advice = 'Put text in quotes, as in "paid"'
        raise UsageError(f"The result is not JSON, so nothing was decided: {error}. {advice}") from None
