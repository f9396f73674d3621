"""What the bridge needs of an MCP server or an HTTP API, whose tools arrive late and may change."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from toolweave_bridge.tools.tool import Namespace, Tool

SourceState = Literal["connecting", "connected", "disconnected", "failed", "needs sign-in", "invalid", "disabled"]


class ToolSource(Protocol):
    """A supplier of tools that arrive late or change. The bridge knows a server or an API only as this."""

    @property
    def name(self) -> str: ...

    @property
    def prefix(self) -> str:
        """The start of the names of all its tools, and of no other source's."""

    @property
    def namespace(self) -> Namespace: ...

    @property
    def instructions(self) -> str:
        """What it tells a model about how to use its tools."""

    @property
    def tools(self) -> Sequence[Tool]:
        """The tools that it last listed."""

    @property
    def skipped(self) -> Sequence[str]:
        """The operations of an API that became no tools, each with the reason."""

    @property
    def exposures(self) -> frozenset[str]:
        """The exposures that its tools may have, which are known before it connects."""

    @property
    def secret_names(self) -> frozenset[str]:
        """The names of its tools' secret arguments."""

    @property
    def state(self) -> SourceState: ...

    @property
    def problem(self) -> str | None:
        """Why it cannot be used, in a sentence that names it."""

    async def ready(self) -> None:
        """Connect if need be, and return once that has succeeded or failed."""

    async def wait_for_tools(self) -> None:
        """Wait briefly for a first connection, so that one slow server cannot hold up the rest."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerStatus:
    """The state and tools of an MCP server or an API. `problem` says why it cannot be used.

    `skipped` names each operation of an API that became no tool, with the reason.
    """

    name: str
    state: SourceState
    problem: str | None
    tools: list[Tool]
    skipped: list[str] = field(default_factory=list)


async def status_of(source: ToolSource) -> ServerStatus:
    """Connect a source if need be, and give its status."""
    await source.ready()
    return ServerStatus(
        name=source.name,
        state=source.state,
        problem=source.problem,
        tools=list(source.tools),
        skipped=list(source.skipped),
    )
