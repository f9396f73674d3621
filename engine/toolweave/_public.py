"""What `toolweave` itself offers."""

from toolweave._blocking import BlockingEngine, BlockingSession, run
from toolweave._core.overview import SessionSummary, WaitingCall
from toolweave._core.stored_sessions import Finding
from toolweave._engine import Engine
from toolweave._inspection import CheckedTool, ScriptCheck
from toolweave._results import RunError, RunResult, Usage
from toolweave._sessions.session import Session
from toolweave_bridge.decisions import ApprovalRequest, Decision, Origin, PendingCall
from toolweave_bridge.errors import StartError, StorageError, ToolError, ToolweaveError, UsageError
from toolweave_bridge.hooks import Call, Hooks
from toolweave_bridge.limits import Limits
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.records import CallRecord, Progress
from toolweave_bridge.sources import ServerStatus
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.decorator import tool
from toolweave_bridge.tools.tool import Namespace, Tool
from toolweave_mcp.callbacks import CredentialRequest, Question
from toolweave_sandbox.host.messages import OutputItem

__all__ = [
    "ApprovalRequest",
    "BlockingEngine",
    "BlockingSession",
    "Call",
    "CallRecord",
    "CheckedTool",
    "Context",
    "CredentialRequest",
    "Decision",
    "Engine",
    "Finding",
    "Hooks",
    "Limits",
    "Namespace",
    "Origin",
    "OutputItem",
    "PendingCall",
    "Policy",
    "Progress",
    "Question",
    "RunError",
    "RunResult",
    "ScriptCheck",
    "ServerStatus",
    "Session",
    "SessionSummary",
    "StartError",
    "StorageError",
    "Tool",
    "ToolError",
    "ToolweaveError",
    "Usage",
    "UsageError",
    "WaitingCall",
    "run",
    "tool",
]
