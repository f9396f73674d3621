"""What a running tool knows about its call."""

import asyncio
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, NamedTuple, Protocol, Union, get_args, get_origin

from typing_extensions import TypeVar

from toolweave_bridge.callbacks import wait_from_thread
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.values.results import Encoder

Deps = TypeVar("Deps", default=Any)

_CONTEXT_AS_TEXT = re.compile(r"(toolweave\.)?Context(\[.+\])?( \| None)?")

# Set while a Python tool runs, since no tool may give a decision.
inside_tool: ContextVar[bool] = ContextVar("inside_tool", default=False)


class Note(NamedTuple):
    """What a model must know of a result, and cannot see in it."""

    text: str
    # If there are any, it concerns only a script that reads one of these members of the result.
    members: tuple[str, ...] = ()


class ToolSettings(NamedTuple):
    """How an engine treats what its tools return and raise."""

    encoder: Encoder | None = None
    mask_errors: bool = False
    drop_undeclared: bool = False


class RunningCall(Protocol):
    """What the pipeline lets a backend know and do while its tool runs."""

    @property
    def id(self) -> str: ...

    @property
    def run_id(self) -> str: ...

    @property
    def principal(self) -> Mapping[str, Any] | None: ...

    @property
    def deps(self) -> Any: ...

    @property
    def settings(self) -> ToolSettings: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def loop(self) -> asyncio.AbstractEventLoop: ...

    @property
    def is_open(self) -> bool:
        """Whether anything still waits for the call's result."""

    @property
    def is_traced(self) -> bool:
        """Whether the call has a span of OpenTelemetry's."""

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """Call another tool through the pipeline, as a child of this call."""

    async def mask(self, message: str) -> str:
        """Hide this call's secret arguments in a message."""

    def add_note(self, note: Note) -> None:
        """Have the run's text tell the model something about this call's result. A run tells each note once."""

    def report_progress(self, done: float, total: float | None, message: str | None) -> None:
        """Tell the run's `progress` callback how far the call has come."""

    def waiting_for_person(self) -> AbstractContextManager[None]:
        """Mark the call as waiting for a person's answer, which may stop the run's clock."""


# With no slots, since `Context[Deps](...)` sets an attribute, which a frozen class with slots answers with a TypeError.
@dataclass(frozen=True, kw_only=True)
class Context(Generic[Deps]):
    """Given to a tool that has a parameter annotated with this class. A test may make one to call a tool with."""

    call_id: str = "test"
    principal: Mapping[str, Any] | None = None
    deps: Deps = None  # type: ignore[assignment]
    _call: RunningCall | None = field(default=None, repr=False)

    async def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call another tool through the pipeline. Return its JSON result, or raise `ToolError`."""
        return await running_call(self).call_tool(name, arguments or {})

    def call_blocking(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Do as `call`, from a plain function."""
        loop = running_call(self).loop
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is loop:
                raise UsageError("`call_blocking` would stop the event loop. In an async tool, use `await ctx.call`")
        return wait_from_thread(loop, self.call(name, arguments))


def running_call(context: Context[Any]) -> RunningCall:
    """Give the call behind a context. Toolweave's own tools need more of it than users get."""
    if call := context._call:  # noqa: SLF001 (a public member would be promised for good)
        return call
    raise UsageError("This Context was made by hand, so it cannot call tools. Run the tool with `engine.call`")


def is_context(annotation: Any) -> bool:
    """Say whether an annotation asks for a `Context`: as itself, as `Context[Deps]`, or as either or None."""
    if isinstance(annotation, str):
        return bool(_CONTEXT_AS_TEXT.fullmatch(annotation))
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return is_context(members[0])
    if origin in (Union, UnionType):
        return all(is_context(member) for member in members if member is not NoneType)
    return (origin or annotation) is Context


def context_parameter(handler: Callable[..., Any]) -> str | None:
    """Name the parameter that takes a `Context`, if there is one."""
    try:
        parameters = inspect.signature(handler).parameters.values()
    except ValueError:
        return None  # Some built-ins have no signature.
    # Annotations that name what is imported only for type checking are matched as text.
    with suppress(Exception):
        parameters = inspect.signature(handler, eval_str=True).parameters.values()
    return next((parameter.name for parameter in parameters if is_context(parameter.annotation)), None)
