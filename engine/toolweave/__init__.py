"""Run a model's JavaScript in a sandbox, with every tool call validated and bounded."""

from toolweave_bridge.errors import StartError, ToolError, ToolweaveError, UsageError
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.tool import Namespace, Tool, tool

__all__ = ["Context", "Namespace", "StartError", "Tool", "ToolError", "ToolweaveError", "UsageError", "tool"]
