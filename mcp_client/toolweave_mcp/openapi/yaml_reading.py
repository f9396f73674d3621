"""YAML as OpenAPI prescribes it: version 1.2, with text for keys and nothing that JSON cannot hold.

PyYAML's own loaders follow 1.1, where `no` is false, `2024-01-01` is a date and `200:` is a number. They also recurse
on the native stack, and cannot pause. So values are built here, from its parser's events.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import yaml

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import MAX_DEPTH, TOO_DEEP

# A few lines of aliases can stand for billions of values.
_MOST_REPEATED_VALUES = 2_000_000
# A long text counts as several values, since each alias of it is written out in the end.
_CHARACTERS_PER_VALUE = 64
_WORDS = {
    spelling: value
    for word, value in (("true", True), ("false", False), ("null", None))
    for spelling in (word, word.title(), word.upper())
} | {"~": None, "": None}
# With a leading zero it is a code, such as a month or a postcode.
_NUMBER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,99})(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_PASTED_SPACE = re.compile(r"^ *+(?:-|[\w$]++:)?\u00a0", re.MULTILINE)
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(slots=True)
class _Open:
    """A mapping or sequence that has begun and not ended."""

    value: dict[str, Any] | list[Any]
    anchor: str | None
    # How many values the document had when it began.
    count_before: int
    # The key whose value comes next.
    key: str | None = None
    # How many levels its deepest member has.
    levels: int = 0


def parse_yaml(text: str) -> Any:
    """Give the one document in a text, or raise a `ValueError` that names the line at fault."""
    builder = _Builder()
    try:
        for event in yaml.parse(text, _PARSER):
            checkpoint()
            try:
                builder.take(event)
            except ValueError as error:
                raise ValueError(f"{_where(event.start_mark)}{error}") from None
    except yaml.MarkedYAMLError as error:
        # The parser takes it for a letter, and so stops somewhere later.
        if pasted := _PASTED_SPACE.search(text):
            line = text.count("\n", 0, pasted.end()) + 1
            raise ValueError(f"line {line} has a no-break space (U+00A0). Type it again") from None
        raise ValueError(f"{_where(error.problem_mark)}{error.problem} {error.context or ''}".strip()) from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    documents = [document for document in builder.documents if document is not None]
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents")
    return documents[0] if documents else None


def _where(mark: Any) -> str:
    return f"line {mark.line + 1}: " if mark else ""


class _Builder:
    """Builds values from events. An alias shares its anchor's value, and counts as all its values and levels."""

    def __init__(self) -> None:
        self.documents: list[Any] = []
        self._open = [_Open(self.documents, None, 0)]
        self._anchored: dict[str, tuple[Any, int, int]] = {}
        self._count = self._repeated = 0

    def take(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.ScalarEvent):
            inner = self._open[-1]
            is_key = inner.key is None and isinstance(inner.value, dict)
            is_text = is_key or event.style or event.tag in ("!", "tag:yaml.org,2002:str")
            count = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            self._count += count
            self._add(event.value if is_text else _plain_value(event.value), event.anchor, count, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._open) > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            self._open.append(_Open({} if isinstance(event, yaml.MappingStartEvent) else [], event.anchor, self._count))
            self._count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = self._open.pop()
            self._add(ended.value, ended.anchor, self._count - ended.count_before, ended.levels + 1)
        elif isinstance(event, yaml.AliasEvent):
            self._repeat(event.anchor or "")

    def _repeat(self, anchor: str) -> None:
        if anchor not in self._anchored:
            raise ValueError(f"the alias *{anchor} has no anchor that ends before it. For a circle, use `$ref`")
        value, count, levels = self._anchored[anchor]
        if len(self._open) - 1 + levels > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        self._count += count
        self._repeated += count
        if self._repeated > _MOST_REPEATED_VALUES:
            raise ValueError(f"its aliases stand for over {_MOST_REPEATED_VALUES:,} values")
        self._add(value, None, count, levels)

    def _add(self, value: Any, anchor: str | None, count: int, levels: int) -> None:
        if anchor:
            self._anchored[anchor] = value, count, levels
        inner = self._open[-1]
        inner.levels = max(inner.levels, levels)
        if isinstance(inner.value, list):
            inner.value.append(value)
        elif inner.key is None:
            if isinstance(value, dict | list):
                raise ValueError("a key must be text. If it begins with { or [, put it in quotes")
            inner.key = str(value)
        else:
            _set_member(inner.value, inner.key, value)
            inner.key = None


def _set_member(mapping: dict[str, Any], key: str, value: Any) -> None:
    """Set a member. `<<` merges other mappings, and the mapping's own members win."""
    merged = value if isinstance(value, list) else [value]
    if key == "<<" and all(isinstance(other, dict) for other in merged):
        for other in merged:
            mapping |= {name: member for name, member in other.items() if name not in mapping}
    else:
        mapping[key] = value


def _plain_value(text: str) -> Any:
    """Give what a scalar with no quotes stands for."""
    if text in _WORDS:
        return _WORDS[text]
    if not (number := _NUMBER.fullmatch(text)):
        return text
    if not number.lastindex:
        return int(text)
    return value if math.isfinite(value := float(text)) else text
