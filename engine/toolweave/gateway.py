"""Serve an engine to MCP clients."""

from toolweave._gateway.gateway import Gateway

__all__ = ["Gateway"]
