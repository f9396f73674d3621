"""A pydantic-ai toolset whose tools are called from scripts. It needs the `pydantic-ai` extra."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self, cast

from pydantic_ai import (
    ApprovalRequired,
    BinaryContent,
    ModelRequest,
    ModelResponse,
    RunContext,
    ToolCallPart,
    ToolDefinition,
    ToolReturn,
    ToolReturnPart,
)
from pydantic_ai.tool_manager import ToolManager, ValidatedToolCall
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator, core_schema, to_jsonable_python

from toolweave._adapting import RUN_LOST, AdapterCall, files_for_application, images_of
from toolweave._conversations import Conversations
from toolweave._engine import Engine, engine_state, engine_view
from toolweave._sessions.session import Session
from toolweave._storage.locations import StrPath
from toolweave_bridge.callbacks import call_back
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.tool import Tool, python_backend
from toolweave_bridge.tools.typed_validation import TypedValidator
from toolweave_bridge.values.encoding import encode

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
        self.sequential_lock = asyncio.Lock()


@dataclass(kw_only=True)
class _ScriptTool(ToolsetTool[Any]):
    """`codemode` or a direct tool, with the view of the engine that has this step's wrapped tools."""

    view: Engine


@dataclass
class CodeMode(WrapperToolset[Any]):
    """Offers `codemode` in place of the wrapped toolset's tools. Those that need approval or run elsewhere stay."""

    _: KW_ONLY
    engine: Engine = field(default_factory=Engine)
    read_only: Collection[str] = ()
    sessions: StrPath | None = None
    principal: Callable[[RunContext[Any]], Mapping[str, Any] | None] | None = None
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

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        wrapped = await self.wrapped.get_tools(ctx)
        definitions = [tool.tool_def for tool in wrapped.values()]
        # The agent prepares only the tools that it sees. One that it would hide must not be left to scripts.
        if ctx.root_capability:
            definitions = await ctx.root_capability.prepare_tools(ctx, definitions)
        kept = {one.name: wrapped[one.name] for one in definitions if one.kind != "function"}
        inner = {one.name: replace(wrapped[one.name], tool_def=one) for one in definitions if one.name not in kept}
        manager = ToolManager(toolset=self.wrapped, root_capability=ctx.root_capability, ctx=ctx, tools=inner)
        view = engine_view(
            self.engine, tools=[self._for_scripts(name, tool, ctx, manager) for name, tool in inner.items()]
        )
        session = await self._session(ctx)
        await _end_denied_runs(ctx, view, session)
        script, *direct = await view.definitions(session)
        script["description"] += "\n\n" + await view.instructions(session)
        for one in (script, *direct):
            definition = ToolDefinition(
                name=one["name"], description=one["description"], parameters_json_schema=one["input_schema"]
            )
            kept[one["name"]] = _ScriptTool(
                toolset=self, tool_def=definition, max_retries=1, args_validator=_UNCHECKED, view=view
            )
        return kept

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not isinstance(tool, _ScriptTool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        model_call = _adapter_call_of(ctx, tool.view, await self._session(ctx))
        shown = _shown_call_ids(ctx)
        if shown and await model_call.pause_count() is None:
            return RUN_LOST
        try:
            result = await model_call.run(name, tool_args)
        except UsageError:
            if not shown:
                raise
            stopped = await model_call.cancel()
            text = f"A script that has begun cannot be changed, so it was stopped.\n{stopped.text}"
            return ToolReturn(text, metadata=files_for_application(stopped))
        approved = [call.id for call in model_call.to_approve(result) if call.id in shown]
        if ctx.tool_call_approved and approved:
            result = await model_call.decide(
                result, dict.fromkeys(approved, Decision("approve", by="the agent's user"))
            )
        if waiting := model_call.to_approve(result):
            _note_shown(ctx, [call.id for call in waiting])
            raise ApprovalRequired({"run_id": result.run_id, "calls": to_jsonable_python(waiting)})
        images = [BinaryContent(data, media_type=kind) for data, kind in images_of(result)]
        return ToolReturn(result.text, content=images or None, metadata=files_for_application(result))

    async def _session(self, ctx: RunContext[Any]) -> Session:
        conversations, principal = self._shared.conversations, self.principal(ctx) if self.principal else None
        assert conversations
        return await conversations.open(principal, conversations.id_of(principal, str(ctx.conversation_id)))

    def _for_scripts(self, name: str, tool: ToolsetTool[Any], step: RunContext[Any], manager: ToolManager[Any]) -> Tool:
        """Wrap a pydantic-ai tool as one of ours."""
        definition = tool.tool_def

        async def handler(_context: Context, **arguments: Any) -> Any:
            ctx = replace(step, tool_name=name, tool_call_id=_context.call_id, tool_call_approved=False)
            try:
                if check := tool.args_validator_func:
                    await call_back(lambda given: check(ctx, **given), arguments)
                async with self._shared.sequential_lock if definition.sequential else nullcontext():
                    part = ToolCallPart(name, to_jsonable_python(arguments, serialize_unknown=True), _context.call_id)
                    call = ValidatedToolCall(call=part, tool=tool, ctx=ctx, args_valid=True, validated_args=arguments)
                    result = await manager.execute_tool_call(call, wrap_validation_errors=False)
            except ApprovalRequired:
                raise ToolError(f"{name} wants approval, which in a script only the policy can ask for") from None
            return result.return_value if isinstance(result, ToolReturn) else result

        return Tool(
            name=name,
            description=definition.description or "",
            input_schema=definition.parameters_json_schema,
            output_schema=definition.return_schema,
            handler=handler,
            read_only=name in self.read_only,
            _make_backend=python_backend(_validator_of(tool.args_validator, step.validation_context)),
        )


def _validator_of(given: Any, context: Any) -> TypedValidator:
    """Build a validator that works as pydantic-ai's does, so that the policy sees the values that the tool will."""
    # A plugin such as Logfire wraps the validator.
    core = getattr(given, "_schema_validator", given)
    if isinstance(core, SchemaValidator):
        # Pickling is the only way in which a validator tells its schema.
        schema, config = cast(Any, core.__reduce__())[1][:2]
        return TypedValidator(schema, config=config, modes=("json",), context=context)
    return TypedValidator(
        core_schema.no_info_plain_validator_function(lambda value: given.validate_json(encode(value), context=context))
    )


def _adapter_call_of(ctx: RunContext[Any], engine: Engine, session: Session) -> AdapterCall:
    # Some providers number each response's calls from the start.
    asked_at = ctx.messages[_last_response_index(ctx)].timestamp
    return AdapterCall(engine, session, f"{asked_at:%FT%T.%f} {ctx.tool_call_id}", ctx.deps)


async def _end_denied_runs(ctx: RunContext[Any], engine: Engine, session: Session) -> None:
    """Cancel the runs whose approval was denied, and add their results to what the model is told.

    A denial never reaches `call_tool`. The model must still learn which writes stand, or it may repeat them.
    """
    if len(ctx.messages) < 2 or not isinstance(request := ctx.messages[-1], ModelRequest):
        return
    for part in request.parts:
        if isinstance(part, ToolReturnPart) and part.outcome == "denied":
            model_call = _adapter_call_of(replace(ctx, tool_call_id=part.tool_call_id), engine, session)
            with suppress(UsageError):
                cancelled = await model_call.cancel()
                if cancelled.text not in str(part.content):
                    part.content = f"{part.content}\n{cancelled.text}"
                    part.metadata = files_for_application(cancelled) or part.metadata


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
