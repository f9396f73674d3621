"""Write text from tools into TypeScript, so that it stays a comment, a name or a literal."""

import json
import re
from collections.abc import Mapping
from typing import Any

_IDENTIFIER = re.compile(r"[A-Za-z_$][A-Za-z0-9_$]*")
# Control characters, line separators, overrides of the text's direction, and halves of surrogate pairs.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LARGEST_SAFE_INTEGER = 2**53 - 1
_LONGEST_COMPOUND_LITERAL = 2000


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: object) -> str:
    """Collapse whitespace. What is not text gives nothing."""
    return _escape(" ".join(text.split())) if isinstance(text, str) else ""


def first_sentence(description: str) -> str:
    """Give the start of a description, up to the end of its first sentence or line."""
    return re.split(r"(?<=[.!?])\s|(?<=。)|\n", description.strip()[:200], maxsplit=1)[0]


def comment(*lines: str) -> str:
    """Make a block comment that none of its lines can close."""
    body = "\n * ".join(_escape(line) for line in lines).replace("*/", "*\\/")
    return f"/** {body} */"


def member_name(name: str) -> str:
    """Spell the name of a property or method."""
    # A bare `new(...)` would declare a constructor.
    if _IDENTIFIER.fullmatch(name) and name != "new":
        return name
    return _escape(json.dumps(name, ensure_ascii=False))


def indent(text: str) -> str:
    return "  " + text.replace("\n", "\n  ")


def _as_dict(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError("not JSON")


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict)


def preview(value: object, limit: int) -> str:
    """Give a value's JSON, ending in an ellipsis where it passes `limit` or stops being JSON."""
    text = ""
    try:
        # Encoding lazily keeps the cost within the limit, however far the value expands.
        for piece in _ENCODER.iterencode(value):
            text += piece
            if len(text) > limit:
                return text[:limit] + "…"
    except (TypeError, ValueError, RecursionError):
        return text + "…"
    return text


def literal(value: object) -> str | None:
    """Give the type that holds just this JSON value, if it can be written."""
    if isinstance(value, str):
        return _escape(json.dumps(value, ensure_ascii=False))
    text = preview(value, _LONGEST_COMPOUND_LITERAL)
    if text.endswith("…"):
        return None
    # A script holds such an integer as a BigInt; a plain literal would lose digits.
    return f"{text}n" if isinstance(value, int) and abs(value) > _LARGEST_SAFE_INTEGER else _escape(text)
