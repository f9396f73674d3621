"""The transport on a server's pipes, with one message a line. The SDK's own has no cap on a message."""

import logging
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from toolweave_mcp.client.process import ServerProcess
from toolweave_mcp.client.raw_messages import TOO_LARGE, MessageCap, as_json, lost_answer, messages_in, words_of
from toolweave_mcp.connection_config import ConnectionConfig

_EDGE_BYTES = 200
# SDKs put an answer's id before its result or after it.
_ID = re.compile(rb'\A\{(?:"jsonrpc":"2.0",)?"id":(\d{1,18}),"(?!method)|"id":(\d{1,18})(?:,"jsonrpc":"2.0")?\}\Z')
_NUMBER = re.compile(r"[0-9]{1,18}")
# How long a proper answer may follow an error that names no request, and how many such errors are kept.
_STRAY_SECONDS, _MAX_STRAYS = 1.0, 100
_REMEMBERED = 16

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
        # The SDK numbers our requests from 1, except for those that open a stream of notifications.
        self._open: set[int] = set()
        self._named: deque[str] = deque(maxlen=_REMEMBERED)
        self._last_id = self._strays = 0
        # Some servers refuse each notification with an error. This is the last request before one that may yet be.
        self._notified_after: int | None = None
        # Our answers to the server's own requests. If its log quotes one, that must not pass for an answer to ours.
        self._replies: deque[tuple[types.RequestId, dict[str, Any]]] = deque(maxlen=_REMEMBERED)

    async def send(self, unsent: MemoryObjectReceiveStream[SessionMessage]) -> None:
        with unsent, suppress(OSError):
            async for item in unsent:
                match message := item.message:
                    case types.JSONRPCRequest(id=int(number)):
                        self._open.add(number)
                        self._last_id = max(self._last_id, number)
                    case types.JSONRPCRequest(id=str(name)):
                        self._named.append(name)
                    case types.JSONRPCNotification():
                        self._open.discard((message.params or {}).get("requestId", 0))
                        self._notified_after = self._last_id
                    case types.JSONRPCResponse():
                        self._replies.append((message.id, message.result))
                self._process.stdin.write(as_json(message) + b"\n")
                await self._process.stdin.drain()

    async def receive(self, on_closed: Callable[[], None]) -> None:
        with self._deliver, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for line, is_whole in _lines(self._process):
                messages = messages_in(line) if is_whole else _error_for(line, TOO_LARGE)
                if not messages and b'"jsonrpc"' in line and line.lstrip().startswith(b"{"):
                    messages = _error_for(line, "its answer could not be read")
                taken = [message for message in messages if self._takes(message, line)]
                for message in taken:
                    self._process.has_sent_message = True
                    await self._deliver.send(SessionMessage(message))
                if not taken and line.strip():
                    self._process.unread_output = line
                    self._config.log(logging.INFO, f"not a message: {line[:10_000].decode(errors='replace')}")
            on_closed()
            # So that the calls which fail now can say how it ended.
            await self._process.has_exited_within(0.2)

    def _takes(self, message: types.JSONRPCMessage, line: bytes) -> bool:
        """Say whether a message is for the SDK, and note which request it answers."""
        if not isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
            return True
        if line[:1] != b"{" and (message.id, getattr(message, "result", None)) in self._replies:
            return False
        if isinstance(message.id, str) and message.id in self._named:
            return True
        number = int(message.id or 0) if _NUMBER.fullmatch(str(message.id)) else 0
        if 0 < number <= self._last_id:
            self._open.discard(number)
            self._process.unread_output = b""
            if self._notified_after is not None and number > self._notified_after:
                self._notified_after = None
            return True
        if isinstance(message, types.JSONRPCError) and self._notified_after is None and self._strays < _MAX_STRAYS:
            self._strays += 1
            self._tasks.start_soon(self._attribute, words_of(message.error), set(self._open))
        return False

    async def _attribute(self, words: str, candidates: set[int]) -> None:
        """Give an error that names no request to the one that stays unanswered. As a guess, it leaves a doubt."""
        await anyio.sleep(_STRAY_SECONDS)
        while len(candidates := candidates & self._open) > self._strays:
            await anyio.sleep(_STRAY_SECONDS)
        self._strays -= 1
        if candidates:
            self._open.remove(number := min(candidates))
            self._process.unread_output = b""
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await self._deliver.send(SessionMessage(lost_answer(number, words)))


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
            pieces.append(piece)
            if not (fits := cap.admits(piece)):
                pieces = [b"".join(pieces[:_EDGE_BYTES])[:_EDGE_BYTES], b"".join(pieces[-2:])[-_EDGE_BYTES:]]
        # It may be a prompt, after which the line never ends.
        process.unread_output = pieces[-1] or process.unread_output


def _error_for(answer: bytes, cause: str) -> list[types.JSONRPCMessage]:
    """Make an error to stand for an answer that cannot be used, if its id can be found. That fails the one call."""
    edges = answer[:_EDGE_BYTES] + answer[-_EDGE_BYTES:]
    found = _ID.search(b"".join(edges.split()))
    return [lost_answer(int(found[1] or found[2]), cause)] if found else []
