"""The host's end of a worker's socket, on an event loop that can say when a socket is ready."""

import asyncio
import contextvars
import socket
from collections import deque
from collections.abc import Callable, Sequence

from toolweave_system.awake import StayAwake

_READ_BYTES = 1 << 18
_JOINED_BYTES = 1 << 20


class CallbackChannel:
    """A `Channel` that uses callbacks alone, since a task switch for each frame would cost more than a short script."""

    def __init__(self, connection: socket.socket, scratch: memoryview) -> None:
        self.on_data: Callable[[memoryview], None] = lambda data: None
        self.on_lost: Callable[[bool], None] = lambda unread: None
        self.closed = False
        self._socket, self._scratch = connection, scratch
        # The loop is given this, since it would spell out a socket in an error that it then ignores.
        self._descriptor = connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[memoryview] = deque()
        self._awake = StayAwake()
        self._drained: asyncio.Event | None = None
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _JOINED_BYTES)
        self.resume_reading()

    @staticmethod
    def new_scratch() -> memoryview:
        """Make the buffer into which a channel reads. Channels on one event loop can share it."""
        return memoryview(bytearray(_READ_BYTES))

    def send(self, parts: Sequence[bytes | memoryview], size: int) -> None:
        if self.closed:
            return
        is_backed_up = bool(self._unsent)
        if size < _JOINED_BYTES:
            parts = [b"".join(parts)]
        self._unsent.extend(map(memoryview, parts))
        if not is_backed_up and not self._write():
            self._loop.add_writer(self._descriptor, self._write_more)
        self._awake.asked()

    async def drain(self) -> None:
        if self._unsent:
            self._drained = asyncio.Event()
            await self._drained.wait()

    def pause_reading(self) -> None:
        if not self.closed:
            self._loop.remove_reader(self._descriptor)

    def resume_reading(self) -> None:
        if not self.closed:
            # The loop keeps the context in which a reader was added, and this worker will serve other callers.
            contextvars.Context().run(self._loop.add_reader, self._descriptor, self._read)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._socket.close()
            self._unsent.clear()
            self._note_drained()

    def _write(self) -> bool:
        """Send what the socket takes, and say whether nothing is left."""
        try:
            while self._unsent:
                sent = self._socket.send(self._unsent[0])
                if sent < len(self._unsent[0]):
                    self._unsent[0] = self._unsent[0][sent:]
                    return False
                self._unsent.popleft()
        except BlockingIOError:
            return False
        except OSError:
            self._report_lost(unread=True)
        return True

    def _write_more(self) -> None:
        if self._write() and not self.closed:
            self._loop.remove_writer(self._descriptor)
            self._note_drained()

    def _note_drained(self) -> None:
        if self._drained:
            self._drained.set()

    def _read(self) -> None:
        try:
            count = self._socket.recv_into(self._scratch)
        except BlockingIOError:
            return
        except OSError:
            self._report_lost(unread=True)
            return
        if count:
            self._awake.answered()
            self.on_data(self._scratch[:count])
        else:
            self._report_lost(unread=False)

    def _report_lost(self, *, unread: bool) -> None:
        self.close()
        self.on_lost(unread)
