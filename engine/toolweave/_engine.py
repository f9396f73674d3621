"""`Engine`: the tools, the workers, and every way to start a run."""

import asyncio
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, Self

from toolweave import _prompts
from toolweave._runs.direct import DirectRun
from toolweave._runs.result import RunError, RunResult
from toolweave._runs.run import Order, Run, Services
from toolweave._runs.script import ScriptRun
from toolweave._sessions.session import Session
from toolweave_bridge.catalog import CODEMODE, Catalog
from toolweave_bridge.errors import StartError, UsageError
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.pipeline.hooks import Hooks
from toolweave_bridge.pipeline.records import Progress
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.encoding import NotJson, decode, encode, mend
from toolweave_bridge.values.memory import HostMemory
from toolweave_bridge.values.nesting import check_depth
from toolweave_sandbox.host.pool import WorkerPool
from toolweave_sandbox.host.supervision import SandboxUnavailable, cache_folder
from toolweave_sandbox.wire import MAX_VALUE_BYTES

StrPath = str | os.PathLike[str]

_RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_DEFAULT_LIMITS = Limits()


class Engine:
    """Runs scripts and tool calls. Use it in `async with`. With no arguments it grants nothing."""

    def __init__(
        self,
        *,
        tools: Iterable[Tool] = (),
        workspace: StrPath | None = None,
        shell: bool = False,
        protect: Iterable[StrPath] = (),
        hooks: Hooks | None = None,
        limits: Limits | None = None,
        max_workers: int = 256,
    ) -> None:
        if not isinstance(tools, Iterable):
            raise UsageError("`tools` takes a list of tools")
        if not isinstance(hooks, Hooks | None):
            raise UsageError("`hooks` takes Hooks(before_call=..., after_call=...)")
        if not isinstance(max_workers, int) or max_workers < 1:
            raise UsageError("`max_workers` must be a whole number, at least 1")
        catalog = Catalog([*tools, *_workspace_tools(workspace, shell, protect)])
        self._catalog = lru_cache(maxsize=64)(catalog.narrowed)
        self._hooks = hooks or Hooks()
        self._limits = overridden(_DEFAULT_LIMITS, limits)
        self._max_workers = max_workers
        self._services: Services | None = None
        self._runs: set[Run[Any]] = set()

    async def __aenter__(self) -> Self:
        if self._services:
            raise UsageError("This engine is already open")
        pool = WorkerPool(self._max_workers)
        try:
            await pool.start()
        except BaseException as error:
            await pool.close()
            if isinstance(error, SandboxUnavailable):
                raise StartError(f"The sandbox could not start: {error}") from error
            raise
        self._services = Services(pool=pool, memory=HostMemory(), hooks=self._hooks, stragglers=set())
        return self

    async def __aexit__(self, *exception: object) -> None:
        services, self._services = self._services, None
        for active in self._runs:
            active.end(RunError("aborted", "The engine was closed"))
        if services:
            await services.pool.close()

    async def session(
        self,
        *,
        principal: Mapping[str, Any] | None = None,
        tools: Iterable[str] | None = None,
        limits: Limits | None = None,
    ) -> Session:
        """Make a session. `tools` narrows what it reaches to these names or glob patterns."""
        patterns = None if tools is None else tuple(tools)
        if isinstance(tools, str) or not all(isinstance(pattern, str) for pattern in patterns or ()):
            raise UsageError("A session's `tools` is a list of names or glob patterns")
        overridden(self._limits, limits)
        owner = None if principal is None else decode(_json_object(principal, "principal"))
        return Session(principal=owner, tools=patterns, limits=limits)

    async def run(
        self,
        code: str,
        *,
        session: Session | None = None,
        limits: Limits | None = None,
        inputs: Mapping[str, Any] | None = None,
        deps: Any = None,
        run_id: str | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> RunResult:
        """Run a script. Its failure is a result; only the caller's mistakes raise."""
        if not isinstance(code, str):
            raise UsageError(f"A script is a str, not a {type(code).__name__}")
        order = self._order(session, limits, deps, progress, run_id=run_id)
        inputs_json = b"{}" if inputs is None else _json_object(inputs, "inputs")
        return await self._finish(ScriptRun(self._open_services(), order, mend(code).encode(), inputs_json))

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        session: Session | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        call_id: str | None = None,
        progress: Callable[[Progress], object] | None = None,
    ) -> RunResult:
        """Run any call that a model made, `codemode` included. The model's mistakes are results."""
        if not isinstance(name, str) or not isinstance(call_id, str | None):
            raise UsageError("A call's name and id are strings")
        services, order = self._open_services(), self._order(session, limits, deps, progress, call_id=call_id)
        if name != CODEMODE:
            return await self._finish(DirectRun(services, order, name, {} if arguments is None else arguments))
        code = arguments.get("code") if isinstance(arguments, Mapping) else None
        script = ScriptRun(services, order, mend(code).encode() if isinstance(code, str) else b"", b"{}")
        if not isinstance(code, str):
            script.end(RunError("script", f"{CODEMODE} takes the script as a string in `code`"))
        return await self._finish(script)

    async def definitions(self, session: Session | None = None) -> list[dict[str, Any]]:
        """Give the tools to declare to a model, each with `name`, `description` and `input_schema`."""
        return _prompts.definitions(self._catalog(_checked(session)._tools))

    async def instructions(self, session: Session | None = None) -> str:
        """Give a section for the system prompt."""
        session = _checked(session)
        return _prompts.instructions(self._catalog(session._tools), overridden(self._limits, session._limits))

    def _open_services(self) -> Services:
        if not self._services:
            raise UsageError("The engine is not open. Use `async with Engine(...) as engine`")
        return self._services

    def _order(
        self,
        session: Session | None,
        limits: Limits | None,
        deps: Any,
        progress: Callable[[Progress], object] | None,
        *,
        run_id: str | None = None,
        call_id: str | None = None,
    ) -> Order:
        if run_id is not None and not (isinstance(run_id, str) and _RUN_ID.fullmatch(run_id)):
            raise UsageError(f"A run_id is 1 to 64 letters, digits, dashes or underscores, not {run_id!r}")
        if progress is not None and (not callable(progress) or inspect.iscoroutinefunction(progress)):
            raise UsageError("`progress` takes a plain function, since calls do not wait for it")
        session = _checked(session)
        return Order(
            run_id=run_id or os.urandom(8).hex(),
            call_id=call_id,
            session=session,
            catalog=self._catalog(session._tools),
            limits=overridden(overridden(self._limits, session._limits), limits),
            deps=deps,
            progress=progress,
        )

    async def _finish(self, run: Run[Any]) -> RunResult:
        self._runs.add(run)
        try:
            return await run.finish()
        finally:
            self._runs.discard(run)


def run(
    code: str,
    *,
    tools: Iterable[Tool] = (),
    workspace: StrPath | None = None,
    shell: bool = False,
    protect: Iterable[StrPath] = (),
    hooks: Hooks | None = None,
    limits: Limits | None = None,
    inputs: Mapping[str, Any] | None = None,
    deps: Any = None,
) -> RunResult:
    """Run one script on an engine of its own, and block until it ends."""
    if asyncio._get_running_loop():
        raise UsageError("toolweave.run blocks. In async code, use `async with Engine(...)` and `await engine.run`")
    results = []

    async def once() -> None:
        async with Engine(tools=tools, workspace=workspace, shell=shell, protect=protect, hooks=hooks) as engine:
            # Not returned, since asyncio takes the repr of a task's result, which is slow for a large one.
            results.append(await engine.run(code, limits=limits, inputs=inputs, deps=deps))

    asyncio.run(once())
    return results[0]


def _workspace_tools(root: StrPath | None, shell: bool, protect: Iterable[StrPath]) -> list[Tool]:
    if root is None:
        if shell:
            raise UsageError("`shell` needs a `workspace` to run in")
        return []
    if not isinstance(root, str | os.PathLike):
        raise UsageError(f"`workspace` takes the path of a folder, not a {type(root).__name__}")
    if isinstance(protect, str | os.PathLike):
        raise UsageError("`protect` takes a list of paths")
    if shell:
        warnings.warn("The shell is granted: scripts can do all that this user can, anywhere", stacklevel=3)
    from toolweave._workspace.workspace import Workspace

    return Workspace(root, protect=[*protect, cache_folder().parent]).tools(shell=shell)


def _checked(session: Session | None) -> Session:
    if not isinstance(session, Session | None):
        raise UsageError(f"`session` takes what `await engine.session()` gives, not a {type(session).__name__}")
    return session or Session()


def _json(value: Any, name: str = "arguments") -> bytes:
    try:
        json = encode(value)
    except NotJson as error:
        raise UsageError(f"Bad `{name}`: {error}") from None
    if len(json) > MAX_VALUE_BYTES:
        raise UsageError(f"Bad `{name}`: the JSON takes more than 64 MiB")
    return json


def _json_object(value: Any, name: str) -> bytes:
    json = _json(value, name)
    if not json.startswith(b"{"):
        raise UsageError(f"`{name}` must be a JSON object, not a {type(value).__name__}")
    try:
        check_depth(json)
    except NotJson as error:
        raise UsageError(f"Bad `{name}`: {error}") from None
    return json
