"""A dry run's writes as a plan, which one approval covers when the script runs for real."""

from hashlib import sha256

import msgspec

from toolweave._journal import lines
from toolweave._journal.history import History
from toolweave._results import RunStatus
from toolweave_bridge.decisions import Decision, OperatorDecision
from toolweave_bridge.errors import UsageError
from toolweave_bridge.pipeline.interfaces import Plan
from toolweave_bridge.policy.policy import RuleSet, recorded_rules
from toolweave_bridge.policy.reviewers import refusal_of
from toolweave_bridge.principals import Identity
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.values.encoding import decode, digest_of, to_valid_unicode


def applying_run_id(dry_run_id: str) -> str:
    """Give the id of the one run that applies a dry run."""
    return f"applied-{sha256(dry_run_id.encode()).hexdigest()[:16]}"


def rules_to_apply_under(dry_run: History, present: RuleSet | None) -> list[RuleSet]:
    """List the engine's policy, and then the dry run's if that is another."""
    planned = recorded_rules(bytes(dry_run.start_data.policy)) if dry_run.start.policy else None
    return list({rules.hash: rules for rules in (planned, present) if rules}.values())[::-1]


async def approved_plan(
    dry_run: History, approval: Decision, rule_sets: list[RuleSet], identity: Identity
) -> lines.AppliedPlan:
    """Give a dry run's plan. Raise `UsageError` if it has none, or if this approval does not cover all of it."""
    run_id = dry_run.start.run_id
    if not dry_run.start.dry_run:
        raise UsageError(f"Run {run_id} was no dry run, so it has no plan to apply")
    if dry_run.status in (RunStatus.IN_PROGRESS, RunStatus.PAUSED, RunStatus.CANCELLED):
        raise UsageError(f"The dry run {run_id} was cancelled or has not ended, so it has no plan to apply")
    planned = [call for call in dry_run.calls.values() if call.record.status == "planned"]
    asking = {call.record.rule for call in planned if call.record.verdict == "ask"}
    # Found now, since a plan is applied only once. The pipeline checks each call again.
    for rule in rule_sets[-1].rules if rule_sets else ():
        conditions = [rule.reviewers] if rule.reviewers and rule.label in asking else []
        if refusal := refusal_of(approval, conditions, dry_run.start_data.principal, identity):
            raise UsageError(f"The plan of run {run_id} is for reviewers to apply ({rule.label}): {refusal}")
    writes, pacer = [], Pacer()
    for call in planned:
        if pacer.must_wait:
            await pacer.wait()
        with dry_run.decoding():
            writes.append((call.record.tool, digest_of(decode(await (call.final_arguments or call.arguments).load()))))
    who = lines.Approval(
        by=approval.by and to_valid_unicode(approval.by),
        reviewer=None if approval.reviewer is None else dict(approval.reviewer),
        by_operator=isinstance(approval, OperatorDecision),
    )
    policy = msgspec.Raw(rule_sets[1].json) if len(rule_sets) > 1 else lines.NOTHING
    return lines.AppliedPlan(run_id=run_id, approval=who, writes=writes, policy=policy)


def plan_of(applied: lines.AppliedPlan, history: History | None) -> Plan:
    """Give the plan for an attempt, less the writes that earlier attempts took."""
    who = applied.approval
    kind = OperatorDecision if who.by_operator else Decision
    approval = kind("approve", by=who.by, reason=f"the plan of run {applied.run_id}", reviewer=who.reviewer)
    plan = Plan(approval, applied.writes)
    for call in history.calls.values() if history else ():
        if call.planned:
            plan.take(call.record.tool, call.planned)
    return plan
