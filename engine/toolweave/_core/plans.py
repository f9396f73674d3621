"""A dry run's writes as a plan, which one approval covers when the script runs for real."""

from typing import Any

import msgspec

from toolweave._core.recorded import has_plan, writes_in_plan
from toolweave._core.saved_scripts import planned_call
from toolweave._journal import lines
from toolweave._journal.history import History
from toolweave._sessions.state import SessionState
from toolweave_bridge.decisions import Decision, OperatorDecision
from toolweave_bridge.errors import UsageError
from toolweave_bridge.pipeline.interfaces import Plan
from toolweave_bridge.policy.judging import Case, judge
from toolweave_bridge.policy.policy import RuleSet, recorded_rules
from toolweave_bridge.policy.reviewers import refusal_of
from toolweave_bridge.principals import Identity
from toolweave_bridge.records import CallRecord
from toolweave_bridge.slicing import Pacer, sliced
from toolweave_bridge.tools.tool import spellings_of
from toolweave_bridge.values.encoding import decode, digest_of, to_valid_unicode


def rules_to_apply_under(dry_run: History, present: RuleSet | None) -> list[RuleSet]:
    """List the engine's policy, and then the dry run's if that is another."""
    return [rules for rules in (present, _other_rules(dry_run, present)) if rules]


async def approved_plan(
    session: SessionState, dry_run: History, approval: Decision, present: RuleSet | None, identity: Identity
) -> lines.AppliedPlan:
    """Give a dry run's plan. Raise `UsageError` if it has none, or if this approval does not cover all of it."""
    run_id = dry_run.start.run_id
    if not dry_run.start.dry_run:
        raise UsageError(f"Run {run_id} was no dry run, so it has no plan to apply")
    if not (dry_run.outcome and has_plan(dry_run)):
        raise UsageError(f"The dry run {run_id} was cancelled or has not ended, so it has no plan to apply")
    shown = writes_in_plan((await dry_run.outcome_data(dry_run.outcome)).calls)
    writes, pacer, reviewed = [], Pacer(), _ReviewedWrites(session, dry_run, present)
    for record in shown:
        if pacer.must_wait:
            await pacer.wait()
        with dry_run.decoding():
            call = dry_run.calls[record.id]
            arguments = decode(await call.latest_arguments.load())
        # Found now, since a plan is applied only once. The pipeline checks each call again.
        conditions = await sliced(reviewed.conditions_on, record, arguments)
        if refusal := refusal_of(approval, conditions, dry_run.start_data.principal, identity):
            raise UsageError(f"The plan of run {run_id} is for reviewers to apply, for {record.tool}: {refusal}")
        planned = planned_call((await dry_run.saved_data(record.tool)).text, arguments) if call.script else arguments
        writes.append((record.tool, digest_of(planned)))
    who = lines.Approval(
        by=approval.by and to_valid_unicode(approval.by),
        reviewer=None if approval.reviewer is None else dict(approval.reviewer),
        by_operator=isinstance(approval, OperatorDecision),
    )
    other = _other_rules(dry_run, present)
    policy = msgspec.Raw(other.json) if other and present else lines.NOTHING
    return lines.AppliedPlan(run_id=run_id, approval=who, writes=writes, policy=policy)


def _other_rules(dry_run: History, present: RuleSet | None) -> RuleSet | None:
    """Give the policy that a dry run began under, unless that is the present one."""
    is_other = dry_run.start.policy and not (present and present.hash == dry_run.start.policy)
    return recorded_rules(bytes(dry_run.start_data.policy)) if is_other else None


class _ReviewedWrites:
    """Tells whose approval a planned write takes: by its recorded verdict, and by a policy that has come in since."""

    def __init__(self, session: SessionState, dry_run: History, present: RuleSet | None) -> None:
        from toolweave_bridge.policy.knowledge import Knowledge

        first, planned = dry_run.start_data, _other_rules(dry_run, None)
        self._by_rule = {rule.label: rule.reviewers for rule in planned.rules if rule.reviewers} if planned else {}
        self._newer = [present] if present and present.hash != dry_run.start.policy else []
        self._principal, self._tainted_by = first.principal, session.tree.tainted_by.get(session.leaf, ())
        self._knowledge = Knowledge(first.host_inputs)
        self._knowledge.branch = session.known_at(session.leaf)

    def conditions_on(self, record: CallRecord, arguments: dict[str, Any]) -> list[str]:
        conditions = [self._by_rule[record.rule]] if record.verdict == "ask" and record.rule in self._by_rule else []
        if self._newer:
            names = spellings_of(record.tool)
            case = Case(names, True, None, arguments, self._principal, None, self._tainted_by, {}, self._knowledge)
            conditions += judge(self._newer, case).reviewers
        return conditions


def plan_of(applied: lines.AppliedPlan, history: History | None) -> Plan:
    """Give the plan for an attempt, less the writes that earlier attempts took."""
    plan = Plan(applied.approval.as_decision(f"the plan of run {applied.run_id}"), applied.writes)
    for call in history.calls.values() if history else ():
        if call.planned:
            plan.take(call.record.tool, call.planned)
    return plan
