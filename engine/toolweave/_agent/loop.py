"""One run of the agent: the order of input, requests, calls and hooks."""

from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from toolweave._agent.calling import Caller, open_calls
from toolweave._agent.compaction import Compaction, context_tokens
from toolweave._agent.hooks import AgentHooks, Status, Turn, call_hook
from toolweave._agent.messages import calls_of, has_failed, paired, words_of
from toolweave._agent.record import Record
from toolweave._agent.requests import Prompt, Request
from toolweave._agent.routing import Reason, Selection
from toolweave._agent.warming import kept_warm
from toolweave._engine import Engine, engine_state
from toolweave._results import RunResult
from toolweave._sessions.projection import Message, current_prompt
from toolweave._sessions.session import access_of, session_state
from toolweave._storage.interface import ClaimedJournal
from toolweave_bridge.charges import exactly
from toolweave_bridge.errors import ToolError
from toolweave_bridge.limits import Limits

_CONTINUATION_TYPE = "toolweave-continuation"


class Stop(Exception):
    """The run ends here, and no hook or queued message can prolong it."""

    def __init__(self, status: Status, error: str | None = None, paused: RunResult | None = None) -> None:
        self.status, self.error, self.paused = status, error, paused


@dataclass(frozen=True, kw_only=True)
class Settings:
    engine: Engine
    selection: Selection
    hooks: AgentHooks
    max_turns: int
    max_cost: float
    warm_cache: bool
    deps: Any


class Loop:
    def __init__(
        self, settings: Settings, record: Record, sections: dict[str, str | None], claim: ClaimedJournal
    ) -> None:
        self._claim = claim
        self.turns, self.text = 0, ""
        self._settings, self._record, self._sections = settings, record, sections
        self._engine, self._session = settings.engine, record.session
        self._caller = Caller(settings.engine, record, settings.deps)
        self._limits = engine_state(settings.engine).limits_for(access_of(record.session))
        self._continuations = 0

    async def take(self, prompt: str) -> None:
        """A new prompt may be meant to stop what was cut off, so nothing more of that executes."""
        await self.close_calls()
        await self._record.deliver("steer")
        await self._record.add({"role": "user", "content": prompt})

    async def run(self) -> None:
        if await self._caller.is_tracked():
            await self._make_calls(self._limits.output_tokens)
        await self.close_calls()
        while await self._is_reply_due():
            await self._take_turn()
            await self._offer_continuation("turn_end")

    async def close_calls(self) -> None:
        await self._caller.close_all()

    async def _compact(self, keep_tokens: int) -> bool:
        """Give False if nothing is old enough."""
        if not (compaction := Compaction(self._record, keep_tokens)).frees_room:
            return False
        await compaction.carry_out(await self._settings.selection.pick(self._record, "direct"), self._check_cost)
        return True

    async def _is_reply_due(self) -> bool:
        """Input is delivered only if a request can follow, so that at a limit it stays queued."""
        if self.turns and not self._is_anything_due():
            await self._offer_continuation("before_settle")
        if not self._is_anything_due():
            return False
        self._check_limits()
        if not (await self._record.deliver("steer") or self._last_role()):
            await self._record.deliver("follow_up", 1)
        return True

    def _is_anything_due(self) -> bool:
        return bool(self._last_role() or self._record.waiting("steer") or self._record.waiting("follow_up"))

    def _last_role(self) -> str | None:
        """That of the last message, if it calls for a reply."""
        messages = paired(self._context())
        return messages[-1]["role"] if messages and messages[-1]["role"] != "assistant" else None

    async def _take_turn(self) -> None:
        await self._settings.selection.announce(self._record)
        request, reply = await self._request("user" if self._last_role() == "user" else "continuation")
        # The window is then smaller than was thought, so what is kept is measured against what did not fit.
        if request.has_overflowed and await self._compact(context_tokens(self._record) // 4):
            self._check_limits()
            request, reply = await self._request("retry")
        if has_failed(reply):
            raise Stop("failed", reply["errorMessage"])
        self.text = words_of(reply)
        if calls_of(reply):
            async with self._warming(request):
                # A result that is too new to be summarised must fit in what compaction keeps.
                await self._make_calls(min(self._limits.output_tokens, request.chat.keep_tokens))
        elif reply["stopReason"] == "length":
            raise Stop("limited", f"The reply of {request.chat.name} was cut off at its output limit")

    async def _request(self, reason: Reason) -> tuple[Request, Message]:
        record, tools = self._record, await self._engine.definitions(self._session)
        sections = self._sections | {"scripts": await self._engine.instructions(self._session)}
        # Those of another program, such as Pi, describe tools that are not here.
        stale = dict.fromkeys((current_prompt(self._context()) or {}).get("sections", ()))
        await self._session.set_prompt(sections=stale | sections, tools=tools)
        chat = await self._settings.selection.pick(record, reason)
        if context_tokens(record) > chat.window - chat.reserve_tokens and await self._compact(chat.keep_tokens):
            self._check_cost()
            await record.deliver("steer")
        turn = self._turn()
        if self._settings.hooks.context:
            await call_hook(self._settings.hooks, "context", turn)
        request = Request(chat, Prompt(_system_text(turn.messages), turn.messages, tools))
        self.turns += 1
        record.emit("request", turn=self.turns, model=chat.name)
        try:
            await request.send(lambda kind, text: record.emit(kind, text=text))
        finally:
            reply = request.message(await record.charge(*chat.bill(request.response.usage)))
            await record.add(reply)
        return request, reply

    async def _make_calls(self, output_tokens: int) -> None:
        for call in open_calls(self._record):
            self._claim.check_claim()
            left = max(0.0, float(exactly(self._settings.max_cost) - self._record.cost))
            limits = Limits(cost=min(self._limits.cost, left), output_tokens=output_tokens)
            if paused := await self._caller.make(call, limits):
                raise Stop("paused", paused=paused)

    def _warming(self, request: Request) -> AbstractAsyncContextManager[None]:
        if not self._settings.warm_cache:
            return nullcontext()
        return kept_warm(request, self._record, lambda cost: not self._over_cost(cost))

    async def _offer_continuation(self, hook: str) -> None:
        """The text goes into the context, so one request follows: the one that was due anyway, or else a new one."""
        hooks = self._settings.hooks
        if not getattr(hooks, hook) or (text := await call_hook(hooks, hook, self._turn())) is None:
            return
        if not (isinstance(text, str) and text.strip()):
            raise ToolError(f"The {hook} hook must give text or None, not {text!r}")
        entry = {"type": "custom_message", "customType": _CONTINUATION_TYPE, "content": text, "display": True}
        await session_state(self._session).add(lambda _: entry)
        self._continuations += 1
        self._record.emit("continuation", hook=hook, text=text)

    def _check_limits(self) -> None:
        if self.turns >= self._settings.max_turns:
            raise Stop("limited", f"The agent reached its limit of {self._settings.max_turns} turns")
        self._check_cost()

    def _check_cost(self) -> None:
        if limit := self._over_cost(Decimal(0)):
            raise Stop("limited", limit)

    def _over_cost(self, more: Decimal) -> str | None:
        """With a limit of nothing, a free model still runs."""
        record, most, session_most = self._record, self._settings.max_cost, self._limits.session_cost
        if (spent := record.cost + more) and spent >= exactly(most):
            return f"The agent reached its limit of {most:g} USD"
        if (spent := record.session_cost + more) and spent >= exactly(session_most):
            return f"The session reached its `session_cost` limit of {session_most:g} USD"
        return None

    def _context(self) -> list[Message]:
        return [message for _, message in self._record.shown()]

    def _turn(self) -> Turn:
        return Turn(
            messages=self._context(), session=self._session, number=self.turns, continuations=self._continuations
        )


def _system_text(messages: list[Message]) -> str:
    prompt = current_prompt(messages) or {}
    return "\n\n".join(filter(None, [prompt.get("content"), *prompt.get("sections", {}).values()]))
