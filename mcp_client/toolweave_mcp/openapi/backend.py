"""The backend of an API's operation. A result is `{status, headers, data}`, and a refusal is an error."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import Any

from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.context import RunningCall
from toolweave_bridge.tools.tool import Payload, Tool, is_vague
from toolweave_bridge.tools.validation import Validator
from toolweave_bridge.values.encoding import base64_size, encode
from toolweave_mcp.backend import SourceBackend
from toolweave_mcp.limiter import CallSlot
from toolweave_mcp.openapi.caller import Caller
from toolweave_mcp.openapi.requests import RequestBuilder
from toolweave_sandbox.host.messages import OutputItem
from toolweave_sandbox.host.output import IMAGE_TYPES


class ApiBackend(SourceBackend):
    """Sends a tool's calls to its API."""

    kind = "api"
    dry_run_result = b'{"status":200,"headers":{},"data":{}}'
    shared_types = (
        "// An API's call throws from status 400, with the status and body in its message. "
        "The names in `headers` are in lower case."
    )

    def __init__(
        self, caller: Caller, builder: RequestBuilder, aliases: Sequence[str], approval_rule: str | None, tool: Tool
    ) -> None:
        super().__init__(tool, aliases, approval_rule)
        self._caller, self._builder = caller, builder

    @cached_property
    def validator(self) -> Validator:
        return _RequestValidator(super().validator, self._builder)

    def admit(self) -> AbstractAsyncContextManager[CallSlot]:
        return self._caller.slot(writes=not self.tool.read_only)

    def invoke(self, arguments: dict[str, Any], call: RunningCall, admitted: CallSlot) -> Awaitable[Any]:
        return self._caller.call(self.tool, self._builder, arguments, call, admitted)

    def promised_by_schema(self, result: Any) -> None:
        """Give none, since many APIs answer otherwise than their documents say."""

    def describe_result(self, result: Any, shape_of: Callable[[Any], str]) -> str:
        if isinstance(result, dict) and "data" in result:
            return f"{{status, headers, data}}, whose .data is {shape_of(result['data'])}"
        return shape_of(result)

    def content_of(self, result: Any) -> tuple[str, list[OutputItem]] | None:
        match result:
            case {"data": {"uri": str(uri), "mimeType": str(media_type), "blob": str(blob)}}:
                is_image = media_type in IMAGE_TYPES
                told = f"{uri}, {base64_size(blob):,} bytes of {media_type}. A script can hand it over with file(data)"
                images = [OutputItem(type="image", data=blob, mime_type=media_type)] if is_image else []
                return encode(result | {"data": told}).decode(), images
        return None

    @cached_property
    def has_unknown_result(self) -> bool:
        operation = self._builder.operation
        data = operation.output_schema["properties"]["data"]
        return operation.answer_kind != "binary" and is_vague(data)

    def payload_of(self, result: Any, *, is_cut: bool) -> Payload | None:
        data = result.get("data") if isinstance(result, Mapping) else None
        return None if data is None else super().payload_of(data, is_cut=is_cut)

    def observed_type(self, data_type: str, parsed_type: str | None) -> str:
        return f"{{ status: number; headers: {{ [key: string]: string }}; data: {data_type} }}"


class _RequestValidator(Validator):
    """Checks the schema, and then that a request can be made. So nobody is asked to approve one that cannot."""

    def __init__(self, by_schema: Validator, builder: RequestBuilder) -> None:
        self._by_schema, self._builder = by_schema, builder

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> dict[str, Any]:
        validated = await self._by_schema.validate(arguments, is_large=is_large)
        await sliced(self._builder.build, validated)
        return validated

    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        await self._by_schema.refuse_rounded(arguments, is_large=is_large)
