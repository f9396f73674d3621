"""Sockets between this process and its children. Every kind of event loop can watch those, and not all can a pipe."""

import socket
import threading
from contextlib import suppress
from typing import IO

_READ_BYTES = 1 << 18


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Connect two sockets, which Windows does over the loopback address."""
    one, other = socket.socketpair()
    # Older releases of Python take whoever connects first.
    if one.getpeername() != other.getsockname():
        one.close()
        other.close()
        raise ConnectionError(0, "another program connected to a private socket")
    for end in (one, other):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return one, other


def as_socket(pipe: IO[bytes]) -> socket.socket:
    """Give a socket that stands for an unbuffered pipe. A thread copies between them until either is closed."""
    ours, near = socket_pair()

    def copy() -> None:
        with suppress(OSError), pipe, near:
            if pipe.readable():
                while data := pipe.read(_READ_BYTES):
                    near.sendall(data)
            else:
                while rest := near.recv(_READ_BYTES):
                    while rest:
                        rest = rest[pipe.write(rest) :]

    threading.Thread(target=copy, name="toolweave pipe", daemon=True).start()
    return ours
