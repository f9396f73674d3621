"""The transport on a server's pipes, with one message a line. The SDK's own has no cap on a message."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage

from toolweave_bridge.slicing import yield_to_loop
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.client.process import ServerProcess
from toolweave_mcp.client.raw_messages import (
    TOO_LARGE,
    Found,
    MessageCap,
    as_json,
    long_answer,
    lost_answer,
    messages_in,
    proper_answer,
    words_of,
)
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_mcp.results import LongResult
from toolweave_system.awake import StayAwake

_EDGE_BYTES = 200
# One read may bring a hundred thousand lines.
_LINES_AT_ONCE = 200
# SDKs put an answer's id before its result or after it.
_ID = re.compile(rb'\A\{(?:"jsonrpc":"2.0",)?"id":(\d{1,18}),"(?!method)|"id":(\d{1,18})(?:,"jsonrpc":"2.0")?\}\Z')
_NUMBER = re.compile(r"[0-9]{1,18}")
# How long a proper answer may follow a doubtful one, and how many of those are kept.
_DOUBTFUL_SECONDS, _MAX_DOUBTFUL = 1.0, 100
# The SDK numbers its requests from 1. These ids are far from those, and still fit 32 bits.
_FIRST_CALL_ID = 1_000_000_000

_Answer = types.JSONRPCResponse | types.JSONRPCError
_Incoming = MemoryObjectSendStream[SessionMessage | Exception]
_OnProgress = Callable[[float, float | None, str | None], Awaitable[None]]


class _Call(msgspec.Struct):
    """A call of a tool that waits for its answer."""

    answer: "asyncio.Future[dict[str, Any] | LongResult | MCPError]"
    on_progress: _OnProgress


class Pipes:
    """Carries the SDK's messages both ways, and makes calls of tools itself, which costs a fraction of the SDK's way.

    It knows which requests are open, to find the one that a stray error is about.
    """

    _deliver: _Incoming
    _tasks: TaskGroup

    def __init__(self, process: ServerProcess, config: ConnectionConfig) -> None:
        self._process, self._config = process, config
        self._loop, self._awake = asyncio.get_running_loop(), StayAwake()
        # By its id, how many requests had been sent with each open one.
        self._open: dict[int, int] = {}
        self._calls: dict[int, _Call] = {}
        self._unsent: list[bytes] = []
        self._sent = self._doubtful = 0
        # Some servers refuse each notification with an error. So many requests came before one that may yet be.
        self._notified_after: int | None = None
        self._is_closed = False

    @asynccontextmanager
    async def transport(self, on_closed: Callable[[], None]) -> AsyncIterator[Any]:
        """Give the pair of streams that the SDK takes as a transport."""
        self._deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
        with self._deliver, incoming, outgoing, unsent:
            async with anyio.create_task_group() as self._tasks:
                self._tasks.start_soon(self._receive, on_closed)
                self._tasks.start_soon(self._send_for_sdk, unsent)
                try:
                    yield incoming, outgoing
                finally:
                    self._close()
                    self._tasks.cancel_scope.cancel()

    async def call_tool(
        self, name: str, arguments: dict[str, Any], meta: dict[str, Any], on_progress: _OnProgress
    ) -> dict[str, Any] | LongResult:
        """Send `tools/call`, and give its result. It fails with the errors that the SDK would raise."""
        stdin = self._process.program.stdin.transport
        if stdin.get_write_buffer_size():
            with suppress(OSError):
                await self._process.program.stdin.drain()
        if self._is_closed or stdin.is_closing():
            raise _connection_closed()
        number = _FIRST_CALL_ID + self._sent
        params = {"name": name, "arguments": arguments, "_meta": {**meta, "progressToken": number}}
        self._write(encode({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}))
        self._note_request(number)
        call = self._calls[number] = _Call(self._loop.create_future(), on_progress)
        try:
            answer = await call.answer
        except asyncio.CancelledError:
            if number in self._open and not self._is_closed:
                self._note_notification(number)
                which = {"requestId": number, "reason": "caller cancelled"}
                self._write(encode({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": which}))
            raise
        finally:
            del self._calls[number]
        if isinstance(answer, MCPError):
            raise answer
        return answer

    async def _send_for_sdk(self, unsent: MemoryObjectReceiveStream[SessionMessage]) -> None:
        with unsent, suppress(OSError):
            async for item in unsent:
                match message := item.message:
                    case types.JSONRPCRequest(id=int(number)):
                        self._note_request(number)
                    case types.JSONRPCNotification():
                        self._note_notification((message.params or {}).get("requestId", 0))
                self._unsent.append(as_json(message))
                self._flush()
                await self._process.program.stdin.drain()

    def _note_request(self, number: int) -> None:
        self._sent += 1
        self._open[number] = self._sent

    def _note_notification(self, cancelled: int) -> None:
        self._open.pop(cancelled, None)
        self._notified_after = self._sent

    def _write(self, message: bytes) -> None:
        """Send a message at once if no call is open. Others are likely to come in a burst, and go together."""
        self._unsent.append(message)
        if not self._calls:
            self._flush()
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self._process.program.stdin.is_closing():
            self._process.program.stdin.write(b"\n".join([*unsent, b""]))
            self._awake.asked()

    def _close(self) -> None:
        self._is_closed = True
        self._flush()
        for call in self._calls.values():
            if not call.answer.done():
                call.answer.set_result(_connection_closed())

    async def _receive(self, on_closed: Callable[[], None]) -> None:
        with self._deliver:
            async for lines in _lines(self._process):
                self._awake.answered()
                for line, is_whole in lines:
                    if not (is_whole and self._calls and self._answers_call(line)):
                        await self._read_leniently(line, is_whole)
            on_closed()
            # So that the calls which fail now can say how it ended.
            await self._process.has_exited_within(0.2)
            self._close()

    def _answers_call(self, line: bytes) -> bool:
        """Say whether a line is a proper answer to a call of ours, and if so give the call its result."""
        if long := long_answer(line):
            return self._answer_call(*long)
        answer = proper_answer(line)
        return answer is not None and self._answer_call(answer.id, answer.result)

    def _answer_call(self, number: int, answer: dict[str, Any] | LongResult | MCPError) -> bool:
        if not (call := self._calls.get(number)):
            return False
        self._note_answer(number)
        if not call.answer.done():
            call.answer.set_result(answer)
        return True

    def _note_answer(self, number: int) -> None:
        self._process.unread_output = b""
        if self._open.pop(number, 0) > (self._notified_after or 0):
            self._notified_after = None

    async def _read_leniently(self, line: bytes, is_whole: bool) -> None:
        found = messages_in(line) if is_whole else _error_for(line, TOO_LARGE)
        if not found and b'"jsonrpc"' in line and line.lstrip().startswith(b"{"):
            found = _error_for(line, "its answer could not be read")
        taken = [one.message for one in found if self._takes(*one)]
        for message in taken:
            await self._pass_on(message)
        if not taken and line.strip():
            self._process.unread_output = line
            self._config.log(logging.INFO, f"not a message: {line[:10_000].decode(errors='replace')}")

    async def _pass_on(self, message: types.JSONRPCMessage) -> None:
        """Give a message to the call that it answers, or else to the SDK."""
        self._process.has_sent_message = True
        if isinstance(message, _Answer) and (number := _as_number(message.id)):
            said = message.result if isinstance(message, types.JSONRPCResponse) else message.error
            if self._answer_call(number, MCPError.from_error_data(said) if isinstance(said, types.ErrorData) else said):
                return
            self._note_answer(number)
        elif isinstance(message, types.JSONRPCNotification) and message.method == "notifications/progress":
            await self._report_progress(message.params or {})
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._deliver.send(SessionMessage(message))

    async def _report_progress(self, report: dict[str, Any]) -> None:
        done, total, text = report.get("progress", ""), report.get("total"), report.get("message")
        if (call := self._calls.get(_as_number(report.get("progressToken")))) and type(done) in (int, float):
            with suppress(OverflowError):
                total = float(total) if isinstance(total, int | float) else None
                await call.on_progress(float(done), total, text if isinstance(text, str) else None)

    def _takes(self, message: types.JSONRPCMessage, is_sure: bool) -> bool:
        """Say whether a message is passed on now. A doubtful answer is set aside, in case no proper one comes."""
        if not isinstance(message, _Answer):
            return True
        names_none = message.id in (None, 0)
        if is_sure and not names_none:
            return True
        if self._doubtful < _MAX_DOUBTFUL:
            if (number := _as_number(message.id)) in self._open:
                self._set_aside(message, {number})
            elif is_sure and isinstance(message, types.JSONRPCError) and self._notified_after is None:
                self._set_aside(message, set(self._open))
        return False

    def _set_aside(self, answer: _Answer, candidates: set[int]) -> None:
        self._doubtful += 1
        self._tasks.start_soon(self._use_if_unanswered, answer, candidates)

    async def _use_if_unanswered(self, answer: _Answer, candidates: set[int]) -> None:
        """Give a doubtful answer to the request that stays unanswered. An error leaves its effect in doubt."""
        await anyio.sleep(_DOUBTFUL_SECONDS)
        while len(candidates := candidates & self._open.keys()) > self._doubtful:
            await anyio.sleep(_DOUBTFUL_SECONDS)
        self._doubtful -= 1
        if candidates:
            if isinstance(answer, types.JSONRPCError):
                answer = lost_answer(min(candidates, key=self._open.__getitem__), words_of(answer.error))
            await self._pass_on(answer)


def _as_number(request_id: object) -> int:
    """Give the number of the request that a message names, or 0. Some servers give it back as text."""
    if isinstance(request_id, str):
        return int(request_id) if _NUMBER.fullmatch(request_id) else 0
    return request_id if type(request_id) is int else 0


def _connection_closed() -> MCPError:
    return ConnectionClosedError(code=types.CONNECTION_CLOSED, message="Connection closed")


async def _lines(process: ServerProcess) -> AsyncIterator[list[tuple[bytes, bool]]]:
    """Give the lines of the process's output, a few at a time, each with whether it is whole.

    Of one that is too large, only the ends are kept.
    """
    pieces: list[bytes] = []
    cap, fits = MessageCap(), True

    def add(piece: bytes) -> None:
        nonlocal pieces, fits
        pieces.append(piece)
        if not (fits := cap.admits(piece)):
            pieces = [b"".join(pieces[:_EDGE_BYTES])[:_EDGE_BYTES], b"".join(pieces[-2:])[-_EDGE_BYTES:]]

    # A line within one read is too short to pass the cap.
    while chunk := await process.program.stdout.read(1 << 20):
        *ended, rest = chunk.split(b"\n") if b"\n" in chunk else [chunk]
        lines = [(line, True) for line in ended]
        if pieces and ended:
            add(ended[0])
            lines[0], pieces, cap = (b"".join(pieces), fits), [], MessageCap()
        for start in range(0, len(lines), _LINES_AT_ONCE):
            if start:
                await yield_to_loop()
            yield lines[start : start + _LINES_AT_ONCE]
        if rest:
            add(rest)
            # It may be a prompt, after which the line never ends.
            process.unread_output = pieces[-1]


def _error_for(answer: bytes, cause: str) -> list[Found]:
    """Make an error to stand for an answer that cannot be used, if its id can be found. That fails the one call."""
    edges = answer[:_EDGE_BYTES] + answer[-_EDGE_BYTES:]
    found = _ID.search(b"".join(edges.split()))
    return [Found(lost_answer(int(found[1] or found[2]), cause), True)] if found else []
