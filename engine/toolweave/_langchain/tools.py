"""Calling a LangChain tool as LangGraph does, and sharing its outputs between the script and the application."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import ensure_config, patch_config
from langchain_core.tools import BaseTool, ToolException
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.prebuilt.tool_node import msg_content_output
from langgraph.types import Command
from pydantic import ValidationError, v1

from toolweave._framework_tools import FrameworkBackend, side_outputs
from toolweave._langchain.arguments import Injection, validator_of
from toolweave_bridge.errors import ToolError, describe
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.encoding import NotJson, encode

_ENTRY_POINTS = ("invoke", "ainvoke", "run", "arun", "_to_args_and_kwargs")
_PARSER = "_parse_input"


class _Backend(FrameworkBackend):
    def error_in(self, result: Any) -> str | None:
        is_error = isinstance(result, ToolMessage) and result.status == "error"
        return (result.text or "The tool reported an error") if is_error else None


def for_scripts(tool: BaseTool, node: ToolNode, read_only: bool) -> Tool:
    """Wrap a LangChain tool as one of ours."""
    schema, injection = convert_to_openai_function(tool)["parameters"], Injection(tool, node)

    async def handler(_context: Context, _sent: dict[str, Any] | None = None, **arguments: Any) -> Any:
        call_id, runtime, config = _context.call_id, None, None
        if isinstance(_context.deps, ToolRuntime):
            # These callbacks put the call beneath the script in a trace.
            callbacks: Any = ensure_config().get("callbacks")
            config = patch_config(_context.deps.config, callbacks=callbacks)
            runtime = replace(_context.deps, tool_call_id=call_id, config=config)
        sent = injection.into(arguments if _sent is None else _sent, runtime)
        call = _OneCall(tool)
        if _sent is not None:
            call.skip_validation(sent, injection.completed(arguments, runtime, call_id), injection)
        try:
            output = await call.tool.ainvoke(ToolCall(name=tool.name, args=sent, id=call_id, type="tool_call"), config)
        except GraphBubbleUp:
            raise ToolError(f"{tool.name} interrupts, which in a script only the policy can do") from None
        except (ToolException, ValidationError, v1.ValidationError) as error:
            raise ToolError(describe(error)) from error
        outputs = output if isinstance(output, list) else [output]
        if any(isinstance(one, Command) for one in outputs):
            raise ToolError(f"{tool.name} gave a Command, which a script cannot carry out. Give it to the agent")
        for message in outputs:
            if isinstance(message, ToolMessage):
                side_outputs().add_artifact(call_id, tool.name, message.artifact)
        return _for_script(call.content_of(output))

    return Tool(
        name=tool.name,
        description=tool.description,
        input_schema=schema,
        handler=handler,
        read_only=read_only,
        _make_backend=partial(_Backend, typed_validator=validator_of(tool, schema, injection)),
    )


class _OneCall:
    """Has a copy of a tool for one call. The copy validates nothing again, and runs the original's code.

    The original keeps its own state that way, and the script can get the content before LangChain makes text of it.
    """

    def __init__(self, original: BaseTool) -> None:
        # An error that it handled would pass for a write that succeeded.
        self.tool = original.model_copy(update={"handle_tool_error": False, "handle_validation_error": False})
        self._returned: list[Any] = []
        # The methods that LangChain has a subclass override.
        run, arun = (getattr(original, name) for name in ("_run", "_arun"))

        @wraps(run)
        def noting_run(*arguments: Any, **keywords: Any) -> Any:
            return self._noted(run(*arguments, **keywords))

        @wraps(arun)
        async def noting_arun(*arguments: Any, **keywords: Any) -> Any:
            return self._noted(await arun(*arguments, **keywords))

        vars(self.tool).update(_run=noting_run, _arun=noting_arun)

    def skip_validation(self, sent: dict[str, Any], validated: str | dict[str, Any], injection: Injection) -> None:
        """Have the tool take these validated arguments for those that were sent, unless its own code edits those."""
        parse, unedited = getattr(self.tool, _PARSER), None
        if self._has_own_entry():
            unedited = {name: value if name in injection.names else deepcopy(value) for name, value in sent.items()}

        def parse_if_edited(tool_input: Any, tool_call_id: str | None) -> Any:
            if unedited is None or tool_input == unedited:
                return injection.require(validated)
            return parse(tool_input, tool_call_id)

        vars(self.tool)[_PARSER] = parse_if_edited

    def content_of(self, output: Any) -> Any:
        """Give the content of the call's message, as the tool's function returned it."""
        if not isinstance(output, ToolMessage):
            return output
        if not self._returned:
            return output.content
        content = self._returned[-1][0] if self.tool.response_format == "content_and_artifact" else self._returned[-1]
        if content is not output and self._has_own_entry() and output.content != msg_content_output(content):
            return output.content
        return content

    def _noted(self, returned: Any) -> Any:
        self._returned.append(returned)
        return returned

    def _has_own_entry(self) -> bool:
        """Say whether the tool's class has code of its own around a call, which may edit its input or output."""
        entries = (getattr(type(self.tool), name) for name in _ENTRY_POINTS)
        return any(not entry.__module__.startswith("langchain_core.") for entry in entries)


def _for_script(content: Any) -> Any:
    """Give a tool's content, with blocks that `image()` and `file()` take."""
    if isinstance(content, ToolMessage):
        return content.model_copy(update={"content": _for_script(content.content), "artifact": _if_json(content)})
    if isinstance(content, list) and content and isinstance(content[0], str | dict) and any(map(_is_media, content)):
        return [_as_block(one) if _is_media(one) else one for one in content]
    return _as_block(content) if _is_media(content) else content


def _if_json(message: ToolMessage) -> Any:
    """Give a message's artifact if a script can hold it. The application has it either way."""
    try:
        encode(message.artifact)
    except NotJson:
        return None
    return message.artifact


def _is_media(value: Any) -> bool:
    return type(value) is dict and isinstance(kind := value.get("type"), str) and kind in ("image", "audio")


def _as_block(block: dict[str, Any]) -> dict[str, Any]:
    """Add the members of MCP's block to one of LangChain's or Anthropic's."""
    source = block["source"] if isinstance(block.get("source"), Mapping) else block
    if isinstance(data := source.get("base64", source.get("data")), str):
        return {"data": data, "mimeType": source.get("mime_type", source.get("media_type")), **block}
    return {"image_url": source["url"], **block} if block["type"] == "image" and "url" in source else block
