"""A run's policies and money: the verdict on each call, and its charges."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from toolweave_bridge.limits import LimitPassed, Limits
from toolweave_bridge.pipeline.approvals import Desk
from toolweave_bridge.pipeline.branch import Branch
from toolweave_bridge.policy.charges import COST, Charge, Totals, add, amounts_of, exactly, first_over
from toolweave_bridge.policy.judging import Verdict, judge
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.policy.rules import matches
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.tool import Tool


@dataclass(slots=True, kw_only=True)
class Guard:
    policies: Sequence[Policy]
    principal: Mapping[str, Any] | None
    limits: Limits
    branch: Branch
    desk: Desk | None
    is_dry_run: bool
    totals: Totals = field(default_factory=dict)
    # What a dry run's writes would have added to the session's totals.
    _planned: Totals = field(default_factory=dict)
    # Whether some rule has an `after`.
    watches: bool = field(init=False)

    def __post_init__(self) -> None:
        self.watches = any(policy._watched for policy in self.policies)

    async def judge(self, tool: Tool, keywords: Mapping[str, Any]) -> Verdict:
        """Give the policies' verdict. The arguments hold only data that had arrived before this began."""
        sources = frozenset(self.branch.sources)
        return await sliced(judge, self.policies, tool, keywords, self.principal, sources)

    def cost_charges(self, cost: Decimal) -> list[Charge]:
        limits = self.limits
        return [Charge(COST, cost, exactly(limits.cost), False), Charge(COST, cost, exactly(limits.session_cost), True)]

    def first_over(self, charges: Sequence[Charge]) -> Charge | None:
        """As things stand. Nothing is charged."""
        shared = {c.key: self.branch.totals.get(c.key, Decimal(0)) + self._planned.get(c.key, 0) for c in charges}
        return self._as_cap(first_over(_of_run(charges), self.totals) or first_over(_of_session(charges), shared))

    def plan(self, charges: Sequence[Charge]) -> None:
        add(self.totals, amounts_of(_of_run(charges)))
        add(self._planned, amounts_of(_of_session(charges)))

    async def charge(self, charges: Sequence[Charge]) -> Charge | None:
        """Charge all or none. Give the rule's cap that would be passed, or raise if it is a limit on cost."""
        own = amounts_of(_of_run(charges))
        if not (over := first_over(_of_run(charges), self.totals)):
            # At once, since other calls are charged while the session is written.
            add(self.totals, own)
            try:
                over = await self.branch.reserve(shared) if (shared := _of_session(charges)) else None
            except BaseException:
                add(self.totals, own, -1)
                raise
            if over:
                add(self.totals, own, -1)
        return self._as_cap(over)

    def _as_cap(self, over: Charge | None) -> Charge | None:
        if over and not over.rule:
            raise LimitPassed(self.limits, "session_cost" if over.is_per_session else "cost")
        return over

    async def receive_from(self, names: Collection[str]) -> None:
        """Call it before these tools' data is delivered."""
        if new := [name for name in watched(self.policies, names) if name not in self.branch.sources]:
            await self.branch.note_sources(new)

    def remaining(self) -> dict[str, float]:
        spent = {"cost": self.totals.get(COST, 0), "session_cost": self.branch.totals.get(COST, 0)}
        return {name: max(0.0, float(exactly(getattr(self.limits, name)) - amount)) for name, amount in spent.items()}


def watched(policies: Sequence[Policy], names: Collection[str]) -> list[str]:
    """Those that some rule's `after` looks at."""
    return [name for name in names if any(matches([name], policy._watched) for policy in policies)]


def _of_run(charges: Sequence[Charge]) -> list[Charge]:
    return [charge for charge in charges if not charge.is_per_session]


def _of_session(charges: Sequence[Charge]) -> list[Charge]:
    return [charge for charge in charges if charge.is_per_session]
