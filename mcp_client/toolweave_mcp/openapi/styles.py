"""OpenAPI's styles: how a value is written in a path, query, header, cookie or form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import encode

# For each location, with its default first.
STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}
# `allowReserved` lets these through. The others would end the value, or change its meaning.
_HARMLESS_RESERVED = ":/?@!$'()*,[]"

_ESCAPED_AT_ONCE = 1 << 14


def escaped(text: str, safe: str = "") -> str:
    """Percent-encode a text. It suits sliced work, since a form's value may be long."""
    pieces = []
    for start in range(0, len(text), _ESCAPED_AT_ONCE):
        checkpoint()
        pieces.append(quote(text[start : start + _ESCAPED_AT_ONCE], safe))
    return "".join(pieces)


@dataclass(frozen=True, slots=True)
class Style:
    """How one parameter, or one member of a form, is written."""

    name: str = "form"
    explodes: bool = True
    allows_reserved: bool = False
    # Whether the whole value is written as JSON.
    is_json: bool = False

    def in_path(self, name: str, value: Any) -> str:
        """Give the encoded text that takes the place of `{name}`."""
        if self.name == "matrix":
            return "".join(f";{key}={text}" if text else f";{key}" for key, text in self.pairs(name, value))
        if self.name == "label":
            return "." + self._delimited(value, "." if self.explodes else ",", escaped)
        return self._delimited(value, ",", escaped)

    def in_header(self, value: Any) -> str:
        return self._delimited(value, ",", str)

    def pairs(self, name: str, value: Any) -> list[tuple[str, str]]:
        """Give the encoded names and values for a query, cookie or form."""
        escape = partial(escaped, safe=_HARMLESS_RESERVED) if self.allows_reserved else escaped
        if self.is_json or not isinstance(value, dict | list):
            return [(escaped(name), self._delimited(value, "", escape))]
        if self.name == "deepObject":
            return [(escaped(key), escape(text)) for key, text in _bracketed(name, value)]
        if not self.explodes:
            return [(escaped(name), self._delimited(value, _DELIMITERS.get(self.name, ","), escape))]
        members = value.items() if isinstance(value, dict) else [(name, value)]
        return [(escaped(key), escape(as_text(item))) for key, member in members for item in items_of(member)]

    def _delimited(self, value: Any, delimiter: str, escape: Callable[[str], str]) -> str:
        if self.is_json:
            return escape(encode(value).decode())
        if not isinstance(value, dict):
            return delimiter.join(escape(as_text(item)) for item in items_of(value))
        link = "=" if self.explodes else delimiter
        return delimiter.join(
            escape(key) + link + escape(as_text(member)) for key, member in value.items() if member is not None
        )


def as_text(value: Any) -> str:
    """Give text as it is, and any other value as JSON."""
    checkpoint()
    return value if isinstance(value, str) else encode(value).decode()


def items_of(value: Any) -> list[Any]:
    """Give a list's items, or any other value alone. A null member is one that is not given."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _bracketed(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Flatten a value to `a[b][0][c]=1`. OpenAPI defines one level, and servers agree on the deeper ones."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _bracketed(f"{name}[{key}]", member)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _bracketed(f"{name}[{index if isinstance(item, dict | list) else ''}]", item)
    elif value is not None:
        yield name, as_text(value)
