"""Calling a tool's Python function: on the event loop if it is async, and otherwise in a thread."""

import inspect
from collections.abc import AsyncIterator, Callable
from functools import partial
from time import perf_counter
from types import CoroutineType
from typing import Any

from toolweave_bridge.callbacks import QUICK_SECONDS, call_in_thread, raise_if_interruption
from toolweave_bridge.tools.context import Context, RunningCall, context_parameter, inside_tool
from toolweave_bridge.values.results import Encoded, encode_at_once, encode_stream, encode_stream_on_loop, is_stream

# Most results are of these types, and need no closer look.
_PLAIN = frozenset({dict, list, str, int, float, bool, type(None), Encoded})


class Handler:
    """A tool's function, with what its signature tells."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._context_parameter = function, context_parameter(function)
        inner = underlying(function)
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)
        # Of its last call in a thread.
        self._was_quick = False

    async def invoke(self, arguments: dict[str, Any], call: RunningCall) -> Any:
        """Call the function and give its result. A generator's body is part of the call, so it is read here."""
        if self._context_parameter:
            context = Context(call_id=call.id, principal=call.principal, deps=call.deps, _call=call)
            arguments = {**arguments, self._context_parameter: context}
        token = inside_tool.set(True)
        try:
            if self.is_async:
                result = self._function(**arguments)
            else:
                result = await call_in_thread(partial(self._call_and_encode, arguments, call), is_quick=self._was_quick)
            if type(result) is CoroutineType or (type(result) not in _PLAIN and inspect.isawaitable(result)):
                result = await result
            if type(result) not in _PLAIN and (is_stream(result) or isinstance(result, AsyncIterator)):
                return await encode_stream_on_loop(result, call.settings.encoder)
            return result
        finally:
            # A coroutine that is collected unfinished ends in another context.
            try:  # noqa: SIM105 (`suppress` would cost as much as the rest)
                inside_tool.reset(token)
            except ValueError:
                pass

    def _call_and_encode(self, arguments: dict[str, Any], call: RunningCall) -> Any:
        """Call a plain function, and encode its result in the same thread, where an ORM may load what it lacks."""
        if not call.is_open:
            return None
        began, self._was_quick = perf_counter(), False
        result = self._function(**arguments)
        self._was_quick = perf_counter() - began < QUICK_SECONDS / 2
        is_plain = type(result) in _PLAIN
        if not is_plain and is_stream(result):
            encoded = encode_stream(result, call.settings.encoder, lambda: call.is_open)
        elif not is_plain and (inspect.isawaitable(result) or isinstance(result, AsyncIterator)):
            return result
        else:
            encoded = encode_at_once(result, call.settings.encoder)
        if isinstance(encoded.outcome, Exception):
            raise_if_interruption(encoded.outcome)
        return encoded


class Method:
    """Stands for the handler of a tool in a class's body, until the tool is taken from an instance."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def bound_to(self, instance: object, owner: type | None) -> Callable[..., Any] | None:
        """Give the method of this instance, or None if there is no instance and it needs one."""
        bound = self._function.__get__(instance, owner)
        return bound if inspect.ismethod(bound) else None


def underlying(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give the function that a partial or a callable object calls."""
    while isinstance(function, partial):
        function = function.func
    is_object = not (inspect.isroutine(function) or inspect.isclass(function) or inspect.iscoroutinefunction(function))
    return type(function).__call__ if is_object else function
