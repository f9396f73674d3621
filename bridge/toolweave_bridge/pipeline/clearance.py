"""One call's way past the policy: its verdict, its approval and its charges."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NoReturn

from toolweave_bridge.pipeline.decisions import Decision, PendingCall, as_time, denial
from toolweave_bridge.pipeline.ledger import Unfinished
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.pipeline.stages import Held, Refusal
from toolweave_bridge.policy.charges import COST, INPUT_TOKENS, NO_CAP, OUTPUT_TOKENS, Charge, amounts_of, exactly
from toolweave_bridge.policy.judging import Verdict
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.secrecy import masked
from toolweave_bridge.tools.tool import Tool

if TYPE_CHECKING:
    from toolweave_bridge.pipeline.scope import Scope


class Clearance:
    __slots__ = ("_caps", "_cost", "_earlier", "_guard", "_record", "_scope", "_tool", "_verdict")

    def __init__(
        self,
        scope: "Scope",
        record: CallRecord,
        tool: Tool,
        keywords: Mapping[str, Any],
        verdict: Verdict | None,
        earlier: Unfinished | None,
    ) -> None:
        """Raise `Refusal` if the call is denied."""
        self._scope, self._guard, self._record, self._tool = scope, scope.pipeline.guard, record, tool
        self._earlier, self._verdict = earlier, verdict
        self._caps: Sequence[Charge] = ()
        self._cost = tool._estimate(keywords) if tool._estimate else exactly(tool.cost) if tool.cost else None
        if verdict:
            record.verdict, record.rule = verdict.action, verdict.rule
            if verdict.action == "deny":
                self._deny(verdict.reason)
            # A call that runs again was counted the first time.
            self._caps = () if earlier and earlier.is_counted else verdict.charges
        if earlier and earlier.decision and earlier.decision.action == "deny":
            raise Refusal("denied", denial(tool.name, earlier.decision))
        if earlier:
            self._check_in_time(earlier.expires)

    @property
    def needs_approval(self) -> bool:
        is_asked = self._verdict is not None and self._verdict.action == "ask"
        return is_asked and not (self._earlier and self._earlier.is_approved)

    def check_caps(self) -> None:
        """So that nobody is asked about a call that could not run."""
        if charges := self._charges:
            self._deny_if_over(self._guard.first_over(charges))

    def count_as_planned(self) -> None:
        self._guard.plan(self._charges)

    async def count_as_reused(self) -> None:
        """The session has counted it before, and this run has not."""
        await self._charge([charge for charge in self._caps if not charge.is_per_session])

    async def charge(self) -> None:
        await self._charge(self._charges)

    @property
    def has_charges(self) -> bool:
        return self._cost is not None or bool(self._caps)

    @property
    def _charges(self) -> Sequence[Charge]:
        return self._caps if self._cost is None else [*self._caps, *self._guard.cost_charges(self._cost)]

    async def settle(self, result: Mapping[str, Any]) -> None:
        """Put what a model operation used in place of what was reserved. It is spent, so no cap refuses it."""
        assert self._cost is not None
        if not (usage := result.get("usage")):
            return
        tokens = {INPUT_TOKENS: usage["totalTokens"] - usage["output"], OUTPUT_TOKENS: usage["output"]}
        charges = [Charge(key, Decimal(count), NO_CAP, False) for key, count in tokens.items()]
        if rest := exactly(usage["cost"]["total"]) - self._cost:
            charges += Charge(COST, rest, NO_CAP, False), Charge(COST, rest, NO_CAP, True)
        await self._charge(charges)

    async def obtain_approval(self, arguments: dict[str, Any], secret_names: Collection[str]) -> None:
        assert self._verdict
        record, guard, ledger, seconds = self._record, self._guard, self._scope.pipeline.ledger, self._verdict.expires
        expires = (
            (self._earlier and self._earlier.expires) or (seconds and round((time.time() + seconds) * 1000)) or None
        )
        if ledger:
            ledger.held(record, "approval", None, expires)
        decision = await self._ask(arguments, secret_names, expires) if guard.desk else None
        self._check_in_time(expires)
        if not decision:
            if guard.branch.can_pause and not self._scope.depth:
                raise Held
            raise Refusal("denied", f"{record.tool} needs approval{self._by_rule}, and nobody gave it")
        if ledger:
            ledger.decided(record.id, decision)
        if decision.action == "deny":
            raise Refusal("denied", denial(record.tool, decision))

    async def _ask(
        self, arguments: dict[str, Any], secret_names: Collection[str], expires: int | None
    ) -> Decision | None:
        assert self._guard.desk
        record = self._record
        async with self._scope.checking:
            # A copy, so that the approver cannot change what runs.
            shown = await sliced(masked, arguments, secret_names)
        call = PendingCall(
            id=record.id,
            tool=record.tool,
            arguments=shown,
            reason="approval",
            rule=record.rule,
            expires_at=as_time(expires),
        )
        try:
            async with asyncio.timeout(expires and expires / 1000 - time.time()):
                with self._scope.pipeline.waits.for_person(record.id):
                    return await self._guard.desk.decide(call)
        except TimeoutError:
            self._expire()

    async def _charge(self, charges: Sequence[Charge]) -> None:
        if charges:
            self._deny_if_over(await self._guard.charge(charges))
            if ledger := self._scope.pipeline.ledger:
                ledger.charged(self._record, amounts_of(charge for charge in charges if not charge.is_per_session))

    def _check_in_time(self, expires: int | None) -> None:
        if expires and time.time() * 1000 >= expires:
            self._expire()

    def _expire(self) -> NoReturn:
        raise Refusal("denied", f"{self._record.tool} was denied: its request for approval expired")

    def _deny_if_over(self, over: Charge | None) -> None:
        if over:
            self._record.verdict, self._record.rule = "deny", over.rule
            self._deny(f"it limits {over.wording}")

    def _deny(self, reason: str | None) -> NoReturn:
        raise Refusal("denied", f"{self._record.tool} was denied{self._by_rule}{f': {reason}' if reason else ''}")

    @property
    def _by_rule(self) -> str:
        return f" by the policy ({self._record.rule})" if self._record.rule else " by the policy"
