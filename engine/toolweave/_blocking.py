"""Running scripts from blocking code."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from toolweave._core.engine_state import running_loop
from toolweave._engine import Engine
from toolweave._results import RunResult
from toolweave._storage.locations import StrPath
from toolweave_bridge.decisions import Approver
from toolweave_bridge.errors import UsageError
from toolweave_bridge.hooks import Hooks
from toolweave_bridge.limits import Limits
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.tools.tool import Tool
from toolweave_mcp.config.loading import McpConfig
from toolweave_mcp.results import McpErrors

if TYPE_CHECKING:
    from toolweave_bridge.models.provider import Provider


def run(
    code: str,
    *,
    tools: Iterable[Tool] = (),
    models: Iterable["Provider"] = (),
    mcp: McpConfig = None,
    mcp_errors: McpErrors = "resolve",
    workspace: StrPath | None = None,
    shell: bool = False,
    timers: bool = False,
    modules: Mapping[str, StrPath] | None = None,
    protect: Iterable[StrPath] = (),
    policy: Policy | None = None,
    approver: Approver | None = None,
    hooks: Hooks | None = None,
    limits: Limits | None = None,
    inputs: Mapping[str, Any] | None = None,
    deps: Any = None,
    dry_run: bool = False,
) -> RunResult:
    """Run one script on an engine of its own, and block until it ends."""
    if running_loop():
        raise UsageError("toolweave.run blocks. In async code, use `async with Engine(...)` and `await engine.run`")
    results = []

    async def once() -> None:
        engine = Engine(
            tools=tools,
            models=models,
            mcp=mcp,
            mcp_errors=mcp_errors,
            workspace=workspace,
            shell=shell,
            timers=timers,
            modules=modules,
            protect=protect,
            policy=policy,
            approver=approver,
            hooks=hooks,
        )
        async with engine:
            # Not returned, since asyncio takes the repr of a task's result, which is slow for a large one.
            results.append(await engine.run(code, limits=limits, inputs=inputs, deps=deps, dry_run=dry_run))

    asyncio.run(once())
    return results[0]
