"""JSON over HTTP, with retries. One engine's providers share its connections."""

import asyncio
import math
import random
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import httpx

from toolweave_bridge.errors import ToolError, describe
from toolweave_bridge.models.pricing import NotBilled
from toolweave_bridge.models.schemas import Malformed
from toolweave_bridge.values.encoding import NotJson, encode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_sandbox.wire import MAX_VALUE_BYTES

TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)})
_RETRIES = 2
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
_MEANINGS = {401: "refused the key", 403: "refused the request", 429: "is rate limited"}


class Transport:
    """An HTTP client for providers' APIs, which opens its connections on first use."""

    def __init__(self) -> None:
        self._client: httpx.AsyncClient | None = None

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def post(self, url: str, body: Any, headers: Mapping[str, str], retry_on: Collection[int]) -> Any:
        """Post JSON, and give the decoded answer.

        A status in `retry_on` or a failure to connect is retried, unless `retry_on` is empty. Raise `NotBilled` if the
        provider did no work, and `ToolError` if it may have.
        """
        content = encode(body)
        retries = _RETRIES if retry_on else 0
        for attempt in range(retries + 1):
            wait = _FIRST_WAIT * 2**attempt * random.uniform(0.75, 1)
            try:
                response, received = await self._post_once(url, content, headers)
            except httpx.HTTPError as error:
                fault = f"The request failed: {describe(error)}"
                # Any later fault may come after the work was done and billed.
                if not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise ToolError(fault) from None
            else:
                if response.is_success:
                    return _decoded(received)
                status = response.status_code
                wait = _retry_after(response, wait)
                fault = f"The service {_MEANINGS.get(status, 'failed')} (HTTP {status}): {_error_text(received)}"
                if status not in retry_on or wait > _LONGEST_WAIT:
                    break
            if attempt < retries:
                await asyncio.sleep(wait)
        raise NotBilled(fault)

    async def _post_once(
        self, url: str, content: bytes, headers: Mapping[str, str]
    ) -> tuple[httpx.Response, bytearray]:
        """Send one request, and read its answer up to the size limit."""
        # The run's deadline bounds the wait for an answer, and each run its own connections.
        self._client = self._client or httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=10), limits=httpx.Limits(max_keepalive_connections=20)
        )
        headers = {"Content-Type": "application/json", **headers}
        received = bytearray()
        async with self._client.stream("POST", url, content=content, headers=headers) as response:
            async for chunk in response.aiter_bytes():
                received += chunk
                if len(received) > MAX_VALUE_BYTES:
                    raise ToolError("The answer takes more than 64 MiB")
        return response, received


def error_in(body: Any) -> str | None:
    """Give the message of a body that reports an error."""
    match body:
        case {"error": {"message": str(message)} | str(message)}:
            return message
        case {"error": error} if error:
            return encode(error).decode()
    return None


def _decoded(received: bytearray) -> Any:
    try:
        return decode_untrusted(received)
    except NotJson as error:
        raise Malformed(error) from None


def _error_text(received: bytearray) -> str:
    """Give the message in an error's body, or else the body's start."""
    with suppress(NotJson):
        if message := error_in(decode_untrusted(received)):
            return message
    return received[:4096].decode(errors="replace")


def _retry_after(response: httpx.Response, default: float) -> float:
    """Give the seconds in the `Retry-After` header, or the default."""
    with suppress(ValueError):
        if not math.isnan(seconds := float(response.headers.get("Retry-After", ""))):
            return seconds
    return default
