"""Script services: the requests of a script that are not tool calls. `SERVICES` lists them all.

The run records each request and its answer in the journal, so a replay gets the same answer without the handler.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec

from toolweave._core.commit import require_history
from toolweave._core.spec import RunSpec
from toolweave._journal import codec
from toolweave._journal.history import Outline
from toolweave._journal.recovery import tools_heard_from
from toolweave_bridge.discovery import lookups
from toolweave_bridge.discovery.answer import Asker
from toolweave_bridge.discovery.api import Query, api
from toolweave_bridge.discovery.lookups import SearchOptions, Text
from toolweave_bridge.errors import StorageError, ToolError, UsageError, describe
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.calls import OnReply
from toolweave_bridge.pipeline.shapes import show_shapes
from toolweave_bridge.pipeline.state import PipelineState
from toolweave_bridge.records import Reply
from toolweave_bridge.values.encoding import Json, encode, to_valid_unicode
from toolweave_sandbox.wire import MAX_VALUE_BYTES

_MAX_REQUEST_BYTES = 1 << 16
_MAX_OPTIONS_BYTES = 1024


class BadRequest(ValueError):
    """Raised by a plain handler to end the run. Any other exception only rejects the script's promise."""


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """A script's `// @options:` line, which may lower the host's limits and name a run to reuse."""

    timeout_ms: Annotated[float, msgspec.Meta(gt=0)] | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None
    reuse: str | None = None

    def lower(self, limits: Limits) -> Limits:
        timeout = min(limits.timeout, self.timeout_ms / 1000) if self.timeout_ms else limits.timeout
        tokens = min(limits.output_tokens, self.max_output_tokens or limits.output_tokens)
        return limits.model_copy(update={"timeout": timeout, "output_tokens": tokens})


def read_options(json: Json) -> Options:
    try:
        return msgspec.json.decode(json[:_MAX_OPTIONS_BYTES], type=Options)
    except msgspec.DecodeError as error:
        raise BadRequest(f"Bad @options line: {error}. It takes {', '.join(Options.__struct_fields__)}") from None


class ServedRun(Protocol):
    """What a handler may use of the run that asks."""

    spec: RunSpec
    pipeline: PipelineState

    def remaining_in_vm(self) -> dict[str, float]:
        """Give the seconds, fuel and memory that the script has left."""

    def apply_options(self, options: Options) -> None:
        """Lower the run's limits, and start it again if it is to reuse another."""


class Service(NamedTuple):
    """How the host answers one kind of request."""

    # Takes the run and the argument. It gives any JSON value, or bytes that are JSON already.
    # A plain function answers at once, so it must be quick. An async one gets a task.
    handler: Callable[[ServedRun, Any], Any]
    # The type that the request's JSON is checked against and decoded to. With None the handler gets the JSON itself.
    argument: Any = None
    # How a script writes the arguments, for the message when they are wrong.
    usage: str = ""
    # A run's async handlers take turns, since other runs need the event loop too. Set this for one that only waits.
    is_concurrent: bool = False
    # Whether it exists only in an engine with `timers`.
    needs_timers: bool = False


def _remaining(run: ServedRun, _: Json) -> dict[str, float]:
    pipeline = run.pipeline
    return run.remaining_in_vm() | pipeline.budget.remaining() | pipeline.policy.remaining(pipeline.cost_limits)


def _options(run: ServedRun, json: Json) -> None:
    run.apply_options(read_options(json))


async def _sleep(run: ServedRun, milliseconds: float) -> None:
    await asyncio.sleep(milliseconds / 1000)


async def _read_output(run: ServedRun, run_id: str) -> bytes:
    """Give the whole value and output of an earlier run of the session."""
    if not (session := run.spec.session):
        raise ToolError("readOutput() needs a session, and this run has none")
    try:
        history = await require_history(session, run_id, Outline)
        if not history.outcome:
            raise ToolError(f"Run {run_id} has not ended")
        with history.decoding():
            data = codec.read_raw_outcome_data(await history.outcome.data.load())
            texts = await codec.printed_texts(data)
    except (UsageError, StorageError):
        raise ToolError(f"This session has no output of a run {run_id[:64]!r}") from None
    # In parts, so that the size is known before any of it is copied.
    output = [part for text in texts for part in (b",", text)][1:]
    parts = [b'{"value":', data.value or b"null", b',"output":[', *output, b"]}"]
    if sum(map(len, parts)) > MAX_VALUE_BYTES:
        raise ToolError(f"The output of run {run_id} takes more than 64 MiB")
    # That run may have been on another branch, and have printed whatever its branch had received.
    began_with = session.tree.tainted_by.get(history.start.entry, ())
    await run.pipeline.policy.taint({*tools_heard_from(history), *data.tainted_by, *began_with})
    return b"".join(parts)


def _as_lookup(look_up: Callable[..., Awaitable[Any]]) -> Callable[[ServedRun, Any], Awaitable[Any]]:
    """Make a handler of a function that takes the run as an `Asker`, and then the script's arguments."""

    async def handler(run: ServedRun, arguments: tuple[Any, ...]) -> Any:
        return await look_up(Asker(run.spec.toolbox, partial(show_shapes, run.pipeline), run.pipeline.told), *arguments)

    return handler


# By the name that the guest's prelude gives to `request`.
SERVICES = {
    "options": Service(_options),
    "remaining": Service(_remaining),
    "sleep": Service(
        _sleep, Annotated[float, msgspec.Meta(ge=0, lt=2**31)], "milliseconds", is_concurrent=True, needs_timers=True
    ),
    "readOutput": Service(_read_output, str, "runId"),
    "searchTools": Service(
        _as_lookup(lookups.search_tools), tuple[Text, SearchOptions | None], "query, {limit?, namespace?}?"
    ),
    "describeTool": Service(_as_lookup(lookups.describe_tool), tuple[Text], "name"),
    "describeNamespace": Service(_as_lookup(lookups.describe_namespace), tuple[Text], "name"),
    "listModels": Service(_as_lookup(lookups.list_models), tuple[Any, bool], "type"),
    "api": Service(
        _as_lookup(api),
        tuple[Annotated[list[Text | Query], msgspec.Meta(max_length=50)]],
        "...(namespace | tool | query | {query?, namespace?, limit?})",
    ),
}


class ServiceRequests:
    """Answers the service requests of one run."""

    def __init__(self, run: ServedRun) -> None:
        self._run, self._one_at_a_time = run, asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def are_open(self) -> bool:
        return not all(task.done() for task in self._tasks)

    def start(self, name: str, json: Json, on_reply: OnReply) -> Reply | None:
        """Give the reply if the service answers at once. Otherwise give None, and call `on_reply` later."""
        service = SERVICES.get(name)
        if not service or (service.needs_timers and not self._run.spec.has_timers):
            raise BadRequest(f"The host has no service named {name[:100]!r}")
        json = json[: _MAX_REQUEST_BYTES + 1]
        if not inspect.iscoroutinefunction(service.handler):
            try:
                return _as_reply(service.handler(self._run, _argument_of(name, service, json)))
            except BadRequest:
                raise
            except Exception as error:
                return _as_rejection(error)
        answering = self._answer(name, service, json, on_reply)
        task = asyncio.Task(answering, context=self._run.pipeline.variables.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return None

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _answer(self, name: str, service: Service, json: Json, on_reply: OnReply) -> None:
        try:
            if service.is_concurrent:
                reply = _as_reply(await service.handler(self._run, _argument_of(name, service, json)))
            else:
                async with self._one_at_a_time:
                    await asyncio.sleep(0)
                    reply = _as_reply(await service.handler(self._run, _argument_of(name, service, json)))
        except Exception as error:
            reply = _as_rejection(error)
        on_reply(reply)


def _argument_of(name: str, service: Service, json: Json) -> Any:
    if service.argument is None:
        return json
    if len(json) > _MAX_REQUEST_BYTES:
        raise ToolError(f"The arguments of {name} take over 64 KiB")
    try:
        # The guest sends `undefined` as no bytes at all.
        return msgspec.json.decode(json or b"null", type=service.argument)
    except msgspec.DecodeError as error:
        raise ToolError(f"Use {name}({service.usage}): {error}") from None


def _as_reply(answer: Any) -> Reply:
    return Reply(answer if isinstance(answer, bytes) else encode(answer))


def _as_rejection(error: Exception) -> Reply:
    return Reply(error=to_valid_unicode(describe(error)))
