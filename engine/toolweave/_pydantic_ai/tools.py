"""Calling a pydantic-ai tool as its agent does, and sharing its outputs between script, model and application."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, cast

from pydantic import BaseModel, ValidationError
from pydantic_ai import (
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    ModelRetry,
    RunContext,
    ToolCallPart,
    ToolFailed,
    ToolReturn,
    UsageLimitExceeded,
)
from pydantic_ai.tool_manager import ToolManager, ValidatedToolCall
from pydantic_ai.toolsets import ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from toolweave._adapting import images_of
from toolweave._framework_tools import Checked, FrameworkBackend, SideOutputs, side_outputs
from toolweave._pydantic_ai.media import with_blocks
from toolweave._pydantic_ai.turns import Turns
from toolweave._results import RunResult
from toolweave_bridge.errors import ToolError, describe
from toolweave_bridge.tools.context import Context, RunningCall
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.tools.typed_validation import TypedValidator
from toolweave_bridge.values.encoding import encode

# A script may make a thousand calls, and the content of each would fill the model's context.
_MAX_CONTENTS = 20


class _Backend(FrameworkBackend):
    """Has a call wait for its turn before it counts as begun."""

    def __init__(
        self, tool: Tool, validator: TypedValidator, take_turn: Callable[[], AbstractAsyncContextManager[ExitStack]]
    ) -> None:
        super().__init__(tool, validator)
        self._take_turn = take_turn

    def admit(self) -> AbstractAsyncContextManager[ExitStack]:
        return self._take_turn()

    async def invoke(self, arguments: dict[str, Any], call: RunningCall, admitted: Any) -> Any:
        admitted.close()
        return await super().invoke(arguments, call, admitted)


class StepTools:
    """The wrapped tools of one step of an agent's run."""

    def __init__(self, step: RunContext[Any], manager: ToolManager[Any]) -> None:
        self._step, self._manager = step, manager
        self.turns = Turns(step)

    def for_scripts(self, tool: ToolsetTool[Any], *, read_only: bool) -> Tool:
        """Wrap a pydantic-ai tool as one of ours."""
        definition = tool.tool_def
        name = definition.name

        async def handler(_context: Context, _sent: dict[str, Any] | None = None, **arguments: Any) -> Any:
            try:
                result = await self._call(tool, ToolCallPart(name, _sent, _context.call_id), arguments)
            except ApprovalRequired:
                raise ToolError(f"{name} wants approval, which in a script only the policy can ask for") from None
            except CallDeferred:
                raise ToolError(f"{name} defers its result, which a script cannot wait for") from None
            except (ModelRetry, ToolFailed, ValidationError, UsageLimitExceeded) as error:
                raise ToolError(describe(error)) from error
            if isinstance(result, ToolReturn):
                outputs = side_outputs()
                outputs.add_artifact(_context.call_id, name, result.metadata)
                if result.content or result.tools:
                    outputs.for_model[_context.call_id] = definition.capability_id, result.content, result.tools
                result = result.return_value
            return await with_blocks(result)

        def take_turn() -> AbstractAsyncContextManager[ExitStack]:
            alone = definition.sequential or self._manager.get_parallel_execution_mode() == "sequential"
            return self.turns.take(name, alone=alone)

        validator = _Validator(tool.args_validator, self._step.validation_context)
        return Tool(
            name=name,
            description=definition.description or "",
            input_schema=definition.parameters_json_schema,
            output_schema=definition.return_schema,
            handler=handler,
            read_only=read_only,
            _make_backend=partial(_Backend, validator=validator, take_turn=take_turn),
        )

    async def _call(self, tool: ToolsetTool[Any], part: ToolCallPart, arguments: dict[str, Any]) -> Any:
        """Execute a call, and count the tool's failures in a row for its `ctx.retry`."""
        name, retries = part.tool_name, self._step.retries
        with self.turns.executing(part):
            earlier = retries.get(name, 0)
            try:
                call = await self._prepared(tool, part, arguments)
                result = await self._manager.execute_tool_call(call, wrap_validation_errors=False)
            except (ModelRetry, ValidationError):
                # The script decides whether to go on, so the count rests at the last attempt and ends nothing.
                retries[name] = min(earlier + 1, tool.max_retries)
                raise
        retries.pop(name, None)
        return result

    async def _prepared(
        self, tool: ToolsetTool[Any], part: ToolCallPart, arguments: dict[str, Any]
    ) -> ValidatedToolCall[Any]:
        """Have pydantic-ai make the call's context and run the tool's `args_validator`, on arguments that stand."""
        as_validated = SchemaValidator(core_schema.no_info_plain_validator_function(lambda _: arguments))
        # A script reaches a tool that the model would have to search for.
        loaded = replace(tool.tool_def, defer_loading=False, with_native=None)
        tools = {part.tool_name: replace(tool, args_validator=as_validated, tool_def=loaded)}
        # It has no hooks, since those could change what the policy has judged.
        checker = replace(self._manager, root_capability=None, tools=tools)
        call = await checker.validate_tool_call(part, wrap_validation_errors=False)
        return replace(call, call=part, tool=tool, ctx=replace(call.ctx, tool_manager=self._manager))


class _Validator(TypedValidator):
    """Works as a tool's own validator does, so that the policy sees the values that the tool will."""

    def __init__(self, given: Any, context: Any) -> None:
        # A plugin such as Logfire wraps the validator.
        core = getattr(given, "_schema_validator", given)
        self._takes_one_model = False
        if isinstance(core, SchemaValidator):
            # Pickling is the only way in which a validator tells its schema.
            schema, config = cast(Any, core.__reduce__())[1][:2]
            root = schema["schema"] if schema["type"] == "definitions" else schema
            self._takes_one_model = root["type"] == "function-wrap"
            super().__init__(schema, config=config, modes=("json",), context=context)
        else:
            super().__init__(
                core_schema.no_info_plain_validator_function(
                    lambda value: given.validate_json(encode(value), context=context)
                )
            )

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> Checked:
        keywords = await super().validate(arguments, is_large=is_large)
        # If a function's only parameter is a model, the schema has that model's fields as the arguments.
        members = _members_of(*keywords.values()) if self._takes_one_model and len(keywords) == 1 else {}
        return Checked({**keywords, **members}, keywords=keywords, sent=arguments)


def _members_of(value: Any) -> Mapping[str, Any]:
    """Give the members of a model, dataclass or dict by their names in its schema."""
    if isinstance(value, BaseModel):
        aliases = {name: field.validation_alias for name, field in type(value).model_fields.items()}
        return {alias if isinstance(alias := aliases.get(name), str) else name: member for name, member in value}
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value if isinstance(value, Mapping) else {}


def tool_return_of(result: RunResult, outputs: SideOutputs) -> ToolReturn:
    """Give a run's result to the agent, with what its tools returned for the model and the application."""
    # Not that of a call whose result a hook withheld.
    given = [
        outputs.for_model[call.id] for call in result.calls if call.status == "ok" and call.id in outputs.for_model
    ]
    contents = [(owner, content) for owner, content, _ in given if content]
    if (left_out := len(contents) - _MAX_CONTENTS) > 0:
        note = f"This is the content of the script's last {_MAX_CONTENTS} calls. That of {left_out} more is left out."
        contents = [(None, note), *contents[left_out:]]
    if images := [BinaryContent(data, media_type=kind) for data, kind in images_of(result)]:
        contents.append((None, images))
    return ToolReturn(
        result.text,
        content=_joined(contents) or None,
        metadata=outputs.for_application(result),
        tools=list(dict.fromkeys(name for _, _, names in given for name in names or ())) or None,
    )


def _joined(contents: list[tuple[str | None, Any]]) -> list[Any]:
    """Join contents, each of which comes after the capability that owns its tool."""
    if any(owner for owner, _ in contents):
        # Only in this list is each held to its capability's authority.
        from pydantic_ai._tool_execution import NestedCallContent

        return NestedCallContent(contents)
    return [item for _, content in contents for item in ([content] if isinstance(content, str) else content)]
