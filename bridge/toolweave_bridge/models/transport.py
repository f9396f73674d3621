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
from toolweave_bridge.models.shapes import Malformed
from toolweave_bridge.values.encoding import NotJson, encode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_sandbox.wire import MAX_VALUE_BYTES

PASSING_FAULTS = frozenset({408, 429, *range(500, 600)})
_RETRIES = 2
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
_MEANINGS = {401: "refused the key", 403: "refused the request", 429: "is rate limited"}


class Transport:
    def __init__(self) -> None:
        self._client: httpx.AsyncClient | None = None

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def post(self, url: str, body: Any, headers: Mapping[str, str], retry_on: Collection[int]) -> Any:
        content, retries = encode(body), _RETRIES if retry_on else 0
        for attempt in range(retries + 1):
            wait = _FIRST_WAIT * 2**attempt * random.uniform(0.75, 1)
            try:
                response, received = await self._exchange(url, content, headers)
            except httpx.HTTPError as error:
                fault = f"The request failed: {describe(error)}"
                # Any later fault may come after the work was done and billed.
                if not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise ToolError(fault) from None
            else:
                if response.is_success:
                    return _decoded(received)
                status, wait = response.status_code, _asked_wait(response, wait)
                fault = f"The service {_MEANINGS.get(status, 'failed')} (HTTP {status}): {_complaint(received)}"
                if status not in retry_on or wait > _LONGEST_WAIT:
                    break
            if attempt < retries:
                await asyncio.sleep(wait)
        raise NotBilled(fault)

    async def _exchange(self, url: str, content: bytes, headers: Mapping[str, str]) -> tuple[httpx.Response, bytearray]:
        # The run's deadline bounds the wait for an answer, and each run its own connections.
        self._client = self._client or httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=10), limits=httpx.Limits(max_keepalive_connections=20)
        )
        received, headers = bytearray(), {"Content-Type": "application/json", **headers}
        async with self._client.stream("POST", url, content=content, headers=headers) as response:
            async for chunk in response.aiter_bytes():
                received += chunk
                if len(received) > MAX_VALUE_BYTES:
                    raise ToolError("The answer takes more than 64 MiB")
        return response, received


def error_in(body: Any) -> str | None:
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


def _complaint(received: bytearray) -> str:
    with suppress(NotJson):
        if message := error_in(decode_untrusted(received)):
            return message
    return received[:4096].decode(errors="replace")


def _asked_wait(response: httpx.Response, default: float) -> float:
    with suppress(ValueError):
        if not math.isnan(seconds := float(response.headers.get("Retry-After", ""))):
            return seconds
    return default
