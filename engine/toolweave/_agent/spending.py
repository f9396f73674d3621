"""What one run of the agent spends on models and tools, and its limits on that."""

from decimal import Decimal
from typing import Protocol

from toolweave._agent.hooks import StopAgent
from toolweave._agent.requests import Bill, ChatRequest
from toolweave._sessions.entries import CHARGE_TYPE, custom
from toolweave._sessions.state import SessionState
from toolweave_bridge.charges import COST, as_decimal
from toolweave_bridge.limits import Limits


class Spending(Protocol):
    """Pays for requests to a chat model. Each has a `reserve` before it, and a `charge` after it however it ended."""

    def check(self) -> None:
        """Raise `StopAgent` if a limit has been met."""

    async def reserve(self, request: ChatRequest) -> None:
        """Get ready to pay for a request."""

    async def charge(self, bill: Bill) -> None:
        """Pay for a request."""


class AgentSpending:
    """The `Spending` of one run of an agent, with its totals. Its requests are charged to its session too."""

    def __init__(self, session: SessionState, limits: Limits, max_cost: float, max_tokens: int | None) -> None:
        self._session, self._limits = session, limits
        self._max_cost, self._max_tokens = max_cost, max_tokens
        self.input_tokens = self.output_tokens = 0
        self.cost = Decimal(0)
        # The parts of those totals that count against the limits.
        self._limited_tokens, self._limited_cost = 0, Decimal(0)

    def check(self) -> None:
        if limit := self.limit_met():
            raise StopAgent("limited", limit)

    async def reserve(self, request: ChatRequest) -> None:
        """Reserve nothing, since an agent's limits count only what it has spent."""

    async def charge(self, bill: Bill) -> None:
        self.count(bill.tokens.input, bill.tokens.output, bill.cost)
        if bill.cost:
            await self._session.add(lambda _: custom(CHARGE_TYPE, {"runId": None, "amounts": {COST: bill.cost}}))

    def count(self, input_tokens: int, output_tokens: int, cost: Decimal) -> None:
        """Add to this run's totals, and not to the session's."""
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self.cost += cost
        self._limited_tokens += input_tokens + output_tokens
        self._limited_cost += cost

    def restart_limits(self) -> None:
        """Keep what has been counted so far in the totals, but do not hold it against the limits."""
        self._limited_tokens, self._limited_cost = 0, Decimal(0)

    def limit_met(self, more: Decimal = Decimal(0)) -> str | None:
        """Say which limit is met once `more` is spent, if any. Under a cost limit of zero, a free model runs."""
        spent = self._limited_cost + more
        if spent and spent >= as_decimal(self._max_cost):
            return f"The agent reached its limit of {self._max_cost:g} USD"
        if self._max_tokens and self._limited_tokens >= self._max_tokens:
            return f"The agent reached its limit of {self._max_tokens:,} tokens"
        session_spent, session_most = self._session.tree.totals.get(COST, 0) + more, self._limits.session_cost
        if session_spent and session_spent >= as_decimal(session_most):
            return f"The session reached its `session_cost` limit of {session_most:g} USD"
        return None

    def limits_for_call(self, output_tokens: int, earlier: Limits | None) -> Limits:
        """Give the limits under which a call spends no more than is left. None is above its `earlier` one."""
        limits = earlier or self._limits
        cost = min(limits.cost, max(0.0, float(as_decimal(self._max_cost) - self._limited_cost)))
        tokens = limits.tokens
        if self._max_tokens:
            tokens = min(tokens, max(0, self._max_tokens - self._limited_tokens))
        output_tokens = limits.output_tokens if earlier else min(limits.output_tokens, output_tokens)
        return Limits(cost=cost, tokens=tokens, output_tokens=output_tokens)
