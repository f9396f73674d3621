"""The backend of an MCP tool: it waits for a connection, its answer can be lost, and its errors are results."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from toolweave_bridge.tools.context import Note, RunningCall
from toolweave_bridge.tools.schema_graph import map_at
from toolweave_bridge.tools.tool import Namespace, Payload, Tool, ToolBackend, is_vague
from toolweave_bridge.values.encoding import encode
from toolweave_bridge.values.results import Encoded
from toolweave_mcp.config.entries import ServerEntry
from toolweave_mcp.limiter import CallSlot
from toolweave_mcp.naming import plain_name
from toolweave_mcp.results import (
    LongResult,
    blocks_of,
    failure_of,
    json_in,
    left_out_of_data,
    may_only_wrap_text,
    payload_in,
    text_in,
    text_of,
    with_data,
)
from toolweave_sandbox.host.messages import OutputItem
from toolweave_sandbox.host.output import IMAGE_TYPES

if TYPE_CHECKING:
    from toolweave_mcp.client.connection import Connection

_PROVIDER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

Result = TypeVar("Result")
# What a call needs before it is sent: a connection, and its slot at the server.
Admitted = tuple["Connection", CallSlot]
# Makes one request on a connection, and gives its result.
Request = Callable[["Connection"], Awaitable[Result]]


class ListedTool(NamedTuple):
    """A tool as its server knows it."""

    name: str
    # Whether it is believed to write, and so waits for the server's other writes.
    writes: bool


class ToolServer(Protocol):
    """What a backend needs of its server."""

    name: str
    namespace: Namespace
    entry: ServerEntry | None

    def slot(self, listed: ListedTool) -> AbstractAsyncContextManager[Admitted]:
        """Give a block that begins once a call may start, and raises if the server no longer offers the tool."""

    async def send(self, request: Request[Result], admitted: Admitted, *, may_repeat: bool) -> Result:
        """Make a request in the slot that it was admitted to. If it `may_repeat`, some failures are tried again."""


class SourceBackend(ToolBackend):
    """What the tools of MCP servers and of APIs have in common: someone else wrote their names and schemas."""

    # A server could mark every argument.
    may_mark_secrets = False
    has_foreign_schema = True

    def __init__(self, tool: Tool, aliases: Sequence[str], approval_rule: str | None) -> None:
        """`aliases` are for a name that was shortened or given a suffix, and end with its owner's own spelling.

        A rule must still find the tool by the name that it would have.
        """
        super().__init__(tool)
        self._aliases, self.has_aliases, self.approval_rule = tuple(aliases), bool(aliases), approval_rule

    def names_for(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        return super().names_for(arguments) + self._aliases

    @property
    def original_name(self) -> str:
        return self._aliases[-1] if self._aliases else self.tool.name

    def direct_schema(self) -> dict[str, Any] | None:
        # Providers refuse a whole request over one name that they do not take.
        schema = super().direct_schema()
        return (
            schema if schema and all(map(_PROVIDER_NAME.fullmatch, [self.tool.name, *schema["properties"]])) else None
        )


class McpBackend(SourceBackend):
    """Sends a tool's calls to its MCP server. A result is a `CallToolResult`."""

    kind = "mcp"
    dry_run_result = b'{"content":[]}'
    errors_are_results = True
    parsed_kinds = ("json", "python", "markdown")
    shared_types = (
        "/** `data` is the structured content, or the text itself if that is absent or only wraps the text, as "
        "`{content: string}` or `{result: string}` mostly does. `json()` parses it. Both throw on `isError`. */\n"
        "type CallToolResult<T = any, Text = never> = "
        "{ data: T | Text; json(): any; content: any[]; structuredContent?: T; isError?: boolean };"
    )

    def __init__(self, server: ToolServer, listed: ListedTool, given_name: str, tool: Tool) -> None:
        """`given_name` is the name that we gave the listed tool. A user's copy of it may have another."""
        namespace = server.namespace.name
        plain = plain_name(namespace, listed.name)
        aliases = () if plain == given_name else (plain, f"{namespace}__{listed.name}")
        asks = server.entry and server.entry.asks_before(listed.name)
        super().__init__(tool, aliases, f"`ask` of the server {server.name}" if asks else None)
        self.listed, self._server = listed, server
        self.is_hinted_read = not (listed.writes or tool.read_only)

    def admit(self) -> AbstractAsyncContextManager[Admitted]:
        return self._server.slot(self.listed)

    async def invoke(self, arguments: dict[str, Any], call: RunningCall, admitted: Admitted) -> Any:
        result = await self._server.send(
            lambda connection: connection.call_tool(self.listed.name, arguments, call),
            admitted,
            may_repeat=self.tool.read_only,
        )
        if isinstance(result, LongResult):
            self._note_surprises(result.outline, call)
            return Encoded(result.json)
        if not result.get("isError"):
            self._note_surprises(result, call)
        return result

    def _note_surprises(self, result: dict[str, Any], call: RunningCall) -> None:
        """Have the model told where a result's `.data` is not all of it, or not what its declaration says."""
        name = self.tool.name
        if kinds := left_out_of_data(result):
            text = f"`.data` of {name} leaves out {' and '.join(kinds)}, which its result has in `.content`."
            call.add_note(Note(text, ("data", "json")))
        if self.tool.output_schema and result.get("structuredContent") is None and not self._may_give_text:
            text = f"{name} sent no structured content, though it declares some. Its `.data` is text: try `.json()`."
            call.add_note(Note(text, ("data",)))

    def error_in(self, result: Any) -> str | None:
        return failure_of(result)

    def error_after_hooks(self, result: Any, error: str) -> str:
        return failure_of(result) or f"{self.tool.name} failed"

    def promised_by_schema(self, result: Any) -> Payload | None:
        content = result.get("structuredContent") if isinstance(result, dict) else None
        return None if content is None else Payload(None, content)

    def with_data(self, result: Any) -> Any:
        return with_data(result)

    def result_type(self, output_type: str) -> str:
        if not self.tool.output_schema:
            return "CallToolResult"
        return f"CallToolResult<{output_type}{', string' if self._may_give_text else ''}>"

    @cached_property
    def _may_give_text(self) -> bool:
        return may_only_wrap_text(self.tool.output_schema or {})

    @cached_property
    def has_unknown_result(self) -> bool:
        # An SDK makes a schema with one member for a function that returns text, a list or anything.
        members = list(map_at(self.tool.output_schema or {}, "properties").values())
        return is_vague(members[0] if len(members) == 1 else self.tool.output_schema)

    def sample_of(self, json: bytes, size: int) -> bytes:
        # Structured content that follows a long text would be cut off. In a string, these quotes would be escaped.
        start = json.find(b'"structuredContent":') if len(json) > size else -1
        if start < size // 2 or json.startswith(b"null", start + len(b'"structuredContent":')):
            return json[:size]
        return b"{" + json[start : start + size]

    def payload_of(self, result: Any, *, is_cut: bool) -> Payload | None:
        return payload_in(result, is_cut=is_cut)

    def observed_type(self, data_type: str, parsed_type: str | None) -> str:
        # Of two methods of one name, TypeScript takes the first.
        return f"{f'{{ json(): {parsed_type} }} & ' if parsed_type else ''}CallToolResult<{data_type}>"

    def describe_result(self, result: Any, shape_of: Callable[[Any], str]) -> str:
        if not isinstance(result, dict):
            return shape_of(result)
        data, texts = result.get("structuredContent"), [text_in(block) for block in blocks_of(result)]
        if data is not None and not (
            isinstance(data, dict) and list(data.values()) == ["\n".join(filter(None, texts))]
        ):
            return f"a CallToolResult whose .data is {shape_of(data)}"
        values = [json_in(text or "") for text in texts]
        if values and all(values):
            shape = shape_of(values if len(values) > 1 else values[0])
            return f"a CallToolResult whose .data is a string, and whose .json() is {shape}"
        return "a CallToolResult whose .data is a string"

    def content_of(self, result: Any) -> tuple[str, list[OutputItem]] | None:
        if not (text := text_of(result)):
            return None
        if result.get("structuredContent") and "text" in left_out_of_data(result):
            # The text does not merely repeat the structured content.
            text += f"\n{encode(result['structuredContent']).decode()}"
        images = [
            OutputItem(type="image", data=block["data"], mime_type=block["mimeType"])
            for block in blocks_of(result)
            if block.get("mimeType") in IMAGE_TYPES and isinstance(block.get("data"), str)
        ]
        return text, images
