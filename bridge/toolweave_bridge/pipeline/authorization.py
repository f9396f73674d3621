"""The stages that the policy has a say in: a call's verdict and its charges. Asking for approval is in `asking.py`."""

import time
from collections.abc import Sequence
from decimal import Decimal

from toolweave_bridge.charges import COST, INPUT_TOKENS, NO_CAP, OUTPUT_TOKENS, Charge
from toolweave_bridge.decisions import denial_message
from toolweave_bridge.pipeline.calls import CallFailed, CallState
from toolweave_bridge.pipeline.state import PipelineState
from toolweave_bridge.policy.judging import Case, Verdict, asking_by, judge, strictest
from toolweave_bridge.policy.rules import Rule
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.secrecy import masked
from toolweave_bridge.tools.tool import Spent, ToolBackend, as_identifier
from toolweave_bridge.values.encoding import encode

# A run's records stay in memory, where decoded JSON takes up to thirty times its size.
_WHOLE_PLAN_BYTES = 2 << 20


async def judge_call(call: CallState, backend: ToolBackend) -> None:
    """Get the call's cost, the policy's verdict, and what it adds to the caps. Raise `CallFailed` if it is denied."""
    policy, earlier = call.pipeline.policy, call.earlier
    if policy.live.rules is not policy.adopted:
        await _adopt_live_policy(call.pipeline)
    call.judged_under, call.cost = policy.adopted, backend.estimate_cost(call.validated)
    if earlier and earlier.is_under_way:
        # It was judged as it began, and each call of its script is judged.
        return
    if (backend.has_aliases or backend.approval_rule) and call.pipeline.recorder:
        call.pipeline.recorder.named(call.record, backend.names_for(call.validated), backend.approval_rule)
    call.verdict = await _verdict_on(call, backend) if policy.rule_sets else None
    if backend.approval_rule:
        call.verdict = asking_by(backend.approval_rule, call.verdict)
    if verdict := call.verdict:
        call.record.verdict, call.record.rule = verdict.action, verdict.rule
        if verdict.action == "deny":
            raise denied_by_policy(call, verdict.reason)
        # A call that runs again was counted the first time.
        call.caps = () if earlier and earlier.is_counted else verdict.charges
    if earlier:
        if earlier.decision and earlier.decision.action == "deny":
            raise CallFailed("denied", denial_message(backend.tool.name, earlier.decision))
        check_not_expired(call, earlier.expires)


async def _adopt_live_policy(pipeline: PipelineState) -> None:
    if rules := pipeline.policy.adopt_live():
        if pipeline.recorder:
            pipeline.recorder.put_under(rules)
        # Its `after` may name tools that the run has already heard from.
        heard = {record.tool for record in pipeline.records if record.ran or record.status == "error"}
        await pipeline.policy.taint({*heard, *map(as_identifier, heard)})


async def _verdict_on(call: CallState, backend: ToolBackend) -> Verdict:
    """Judge a call. If the principal has changed since the run began, the stricter verdict of the two counts."""
    pipeline, lock, tool = call.pipeline, call.group.check_lock, backend.tool
    rule_sets, names = pipeline.policy.rule_sets, backend.names_for(call.validated)
    case = Case(names, not tool.read_only, tool, call.validated, pipeline.principal, call.cost)
    rules = [rule for rule_set in rule_sets for rule in rule_set.rules_for(names, case.writes)]
    if not (rules or lock.is_full):
        # That is too quick to need slicing.
        return judge(rule_sets, case)
    async with lock:
        # The arguments can hold only data that has arrived by now.
        await _add_history(case, rules, pipeline)
        call.stop_if_ended()
        verdict = await sliced(judge, rule_sets, case)
        if pipeline.requester and pipeline.requester.began_as is not None:
            case.principal = pipeline.requester.began_as
            return strictest([verdict, await sliced(judge, rule_sets, case)])
        return verdict


async def _add_history(case: Case, rules: Sequence[Rule], pipeline: PipelineState) -> None:
    """Add to a case what these rules need of the past of its branch and its principal."""
    policy = pipeline.policy
    if not (rules := [rule for rule in rules if rule.goes_by_history]):
        return
    await policy.branch.refresh()
    case.tainted_by = frozenset(policy.branch.tainted_by)
    if any(rule.when and rule.when.calls_known for rule in rules):
        case.knowledge = policy.knowledge
    if (own := [rule for rule in rules if rule.per == "principal"]) and (ledger := policy.ledger):
        if any(rule.after for rule in own):
            await ledger.refresh()
        now = time.time()
        case.received_ago = {name: now - at for name, at in ledger.account.received.items()}


async def plan(call: CallState, backend: ToolBackend) -> bytes | None:
    """Check a dry run's call against the caps. For a write, count it as planned and give its empty result.

    A saved script is planned and runs too, so that its own writes are.
    """
    async with call.group.check_lock:
        await check_caps(call)
        if backend.tool.read_only or (backend.dry_run_result is None and not backend.runs_script):
            return None
        call.pipeline.policy.plan(_charges_of(call))
        call.is_planned, call.caps = True, ()
        if isinstance(call.record.arguments, str):
            await _record_whole(call, backend)
    return backend.dry_run_result


async def _record_whole(call: CallState, backend: ToolBackend) -> None:
    """Keep all of a planned write's long arguments, while there is room, for whoever approves the plan."""
    call.pipeline.planned_bytes += len(encode(call.arguments))
    if call.pipeline.planned_bytes <= _WHOLE_PLAN_BYTES:
        call.record.arguments = await sliced(masked, call.arguments, backend.secret_names.union(call.passed_secrets))


async def check_caps(call: CallState) -> None:
    """Raise `CallFailed` if a cap has no room for the call, and charge nothing."""
    if charges := _charges_of(call):
        _deny_if_over(call, await call.pipeline.policy.check(charges))


async def charge(call: CallState) -> None:
    """Charge the call's cost and count it against the policy's caps. Raise `CallFailed` if a cap has no room."""
    if isinstance(call.found, ToolBackend) and call.found.uses_tokens:
        call.pipeline.policy.check_tokens()
    await _apply(call, _charges_of(call))


async def charge_again(call: CallState, backend: ToolBackend, estimate: Spent) -> None:
    """Charge a running call the estimate for one more request to a model, or raise and charge nothing."""
    # A call that goes on from an earlier attempt was not judged in this one.
    if call.pipeline.policy.rule_sets and not call.verdict:
        call.verdict = await _verdict_on(call, backend)
    caps = call.verdict.charges if call.verdict else ()
    call.cost, call.caps = estimate.cost, [cap._replace(amount=estimate.cost) for cap in caps if cap.is_cost]
    call.pipeline.policy.check_tokens(estimate.input_tokens)
    await _apply(call, [*_charges_of(call), Charge(INPUT_TOKENS, Decimal(estimate.input_tokens), NO_CAP, "run")])


async def count_as_reused(call: CallState) -> None:
    """Count a reused write against the run's caps. The session and the principal counted it when it happened."""
    await _apply(call, [charge for charge in call.caps if charge.per == "run"])


async def correct_cost(call: CallState, spent: Spent) -> None:
    """Charge what a call really used in place of its estimate. That is spent, so no cap refuses it."""
    # Even a count of no output is charged, since a journal's reader knows a correction by it.
    charges = [
        Charge(INPUT_TOKENS, Decimal(spent.input_tokens), NO_CAP, "run"),
        Charge(OUTPUT_TOKENS, Decimal(spent.output_tokens), NO_CAP, "run"),
    ]
    if difference := spent.cost - (call.cost or 0):
        charges += Charge(COST, difference, NO_CAP, "run"), Charge(COST, difference, NO_CAP, "session")
        charges += (charge._replace(amount=difference, cap=NO_CAP) for charge in call.caps if charge.is_cost)
        charges += (Charge(key, difference, NO_CAP, "run") for key in call.pipeline.cost_limits or ())
    await _apply(call, charges)


def _charges_of(call: CallState) -> Sequence[Charge]:
    if call.cost is None:
        return call.caps
    return [*call.caps, *call.pipeline.policy.cost_charges(call.cost, call.pipeline.cost_limits)]


async def _apply(call: CallState, charges: Sequence[Charge]) -> None:
    if charges:
        _deny_if_over(call, await call.pipeline.policy.charge(charges))
        if recorder := call.pipeline.recorder:
            recorder.charged(call.record, charges)


def _deny_if_over(call: CallState, over: Charge | None) -> None:
    if over:
        call.record.verdict, call.record.rule = "deny", over.rule
        raise denied_by_policy(call, f"it limits {over.cap_description}")


def check_not_expired(call: CallState, expires: int | None) -> None:
    if expires and time.time() * 1000 >= expires:
        raise expired(call)


def expired(call: CallState) -> CallFailed:
    return CallFailed("denied", f"{call.record.tool} was denied: its request for approval expired")


def denied_by_policy(call: CallState, reason: str | None) -> CallFailed:
    because = f": {reason}" if reason else ""
    return CallFailed("denied", f"{call.record.tool} was denied {by_policy(call)}{because}")


def by_policy(call: CallState) -> str:
    return f"by the policy ({call.record.rule})" if call.record.rule else "by the policy"
