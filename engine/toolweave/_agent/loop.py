"""One run of the agent: the order of input, requests, calls and hooks."""

import warnings
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from toolweave._agent.chat import ChatClient
from toolweave._agent.compaction import Compaction, context_tokens
from toolweave._agent.hooks import AgentHooks, StopAgent, Turn, call_hook
from toolweave._agent.local_servers import OLLAMA, is_local
from toolweave._agent.messages import calls_of, has_failed, message_text, pair_results
from toolweave._agent.requests import ChatPrompt, ChatRequest
from toolweave._agent.routing import ModelSelector, Reason
from toolweave._agent.spending import Spending
from toolweave._agent.transcript import Transcript
from toolweave._sessions.projection import Message, current_prompt
from toolweave._sessions.session import session_state
from toolweave_bridge.errors import ToolError

CONTINUATION_TYPE = "toolweave-continuation"


class Calls(Protocol):
    """Makes a model's calls: as runs of their own for an agent, and inside its caller's run for a subagent."""

    async def describe(self) -> tuple[list[dict[str, Any]], str | None]:
        """Give the tools to declare, and the system prompt's section on them."""

    async def go_on(self) -> None:
        """Deal with the calls that were left open when the loop last ended."""

    async def make_open(self, output_tokens: int) -> None:
        """Make the latest reply's calls, and add their results, each in at most so many tokens."""


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """What a loop is given beside its transcript, its calls and its spending."""

    selector: ModelSelector
    hooks: AgentHooks
    max_turns: int
    # Of the system prompt, by name.
    sections: dict[str, str | None]
    # Gives a block in which a request's calls are made.
    during_calls: Callable[[ChatRequest], AbstractAsyncContextManager[None]] = lambda _: nullcontext()


class AgentLoop:
    """One run of the agent: it asks the model and makes its calls, until no reply is due."""

    def __init__(self, settings: LoopSettings, transcript: Transcript, calls: Calls, spending: Spending) -> None:
        self.turns = 0
        self.text = ""
        self._settings = settings
        self._transcript = transcript
        self._session = transcript.session
        self._calls = calls
        self._spending = spending
        self._continuations = 0

    async def run(self) -> None:
        """Finish the calls that an earlier run left open, and then take turns. Raise `StopAgent` to end early."""
        await self._calls.go_on()
        while await self._is_reply_due():
            await self._take_turn()
            await self._run_continuation_hook("turn_end")

    async def _compact(self, keep_tokens: int) -> bool:
        """Summarise the older messages. Give False if nothing is old enough."""
        compaction = Compaction(self._transcript, self._spending, keep_tokens)
        if not compaction.frees_room:
            return False
        await compaction.run(await self._settings.selector.pick(self._transcript, "direct"))
        return True

    async def _is_reply_due(self) -> bool:
        """Tell whether to make another request, and if so deliver the queued input for it.

        Input is delivered only if a request can follow, so that at a limit it stays queued.
        """
        if self.turns and not self._is_anything_due():
            await self._run_continuation_hook("before_settle")
        if not self._is_anything_due():
            return False
        self._check_limits()
        if not (await self._transcript.deliver("steer") or self._unanswered_role()):
            await self._transcript.deliver("follow_up", 1)
        return True

    def _is_anything_due(self) -> bool:
        return bool(self._unanswered_role() or self._transcript.queued("steer") or self._transcript.queued("follow_up"))

    def _unanswered_role(self) -> str | None:
        """Give the role of the last message, if it calls for a reply."""
        messages = pair_results(self._context())
        return messages[-1]["role"] if messages and messages[-1]["role"] != "assistant" else None

    async def _take_turn(self) -> None:
        """Get one reply from the model, and make its calls."""
        await self._settings.selector.record_selection(self._transcript)
        request, reply = await self._request("user" if self._unanswered_role() == "user" else "continuation")
        # The window is then smaller than was thought, so what is kept is measured against what did not fit.
        if request.has_overflowed and await self._compact(context_tokens(self._transcript) // 4):
            self._check_limits()
            request, reply = await self._request("retry")
        if has_failed(reply):
            raise StopAgent("failed", reply["errorMessage"])
        self.text = message_text(reply)
        if calls_of(reply):
            async with self._settings.during_calls(request):
                # A result that is too new to be summarised must fit in what compaction keeps.
                await self._calls.make_open(request.chat.keep_tokens)
        elif reply["stopReason"] == "length":
            raise StopAgent("limited", f"The reply of {request.chat.name} was cut off at its output limit")

    async def _request(self, reason: Reason) -> tuple[ChatRequest, Message]:
        """Bring the system prompt up to date, compact if need be, send a request, and add its reply."""
        transcript = self._transcript
        tools, on_scripts = await self._calls.describe()
        sections = self._settings.sections | {"scripts": on_scripts}
        # The sections of another program, such as Pi, describe tools that are not here.
        stale = dict.fromkeys((current_prompt(self._context()) or {}).get("sections", ()))
        await self._session.set_prompt(sections=stale | sections, tools=tools)
        chat = await self._settings.selector.pick(transcript, reason)
        if context_tokens(transcript) > chat.window - chat.reserve_tokens and await self._compact(chat.keep_tokens):
            self._spending.check()
            await transcript.deliver("steer")
        _warn_of_silent_cuts(chat, transcript)
        turn = self._turn_for_hook()
        if self._settings.hooks.context:
            await call_hook(self._settings.hooks, "context", turn)
        request = ChatRequest(chat, ChatPrompt(_system_text(turn.messages), turn.messages, tools))
        await self._spending.reserve(request)
        self.turns += 1
        transcript.emit("request", turn=self.turns, model=chat.name)
        try:
            await request.send(lambda kind, text: transcript.emit(kind, text=text))
        finally:
            bill = request.bill()
            await self._spending.charge(bill)
            reply = request.message(bill.as_usage())
            await transcript.add(reply)
        return request, reply

    async def _run_continuation_hook(self, hook: str) -> None:
        """Call a hook, and add the text that it gives to the context.

        One request then follows: the one that was due anyway, or else a new one.
        """
        hooks = self._settings.hooks
        if not getattr(hooks, hook):
            return
        text = await call_hook(hooks, hook, self._turn_for_hook())
        if text is None:
            return
        if not (isinstance(text, str) and text.strip()):
            raise ToolError(f"The {hook} hook must give text or None, not {text!r}")
        entry = {"type": "custom_message", "customType": CONTINUATION_TYPE, "content": text, "display": True}
        await session_state(self._session).add(lambda _: entry)
        self._continuations += 1
        self._transcript.emit("continuation", hook=hook, text=text)

    def _check_limits(self) -> None:
        if self.turns >= self._settings.max_turns:
            raise StopAgent("limited", f"The agent reached its limit of {self._settings.max_turns} turns")
        self._spending.check()

    def _context(self) -> list[Message]:
        return [message for _, message in self._transcript.context()]

    def _turn_for_hook(self) -> Turn:
        messages = self._transcript.copy_of_messages()
        return Turn(messages=messages, session=self._session, number=self.turns, continuations=self._continuations)


def _warn_of_silent_cuts(chat: ChatClient, transcript: Transcript) -> None:
    """Warn if compaction left too little room in Ollama, which cuts a prompt where other servers refuse it."""
    is_ollama = chat.model.system == OLLAMA and is_local(chat.model)
    if is_ollama and context_tokens(transcript) > chat.window - chat.reserve_tokens:
        warnings.warn(
            f"The prompt leaves little or no room in the {chat.window:,} tokens of {chat.name}, and Ollama drops what "
            "does not fit. Start it with a larger OLLAMA_CONTEXT_LENGTH",
            stacklevel=1,
        )


def _system_text(messages: list[Message]) -> str:
    prompt = current_prompt(messages) or {}
    return "\n\n".join(filter(None, [prompt.get("content"), *prompt.get("sections", {}).values()]))
