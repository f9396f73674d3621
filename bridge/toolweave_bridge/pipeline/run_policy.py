"""The policies that a run is under, and what they go by: its totals, what it has received, and what it knows."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from toolweave_bridge.charges import (
    COST,
    INPUT_TOKENS,
    NO_CAP,
    OUTPUT_TOKENS,
    Charge,
    Scope,
    Totals,
    add_amounts,
    amounts_of,
    as_decimal,
    first_over,
)
from toolweave_bridge.limits import LimitExceeded, Limits
from toolweave_bridge.policy.policy import LiveRules, RuleSet, tainting_tools
from toolweave_bridge.policy.rules import matches

if TYPE_CHECKING:
    from toolweave_bridge.policy.knowledge import BranchKnowledge, Knowledge
    from toolweave_bridge.policy.ledger import Ledger


class Branch:
    """What the pipeline keeps on a run's branch of its session. This base serves a run with no session."""

    can_pause = False

    def __init__(self) -> None:
        # The tools whose data the branch has received.
        self.tainted_by: set[str] = set()
        self._totals: Totals = {}

    @property
    def totals(self) -> Mapping[str, Decimal]:
        """What the whole session has been charged, as last seen."""
        return self._totals

    async def reserve(self, charges: Sequence[Charge]) -> Charge | None:
        """Add all of the charges, or add none and give the one that would exceed its cap."""
        if not (over := first_over(charges, self._totals)):
            add_amounts(self._totals, amounts_of(charges))
        return over

    async def refresh(self) -> None:
        """Take in what others have added to this branch."""

    def knowledge(self) -> "BranchKnowledge | None":
        """Give what is known on the branch, as last seen."""
        return None

    async def taint(self, tools: Collection[str]) -> None:
        """Record that the branch receives data from these tools."""
        self.tainted_by.update(tools)

    async def load_tools(self, names: Sequence[str]) -> None:
        """Have the branch declare these tools to the model from now on."""


class RunPolicy:
    """The policies that a run is under, with its totals against their caps and its limits on cost."""

    def __init__(
        self,
        rule_sets: Sequence[RuleSet],
        live: LiveRules,
        limits: Limits,
        branch: Branch,
        inputs: bytes,
        open_ledger: Callable[[], "Ledger | None"],
    ) -> None:
        """`rule_sets` hold for the whole attempt, and `live` holds too. `inputs` are those that the host gave."""
        self.branch, self.live = branch, live
        self.totals: Totals = {}
        # The last of `live` that `rule_sets` has taken in.
        self.adopted: RuleSet | None = None
        # Made when a rule or a trust first needs it.
        self.knowledge_so_far: Knowledge | None = None
        self._fixed, self._limits, self._inputs, self._open_ledger = rule_sets, limits, inputs, open_ledger
        self._ledger: Ledger | None = None
        self._limits_of_scripts: dict[str, Limits] = {}
        # What a dry run's writes would have added to the totals of the session and of the principal.
        self._planned: dict[Scope, Totals] = {}
        self._put_under(rule_sets)

    def adopt_live(self) -> RuleSet | None:
        """Put the run under the engine's present policy as well. Give its rules if they are new to the run."""
        rules = self.adopted = self.live.rules
        new = rules if rules and all(rules.hash != fixed.hash for fixed in self._fixed) else None
        self._put_under([new, *self._fixed] if new else self._fixed)
        return new

    def _put_under(self, rule_sets: Sequence[RuleSet]) -> None:
        self.rule_sets = rule_sets
        # Whether some rule has an `after`.
        self.tracks_taint = bool(rule_sets) and any(rules.after_patterns for rules in rule_sets)
        self._after_for_principal = [rule for rules in rule_sets for rule in rules.after_for_principal]
        self.has_trusts = bool(rule_sets) and any(rules.trusts for rules in rule_sets)

    # What the run has received and knows.

    @property
    def knowledge(self) -> "Knowledge":
        """What the run knows, with its branch as last seen."""
        if not self.knowledge_so_far:
            from toolweave_bridge.policy.knowledge import Knowledge

            self.knowledge_so_far = Knowledge(self._inputs)
        self.knowledge_so_far.branch = self.branch.knowledge() or self.knowledge_so_far.branch
        return self.knowledge_so_far

    @property
    def ledger(self) -> "Ledger | None":
        """The principal's account, if there is a principal and a lasting place for it."""
        self._ledger = self._ledger or self._open_ledger()
        return self._ledger

    async def taint(self, tools: Collection[str]) -> None:
        """Record these tools on the branch and for the principal, if a rule cares. Do so before giving their data."""
        if new := [name for name in tainting_tools(self.rule_sets, tools) if name not in self.branch.tainted_by]:
            await self.branch.taint(new)
        if not (rules := self._after_for_principal):
            return
        named = [name for name in tools if any(matches([name], rule.after or ()) for rule in rules)]
        if named and self.ledger:
            await self.ledger.note_received(named, min((rule.window for rule in rules if rule.window), default=None))

    # Charges.

    def cost_charges(self, cost: Decimal, of_scripts: Mapping[str, Limits] | None) -> list[Charge]:
        """Give the charges for a cost: against the run's limit, the session's, and those of the saved scripts above."""
        limits = self._limits
        charges = [
            Charge(COST, cost, as_decimal(limits.cost), "run"),
            Charge(COST, cost, as_decimal(limits.session_cost), "session"),
        ]
        if of_scripts:
            self._limits_of_scripts |= of_scripts
            charges += (Charge(key, cost, as_decimal(own.cost), "run") for key, own in of_scripts.items())
        return charges

    def check_tokens(self, more: int = 1) -> None:
        """Raise `LimitExceeded` unless the run's models may use so many more tokens."""
        if self.totals.get(INPUT_TOKENS, 0) + self.totals.get(OUTPUT_TOKENS, 0) + more > self._limits.tokens:
            raise LimitExceeded(self._limits, "tokens")

    async def check(self, charges: Sequence[Charge]) -> Charge | None:
        """Do as `charge` would as things stand, but charge nothing."""
        if _of("principal", charges) and self.ledger:
            await self.ledger.refresh()
        return self._first_over(charges)

    def plan(self, charges: Sequence[Charge]) -> None:
        """Count the charges of a dry run's write, and leave the session and the principal's account as they are."""
        for scope in {charge.per for charge in charges}:
            totals = self.totals if scope == "run" else self._planned.setdefault(scope, {})
            add_amounts(totals, amounts_of(_of(scope, charges)))

    async def charge(self, charges: Sequence[Charge]) -> Charge | None:
        """Charge all or none. Give the rule's cap that would be exceeded, or raise if it is a limit on cost."""
        own = amounts_of(_of("run", charges))
        if not (over := first_over(_of("run", charges), self.totals)):
            # At once, since other calls are charged while storage is written.
            add_amounts(self.totals, own)
            try:
                over = await self._reserve(_of("principal", charges), _of("session", charges))
            except BaseException:
                add_amounts(self.totals, own, -1)
                raise
            if over:
                add_amounts(self.totals, own, -1)
        return self._raise_if_cost(over)

    def remaining(self, of_scripts: Mapping[str, Limits] | None) -> dict[str, float]:
        limits = self._limits
        by_key = {COST: limits, **(of_scripts or {})}
        return {
            "cost": max(0.0, float(min(as_decimal(one.cost) - self.totals.get(key, 0) for key, one in by_key.items()))),
            "session_cost": max(0.0, float(as_decimal(limits.session_cost) - self.branch.totals.get(COST, 0))),
        }

    async def _reserve(self, of_principal: Sequence[Charge], of_session: Sequence[Charge]) -> Charge | None:
        """Charge the principal and then the session. A crash in between counts too much, and never too little."""
        if not of_principal:
            return await self.branch.reserve(of_session) if of_session else None
        ledger = self.ledger
        assert ledger
        if over := first_over(of_session, self.branch.totals) or await ledger.reserve(of_principal):
            return over
        if of_session and (over := await self.branch.reserve(of_session)):
            await ledger.reserve([charge._replace(amount=-charge.amount, cap=NO_CAP) for charge in of_principal])
        return over

    def _first_over(self, charges: Sequence[Charge]) -> Charge | None:
        for charge in charges:
            if charge.per == "principal":
                assert self.ledger
                spent = self.ledger.account.spent(charge, time.time())
            else:
                spent = (self.totals if charge.per == "run" else self.branch.totals).get(charge.key, Decimal(0))
            if spent + self._planned.get(charge.per, {}).get(charge.key, 0) + charge.amount > charge.cap:
                return self._raise_if_cost(charge)
        return None

    def _raise_if_cost(self, over: Charge | None) -> Charge | None:
        if over and not over.rule:
            limits = self._limits_of_scripts.get(over.key, self._limits)
            raise LimitExceeded(limits, "cost" if over.per == "run" else "session_cost")
        return over


def _of(scope: Scope, charges: Sequence[Charge]) -> list[Charge]:
    return [charge for charge in charges if charge.per == scope]
