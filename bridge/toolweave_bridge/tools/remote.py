"""What sets an MCP server's tool apart: it waits its turn, its answer can be lost, and its errors are results."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from toolweave_bridge.errors import ToolError
from toolweave_bridge.tools.context import Context
from toolweave_bridge.values.encoding import encode

Send = Callable[[dict[str, Any], Context], Awaitable[Any]]


class Remote(Protocol):
    def admit(self) -> AbstractAsyncContextManager[Send]:
        """Wait for a turn and a connection. Nothing has been sent yet, so a failure here is certain."""


class AnswerLost(ToolError):
    """The request may have been carried out."""


def blocks_of(result: Any) -> list[dict[str, Any]]:
    content = result.get("content") if isinstance(result, dict) else None
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def failure_of(result: Any) -> str | None:
    if isinstance(result, dict) and result.get("isError"):
        return text_of(result) or "The server reported an error, and gave no message"
    return None


def text_of(result: Any) -> str:
    """What a model reads of a direct call."""
    texts = [_text_of_block(block) for block in blocks_of(result)]
    if not texts and isinstance(result, dict):
        return encode(result["structuredContent"]).decode() if "structuredContent" in result else ""
    return "\n".join(texts)


def _text_of_block(block: dict[str, Any]) -> str:
    match block:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"type": "resource_link", "uri": uri} | {"resource": {"uri": uri}}:
            return f"[resource for read_mcp_resource: {uri}]"
    return f"[{block.get('type')}: {block.get('mimeType', 'not text')}]"
