"""The transport on a server's pipes, with one message a line. The SDK's own has no cap on a message."""

import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from toolweave_bridge.slicing import yield_to_loop
from toolweave_mcp.client.process import ServerProcess
from toolweave_mcp.client.raw_messages import TOO_LARGE, Found, MessageCap, as_json, lost_answer, messages_in, words_of
from toolweave_mcp.connection_config import ConnectionConfig

_EDGE_BYTES = 200
# One read may bring a hundred thousand lines.
_LINES_AT_ONCE = 200
# SDKs put an answer's id before its result or after it.
_ID = re.compile(rb'\A\{(?:"jsonrpc":"2.0",)?"id":(\d{1,18}),"(?!method)|"id":(\d{1,18})(?:,"jsonrpc":"2.0")?\}\Z')
_NUMBER = re.compile(r"[0-9]{1,18}")
# How long a proper answer may follow a doubtful one, and how many of those are kept.
_DOUBTFUL_SECONDS, _MAX_DOUBTFUL = 1.0, 100

_Answer = types.JSONRPCResponse | types.JSONRPCError
_Incoming = MemoryObjectSendStream[SessionMessage | Exception]


@asynccontextmanager
async def stdio_transport(
    process: ServerProcess, config: ConnectionConfig, on_closed: Callable[[], None]
) -> AsyncIterator[Any]:
    """Give the pair of streams that the SDK takes as a transport."""
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
    with deliver, incoming, outgoing, unsent:
        async with anyio.create_task_group() as tasks:
            pipes = _Pipes(process, config, deliver, tasks)
            tasks.start_soon(pipes.receive, on_closed)
            tasks.start_soon(pipes.send, unsent)
            try:
                yield incoming, outgoing
            finally:
                tasks.cancel_scope.cancel()


class _Pipes:
    """Carries messages both ways. It knows which requests are open, to find the one that a stray error is about."""

    def __init__(self, process: ServerProcess, config: ConnectionConfig, deliver: _Incoming, tasks: TaskGroup) -> None:
        self._process, self._config, self._deliver, self._tasks = process, config, deliver, tasks
        # The SDK numbers our requests from 1.
        self._open: set[int] = set()
        self._last_id = self._doubtful = 0
        # Some servers refuse each notification with an error. This is the last request before one that may yet be.
        self._notified_after: int | None = None

    async def send(self, unsent: MemoryObjectReceiveStream[SessionMessage]) -> None:
        with unsent, suppress(OSError):
            async for item in unsent:
                match message := item.message:
                    case types.JSONRPCRequest(id=int(number)):
                        self._open.add(number)
                        self._last_id = max(self._last_id, number)
                    case types.JSONRPCNotification():
                        self._open.discard((message.params or {}).get("requestId", 0))
                        self._notified_after = self._last_id
                self._process.stdin.write(as_json(message) + b"\n")
                await self._process.stdin.drain()

    async def receive(self, on_closed: Callable[[], None]) -> None:
        with self._deliver:
            async for line, is_whole in _lines(self._process):
                found = messages_in(line) if is_whole else _error_for(line, TOO_LARGE)
                if not found and b'"jsonrpc"' in line and line.lstrip().startswith(b"{"):
                    found = _error_for(line, "its answer could not be read")
                taken = [one.message for one in found if self._takes(*one)]
                for message in taken:
                    await self._pass_on(message)
                if not taken and line.strip():
                    self._process.unread_output = line
                    self._config.log(logging.INFO, f"not a message: {line[:10_000].decode(errors='replace')}")
            on_closed()
            # So that the calls which fail now can say how it ended.
            await self._process.has_exited_within(0.2)

    async def _pass_on(self, message: types.JSONRPCMessage) -> None:
        self._process.has_sent_message = True
        if isinstance(message, _Answer) and (number := _number_of(message)):
            self._open.discard(number)
            self._process.unread_output = b""
            if self._notified_after is not None and number > self._notified_after:
                self._notified_after = None
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._deliver.send(SessionMessage(message))

    def _takes(self, message: types.JSONRPCMessage, is_sure: bool) -> bool:
        """Say whether a message goes to the SDK now. A doubtful answer is set aside, in case no proper one comes."""
        if not isinstance(message, _Answer):
            return True
        names_none = message.id in (None, 0)
        if is_sure and not names_none:
            return True
        if self._doubtful < _MAX_DOUBTFUL:
            if (number := _number_of(message)) in self._open:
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
        while len(candidates := candidates & self._open) > self._doubtful:
            await anyio.sleep(_DOUBTFUL_SECONDS)
        self._doubtful -= 1
        if candidates:
            if isinstance(answer, types.JSONRPCError):
                answer = lost_answer(min(candidates), words_of(answer.error))
            await self._pass_on(answer)


def _number_of(answer: _Answer) -> int:
    """Give the number of the request that an answer names, or 0. Some servers give it back as text."""
    if isinstance(answer.id, str):
        return int(answer.id) if _NUMBER.fullmatch(answer.id) else 0
    return answer.id or 0


async def _lines(process: ServerProcess) -> AsyncIterator[tuple[bytes, bool]]:
    """Give each line of the process's output, and whether it is whole.

    Of one that is too large, only the ends are kept.
    """
    pieces: list[bytes] = []
    cap = MessageCap()
    fits = True
    while chunk := await process.stdout.read(1 << 20):
        for number, piece in enumerate(chunk.split(b"\n")):
            if number:
                line, pieces = b"".join(pieces), []
                yield line, fits
                cap = MessageCap()
                if not number % _LINES_AT_ONCE:
                    await yield_to_loop()
            pieces.append(piece)
            if not (fits := cap.admits(piece)):
                pieces = [b"".join(pieces[:_EDGE_BYTES])[:_EDGE_BYTES], b"".join(pieces[-2:])[-_EDGE_BYTES:]]
        # It may be a prompt, after which the line never ends.
        process.unread_output = pieces[-1] or process.unread_output


def _error_for(answer: bytes, cause: str) -> list[Found]:
    """Make an error to stand for an answer that cannot be used, if its id can be found. That fails the one call."""
    edges = answer[:_EDGE_BYTES] + answer[-_EDGE_BYTES:]
    found = _ID.search(b"".join(edges.split()))
    return [Found(lost_answer(int(found[1] or found[2]), cause), True)] if found else []
