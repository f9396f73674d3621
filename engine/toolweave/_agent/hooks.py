"""The host's own code around the loop, and how a run of it ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from toolweave._results import RunResult
from toolweave._sessions.projection import Message
from toolweave._sessions.session import Session
from toolweave_bridge.callbacks import awaited
from toolweave_bridge.errors import ToolError, UsageError, describe
from toolweave_sandbox.host.messages import OutputItem

Status = Literal["completed", "failed", "aborted", "paused", "limited"]


class StopAgent(Exception):
    """Ends the agent's run at once. No hook or queued message can prolong it."""

    def __init__(self, status: Status, error: str | None = None, paused: RunResult | None = None) -> None:
        self.status = status
        self.error = error
        self.paused = paused


class AgentResult(BaseModel):
    """How a run of the agent ended. Tokens and cost include those of its tools, summaries and cache refreshes."""

    status: Status
    # The latest reply of this run.
    text: str
    error: str | None
    # The script or call that waits for approval.
    paused: RunResult | None
    turns: int
    input_tokens: int
    output_tokens: int
    cost: float
    # What its scripts handed over. A script that waits for approval has its own in `paused`, until it ends.
    files: list[OutputItem] = []


@dataclass(slots=True, kw_only=True)
class Turn:
    """What a hook sees. `messages` is a copy of the context."""

    messages: list[Message]
    session: Session
    # Requests so far in this run, and the continuations among them that hooks asked for.
    number: int
    continuations: int


@dataclass(frozen=True, kw_only=True)
class AgentHooks:
    """Functions, plain or async. `turn_end` and `before_settle` may return text, to ask for one more request."""

    context: Callable[[Turn], Any] | None = None
    turn_end: Callable[[Turn], Any] | None = None
    before_settle: Callable[[Turn], Any] | None = None
    settled: Callable[[AgentResult], Any] | None = None

    def __post_init__(self) -> None:
        if not all(hook is None or callable(hook) for hook in vars(self).values()):
            raise UsageError("An agent's hook is a function of one argument")


async def call_hook(hooks: AgentHooks, name: str, argument: object) -> Any:
    """Call a hook, plain or async, and turn what it raises into `ToolError`."""
    try:
        return await awaited(getattr(hooks, name)(argument))
    except Exception as error:
        raise ToolError(f"The {name} hook failed: {describe(error)}") from error
