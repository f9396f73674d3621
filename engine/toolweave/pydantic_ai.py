"""A pydantic-ai toolset whose tools are called from scripts. It needs the `pydantic-ai` extra."""

import asyncio
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

from pydantic_ai import (
    ApprovalRequired,
    ModelRequest,
    ModelResponse,
    RunContext,
    TextContent,
    ToolDefinition,
    ToolReturn,
    ToolReturnPart,
    UserPromptPart,
)

# No public name tells whether a run is inside another.
from pydantic_ai._run_context import get_current_run_context
from pydantic_ai.tool_manager import ToolManager
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema, to_jsonable_python

from toolweave._adapting import RUN_LOST, AdapterCall, record_user_words
from toolweave._conversations import Conversations
from toolweave._engine import Engine, engine_state, engine_view
from toolweave._framework_tools import Collector, SideOutputs
from toolweave._pydantic_ai.names import possible_names
from toolweave._pydantic_ai.tools import StepTools, tool_return_of
from toolweave._pydantic_ai.turns import Turns
from toolweave._sessions.session import Session
from toolweave._storage.locations import StrPath
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import UsageError

__all__ = ["CodeMode"]

# The pipeline validates, and its errors tell the model more.
_UNCHECKED = SchemaValidator(core_schema.any_schema())


class _SharedState:
    """What the copies of a `CodeMode` share, since pydantic-ai copies a toolset for each run and step."""

    def __init__(self) -> None:
        self.conversations: Conversations | None = None
        self.users = 0
        self.lock = asyncio.Lock()
        self.exit_stack = AsyncExitStack()
        self.collector = Collector()
        # The names in `read_only` that have matched a tool or had their warning.
        self.checked_names: set[str] = set()


@dataclass(kw_only=True)
class _ScriptTool(ToolsetTool[Any]):
    """`codemode` or a direct tool, with the view of the engine that has this step's wrapped tools."""

    view: Engine
    turns: Turns


@dataclass
class CodeMode(WrapperToolset[Any]):
    """Offers `codemode` in place of the wrapped toolset's tools. Those that need approval or run elsewhere stay."""

    _: KW_ONLY
    engine: Engine = field(default_factory=Engine)
    read_only: Collection[str] = ()
    sessions: StrPath | None = None
    principal: Callable[[RunContext[Any]], Mapping[str, Any] | None] | None = None
    user_words: Callable[[RunContext[Any]], Iterable[str]] | None = None
    # Whether another agent's run began this one, and so wrote its prompt.
    _is_delegate: bool = field(default=False, repr=False)
    _shared: _SharedState = field(default_factory=_SharedState, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.read_only, str):
            raise UsageError("`read_only` takes a list of names")
        engine_state(self.engine).registry.expect_more_tools()
        self._shared.conversations = self._shared.conversations or Conversations(self.engine, self.sessions)

    async def __aenter__(self) -> Self:
        async with self._shared.lock, AsyncExitStack() as opening:
            if not engine_state(self.engine).is_open:
                await opening.enter_async_context(self.engine)
            await super().__aenter__()
            self._shared.users += 1
            if self._shared.users == 1:
                self._shared.exit_stack = opening.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> bool | None:
        try:
            return await super().__aexit__(*exception)
        finally:
            async with self._shared.lock:
                self._shared.users -= 1
                if not self._shared.users:
                    await self._shared.exit_stack.aclose()

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        toolset, outer = await super().for_run(ctx), get_current_run_context()
        is_delegate = outer is not None and outer.run_id != ctx.run_id
        return replace(cast(CodeMode, toolset), _is_delegate=True) if is_delegate else toolset

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        wrapped = await self.wrapped.get_tools(ctx)
        await self._check_read_only(ctx, wrapped)
        definitions = [tool.tool_def for tool in wrapped.values()]
        # The agent prepares only the tools that it sees. One that it would hide must not be left to scripts.
        if ctx.root_capability:
            definitions = await ctx.root_capability.prepare_tools(ctx, definitions)
        kept = {one.name: wrapped[one.name] for one in definitions if one.kind != "function"}
        inner = {one.name: replace(wrapped[one.name], tool_def=one) for one in definitions if one.name not in kept}
        manager = ToolManager(toolset=self.wrapped, root_capability=ctx.root_capability, ctx=ctx, tools=inner)
        step = StepTools(ctx, manager)
        tools = [step.for_scripts(tool, read_only=name in self.read_only) for name, tool in inner.items()]
        view = engine_view(self.engine, tools=tools)
        session = await self._session(ctx)
        if self.user_words or not self._is_delegate:
            await record_user_words(view, session, partial(self.user_words or _user_texts, ctx))
        await _end_denied_runs(ctx, view, session, self._shared.collector)
        script, *direct = await view.definitions(session)
        script["description"] += "\n\n" + await view.instructions(session)
        for one in (script, *direct):
            definition = ToolDefinition(
                name=one["name"], description=one["description"], parameters_json_schema=one["input_schema"]
            )
            kept[one["name"]] = _ScriptTool(
                toolset=self, tool_def=definition, max_retries=1, args_validator=_UNCHECKED, view=view, turns=step.turns
            )
        return kept

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not isinstance(tool, _ScriptTool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        model_call = _adapter_call_of(ctx, tool.view, await self._session(ctx))
        with self._shared.collector.collect(model_call) as outputs:
            return await _serve(model_call, name, tool_args, ctx, tool.turns, outputs)

    async def _check_read_only(self, ctx: RunContext[Any], offered: Collection[str]) -> None:
        """Warn once of each name in `read_only` that matches no tool."""
        unchecked = set(self.read_only) - self._shared.checked_names
        self._shared.checked_names |= unchecked
        if unmatched := unchecked.difference(offered):
            for name in sorted(unmatched - await possible_names(self.wrapped, ctx)):
                warnings.warn(f"`read_only` names {name!r}, which is none of the toolset's tools", stacklevel=1)

    async def _session(self, ctx: RunContext[Any]) -> Session:
        conversations, principal = self._shared.conversations, self.principal(ctx) if self.principal else None
        assert conversations
        return await conversations.open(principal, conversations.id_of(principal, str(ctx.conversation_id)))


async def _serve(
    model_call: AdapterCall,
    name: str,
    arguments: dict[str, Any],
    ctx: RunContext[Any],
    turns: Turns,
    outputs: SideOutputs,
) -> str | ToolReturn:
    """Start or resume the run of a model's call. Raise `ApprovalRequired` if it pauses."""
    shown = _shown_call_ids(ctx)
    if shown and await model_call.pause_count() is None:
        return RUN_LOST
    try:
        result = await model_call.run(name, arguments)
    except UsageError:
        if not shown:
            raise
        stopped = await model_call.cancel()
        text = f"A script that has begun cannot be changed, so it was stopped.\n{stopped.text}"
        return ToolReturn(text, metadata=outputs.for_application(stopped))
    approved = [call.id for call in model_call.to_approve(result) if call.id in shown]
    if ctx.tool_call_approved and approved:
        result = await model_call.decide(result, dict.fromkeys(approved, Decision("approve", by="the agent's user")))
    if turns.exceeded:
        if result.status == "paused":
            result = await model_call.cancel()
        # No message will tell which writes stand.
        turns.exceeded.add_note(result.text)
        raise turns.exceeded
    if waiting := model_call.to_approve(result):
        _note_shown(ctx, [call.id for call in waiting])
        calls = to_jsonable_python(waiting)
        raise ApprovalRequired({"run_id": result.run_id, "calls": calls, **outputs.artifacts_so_far()})
    return tool_return_of(result, outputs)


def _user_texts(ctx: RunContext[Any]) -> list[str]:
    """Give the text of this run's prompt. A user's part in the history may be a summary, or a tool's `content`.

    With no prompt of its own, a run takes one from the history's last request, and so perhaps from a tool.
    """
    texts = _texts_in(ctx.prompt)
    for message in ctx.messages:
        if any(isinstance(part, ToolReturnPart) for part in message.parts):
            beside = {
                text for part in message.parts if isinstance(part, UserPromptPart) for text in _texts_in(part.content)
            }
            texts = [text for text in texts if text not in beside]
    return texts


def _texts_in(content: str | Sequence[object] | None) -> list[str]:
    items = [content] if isinstance(content, str) else content or ()
    return [item if isinstance(item, str) else item.content for item in items if isinstance(item, str | TextContent)]


def _adapter_call_of(ctx: RunContext[Any], engine: Engine, session: Session) -> AdapterCall:
    # Some providers number each response's calls from the start.
    asked_at = ctx.messages[_last_response_index(ctx)].timestamp
    return AdapterCall(engine, session, f"{asked_at:%FT%T.%f} {ctx.tool_call_id}", ctx.deps)


async def _end_denied_runs(ctx: RunContext[Any], engine: Engine, session: Session, collector: Collector) -> None:
    """Cancel the runs whose approval was denied, and add their results to what the model is told.

    A denial never reaches `call_tool`. The model must still learn which writes stand, or it may repeat them.
    """
    if len(ctx.messages) < 2 or not isinstance(request := ctx.messages[-1], ModelRequest):
        return
    for part in request.parts:
        if isinstance(part, ToolReturnPart) and part.outcome == "denied":
            model_call = _adapter_call_of(replace(ctx, tool_call_id=part.tool_call_id), engine, session)
            with suppress(UsageError), collector.collect(model_call) as outputs:
                cancelled = await model_call.cancel()
                if cancelled.text not in str(part.content):
                    part.content = f"{part.content}\n{cancelled.text}"
                    part.metadata = outputs.for_application(cancelled) or part.metadata


def _last_response_index(ctx: RunContext[Any]) -> int:
    return next(n for n in reversed(range(len(ctx.messages))) if isinstance(ctx.messages[n], ModelResponse))


def _note_shown(ctx: RunContext[Any], call_ids: list[str]) -> None:
    """Note in the message history which calls the user is asked about.

    An answer comes with its history, so one that is sent twice cannot approve the calls of a later pause.
    """
    position = _last_response_index(ctx)
    response = ctx.messages[position]
    noted = {**(response.metadata or {}), f"toolweave {ctx.tool_call_id}": call_ids}
    ctx.messages[position] = replace(response, metadata=noted)


def _shown_call_ids(ctx: RunContext[Any]) -> Collection[str]:
    """Give the ids of the calls that the user was asked about.

    The pause's own metadata serves too, since an application may keep less than the whole history.
    """
    if calls := (ctx.tool_call_metadata or {}).get("calls"):
        return [call["id"] for call in calls]
    noted: list[str] = (ctx.messages[_last_response_index(ctx)].metadata or {}).get(f"toolweave {ctx.tool_call_id}", [])
    return noted
