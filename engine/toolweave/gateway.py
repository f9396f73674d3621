"""Serve an engine to MCP clients."""

from toolweave_mcp.sdk import require_sdk

require_sdk()

from toolweave._gateway.gateway import Gateway  # noqa: E402 (it imports the SDK)

__all__ = ["Gateway"]
