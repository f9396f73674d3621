"""The stage of a call whose verdict is `ask`: finding its approval in the journal or a plan, or asking for one."""

import asyncio
import logging
import time
from contextlib import nullcontext

from toolweave_bridge.decisions import Decision, PendingCall, Scalar, as_time, denial_message
from toolweave_bridge.pipeline import authorization, trusting
from toolweave_bridge.pipeline.approvals import ApprovalBatcher
from toolweave_bridge.pipeline.calls import CallFailed, CallHeld, CallState
from toolweave_bridge.pipeline.interfaces import Evidence, Hold
from toolweave_bridge.policy.judging import Verdict
from toolweave_bridge.policy.reviewers import refusal_of
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.secrecy import MASK, masked
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import digest_of

# Each is kept twice in the journal.
_MAX_UNKNOWN_SIZE = 1 << 17


def match_plan(call: CallState, backend: ToolBackend) -> None:
    """Have a write take the place of an equal one in the plan that the run applies, if one is left."""
    plan, recorder = call.pipeline.plan, call.pipeline.recorder
    if not plan or backend.tool.read_only:
        return
    if call.earlier and call.earlier.is_in_plan:
        call.is_in_plan = True
    elif plan.take(backend.tool.name, digest := digest_of(backend.as_planned(call.arguments))):
        call.is_in_plan = True
        if recorder:
            recorder.matched_plan(call.record, digest)


async def obtain_approval(call: CallState, backend: ToolBackend, verdict: Verdict) -> None:
    """Return once the call is approved. Raise `CallHeld` if the run must pause for that."""
    pipeline = call.pipeline
    earlier = call.earlier.approval if call.earlier else None
    if earlier and not _refusal_of(earlier, call, verdict):
        call.approval = earlier
    elif pipeline.plan and call.is_in_plan and not _refusal_of(pipeline.plan.approval, call, verdict):
        call.approval = pipeline.plan.approval
        if pipeline.recorder:
            pipeline.recorder.held(call.record, Hold("approval", verdict.reviewers, pipeline.identity))
            pipeline.recorder.decided(call.record.id, call.approval)
    else:
        call.approval = await _ask(call, backend, verdict)
    if call.approval.known:
        trusting.take_word(call, call.approval, verdict)


async def judge_again(call: CallState, backend: ToolBackend) -> None:
    """Judge a call that is about to run by a policy that has come in while it waited."""
    await authorization.judge_call(call, backend)
    verdict = call.verdict
    if verdict and verdict.action == "ask" and (not call.approval or _refusal_of(call.approval, call, verdict)):
        raise authorization.denied_by_policy(call, "it changed while the call waited. Make the call again")


def _refusal_of(decision: Decision, call: CallState, verdict: Verdict) -> str | None:
    return refusal_of(decision, verdict.reviewers, call.pipeline.principal, call.pipeline.identity)


async def _ask(call: CallState, backend: ToolBackend, verdict: Verdict) -> Decision:
    pipeline, record, approvals = call.pipeline, call.record, call.pipeline.approvals
    can_wait = pipeline.policy.branch.can_pause and call.group.can_hold
    expires = call.earlier.expires if call.earlier else None
    if not expires and verdict.expires:
        expires = round((time.time() + verdict.expires) * 1000)
    with approvals.expecting() if approvals else nullcontext():
        # Waiting for a person takes no slot, so that it keeps no other call waiting.
        call.release_slot()
        async with call.group.check_lock:
            # Nobody is asked about a call that could not run.
            await authorization.check_caps(call)
            # A copy, so that the approver cannot change what runs.
            shown = await sliced(masked, call.arguments, backend.secret_names.union(call.passed_secrets))
            evidence = await _evidence(call, backend, shown, verdict) if approvals or can_wait else Evidence()
    call.stop_if_ended()
    if pipeline.recorder:
        pipeline.recorder.held(record, Hold("approval", verdict.reviewers, pipeline.identity, expires, evidence))
    decision = None
    if approvals:
        pending = PendingCall(
            id=record.id,
            tool=record.tool,
            arguments=shown,
            reason="approval",
            rule=record.rule,
            expires_at=as_time(expires),
            rule_reason=evidence.rule_reason,
            reviewers=list(verdict.reviewers),
            origins=evidence.origins,
            unknown=evidence.unknown,
        )
        decision = await _decision_of(approvals, call, pending, expires)
    if decision and (refusal := _refusal_of(decision, call, verdict)):
        logging.getLogger("toolweave").warning("The approver's decision on %s does not count: %s", record.id, refusal)
        decision = None
    authorization.check_not_expired(call, expires)
    if not decision:
        if can_wait:
            raise CallHeld
        who = "no reviewer" if verdict.reviewers else "nobody"
        raise CallFailed("denied", f"{record.tool} needs approval {authorization.by_policy(call)}, and {who} gave it")
    if pipeline.recorder:
        pipeline.recorder.decided(record.id, decision)
    if decision.action == "deny":
        raise CallFailed("denied", denial_message(record.tool, decision))
    await call.wait_for_slot()
    return decision


async def _evidence(call: CallState, backend: ToolBackend, shown: object, verdict: Verdict) -> Evidence:
    policy = call.pipeline.policy
    # Where a value would spare the call its reviewers, only a reviewer's word makes it known.
    offered = (one for one in verdict.unknown if not one.reviewers or set(one.reviewers) & set(verdict.reviewers))
    unknown = [value for value in dict.fromkeys(one.value for one in offered) if len(str(value)) <= _MAX_UNKNOWN_SIZE]
    if unknown and (backend.secret_names or call.passed_secrets):
        unknown = await sliced(_visible_in, shown, unknown)
    origins = await call.pipeline.open_origin_finder().origins_of(shown, unknown, policy.knowledge.branch)
    return Evidence(verdict.reason, origins, unknown)


def _visible_in(shown: object, values: list[Scalar]) -> list[Scalar]:
    """List the values that stand in the masked arguments. A condition may have made any other out of a secret."""
    from toolweave_bridge.policy.knowledge import scalars_in

    scalars = set(scalars_in(shown, with_keys=True))
    text = "\0".join(one for one in scalars if isinstance(one, str) and one != MASK)
    return [value for value in values if value in scalars or (isinstance(value, str) and value in text)]


async def _decision_of(
    approvals: ApprovalBatcher, call: CallState, pending: PendingCall, expires: int | None
) -> Decision | None:
    try:
        async with asyncio.timeout(expires / 1000 - time.time() if expires else None):
            with call.waiting_for_person():
                return await approvals.decide(pending)
    except TimeoutError:
        raise authorization.expired(call) from None
