"""Where the references in a flawed schema were meant to lead. Nothing is ever fetched."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import REFERENCES, Schema, at_pointer, map_at

# A reference that lies beyond so many objects and arrays leads nowhere.
_MOST_CONTAINERS = 100_000
_DATA_KEYWORDS = ("const", "default", "enum", "examples")
_HOLDS_NAMES = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


class References:
    """The targets of one document's references. Parts are known by identity."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._labelled: dict[str, list[Schema]] = {}
        self._defined: dict[str, list[Any]] = {}
        referring: list[tuple[Schema, str, Schema]] = []
        for part, resource in islice(_objects_in(root), _MOST_CONTAINERS):
            checkpoint()
            self._note_names(part)
            reference = next((part[key] for key in REFERENCES if isinstance(part.get(key), str)), None)
            if reference is not None:
                referring.append((part, reference, resource))
        self._targets: dict[int, object] = {}
        self._names: dict[int, str] = {}
        for part, reference, resource in referring:
            checkpoint()
            target = self._targets[id(part)] = self._resolve(reference, resource)
            if isinstance(target, Mapping):
                self._names.setdefault(id(target), _last_word(reference) or "Type")

    def target_of(self, part: Schema) -> object:
        """Give what a part refers to, or None if it has no reference that leads anywhere."""
        return self._targets.get(id(part))

    def name_of(self, part: Schema) -> str:
        """Give the name by which a part is referred to. It is empty if nothing refers to the part."""
        return self._names.get(id(part), "")

    def _note_names(self, part: Schema) -> None:
        for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
            if isinstance(label := part.get(keyword), str):
                self._labelled.setdefault(prefix + label.removesuffix("#"), []).append(part)
        for keyword in ("$defs", "definitions"):
            for name, definition in map_at(part, keyword).items():
                self._defined.setdefault(name, []).append(definition)

    def _resolve(self, reference: str, resource: Schema) -> object:
        address, _, fragment = reference.partition("#")
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return _only(self._labelled.get(f"#{fragment}")) if not address or address in self._labelled else None
        if address:
            return at_pointer(_only(self._labelled.get(address)), fragment)
        for start in (resource, self._root):
            if isinstance(target := at_pointer(start, fragment), Mapping | bool):
                return target
        # A schema that was put inside another still refers to its definitions as if it were the root.
        is_definition = fragment.rpartition("/")[0] in ("/$defs", "/definitions", "/components/schemas")
        return _only(self._defined.get(_last_word(reference))) if is_definition else None


def _objects_in(root: Schema) -> Iterator[tuple[Schema, Schema]]:
    """Give each object that may be a schema, with the nearest one around it that has an address of its own."""
    waiting: list[tuple[Any, Schema]] = [(root, root)]
    seen: set[int] = set()
    while waiting:
        checkpoint()
        part, resource = waiting.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        inner = part
        if isinstance(part, Mapping):
            if isinstance(address := part.get("$id"), str) and not address.startswith("#"):
                resource = part
            yield part, resource
            inner = [value for key, value in part.items() if key not in (*_DATA_KEYWORDS, *_HOLDS_NAMES)]
            inner += (value for keyword in _HOLDS_NAMES for value in map_at(part, keyword).values())
        waiting += ((one, resource) for one in inner[:_MOST_CONTAINERS] if isinstance(one, Mapping | list | tuple))


def _last_word(reference: str) -> str:
    return unquote(reference.rpartition("/")[2]).lstrip("#")


def _only(found: list[Any] | None) -> Any:
    """Give the one part that has a name. With several, there is no telling which was meant."""
    return found[0] if found and len(found) == 1 else None
