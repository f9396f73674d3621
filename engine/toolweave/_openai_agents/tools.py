"""The SDK's function tools as tools of ours, each called in the steps that the SDK's runner takes."""

import asyncio
import copy
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, cast
from urllib.parse import quote

from agents import (
    Agent,
    FunctionTool,
    FunctionToolCustomDataContext,
    ItemHelpers,
    RunContextWrapper,
    ToolInputGuardrailData,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputFileContent,
    ToolOutputGuardrailData,
    ToolOutputGuardrailTripwireTriggered,
    ToolOutputImage,
    ToolTimeoutError,
    default_tool_error_function,
)
from agents.function_schema import FuncSchema, function_schema
from agents.run_internal.tool_execution import function_needs_approval
from agents.tool import (
    ValidToolOutputPydanticModels,
    ValidToolOutputPydanticModelsTypeAdapter,
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from toolweave._framework_tools import Checked, FrameworkBackend, side_outputs
from toolweave._openai_agents.asking import forget_nested_run, nested_run
from toolweave._openai_agents.halting import halt
from toolweave_bridge.callbacks import awaited, call_back
from toolweave_bridge.decisions import ApprovalRequest, Decision
from toolweave_bridge.errors import ToolError
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.tool import AnswerLost, Tool, ToolBackend, backend_of
from toolweave_bridge.tools.typed_validation import TypedValidator
from toolweave_bridge.values.encoding import encode

# The rule that a call is said to wait under, when the tool asks and the policy does not.
_OWN_RULE = "the tool's needs_approval"
_DATA_URL = re.compile(r"data:(?P<type>[^,]*);base64,(?P<data>.*)", re.DOTALL)
# An object with any other member is the tool's own data.
_OUTPUT_MEMBERS = {*ToolOutputImage.model_fields, *ToolOutputFileContent.model_fields}


def for_scripts(tool: FunctionTool, *, read_only: bool) -> Tool:
    """Wrap one of the SDK's tools as one of ours."""
    wrapper = _Wrapper(tool)

    def make_backend(ours: Tool) -> ToolBackend:
        backend = FrameworkBackend(ours, wrapper.validator)
        backend.approval_rule = _OWN_RULE if tool.needs_approval else None
        return backend

    return Tool(
        name=tool.qualified_name,
        description=tool.description,
        input_schema=wrapper.input_schema,
        output_schema=tool.output_json_schema,
        handler=wrapper.call,
        read_only=read_only,
        exposure="codemode" if tool.is_enabled else "hidden",
        _make_backend=make_backend,
    )


def with_approval_functions(tools: list[Tool]) -> dict[str, FunctionTool]:
    """Give the SDK's tools among these whose `needs_approval` is a function.

    One with secret arguments is left out, since an approver sees those masked.
    """
    wrappers = {tool: getattr(tool.handler, "__self__", None) for tool in tools}
    return {
        tool.name: wrapper.tool
        for tool, wrapper in wrappers.items()
        if isinstance(wrapper, _Wrapper) and callable(wrapper.tool.needs_approval) and not backend_of(tool).secret_names
    }


async def waive_approvals(
    tools: Mapping[str, FunctionTool], ctx: ToolContext[Any], request: ApprovalRequest
) -> dict[str, Decision]:
    """Approve the calls that only their tool might ask about, where its `needs_approval` function does not."""
    decisions = {}
    for call in request.calls:
        if call.rule == _OWN_RULE and (tool := tools.get(call.tool)):
            verdict = await function_needs_approval(tool, ctx, _tool_call(tool, call.id, call.arguments))
            if verdict.outcome == "invoke":
                decisions[call.id] = Decision("approve", by=_OWN_RULE)
    return decisions


class _Wrapper:
    """Calls one of the SDK's tools for the pipeline, which has validated its arguments and had it approved."""

    def __init__(self, tool: FunctionTool) -> None:
        self.tool = tool
        self.input_schema = tool.params_json_schema
        self.validator: TypedValidator | None = None
        self._function: Callable[..., Any] | None = getattr(tool, "__wrapped__", None)
        self._signature: FuncSchema | None = None
        if function := self._function:
            # The SDK would validate again, and might then give the function other values than the policy saw.
            if not (inspect.isroutine(function) or inspect.isclass(function)):
                function = self._function = cast(Any, function).__call__
            self._signature = function_schema(
                function, name_override=tool.name, use_docstring_info=False, strict_json_schema=False
            )
            self.input_schema = _input_schema(self._signature, tool)
            self.validator = _Validator(self._signature.params_pydantic_model)

    async def call(self, /, _context: Context, _sent: dict[str, Any] | None, **arguments: Any) -> Any:
        ctx = _tool_context(self.tool, _context, arguments if _sent is None else _sent)
        try:
            return await self._call_guarded(ctx, arguments)
        except ToolError:
            raise
        except Exception as error:
            # Whatever the tool's own settings did not turn into a message ends the agent's run.
            raise halt(error) from error.__cause__

    async def _call_guarded(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> Any:
        tool, agent = self.tool, cast(Agent[Any], ctx.agent)
        if not await awaited(tool.is_enabled(ctx, agent) if callable(tool.is_enabled) else tool.is_enabled):
            raise ToolError(f"{tool.name} is not enabled now")
        for before in tool.tool_input_guardrails or ():
            verdict = await before.run(ToolInputGuardrailData(ctx, agent))
            if verdict.behavior["type"] == "raise_exception":
                raise ToolInputGuardrailTripwireTriggered(before, verdict)
            if verdict.behavior["type"] == "reject_content":
                raise ToolError(verdict.behavior["message"])
        result = await self._invoke_in_time(ctx, arguments)
        for after in tool.tool_output_guardrails or ():
            verdict = await after.run(ToolOutputGuardrailData(ctx, agent, result))
            if verdict.behavior["type"] == "raise_exception":
                raise ToolOutputGuardrailTripwireTriggered(after, verdict)
            if verdict.behavior["type"] == "reject_content":
                # The tool has run, so the model must not take this for a write that it may repeat.
                raise AnswerLost(f"A guardrail withheld the result ({verdict.behavior['message']})")
        if extract := tool.custom_data_extractor:
            item = ItemHelpers.tool_call_output_item(cast(ResponseFunctionToolCall, ctx.tool_call), result)
            data = await awaited(extract(FunctionToolCustomDataContext(ctx, tool, result, item)))
            side_outputs().add_artifact(ctx.tool_call_id, tool.qualified_name, data)
        return _as_blocks(result)

    async def _invoke_in_time(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> Any:
        tool = self.tool
        try:
            async with asyncio.timeout(tool.timeout_seconds) as deadline:
                return await (self._call_function(ctx, arguments) if self._function else self._call_invoker(ctx))
        except TimeoutError:
            if not (tool.timeout_seconds and deadline.expired()):
                raise
            error = ToolTimeoutError(tool.name, tool.timeout_seconds)
            if tool.timeout_behavior == "raise_exception":
                raise error from None
            message = await awaited(tool.timeout_error_function(ctx, error)) if tool.timeout_error_function else error
            raise AnswerLost(str(message).removesuffix(".")) from None

    async def _call_function(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> Any:
        """Call the function behind `@function_tool`."""
        assert self._function and self._signature
        try:
            positional, keywords = self._signature.to_call_args(cast(BaseModel, SimpleNamespace(**arguments)))
            leading = [ctx] if self._signature.takes_context else []
            bound = partial(self._function, *leading, *positional, **keywords)
            result = await (bound() if inspect.iscoroutinefunction(bound) else call_back(lambda _: bound(), None))
        except Exception as error:
            await self._fail(ctx, error)
        output_type = self.tool._output_type_adapter  # noqa: SLF001 (the SDK keeps `output_type` nowhere else)
        try:
            return output_type.validate_python(result) if output_type else result
        except ValidationError as error:
            _log(self.tool, error)
            raise AnswerLost("The result does not fit the tool's output type") from None

    async def _call_invoker(self, ctx: ToolContext[Any]) -> Any:
        """Call a tool that takes its arguments as JSON: one that was built by hand, or an agent."""
        tool = set_function_tool_failure_error_function(copy.copy(self.tool), self._fail)
        tool.timeout_seconds = None
        result = await invoke_function_tool(function_tool=tool, context=ctx, arguments=ctx.tool_arguments)
        if nested_run(ctx):
            forget_nested_run(ctx)
            raise AnswerLost(f"{tool.name} stopped for an approval, which it can ask for only outside a script")
        # An invoker that wraps the SDK's own has already turned its error into this text.
        if isinstance(result, str) and result == default_tool_error_function(ctx, Exception()):
            raise ToolError(result)
        return result

    async def _fail(self, ctx: RunContextWrapper[Any], error: Exception) -> NoReturn:
        """Raise the message that the SDK would give as a result. With no `failure_error_function`, raise the error."""
        if isinstance(error, ToolError):
            raise error
        message = await maybe_invoke_function_tool_failure_error_function(
            function_tool=self.tool, context=ctx, error=error
        )
        if message is None:
            raise error
        _log(self.tool, error)
        raise ToolError(message) from error


def _log(tool: FunctionTool, error: Exception) -> None:
    """Log an error that the pipeline will see only as a `ToolError`."""
    logging.getLogger("toolweave.tools").error("%s failed", tool.qualified_name, exc_info=error)


def _input_schema(signature: FuncSchema, tool: FunctionTool) -> dict[str, Any]:
    """Give the function's schema with the tool's descriptions. A strict one would require every argument."""
    schema, described = signature.params_json_schema, tool.params_json_schema.get("properties", {})
    for name, member in schema.get("properties", {}).items():
        if description := described.get(name, {}).get("description"):
            member["description"] = description
    return schema


class _Validator(TypedValidator):
    """Gives the values that a function will get, and refuses an argument that it does not have."""

    def __init__(self, model: type[BaseModel]) -> None:
        closed = cast(type[BaseModel], type(model.__name__, (model,), {"model_config": {"extra": "forbid"}}))
        super().__init__(closed.__pydantic_core_schema__, modes=("python", "json"))
        self._declared = {name: _name_in_schema(name, field) for name, field in model.model_fields.items()}

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> Checked:
        keywords = await super().validate(arguments, is_large=is_large)
        judged = {self._declared[name]: value for name, value in keywords.items()}
        return Checked(judged, keywords=keywords, sent=arguments)


def _name_in_schema(name: str, field: FieldInfo) -> str:
    alias = field.validation_alias
    return next((one for one in getattr(alias, "choices", [alias]) if isinstance(one, str)), name)


def _tool_call(tool: FunctionTool, call_id: str, arguments: Any) -> ResponseFunctionToolCall:
    return ResponseFunctionToolCall(
        type="function_call",
        call_id=call_id,
        name=tool.name,
        namespace=tool.qualified_name.removesuffix(tool.name).removesuffix(".") or None,
        arguments=encode(arguments).decode(),
    )


def _tool_context(tool: FunctionTool, context: Context, sent: dict[str, Any]) -> ToolContext[Any]:
    """Build a call's context from that of the script. Outside an agent's run, `deps` is the application's context."""
    outer = context.deps if isinstance(context.deps, RunContextWrapper) else RunContextWrapper(context.deps)
    agent = getattr(outer, "agent", None) or Agent(name="script")
    return ToolContext.from_agent_context(outer, context.call_id, _tool_call(tool, context.call_id, sent), agent)


def _as_blocks(result: Any) -> Any:
    """Turn the SDK's images and files, alone or in a list, into the blocks that `image()` and `file()` take."""
    return list(map(_as_block, result)) if isinstance(result, list | tuple) else _as_block(result)


def _as_block(value: Any) -> Any:
    output = value
    if isinstance(value, dict) and value.get("type") in ("image", "file") and value.keys() <= _OUTPUT_MEMBERS:
        try:
            output = ValidToolOutputPydanticModelsTypeAdapter.validate_python(value)
        except ValidationError:
            return value
    if not isinstance(output, ValidToolOutputPydanticModels):
        return value
    members = output.model_dump(exclude_none=True)
    if output.type == "image" and (url := _DATA_URL.fullmatch(output.image_url or "")):
        del members["image_url"]
        return members | {"data": url["data"], "mimeType": url["type"]}
    if output.type == "file" and output.file_data:
        url = _DATA_URL.fullmatch(output.file_data)
        contents = {"blob": url["data"], "mimeType": url["type"]} if url else {"blob": output.file_data}
        return {"type": "resource", "resource": {"uri": f"file:///{quote(output.filename or 'file')}", **contents}}
    return members
