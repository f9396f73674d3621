"""From a server's bytes to messages, on either transport: a cap on their size, and repairs to what is plainly meant."""

import json
import re
from contextlib import suppress
from typing import Any

from mcp import types

from toolweave_bridge.values.encoding import decode, encode

# One result may take 64 MiB, and its envelope a little more.
_MAX_BYTES = 65 << 20
# Each may become a Python object of some hundred bytes.
_MAX_BRACKETS = 3_000_000

TOO_LARGE = "its answer took over 64 MiB, or held over 3 million objects and arrays"

# Escapes that are whole, and then half a surrogate pair, which Node writes when it cuts a text short.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)
# A string, and then what Python writes for a number that is not finite.
_CONSTANTS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(-?Infinity|NaN)')

_OBJECT_START = re.compile(r'\{\s*"')
# Each try may read to the end of the text.
_MAX_OBJECTS_TRIED = 8
_ANSWER_MEMBERS = {"id", "result", "error"}
_SERVERS_METHODS = ("notifications/", "elicitation/", "roots/", "ping")
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)


class MessageCap:
    """Counts one message as it arrives, against the cap on its size."""

    def __init__(self) -> None:
        self._bytes = self._brackets = 0

    def admits(self, piece: bytes) -> bool:
        """Count a piece of the message, and say whether it still fits."""
        self._bytes += len(piece)
        self._brackets += piece.count(b"{") + piece.count(b"[")
        return self._bytes <= _MAX_BYTES and self._brackets <= _MAX_BRACKETS


def repaired(text: bytes) -> bytes:
    """Mend JSON that a strict parser would refuse, though its sender's does not.

    Half a surrogate pair becomes U+FFFD, and a number that is not finite becomes null.
    """
    if b"\\ud" in text or b"\\uD" in text:
        text = _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)
    if text.lstrip().startswith(b"{") and (b"Infinity" in text or b"NaN" in text):
        text = _CONSTANTS.sub(lambda found: b"null" if found[1] else found[0], text)
    return text


def messages_in(text: bytes) -> list[types.JSONRPCMessage]:
    """Read the messages in a line, an event or a body. There may be a batch, or other output around them."""
    try:
        try:
            value = decode(text)
        except ValueError:
            value = _decode_amid_noise(repaired(text).decode(errors="replace"))
    except RecursionError:
        return []
    return [message for one in (value if isinstance(value, list) else [value]) if (message := _as_message(one))]


def _decode_amid_noise(text: str) -> Any:
    """Decode a text that is JSON, or else give the JSON-RPC objects that stand in it."""
    with suppress(ValueError):
        return decode(text)
    found, position = [], 0
    for _ in range(_MAX_OBJECTS_TRIED):
        if not (start := _OBJECT_START.search(text, position)):
            break
        try:
            value, position = _DECODER.raw_decode(text, start.start())
        except ValueError as error:
            # What lies within a broken object is data, and no message.
            position = max(start.end(), getattr(error, "pos", len(text)) - 2)
            continue
        # A server's log may quote the requests that it gets.
        if "jsonrpc" in value and str(value.get("method", "ping")).startswith(_SERVERS_METHODS):
            found.append(value)
    return found


def _as_message(value: Any) -> types.JSONRPCMessage | None:
    """Make a message of an object that is meant as one, though its members may be missing or of another type."""
    if not isinstance(value, dict) or not ("jsonrpc" in value or (len(value) > 1 and value.keys() <= _ANSWER_MEMBERS)):
        return None
    given_id, method, result = value.get("id"), value.get("method"), value.get("result")
    if isinstance(given_id, float) and given_id.is_integer():
        given_id = int(given_id)
    request_id = given_id if type(given_id) in (int, str) else None
    if value.get("error"):
        return types.JSONRPCError(jsonrpc="2.0", id=request_id, error=as_error(value["error"]))
    if method and isinstance(method, str) and result is None:
        params = value["params"] if isinstance(value.get("params"), dict) else None
        if request_id is None:
            return types.JSONRPCNotification(jsonrpc="2.0", method=method, params=params)
        return types.JSONRPCRequest(jsonrpc="2.0", id=request_id, method=method, params=params)
    if request_id is None:
        return None
    if not isinstance(result, dict):
        result = {} if result in (None, []) else {"content": result}
    return types.JSONRPCResponse(jsonrpc="2.0", id=request_id, result=result)


def as_error(error: Any) -> types.ErrorData:
    """Read an error of any shape, and keep its words."""
    members = error if isinstance(error, dict) else {"message": error}
    code, message = members.get("code"), members.get("message")
    if not (message and isinstance(message, str)):
        return types.ErrorData(code=code if type(code) is int else types.INTERNAL_ERROR, message=encode(error).decode())
    if type(code) is int:
        return types.ErrorData(code=code, message=message, data=members.get("data"))
    others = {name: member for name, member in members.items() if name != "message"}
    return types.ErrorData(code=types.INTERNAL_ERROR, message=message, data=others)


def words_of(error: types.ErrorData) -> str:
    """Give an error's message, and then its data."""
    return error.message + (f" {encode(error.data).decode()}" if error.data else "")


def lost_answer(request_id: types.RequestId, cause: str) -> types.JSONRPCError:
    """Make an error to stand for an answer that cannot be used. Its code says that the server may have acted."""
    return types.JSONRPCError(
        jsonrpc="2.0", id=request_id, error=types.ErrorData(code=types.PARSE_ERROR, message=cause)
    )


def as_json(message: types.JSONRPCMessage) -> bytes:
    return message.model_dump_json(by_alias=True, exclude_unset=True).encode()
