"""A result's images and sounds, with the members by which `image()` and `file()` know them."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_ai import BinaryContent, ImageUrl

from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.values.encoding import MAX_DEPTH, NotJson, decode, encode

_PLAIN = frozenset((str, int, float, bool, type(None)))


async def with_blocks(result: Any) -> Any:
    """Give a result in which each image and sound, at any depth, is also a block of MCP's. It keeps its own members."""
    if type(result) in _PLAIN:
        return result
    try:
        return await sliced(_converted, result, 0)
    except NotJson:
        # The pipeline says what is wrong with it.
        return result


def _converted(value: Any, depth: int) -> Any:
    """Convert a value. What holds no media is shared, and not copied."""
    checkpoint()
    if depth > MAX_DEPTH:
        raise NotJson
    if isinstance(value, BinaryContent | ImageUrl):
        return _marked(decode(encode(value)))
    members = _members_of(value)
    converted = [one if type(one) in _PLAIN else _converted(one, depth + 1) for one in members]
    if all(new is old for new, old in zip(converted, members, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, converted, strict=True))
    # A model or dataclass decides for itself how its members are written.
    return converted if isinstance(value, list | tuple) else _marked(decode(encode(value)))


def _members_of(value: Any) -> list[Any]:
    members: Iterable[Any] = ()
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
    elif isinstance(value, BaseModel):
        members = (member for _, member in value)
    elif is_dataclass(value) and not isinstance(value, type):
        members = (getattr(value, field.name, None) for field in fields(value))
    return list(members)


def _marked(json: Any) -> Any:
    """Add the members to each image and sound in JSON."""
    checkpoint()
    if isinstance(json, list):
        return list(map(_marked, json))
    if not isinstance(json, dict):
        return json
    if json.get("kind") == "image-url" and "url" in json:
        return {"image_url": json["url"], **json}
    if json.get("kind") == "binary" and (kind := str(json.get("media_type")).partition("/")[0]) in ("image", "audio"):
        return {"type": kind, "mimeType": json["media_type"], **json}
    return {key: _marked(member) for key, member in json.items()}
