"""From an HTTP answer to what a script gets: `{status, headers, data}`, or an error with the body."""

import json
import re
from base64 import b64encode
from contextlib import suppress
from email.message import Message
from typing import Any
from urllib.parse import quote, unquote

from toolweave_bridge.errors import ToolError
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.context import Note, RunningCall
from toolweave_bridge.values.encoding import decode, encode
from toolweave_bridge.values.long_json import decode_in_pieces
from toolweave_mcp.connection_config import Dropped, Throttled, Transient, seconds_in
from toolweave_mcp.openapi.media import essence_of, kind_of
from toolweave_mcp.openapi.security import Security
from toolweave_mcp.openapi.transport import Response
from toolweave_mcp.secrets import MASK_NOTE, Secrets

_MAX_ERROR_CHARACTERS = 4000
# Mending flawed JSON cannot pause, so a longer answer would hold up the event loop.
_MENDED_CHARACTERS = 1 << 17
_NOT_JSON = object()
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")
_JSON_START = re.compile(r"\s*+[{\[]")


class AnswerReader:
    """Reads the answer of one call, and masks the secrets in it."""

    def __init__(self, tool_name: str, call: RunningCall, secrets: Secrets) -> None:
        self._tool_name, self._call, self._secrets = tool_name, call, secrets

    async def result(self, response: Response, security: Security, declared_data: str | None) -> dict[str, Any]:
        """Give what the call resolves to. `declared_data` is the kind of content that the operation declares."""
        headers = {name: value for name, value in response.headers.items() if not security.is_private_header(name)}
        if response.content:
            data = await self._data(response, declared_data)
        else:
            data = "" if declared_data == "text" and response.status == 200 else None
        return {"status": response.status, "headers": await self._masked(headers), "data": data}

    async def _data(self, response: Response, declared: str | None) -> Any:
        media_type = response.headers.get("content-type", "")
        kind, is_vague = kind_of(media_type), essence_of(media_type) in ("", "application/octet-stream")
        text = None
        if kind in ("json", "text", "form") or (declared != "binary" and (is_vague or declared == "text")):
            text = _decoded(response)
        if text is None or (kind == "binary" and _CONTROL_CHARACTER.search(text, 0, 1 << 16)):
            if kind in ("json", "text"):
                self._note("is not in the character set that it names, or UTF-8 if it names none. `.data` is a file.")
            return self._file(response, media_type)
        # Many servers send JSON under another type.
        if kind == "json" or (declared == "json" and _JSON_START.match(text)):
            if (value := await _parsed(text)) is not _NOT_JSON:
                return await self._masked(value)
            self._note("is flawed or no JSON, so `.data` is its text.")
        elif declared == "json" and response.status < 300:
            self._note(f"is {essence_of(media_type)[:100] or 'text'}, and not the JSON that is declared.")
        return await self._masked(text)

    async def _masked(self, value: Any) -> Any:
        masked = await sliced(self._secrets.mask_value, value)
        if masked is not value:
            self._call.add_note(Note(MASK_NOTE))
        return masked

    def _file(self, response: Response, media_type: str) -> dict[str, str]:
        content = self._secrets.mask_bytes(response.content)
        if content != response.content:
            self._call.add_note(Note(MASK_NOTE))
        name = _header(response, "content-disposition").get_filename() or unquote(response.url.path)
        return {
            "uri": quote(self._secrets.mask(re.split(r"[/\\]", name)[-1]) or "file", safe="", errors="replace"),
            "mimeType": self._secrets.mask(media_type).partition(";")[0].strip() or "application/octet-stream",
            "blob": b64encode(content).decode(),
        }

    def _note(self, fault: str) -> None:
        self._call.add_note(Note(self._secrets.mask(f"An answer of {self._tool_name} {fault}"), ("data",)))


def refusal_of(response: Response, secrets: Secrets, advice: str = "") -> ToolError:
    """Give the error for a status from 400. From 500, nothing tells whether the server has acted."""
    wait = seconds_in(response.headers.get("retry-after", ""))
    kind: type[ToolError] = ToolError
    if response.status >= 500:
        kind = Dropped
    elif response.status in (408, 429) or wait is not None:
        kind = Throttled
    remarks = "; ".join(filter(None, ["" if wait is None else f"it asks to wait {wait:.0f} s", advice]))
    # Cut only after it is masked, so that no secret is cut in two.
    body = _error_text(response, secrets)
    body = body[:_MAX_ERROR_CHARACTERS] + "…" * (len(body) > _MAX_ERROR_CHARACTERS)
    failure = kind(response.status_line + (f" ({remarks})" if remarks else "") + (f": {body}" if body else ""))
    if isinstance(failure, Transient):
        failure.retry_after = wait
    return failure


def _error_text(response: Response, secrets: Secrets) -> str:
    """Give an error's body in one line."""
    text = _decoded(response) or response.content.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        return secrets.mask(encode(secrets.mask_value(json.loads(text))).decode())
    return " ".join(secrets.mask(text).split())


def _header(response: Response, name: str) -> Message:
    """Give one header in the form in which the standard library reads its parameters."""
    message = Message()
    message[name] = response.headers.get(name, "")
    return message


def _decoded(response: Response) -> str | None:
    """Give a body as text, or None if it is not in its character set."""
    with suppress(ValueError, LookupError):
        charset = _header(response, "content-type").get_content_charset("utf-8")
        # Python has codecs that are no character sets, and this one takes quadratic time.
        if charset not in ("punycode", "idna"):
            return response.content.decode(charset).removeprefix("\ufeff")
    return None


async def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return await sliced(decode_in_pieces, text.encode())
    with suppress(ValueError, RecursionError):
        # This also takes a repeated key and half a surrogate pair. Encoding refuses NaN and infinity.
        return decode(encode(json.loads(text))) if len(text) <= _MENDED_CHARACTERS else _NOT_JSON
    return _NOT_JSON
