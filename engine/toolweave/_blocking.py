"""The fronts for blocking code: `BlockingEngine`, its sessions, and `run`. Each hands its work to an `Engine`."""

import asyncio
import atexit
import contextvars
import functools
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from toolweave import _shared_loop as shared_loop
from toolweave._core.engine_state import running_loop
from toolweave._engine import Engine, engine_state
from toolweave._results import RunResult
from toolweave._sessions.session import BaseSession, Session, access_of
from toolweave._storage.locations import StrPath
from toolweave_bridge.decisions import Approver
from toolweave_bridge.errors import UsageError
from toolweave_bridge.hooks import Hooks
from toolweave_bridge.limits import Limits
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.records import OutputCallback
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.results import Encoder
from toolweave_mcp.config.loading import McpConfig
from toolweave_mcp.results import McpErrors

if TYPE_CHECKING:
    from toolweave_bridge.models.provider import Provider

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_AsyncMethod = Callable[Concatenate[Any, _Parameters], Coroutine[Any, Any, _Result]]
_Method = Callable[Concatenate[Any, _Parameters], _Result]


def _blocking(method: _AsyncMethod[_Parameters, _Result]) -> _Method[_Parameters, _Result]:
    """Make the blocking form of a method of `Engine` or `Session`. It has the same signature and docstring."""

    @functools.wraps(method)
    def wait(self: Any, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        async def call() -> _Result:
            return await method(await self._inner(), *args, **kwargs)

        return shared_loop.wait_for(call, takes_calls=True)

    return wait


def _giving_session(method: _AsyncMethod[_Parameters, Session]) -> _Method[_Parameters, "BlockingSession"]:
    """Do as `_blocking` for a method that gives a session."""
    wait = _blocking(method)

    @functools.wraps(method)
    def wait_and_wrap(self: Any, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> "BlockingSession":
        return BlockingSession(access_of(wait(self, *args, **kwargs)))

    return wait_and_wrap


def _with_options_of(original: Callable[_Parameters, Engine]) -> Callable[[Any], _Method[_Parameters, None]]:
    """Have type checkers take an `__init__` for that of `Engine`."""
    return lambda init: cast(_Method[_Parameters, None], init)


class BlockingSession(BaseSession):
    """A `Session` whose methods block. `BlockingEngine.session` makes one."""

    store = _blocking(Session.store)
    context = _blocking(Session.context)
    entries = _blocking(Session.entries)
    branch = _blocking(Session.branch)
    add_message = _blocking(Session.add_message)
    set_prompt = _blocking(Session.set_prompt)
    compact = _blocking(Session.compact)
    edit = _blocking(Session.edit)
    add_entry = _blocking(Session.add_entry)
    fork = _giving_session(Session.fork)
    delete = _blocking(Session.delete)

    async def _inner(self) -> Session:
        return Session(self._access)


class BlockingEngine:
    """An `Engine` whose methods block. Any thread may call them, and runs the plain tools of its own run.

    It opens on first use, and again in each process that is forked. `with` or `close` closes it.
    """

    @_with_options_of(Engine)
    def __init__(self, **options: Any) -> None:
        # A forked child makes its own engine from them.
        self._options: dict[str, Any] = {
            name: list(one) if isinstance(one, Iterator) else one for name, one in options.items()
        }
        # By process. A child keeps its parent's, since collecting them would close what is still the parent's.
        self._engines = {os.getpid(): (Engine(**self._options), asyncio.Lock())}
        self._is_closed = False

    def __enter__(self) -> Self:
        self._is_closed = False
        shared_loop.wait_for(self._inner, takes_calls=False)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort the runs that are going on, and stop the workers and the servers."""
        if os.getpid() in self._engines:
            shared_loop.wait_for(self._close, takes_calls=False)
        self._is_closed = True

    @property
    def walls(self) -> frozenset[str]:
        """What the operating system holds each worker to: `seccomp`, `landlock`, `no_new_privs` and `rlimits`."""

        async def read() -> frozenset[str]:
            return (await self._inner()).walls

        return shared_loop.wait_for(read, takes_calls=False)

    @property
    def policy(self) -> Policy | None:
        """The policy in force. Set it to change it: a run that has begun is then under both, and the stricter wins."""
        return self._options.get("policy")

    @policy.setter
    def policy(self, policy: Policy | None) -> None:
        async def change() -> None:
            self._of_this_process()[0].policy = policy

        shared_loop.wait_for(change, takes_calls=False)
        self._options["policy"] = policy

    session = _giving_session(Engine.session)
    sessions = _blocking(Engine.sessions)
    waiting = _blocking(Engine.waiting)
    verify = _blocking(Engine.verify)
    check = _blocking(Engine.check)
    run = _blocking(Engine.run)
    call = _blocking(Engine.call)
    resume = _blocking(Engine.resume)
    apply = _blocking(Engine.apply)
    replay = _blocking(Engine.replay)
    unfinished = _blocking(Engine.unfinished)
    cancel = _blocking(Engine.cancel)
    definitions = _blocking(Engine.definitions)
    instructions = _blocking(Engine.instructions)
    search = _blocking(Engine.search)
    servers = _blocking(Engine.servers)

    def _of_this_process(self) -> tuple[Engine, asyncio.Lock]:
        if (process := os.getpid()) not in self._engines:
            self._engines[process] = Engine(**self._options), asyncio.Lock()
        return self._engines[process]

    async def _inner(self) -> Engine:
        """Give this process's engine, open."""
        engine, lock = self._of_this_process()
        async with lock:
            if self._is_closed:
                raise UsageError("This engine was closed")
            if not engine_state(engine).is_open:
                # In an empty context, since what it starts outlives this caller and serves others.
                await asyncio.Task(engine.__aenter__(), context=contextvars.Context())
                atexit.register(self.close)
        return engine

    async def _close(self) -> None:
        engine, lock = self._engines[os.getpid()]
        async with lock:
            self._is_closed = True
            atexit.unregister(self.close)
            await engine.__aexit__()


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
    scripts: StrPath | None = None,
    protect: Iterable[StrPath] = (),
    policy: Policy | None = None,
    approver: Approver | None = None,
    hooks: Hooks | None = None,
    encoder: Encoder | None = None,
    mask_errors: bool = False,
    drop_undeclared: bool = False,
    limits: Limits | None = None,
    inputs: Mapping[str, Any] | None = None,
    deps: Any = None,
    dry_run: bool = False,
    on_output: OutputCallback | None = None,
) -> RunResult:
    """Run one script on an engine of its own, and block until it ends."""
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
            scripts=scripts,
            protect=protect,
            policy=policy,
            approver=approver,
            hooks=hooks,
            encoder=encoder,
            mask_errors=mask_errors,
            drop_undeclared=drop_undeclared,
        )
        async with engine:
            # Not returned, since asyncio takes the repr of a task's result, which is slow for a large one.
            results.append(
                await engine.run(code, limits=limits, inputs=inputs, deps=deps, dry_run=dry_run, on_output=on_output)
            )

    if running_loop() or shared_loop.is_under_gevent():
        shared_loop.wait_for(once, takes_calls=False)
    else:
        asyncio.run(once())
    return results[0]
