"""Python values as JSON. A value is written exactly, or refused with its path."""

import dataclasses
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping, Set, ValuesView
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any

import msgspec
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_jsonable_python

from toolweave_bridge.errors import at_path
from toolweave_bridge.slicing import LONG_JSON_BYTES, checkpoint, sliced, yield_to_loop
from toolweave_bridge.values.arrays import from_numpy_or_pandas
from toolweave_sandbox.wire import MAX_VALUE_BYTES

MAX_DEPTH = 200
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
# In bytes of JSON.
TOO_SHORT_TO_BE_DEEP = 2 * MAX_DEPTH

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))

Json = bytes | bytearray
Path = tuple[int | str, ...]
# Gives a simpler value for one that msgspec does not know.
Convert = Callable[[Any], Any]


class NotJson(ValueError):
    """JSON cannot hold the value."""


class UnknownType(NotJson):
    """There is no rule for values of this type."""


@cache
def _traits_of(model: type[BaseModel]) -> tuple[bool, bool]:
    """Say whether a model may hold bytes or untyped values, and whether it is a SQLModel table."""
    is_loose = re.search("'type': '(bytes|any)'|'extra_behavior': 'allow'", repr(model.__pydantic_core_schema__))
    return bool(is_loose), "sqlalchemy" in sys.modules and hasattr(model, "__mapper__")


def simplify(value: Any) -> Any:
    """Convert one value that msgspec does not know. Raise `UnknownType` if we do not know it either."""
    if isinstance(value, BaseModel):
        is_loose, is_table = _traits_of(type(value))
        if is_table:
            # A commit empties a row until something reads it, and `model_dump` does not count.
            for name in list(sys.modules["sqlalchemy"].inspect(value).expired_attributes):
                getattr(value, name)
        try:
            # In JSON mode pydantic reads bytes as UTF-8 text, and writes an untyped infinity as null.
            return value.model_dump(mode="python" if is_loose else "json", by_alias=True)
        except PydanticSerializationError:
            # That mode also fails on a member of an arbitrary type, which the other leaves to us.
            return value.model_dump(by_alias=True)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque | range | Set | ValuesView):
        return list(value)
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    if (plain := from_numpy_or_pandas(value)) is not NotImplemented:
        return plain
    if not hasattr(value, "__next__"):
        with suppress(PydanticSerializationError):
            return to_jsonable_python(value)
    raise UnknownType(f"a {type(value).__name__} is not JSON")


_NON_FINITE_IN_MSGPACK = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_FAILURES = (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError)

_to_json, _to_msgpack = msgspec.json.encode, msgspec.msgpack.encode
decode = msgspec.json.Decoder().decode


def encode(value: Any, convert: Convert = simplify) -> bytes:
    """Give a value as JSON. Raise `NotJson` for what JSON cannot hold. `convert` may see a value several times."""
    json = _encode_unchecked(value, convert)
    return json if json and (b"null" not in json or _is_exact(value, convert)) else _encode_checked(value, convert)


async def encode_in_slices(result: Any, convert: Convert) -> bytes:
    """Encode a tool's result, and refuse one past the limit. The event loop has turns while a large one is checked."""
    # This first pass is one step, so that no other task changes the result half way through.
    json = _encode_unchecked(result, convert)
    if json and len(json) > LONG_JSON_BYTES:
        check_length(json)
        await yield_to_loop()
    if json and (b"null" not in json or _is_exact(result, convert)):
        return json
    del json
    json = await sliced(_encode_checked, result, convert)
    check_length(json)
    return json


def check_length(json: bytes) -> None:
    """Raise `NotJson` if this is more than one result may take."""
    if len(json) > MAX_VALUE_BYTES:
        raise NotJson(f"it takes {len(json):,} bytes, and one result may take 64 MiB")


def _encode_unchecked(value: Any, convert: Convert) -> bytes | None:
    try:
        return _to_json(value, enc_hook=convert)
    except _FAILURES:
        return None


def _is_exact(value: Any, convert: Convert) -> bool:
    """Say whether the value is sure to hold no NaN or infinity, which msgspec writes as null."""
    try:
        # MessagePack keeps them, and is far quicker than a walk in Python.
        return not _NON_FINITE_IN_MSGPACK.search(_to_msgpack(value, enc_hook=convert))
    except _FAILURES:
        return False


def _encode_checked(value: Any, convert: Convert) -> bytes:
    return _to_json(_checked(value, (), set(), convert), enc_hook=convert)


def to_valid_unicode(text: str) -> str:
    """Replace each half of a surrogate pair that stands alone with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _checked(value: Any, path: Path, ancestors: set[int], convert: Convert) -> Any:
    """Copy a value with its text made valid, and raise at its first fault. This is the slow way."""
    checkpoint()
    if type(value) is str:
        return to_valid_unicode(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise NotJson(at_path(path, f"{value} is not JSON"))
    if value is None or type(value) in (bool, float):
        return value
    if id(value) in ancestors:
        raise NotJson(at_path(path, "a circular reference is not JSON"))
    if len(path) > MAX_DEPTH:
        raise NotJson(TOO_DEEP)
    ancestors.add(id(value))
    try:
        members = _members(value, path, convert)
        if isinstance(members, dict):
            return {
                _checked_key(key, path, convert): _checked(item, (*path, str(key)), ancestors, convert)
                for key, item in members.items()
            }
        if isinstance(members, list):
            return [_checked(item, (*path, index), ancestors, convert) for index, item in enumerate(members)]
        return members if type(members) in (int, type(value)) else _checked(members, path, ancestors, convert)
    finally:
        ancestors.discard(id(value))


def _members(value: Any, path: Path, convert: Convert) -> Any:
    """Give a container's members as a dict or list, and anything else as a simpler value."""
    try:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, list | tuple | deque | Set):
            return list(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        unknown: list[Any] = []
        _to_json(value, enc_hook=unknown.append)
        if unknown and unknown[0] is value:
            # Only one level, so that a fault further in is told with its path.
            return convert(value)
        _to_json(value, enc_hook=convert)
        return msgspec.to_builtins(value, enc_hook=convert)
    except _FAILURES as error:
        raise NotJson(at_path(path, str(error))) from None


def _checked_key(key: Any, path: Path, convert: Convert) -> Any:
    if isinstance(key, str):
        return to_valid_unicode(key)
    try:
        _to_json({key: None}, enc_hook=convert)
    except _FAILURES:
        raise NotJson(at_path(path, f"a {type(key).__name__} cannot be a key in JSON")) from None
    return key


def check_depth(json: bytes | bytearray) -> None:
    """Raise `NotJson` if valid JSON is nested too deep. A walk over the value in Python would be far slower.

    It is for JSON that no VM reads or writes. The guest checks the rest as it parses.
    """
    if len(json) <= TOO_SHORT_TO_BE_DEEP:
        return
    unescaped = bytes(json).replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_SQUARE, _ALL_BUT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        # Each pass removes the innermost level.
        if not (brackets := brackets.replace(b"[]", b"")):
            return
    raise NotJson(TOO_DEEP)


def base64_size(data: str) -> int:
    """Count the bytes that padded base64 stands for, without decoding it."""
    return len(data) // 4 * 3 - data[-2:].count("=")


def digest_of(value: Any) -> str:
    """Hash a JSON value. The order of an object's members makes no difference."""
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def decode_start(json: bytes) -> Any:
    """Decode JSON that may be cut off at any place. Give None if it is not even the start of JSON."""
    with suppress(ValueError):
        return from_json(json, allow_partial="trailing-strings")
    return None
