"""The stages that the policy has a say in: a call's verdict, its approval and its charges."""

import asyncio
import time
from collections.abc import Sequence
from decimal import Decimal

from toolweave_bridge.charges import COST, INPUT_TOKENS, NO_CAP, OUTPUT_TOKENS, Charge, amounts_of
from toolweave_bridge.decisions import Decision, PendingCall, as_time, denial_message
from toolweave_bridge.pipeline.approvals import ApprovalBatcher
from toolweave_bridge.pipeline.calls import CallFailed, CallHeld, CallState
from toolweave_bridge.policy.judging import Verdict, has_rules_for, judge
from toolweave_bridge.principals import Principal
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.secrecy import masked
from toolweave_bridge.tools.tool import Spent, ToolBackend


async def judge_call(call: CallState, backend: ToolBackend) -> None:
    """Get the policy's verdict, and what the call adds to its caps. Raise `CallFailed` if it is denied."""
    policy, earlier = call.pipeline.policy, call.earlier
    if policy.rule_sets:
        call.verdict = await _verdict_on(call, backend)
    if backend.approval_rule and (not call.verdict or call.verdict.action == "allow"):
        call.verdict = Verdict("ask", backend.approval_rule, charges=call.verdict.charges if call.verdict else ())
    if verdict := call.verdict:
        call.record.verdict, call.record.rule = verdict.action, verdict.rule
        if verdict.action == "deny":
            raise _denied_by_policy(call, verdict.reason)
        # A call that runs again was counted the first time.
        call.caps = () if earlier and earlier.is_counted else verdict.charges
    if earlier:
        if earlier.decision and earlier.decision.action == "deny":
            raise CallFailed("denied", denial_message(backend.tool.name, earlier.decision))
        _check_not_expired(call, earlier.expires)


async def _verdict_on(call: CallState, backend: ToolBackend) -> Verdict:
    """Judge a call. If the principal has changed since the run began, the stricter verdict of the two counts."""
    verdict, requester = await _verdict_for(call.pipeline.principal, call, backend), call.pipeline.requester
    if not requester or requester.began_as is None:
        return verdict
    verdicts = verdict, await _verdict_for(requester.began_as, call, backend)
    strictest = max(verdicts, key=lambda one: (one.action == "deny", one.action == "ask"))
    # Of two charges to one cap, the later counts.
    charges = sorted((charge for one in verdicts for charge in one.charges), key=lambda charge: charge.amount)
    expires = min((one.expires for one in verdicts if one.expires), default=None)
    return strictest._replace(expires=expires, charges=tuple(charges))


async def _verdict_for(principal: Principal, call: CallState, backend: ToolBackend) -> Verdict:
    policy, lock = call.pipeline.policy, call.group.check_lock
    if policy.tracks_taint:
        await policy.branch.refresh_taint()
        call.stop_if_ended()
    if not lock.is_full and not has_rules_for(policy.rule_sets, backend.tool, call.validated):
        return judge(policy.rule_sets, backend.tool, call.validated, principal, ())
    async with lock:
        # The arguments can hold only data that has arrived by now.
        tainted_by = frozenset(policy.branch.tainted_by)
        return await sliced(judge, policy.rule_sets, backend.tool, call.validated, principal, tainted_by)


def plan(call: CallState, backend: ToolBackend) -> bytes | None:
    """Check a dry run's call against the caps. For a write, count it as planned and give its empty result."""
    _check_caps(call)
    if backend.tool.read_only or backend.dry_run_result is None:
        return None
    call.pipeline.policy.plan(_charges_of(call))
    call.is_planned = True
    return backend.dry_run_result


async def obtain_approval(call: CallState, backend: ToolBackend, verdict: Verdict) -> None:
    """Return once the call is approved. Raise `CallHeld` if the run must pause for that."""
    earlier = call.earlier
    if earlier and earlier.is_approved:
        return
    pipeline, record = call.pipeline, call.record
    # Nobody is asked about a call that could not run.
    _check_caps(call)
    # Waiting for a person takes no slot, so that it keeps no other call waiting.
    call.release_slot()
    expires = earlier.expires if earlier else None
    if not expires and verdict.expires:
        expires = round((time.time() + verdict.expires) * 1000)
    if pipeline.recorder:
        pipeline.recorder.held(record, "approval", None, expires)
    decision = await _ask(pipeline.approvals, call, backend, expires) if pipeline.approvals else None
    _check_not_expired(call, expires)
    if not decision:
        if pipeline.policy.branch.can_pause and call.group.can_hold:
            raise CallHeld
        raise CallFailed("denied", f"{record.tool} needs approval {_by_policy(call)}, and nobody gave it")
    if pipeline.recorder:
        pipeline.recorder.decided(record.id, decision)
    if decision.action == "deny":
        raise CallFailed("denied", denial_message(record.tool, decision))
    await call.wait_for_slot()


async def _ask(
    approvals: ApprovalBatcher, call: CallState, backend: ToolBackend, expires: int | None
) -> Decision | None:
    record = call.record
    async with call.group.check_lock:
        # A copy, so that the approver cannot change what runs.
        shown = await sliced(masked, call.arguments, backend.secret_names.union(call.passed_secrets))
    pending = PendingCall(
        id=record.id,
        tool=record.tool,
        arguments=shown,
        reason="approval",
        rule=record.rule,
        expires_at=as_time(expires),
    )
    try:
        async with asyncio.timeout(expires / 1000 - time.time() if expires else None):
            with call.waiting_for_person():
                return await approvals.decide(pending)
    except TimeoutError:
        raise _expired(call) from None


async def charge(call: CallState) -> None:
    """Charge the call's cost and count it against the policy's caps. Raise `CallFailed` if a cap has no room."""
    await _apply(call, _charges_of(call))


async def count_as_reused(call: CallState) -> None:
    """Count a reused write against the run's caps. The session counted it when it happened."""
    await _apply(call, [charge for charge in call.caps if not charge.is_per_session])


async def correct_cost(call: CallState, spent: Spent) -> None:
    """Charge what a call really used in place of its estimate. That is spent, so no cap refuses it."""
    charges = [
        Charge(INPUT_TOKENS, Decimal(spent.input_tokens), NO_CAP, False),
        Charge(OUTPUT_TOKENS, Decimal(spent.output_tokens), NO_CAP, False),
    ]
    if difference := spent.cost - (call.cost or 0):
        charges += Charge(COST, difference, NO_CAP, False), Charge(COST, difference, NO_CAP, True)
    await _apply(call, charges)


def _charges_of(call: CallState) -> Sequence[Charge]:
    return call.caps if call.cost is None else [*call.caps, *call.pipeline.policy.cost_charges(call.cost)]


def _check_caps(call: CallState) -> None:
    if charges := _charges_of(call):
        _deny_if_over(call, call.pipeline.policy.check(charges))


async def _apply(call: CallState, charges: Sequence[Charge]) -> None:
    if charges:
        _deny_if_over(call, await call.pipeline.policy.charge(charges))
        if recorder := call.pipeline.recorder:
            recorder.charged(call.record, amounts_of(charge for charge in charges if not charge.is_per_session))


def _deny_if_over(call: CallState, over: Charge | None) -> None:
    if over:
        call.record.verdict, call.record.rule = "deny", over.rule
        raise _denied_by_policy(call, f"it limits {over.cap_description}")


def _check_not_expired(call: CallState, expires: int | None) -> None:
    if expires and time.time() * 1000 >= expires:
        raise _expired(call)


def _expired(call: CallState) -> CallFailed:
    return CallFailed("denied", f"{call.record.tool} was denied: its request for approval expired")


def _denied_by_policy(call: CallState, reason: str | None) -> CallFailed:
    because = f": {reason}" if reason else ""
    return CallFailed("denied", f"{call.record.tool} was denied {_by_policy(call)}{because}")


def _by_policy(call: CallState) -> str:
    return f"by the policy ({call.record.rule})" if call.record.rule else "by the policy"
