"""Listening for HTTP, and serving an ASGI application there."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from toolweave_bridge.errors import UsageError
from toolweave_system.forking import withhold

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_SHUTDOWN_SECONDS = 1


def listen(host: str, port: int, check: Callable[[Address], None]) -> socket.socket:
    """Open the listening socket. `check` first gets the host's address, and raises if that must not be used."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        check(ipaddress.ip_address(address[0]))
        listener = withhold(socket.create_server(address[:2], family=family, backlog=1024))
    except (OSError, OverflowError, UnicodeError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}") from None
    # Accepted sockets inherit it. Otherwise each answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def host_of(listener: socket.socket) -> str:
    """Give the socket's address as a URL has it."""
    host: str = listener.getsockname()[0]
    return f"[{host}]" if ":" in host else host


def url_of(listener: socket.socket) -> str:
    return f"http://{host_of(listener)}:{listener.getsockname()[1]}"


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave signals alone, since Uvicorn would close the streams of runs that are still draining."""
        return nullcontext()


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket) -> AsyncIterator["asyncio.Task[None]"]:
    """Serve the app on the socket while the block lasts."""
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
    # Longer than clients and proxies keep a connection, or one may send a call just as it is closed.
    config.timeout_keep_alive = 120
    server = _Server(config)
    task = asyncio.Task(server.serve([listener]))
    try:
        yield task
    finally:
        server.should_exit = True
        await task
