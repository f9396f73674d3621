"""One exchange over HTTP, with nothing done unasked: no retry, no redirect, and no cookie that is kept."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import unquote_plus

import httpx2

from toolweave_bridge.errors import ToolError
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.tools.tool import AnswerLost
from toolweave_mcp.connection_config import Dropped, TimedOut, Transient
from toolweave_mcp.openapi.addresses import without_secrets
from toolweave_mcp.openapi.security import Credentials
from toolweave_mcp.openapi.styles import escaped

_REDIRECTS = (301, 302, 303, 307, 308)
_ERROR_BYTES, _ERROR_SECONDS = 1 << 16, 2.0
# Many servers close an idle connection after 5 s. A write that is sent just then would be uncertain.
_CONNECTIONS = httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2)
_USUAL_HEADERS = {"user-agent": "toolweave", "accept-encoding": "gzip"}


@dataclass(slots=True)
class Response:
    """An answer, decompressed. Of one that reports an error, `content` is only the start."""

    url: httpx2.URL
    status: int
    headers: httpx2.Headers
    content: bytearray = field(default_factory=bytearray)

    @property
    def status_line(self) -> str:
        return f"HTTP {self.status} {httpx2.codes.get_reason_phrase(self.status)}".rstrip()

    @property
    def is_redirect(self) -> bool:
        return self.status in _REDIRECTS

    @property
    def redirect_target(self) -> httpx2.URL | None:
        """Where it redirects to, if it does and that is a URL."""
        if self.is_redirect and (location := self.headers.get("location")):
            with suppress(httpx2.InvalidURL, ValueError):
                return self.url.join(location)
        return None


class _UnloggedUrl(httpx2.URL):
    """A URL that is printed without its login and query. The client logs each request's, and a key may be in it."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class Transport:
    """The connections to one API, through any proxy unless it `is_direct`. Making it blocks for a moment."""

    def __init__(self, *, is_direct: bool) -> None:
        # Principals share the connections, so no answer may leave anything behind.
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self._client = httpx2.AsyncClient(
            cookies=no_cookies, timeout=None, limits=_CONNECTIONS, trust_env=not is_direct
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def exchange(self, request: httpx2.Request, *, seconds: float, max_bytes: int) -> Response:
        """Send a request once, and read its answer.

        Raise `AnswerLost` if the server may have acted, and another `ToolError` if not. The message is not masked.
        """
        is_sent, answer = False, None

        async def note_sending(event: str, info: Mapping[str, Any]) -> None:
            nonlocal is_sent
            # A proxy is first asked for a tunnel.
            is_sent |= event.endswith("send_request_headers.started") and info["request"].method != b"CONNECT"

        request.extensions["trace"] = note_sending
        try:
            async with asyncio.timeout(seconds) as deadline:
                response = await self._client.send(request, stream=True)
                answer = Response(httpx2.URL(request.url), response.status_code, response.headers)
                try:
                    await _read(response, answer, deadline, max_bytes)
                finally:
                    await response.aclose()
        except ToolError:
            raise
        # Whatever else goes wrong, the caller must learn whether the request was sent.
        except Exception as error:
            # The status of a refusal or a redirect tells all that matters.
            if not (answer and answer.status >= 300):
                raise _failure(error, seconds, answer, is_sent=is_sent) from None
        return answer


def with_credentials(
    method: str, url: httpx2.URL, headers: Mapping[str, str], content: bytes | None, credentials: Credentials
) -> httpx2.Request:
    """Make a request with all that the host adds. That wins over `headers`, except for the body's own type."""
    added = credentials.values
    whole = {**_USUAL_HEADERS, **headers, **added["header"]}
    if "content-type" in headers:
        whole["content-type"] = headers["content-type"]
    if cookies := [f"{name}={value}" for name, value in added["cookie"].items()]:
        whole["cookie"] = "; ".join(filter(None, [*cookies, headers.get("cookie")]))
    if added["query"]:
        # A redirect may have kept them.
        parts = url.query.decode().split("&")
        kept = [part for part in parts if part and unquote_plus(part.partition("=")[0]) not in added["query"]]
        kept += (f"{escaped(name)}={escaped(value)}" for name, value in added["query"].items())
        url = url.copy_with(query="&".join(kept).encode())
    request = httpx2.Request(method, url, headers=whole, content=content)
    request.url = _UnloggedUrl(request.url)
    return request


async def _read(response: httpx2.Response, answer: Response, deadline: asyncio.Timeout, max_bytes: int) -> None:
    """Read a body into `answer`. The decoders give a megabyte at a time, so a small body cannot expand unchecked."""
    if is_error := answer.status >= 400:
        deadline.reschedule(min(deadline.when() or 0, asyncio.get_running_loop().time() + _ERROR_SECONDS))
    pacer = Pacer()
    async for chunk in response.aiter_bytes():
        answer.content += chunk
        if is_error and len(answer.content) > _ERROR_BYTES:
            return
        if len(answer.content) > max_bytes:
            raise AnswerLost(f"it answered {answer.status_line}, with a body of over {max_bytes >> 20} MiB")
        if pacer.must_wait:
            await pacer.wait()


def _failure(error: Exception, seconds: float, answer: Response | None, *, is_sent: bool) -> ToolError:
    is_timeout = isinstance(error, TimeoutError)
    if not is_sent:
        if is_timeout:
            return ToolError(f"it could not be reached in {seconds:g} s, so nothing was sent")
        return Transient(f"it cannot be reached ({str(error) or type(error).__name__}), so nothing was sent")
    begun = f"it answered {answer.status_line}, but " if answer else ""
    if is_timeout:
        return TimedOut(f"{begun}{'the body did not end' if answer else 'it did not answer'} in {seconds:g} s")
    if isinstance(error, httpx2.DecodingError):
        return AnswerLost(f"{begun}the body is not compressed as its Content-Encoding says")
    return Dropped(f"{begun}the connection was lost ({str(error) or type(error).__name__})")
