"""Reading a server's `CallToolResult`."""

from typing import Any

from toolweave_bridge.values.encoding import encode


def blocks_of(result: Any) -> list[dict[str, Any]]:
    """Give a result's content blocks, without any that is malformed."""
    content = result.get("content") if isinstance(result, dict) else None
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def failure_of(result: Any) -> str | None:
    """Give the message of a result that reports an error, or None for any other."""
    if isinstance(result, dict) and result.get("isError"):
        return text_of(result) or "The server reported an error, and gave no message"
    return None


def text_of(result: Any) -> str:
    """Give a result as text, which is what a model reads of a direct call."""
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
