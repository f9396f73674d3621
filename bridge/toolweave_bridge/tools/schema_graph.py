"""One JSON Schema as a graph: where its references lead, and which parts are used twice."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# Every keyword whose schemas are translated must be listed, or a cycle through it would go unseen.
_HOLDS_ONE = ("items", "additionalItems", "unevaluatedItems", "additionalProperties", "unevaluatedProperties")
_HOLDS_BRANCH = ("then", "else")
_HOLDS_LIST = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_HOLDS_MAP = ("properties", "patternProperties", "dependentSchemas", "dependencies")
# A declaration quotes these, or shows them where they are referred to.
_HOLDS_OTHER = ("not", "if", "contains", "propertyNames", "contentSchema")
_HOLDS_DEFINITIONS = ("$defs", "definitions")


def list_at(schema: Schema, keyword: str) -> Sequence[Any]:
    """Give the list under a keyword. A value of any other shape counts as empty."""
    value = schema.get(keyword)
    return value if isinstance(value, list | tuple) else ()


def map_at(schema: Schema, keyword: str) -> Mapping[str, Any]:
    """Give the object under a keyword. A value of any other shape counts as empty."""
    value = schema.get(keyword)
    return {key: item for key, item in value.items() if isinstance(key, str)} if isinstance(value, Mapping) else {}


def with_parts(schema: Schema, change: Callable[[Any, str], Any]) -> dict[str, Any]:
    """Copy a schema, with `change` applied to each schema in it and the keyword that holds that one."""
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLDS_LIST and isinstance(value, list | tuple):
            copy[keyword] = [change(part, keyword) for part in value]
        elif keyword in (*_HOLDS_MAP, *_HOLDS_DEFINITIONS) and isinstance(value, Mapping):
            copy[keyword] = {name: change(part, keyword) for name, part in value.items()}
        elif keyword in (*_HOLDS_ONE, *_HOLDS_BRANCH, *_HOLDS_OTHER):
            copy[keyword] = change(value, keyword)
    return copy


def at_pointer(start: object, pointer: str) -> object:
    """Give what a JSON pointer leads to, or None if nothing is there."""
    for segment in pointer.split("/")[1:]:
        start = _child(start, segment.replace("~1", "/").replace("~0", "~"))
    return start


def _subschemas(schema: Schema) -> Iterator[Any]:
    for keyword in (*_HOLDS_ONE, *_HOLDS_BRANCH):
        if keyword in schema:
            yield schema[keyword]
    for keyword in _HOLDS_LIST:
        yield from list_at(schema, keyword)
    for keyword in _HOLDS_MAP:
        yield from map_at(schema, keyword).values()


def is_leaf(schema: Schema) -> bool:
    """Whether a schema neither holds nor refers to another."""
    holds = any(isinstance(child, Mapping) for child in _subschemas(schema))
    return not holds and not any(keyword in schema for keyword in REFERENCES)


class SchemaGraph:
    """A schema document, which resolves its references and knows which of its parts are shared.

    Parts are known by identity, so a dictionary that Python code used twice counts like a `$ref`.
    """

    def __init__(self, root: object) -> None:
        self.root = root
        self.parts: list[Schema] = []
        self.named_parts: dict[int, tuple[str, Schema]] = {}
        self._uses: Counter[int] = Counter()
        if isinstance(root, Mapping) and isinstance(root.get("title"), str):
            self.named_parts[id(root)] = (root["title"], root)
        self._count_uses()

    def is_shared(self, schema: Schema) -> bool:
        """Whether two paths lead to this part. Every cycle has such a part."""
        return self._uses[id(schema)] > 1

    def references(self, schema: Schema) -> Iterator[tuple[str, object]]:
        """Give each reference's last word and target. One that dangles or leaves the document leads to None."""
        for keyword in REFERENCES:
            if isinstance(reference := schema.get(keyword), str):
                yield unquote(reference.rpartition("/")[2]), self._resolve(reference)

    def _count_uses(self) -> None:
        waiting = [self.root]
        while waiting:
            schema = waiting.pop()
            if not isinstance(schema, Mapping):
                continue
            self._uses[id(schema)] += 1
            if self._uses[id(schema)] > 1:
                continue
            self.parts.append(schema)
            waiting.extend(_subschemas(schema))
            for name, target in self.references(schema):
                if isinstance(target, Mapping):
                    self.named_parts.setdefault(id(target), (name, target))
                    waiting.append(target)

    def _resolve(self, reference: str) -> object:
        address, _, fragment = reference.partition("#")
        target = self._labelled.get(address) if address else self.root
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return None if target is None else self._labelled.get(f"#{fragment}")
        return at_pointer(target, fragment)

    @cached_property
    def _labelled(self) -> dict[str, object]:
        """The parts that have an `$id` or an anchor."""
        labelled: dict[str, object] = {}
        seen: set[int] = set()
        waiting = [self.root]
        while waiting:
            schema = waiting.pop()
            if not isinstance(schema, Mapping) or id(schema) in seen:
                continue
            seen.add(id(schema))
            for keyword, prefix in (("$id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(label := schema.get(keyword), str):
                    labelled.setdefault(prefix + label.removesuffix("#"), schema)
            waiting += [
                *_subschemas(schema),
                *map_at(schema, "$defs").values(),
                *map_at(schema, "definitions").values(),
            ]
        return labelled


def _child(parent: object, segment: str) -> object:
    if isinstance(parent, Mapping):
        return parent.get(segment)
    if isinstance(parent, list | tuple) and segment.isdecimal() and len(segment) < 10 and int(segment) < len(parent):
        return parent[int(segment)]
    return None
