"""From a server's bytes to messages, on either transport: a cap on their size, and repairs to what is plainly meant."""

import json
import re
from collections.abc import Iterator
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec
from mcp import types

from toolweave_bridge.values.encoding import decode, encode
from toolweave_mcp.results import LONG_BYTES, LongResult, long_result

# One result may take 64 MiB, and its envelope a little more.
_MAX_BYTES = 65 << 20
# Each may become a Python object of some hundred bytes.
_MAX_BRACKETS = 3_000_000

TOO_LARGE = "its answer took over 64 MiB, or held over 3 million objects and arrays"

# Escapes that are whole, and then half a surrogate pair, which Node writes when it cuts a text short.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)
# A string, and then what Python writes for a number that is not finite.
_CONSTANTS = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)|(-?Infinity|NaN)', re.DOTALL)

_OBJECT_START = re.compile(r'\{\s*"')
# Each try may read to the end of the text.
_MAX_OBJECTS_TRIED = 8
_MAX_BATCH = 100
# Each result that we ask for has one of these.
_RESULT_MEMBERS = frozenset(
    {"content", "structuredContent", "contents", "tools", "resources", "resourceTemplates"}
    | {"protocolVersion", "resultType", "task", "taskId"}
)
_SERVERS_METHODS = ("notifications/", "elicitation/", "roots/", "ping")
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)

# How an object stands in its text. A log quotes one as in `Sent: {...}`.
_Setting = Literal["alone", "after noise", "quoted"]
_Member = TypeVar("_Member")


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


class Answer(msgspec.Struct, Generic[_Member], forbid_unknown_fields=True, gc=False):
    """A request's result, in just the form that the protocol gives it."""

    jsonrpc: Literal["2.0"]
    id: int
    result: dict[str, _Member]


_decode_answer = msgspec.json.Decoder(Answer[Any]).decode
_split_answer = msgspec.json.Decoder(Answer[msgspec.Raw]).decode


def proper_answer(text: bytes) -> Answer[Any] | None:
    """Decode a message if it is an answer that needs no repair, as nearly all are."""
    try:
        return _decode_answer(text)
    except (ValueError, RecursionError):
        return None


def long_answer(text: bytes) -> tuple[int, LongResult] | None:
    """Give the id and the result of a long answer to `tools/call`, if that can be left as it is."""
    try:
        answer = _split_answer(text) if len(text) > LONG_BYTES else None
    except (ValueError, RecursionError):
        return None
    return (answer.id, result) if answer and (result := long_result(answer.result)) else None


class Found(NamedTuple):
    """A message in a server's output."""

    message: types.JSONRPCMessage
    # If not, it may be only what the server's log says of some other exchange, and a proper answer may follow.
    is_sure: bool


def messages_in(text: bytes) -> list[Found]:
    """Find the messages in a line, an event or a body. There may be a batch, or other output around them."""
    try:
        try:
            value = decode(text)
        except ValueError:
            loose = repaired(text).decode(errors="replace")
            try:
                value = decode(loose)
            except ValueError:
                return [found for one in _objects_amid_noise(loose) if (found := _found(*one))]
    except RecursionError:
        return []
    values = value[:_MAX_BATCH] if isinstance(value, list) else [value]
    return [found for one in values if isinstance(one, dict) and (found := _found(one, "alone"))]


def _objects_amid_noise(text: str) -> Iterator[tuple[dict[str, Any], _Setting]]:
    """Give the first few JSON objects in a text, and how each stands there."""
    position = 0
    for _ in range(_MAX_OBJECTS_TRIED):
        if not (start := _OBJECT_START.search(text, position)):
            return
        before = text[position : start.start()].strip().removeprefix("\ufeff")
        try:
            value, position = _DECODER.raw_decode(text, start.start())
        except ValueError as error:
            # What lies within a broken object is data, and no message.
            position = max(start.end(), getattr(error, "pos", len(text)) - 2)
            continue
        yield value, "quoted" if before.endswith((":", ">", "=")) else "after noise" if before else "alone"


def _found(value: dict[str, Any], setting: _Setting) -> Found | None:
    """Judge whether an object is a message. The less properly it comes, the more it must look like one of MCP's.

    A server's log may quote its own exchanges with others, whose ids are small numbers as ours are.
    """
    is_labelled = "jsonrpc" in value
    is_proper = is_labelled and setting == "alone"
    given_id, method, result = value.get("id"), value.get("method"), value.get("result")
    if isinstance(given_id, float) and given_id.is_integer():
        given_id = int(given_id)
    request_id = given_id if type(given_id) in (int, str) else None
    if value.get("error") not in (None, False, ""):
        error = types.JSONRPCError(jsonrpc="2.0", id=request_id, error=as_error(value["error"]))
        return Found(error, is_proper) if is_labelled and setting != "quoted" else None
    if method and isinstance(method, str) and result is None:
        if not (is_proper or (is_labelled and setting != "quoted" and method.startswith(_SERVERS_METHODS))):
            return None
        params = value["params"] if isinstance(value.get("params"), dict) else None
        if request_id is None:
            return Found(types.JSONRPCNotification(jsonrpc="2.0", method=method, params=params), True)
        return Found(types.JSONRPCRequest(jsonrpc="2.0", id=request_id, method=method, params=params), True)
    # With `action`, it is our own reply to one of the server's questions.
    looks_right = isinstance(result, dict) and not _RESULT_MEMBERS.isdisjoint(result) and "action" not in result
    is_enveloped = is_labelled or value.keys() <= {"id", "result", "error"}
    if request_id is None or "result" not in value or not (is_proper or (looks_right and is_enveloped)):
        return None
    if not isinstance(result, dict):
        result = {} if result in (None, []) else {"content": result}
    return Found(types.JSONRPCResponse(jsonrpc="2.0", id=request_id, result=result), setting != "quoted")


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
