"""The OpenAI Agents SDK's tools in scripts, and scripts as one of its tools. It needs the `openai-agents` extra."""

import base64
import json
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from agents import FunctionTool, ToolOriginType, ToolOutputImage, ToolOutputText

# No public name tells whether a run is inside another.
from agents.run_internal.guardrails import _input_guardrail_tool_gate
from agents.tool import get_function_tool_origin
from agents.tool_context import ToolContext

from toolweave._adapting import RUN_LOST, AdapterCall, images_of, record_user_words
from toolweave._conversations import Conversations
from toolweave._engine import Engine, engine_state, engine_view
from toolweave._framework_tools import Collector
from toolweave._openai_agents.asking import Answer, Asker, nested_run
from toolweave._openai_agents.halting import haltable
from toolweave._openai_agents.tools import for_scripts, waive_approvals, with_approval_functions
from toolweave._results import RunResult
from toolweave._storage.locations import StrPath
from toolweave_bridge.decisions import PendingCall
from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.tool import Tool

__all__ = ["from_openai_agents", "to_openai_agents"]

_Context = ToolContext[Any]


def from_openai_agents(tools: Iterable[FunctionTool], *, read_only: Collection[str] = ()) -> list[Tool]:
    """Give tools for an `Engine`. Each keeps its context, guardrails, timeout and need for approval."""
    if isinstance(read_only, str):
        raise UsageError("`read_only` takes a list of names")
    given = list(tools)
    for tool in given:
        if not isinstance(tool, FunctionTool):
            raise UsageError(f"A script can call only a FunctionTool, and not a {type(tool).__name__}")
        # The SDK gives a server's errors as results, which would pass for writes that succeeded.
        if (origin := get_function_tool_origin(tool)) and origin.type is ToolOriginType.MCP:
            raise UsageError(f"{tool.name} is an MCP server's tool. Give that server to Engine(mcp=...)")
    if unknown := set(read_only) - {tool.qualified_name for tool in given}:
        raise UsageError(f"`read_only` names {min(unknown)!r}, which is none of these tools")
    return [for_scripts(tool, read_only=tool.qualified_name in read_only) for tool in given]


async def to_openai_agents(
    engine: Engine,
    *,
    sessions: StrPath | None = None,
    principal: Callable[[_Context], Mapping[str, Any] | None] | None = None,
    conversation: Callable[[_Context], str | None] | None = None,
    user_words: Callable[[_Context], Iterable[str]] | None = None,
) -> list[FunctionTool]:
    """Give `codemode` and the engine's direct tools, for an agent.

    Each name that `conversation` gives has its own session. With none, each run of the agent has.
    """
    for option, function in {"principal": principal, "conversation": conversation, "user_words": user_words}.items():
        if not (function is None or callable(function)):
            raise UsageError(f"`{option}` takes a function of the SDK's ToolContext")
    if not conversation:
        _check_rules_need_no_name(engine)
    script, *direct = await engine.definitions()
    script["description"] += "\n\n" + await engine.instructions()
    adapter = _Adapter(engine, Conversations(engine, sessions), principal, conversation, user_words or _user_texts)
    return [adapter.tool_for(definition) for definition in (script, *direct)]


class _Adapter:
    """Passes an agent's calls to the engine, and their pauses back to the agent."""

    def __init__(
        self,
        engine: Engine,
        conversations: Conversations,
        principal: Callable[[_Context], Mapping[str, Any] | None] | None,
        conversation: Callable[[_Context], str | None] | None,
        user_words: Callable[[_Context], Iterable[str]],
    ) -> None:
        self._engine, self._conversations = engine, conversations
        self._principal, self._conversation, self._user_words = principal, conversation, user_words
        self._conditional = with_approval_functions(list(engine_state(engine).toolbox_for(None).catalog.all))
        self._collector = Collector()
        self._custom_data = weakref.WeakKeyDictionary[_Context, dict[str, Any] | None]()
        # By the identity of a run's `usage`, which is the only object that all of its calls share and no other run.
        self._run_names: dict[int, str] = {}

    def tool_for(self, definition: Mapping[str, Any]) -> FunctionTool:
        asker = Asker(definition["name"])

        async def invoke(ctx: ToolContext[Any], arguments: str) -> Any:
            return await self._invoke(definition["name"], asker, ctx, arguments)

        # As a copy of the asking agent's tool, it leads the SDK to that agent when a `RunState` is loaded.
        return replace(
            asker.tool,
            description=definition["description"],
            params_json_schema=definition["input_schema"],
            # A strict schema has no optional members and no free objects, and the pipeline validates in any case.
            strict_json_schema=False,
            on_invoke_tool=invoke,
            custom_data_extractor=lambda data: self._custom_data.pop(data.tool_context, None),
        )

    async def _invoke(self, name: str, asker: Asker, ctx: _Context, text: str) -> Any:
        """Take a model's call as far as it can go. Give None if it waits for a person, as the SDK expects."""
        try:
            arguments = json.loads(text or "{}")
        except ValueError as error:
            return f"The arguments for {name} are not valid JSON: {error}"
        answer = None
        if nested_run(ctx):
            if not (answer := await asker.answer(ctx)):
                return None
            conversation, call_id = answer.question.conversation, answer.question.call_id
            self._name_of_run(ctx, conversation)
        else:
            # Some providers repeat their ids, and the engine takes a repeated id for a retry.
            conversation, call_id = self._conversation_of(ctx), f"{ctx.tool_call_id} {os.urandom(16).hex()}"
        model_call = await self._adapter_call(ctx, conversation, call_id)
        if answer and await model_call.pause_count() is None:
            return RUN_LOST
        try:
            with self._collector.collect(model_call) as outputs:
                result = await _advance(model_call, name, arguments, answer)
        except _Paused as pause:
            await asker.ask(ctx, conversation, call_id, pause.calls)
            return None
        self._custom_data[ctx] = outputs.for_application(result)
        return _output_of(result)

    async def _adapter_call(self, ctx: _Context, conversation: str, call_id: str) -> AdapterCall:
        owner = self._principal(ctx) if self._principal else None
        session = await self._conversations.open(owner, self._conversations.id_of(owner, conversation))
        engine = self._engine
        await record_user_words(engine, session, partial(self._user_words, ctx))
        if self._conditional:
            engine = engine_view(engine, approver=partial(waive_approvals, self._conditional, ctx))
        return AdapterCall(engine, session, call_id, ctx)

    def _conversation_of(self, ctx: _Context) -> str:
        name = self._conversation(ctx) if self._conversation else None
        if name is not None:
            return str(name)
        _check_rules_need_no_name(self._engine)
        return self._name_of_run(ctx, os.urandom(16).hex())

    def _name_of_run(self, ctx: _Context, default: str) -> str:
        """Give the conversation that this run of the agent is, for as long as it lasts. The first name holds."""
        if (key := id(ctx.usage)) not in self._run_names:
            self._run_names[key] = default
            weakref.finalize(ctx.usage, self._run_names.pop, key)
        return self._run_names[key]


def _user_texts(ctx: _Context) -> Iterator[str]:
    """Give the text of the user's messages in the input of the agent's run, unless another agent wrote that."""
    if (gate := _input_guardrail_tool_gate.get()) and (gate.awaited_parent or gate.enclosing):
        return
    for item in cast(list[Any], ctx.turn_input):
        if isinstance(item, Mapping) and item.get("role") == "user":
            if isinstance(content := item.get("content"), str):
                yield content
            else:
                yield from (part["text"] for part in content or () if part.get("type") == "input_text")


def _check_rules_need_no_name(engine: Engine) -> None:
    """Raise `UsageError` if a rule goes by a session's past, which a conversation with no name can lose.

    The SDK keeps nothing that tells which run a `RunState` continues, unless it was one of our pauses that ended it.
    """
    policy = engine_state(engine).rules
    if rule := next((one for one in (policy.rules if policy else ()) if one.after or one.per == "session"), None):
        raise UsageError(f"The policy's {rule.label!r} goes by earlier scripts, so `conversation` must give a name")


class _Paused(Exception):
    """A run waits for the approval of these calls."""

    def __init__(self, calls: list[PendingCall]) -> None:
        self.calls = calls


async def _advance(model_call: AdapterCall, name: str, arguments: Any, answer: Answer | None) -> RunResult:
    """Start a run or go on with it. Raise `_Paused`, or the error with which one of its tools ends the agent's run."""
    async with haltable() as halt:
        result = await model_call.run(name, arguments)
        if answer:
            result = await _decide(model_call, result, answer)
    if halt.error:
        with suppress(UsageError):
            await model_call.cancel()
        raise halt.error
    if waiting := model_call.to_approve(result):
        raise _Paused(waiting)
    return result


async def _decide(model_call: AdapterCall, result: RunResult, answer: Answer) -> RunResult:
    """Resume a run with the answers for those of its waiting calls that were shown. An old answer has none."""
    shown = [call.id for call in model_call.to_approve(result) if call.id in answer.outputs]
    return await model_call.decide(result, {one: answer.decision_on(one) for one in shown}) if shown else result


def _output_of(result: RunResult) -> str | list[ToolOutputText | ToolOutputImage]:
    urls = [f"data:{kind};base64,{base64.b64encode(data).decode()}" for data, kind in images_of(result)]
    return (
        [ToolOutputText(text=result.text), *(ToolOutputImage(image_url=url) for url in urls)] if urls else result.text
    )
