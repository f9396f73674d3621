"""Find the faults that partly known arguments have under a core schema, whatever their unknown parts are.

Pydantic finds and words every fault. It is given each part that is known throughout, and the outline of each other one.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import ErrorDetails, core_schema

from toolweave_bridge.errors import MAX_LISTED_FAULTS
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.core_schemas import FIELD_SETS, Node, children_of, rebuilt
from toolweave_bridge.tools.typed_faults import PathNames, faults_of_nearest
from toolweave_bridge.tools.typed_validation import TypedValidator, as_message
from toolweave_bridge.tools.written.pure_schemas import ANY, SCALARS
from toolweave_bridge.tools.written.values import UNKNOWN, Partial, PartialArray, PartialObject, is_literal

_NO_CONFIG: Mapping[str, Any] = {}
_OBJECTS, _ARRAYS = ("model", "dataclass", "typed-dict"), ("list", "tuple", "set", "frozenset")
_TAG_FAULTS = ("union_tag_invalid", "union_tag_not_found")


class _Place(NamedTuple):
    """A node, and the configuration of the nearest class around it."""

    node: Node
    config: Mapping[str, Any]

    def at(self, inner: Node) -> "_Place":
        """Give the place of a node within this one."""
        return _Place(inner, inner.get("config", _NO_CONFIG) if inner["type"] in _OBJECTS else self.config)


class PartialTypedCheck:
    """Judges partly known arguments by a validator whose schema has none of the tool's own code."""

    def __init__(self, pure: TypedValidator) -> None:
        self._pure, root = pure, pure.schema
        self._definitions = {node["ref"]: node for node in root.get("definitions", ())}
        # Bytes are base64 only within a class, and a definition is read outside any.
        self._outside = _Place(root, {"val_json_bytes": "utf8", **pure.config})
        self._root = self._outside.at(root["schema"] if root["type"] == "definitions" else root)
        self._names = PathNames(root)
        self._validators: dict[tuple[int, int, object], TypedValidator] = {}
        self._found: dict[tuple[int, int], list[ErrorDetails]] = {}

    def certain_faults(self, arguments: PartialObject) -> str:
        """List the first few faults that every such call has. The text is empty if one might be valid."""
        try:
            return as_message(self._faults(self._root, arguments))
        except RecursionError:
            return ""
        finally:
            self._found.clear()

    def _faults(self, place: _Place, value: Any) -> list[ErrorDetails]:
        """Give the first few certain faults of a value, with their paths from there."""
        checkpoint()
        if value is UNKNOWN:
            return []
        if is_literal(value):
            return self._validate(place, value)
        key = id(place.node), id(value)
        if key not in self._found:
            self._found[key] = list(islice(self._partial_faults(place, value), MAX_LISTED_FAULTS + 1))
        return self._found[key]

    def _validate(self, place: _Place, value: Any, change: Callable[[Node], Node] = dict) -> list[ErrorDetails]:
        """Validate JSON against a node, or against what `change` makes of that."""
        key = id(place.node), id(place.config), change
        if key not in self._validators:
            node = {name: one for name, one in change(place.node).items() if name != "ref"}
            field = core_schema.typed_dict_field(node, required=False)
            holder = {"type": "typed-dict", "fields": {"": field}, "config": place.config}
            whole = core_schema.definitions_schema(holder, list(self._definitions.values()))
            self._validators[key] = self._pure.with_schema(dict(whole))
        return [fault | {"loc": fault["loc"][1:]} for fault in self._validators[key].faults_in({"": value})]

    def _partial_faults(self, place: _Place, value: Partial) -> Iterator[ErrorDetails]:
        node, kind = place.node, place.node["type"]
        if kind == "definition-ref":
            yield from self._faults(self._outside.at(self._definitions[node["schema_ref"]]), value)
        elif kind == "nullable" or node.get("root_model") or (kind == "default" and "on_error" not in node):
            yield from self._faults(place.at(node["schema"]), value)
        elif kind == "union":
            yield from self._union_faults(place, value)
        elif kind == "tagged-union":
            yield from self._tagged_faults(place, value)
        elif kind in _OBJECTS and isinstance(value, PartialObject):
            yield from self._field_faults(place, value)
        elif kind == "dict" and isinstance(value, PartialObject):
            for name, member in value.items():
                yield from self._member_faults(place, node.get("values_schema", ANY), name, member)
        elif kind in _ARRAYS and isinstance(value, PartialArray):
            yield from self._item_faults(place, value)
        elif kind in (*SCALARS, *_OBJECTS, *_ARRAYS, "dict") or _lists_only_scalars(node):
            # It takes no container of this kind, whatever that holds.
            faults = self._validate(place, {} if isinstance(value, dict) else [])
            yield from (fault for fault in faults if not fault["loc"])

    def _member_faults(self, place: _Place, node: Node, key: int | str, member: Any) -> Iterator[ErrorDetails]:
        return (fault | {"loc": (key, *fault["loc"])} for fault in self._faults(place.at(node), member))

    def _union_faults(self, place: _Place, value: Partial) -> list[ErrorDetails]:
        alternatives = {}
        for choice in children_of(place.node):
            if not (faults := self._faults(place.at(choice), value)):
                return []
            named = self._definitions.get(choice.get("schema_ref"), choice)
            alternatives[named["cls"].__name__ if "cls" in named else named["type"]] = faults
        return faults_of_nearest(alternatives, value, self._names)

    def _tagged_faults(self, place: _Place, value: Partial) -> list[ErrorDetails]:
        """Give the faults under the alternative that the tag chooses, or under all if that is in doubt."""
        name = place.node["discriminator"]
        if not (isinstance(name, str) and isinstance(value, PartialObject)):
            return self._union_faults(place, value)
        if name not in value and not value.is_open:
            outline = {}
        elif isinstance(tag := value.get(name), str):
            for listed, choice in place.node["choices"].items():
                if getattr(listed, "value", listed) == tag and isinstance(choice, dict):
                    return self._faults(place.at(choice), value)
            outline = {name: tag}
        else:
            return self._union_faults(place, value)
        return [fault for fault in self._validate(place, outline) if fault["type"] in _TAG_FAULTS and not fault["loc"]]

    def _item_faults(self, place: _Place, value: PartialArray) -> Iterator[ErrorDetails]:
        node = place.node
        items = node.get("items_schema", ANY)
        if node["type"] != "tuple":
            items = [items] * len(value)
        elif (variadic := node.get("variadic_item_index")) is not None:
            items = items * len(value) if len(items) == 1 else items[:variadic]
        for index, (schema, item) in enumerate(zip(items, value, strict=False)):
            yield from self._member_faults(place, schema, index, item)
        # A set's length depends on its items.
        if node["type"] in ("list", "tuple"):
            yield from self._validate(place, [None] * len(value), _outline)

    def _field_faults(self, place: _Place, value: PartialObject) -> Iterator[ErrorDetails]:
        fields = (place.node if place.node["type"] == "typed-dict" else place.node["schema"])["fields"]
        named = fields.items() if isinstance(fields, dict) else [(field["name"], field) for field in fields]
        paths = [(field, _lookup_paths(name, field, place.config)) for name, field in named]
        # Such an alias looks inside a member, which an outline leaves out.
        if any(len(path) > 1 for _, lookups in paths for path in lookups):
            return
        for field, lookups in paths:
            given = [name for (name,) in lookups if name in value or value.is_open]
            if given and given[0] in value and field.get("init", True):
                yield from self._member_faults(place, field["schema"], given[0], value[given[0]])
        if not value.is_open:
            faults = self._validate(place, dict.fromkeys(value), _with_any_members)
            yield from (fault for fault in faults if fault["type"] == "missing")
        faults = self._validate(place, dict.fromkeys(value.known), _with_optional_members)
        yield from (fault for fault in faults if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"))


def _lookup_paths(name: str, field: Node, config: Mapping[str, Any]) -> list[list[Any]]:
    """List the paths at which pydantic looks for a field, in its order."""
    alias = field.get("validation_alias")
    if not alias:
        return [[name]]
    aliases = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    by_name = [[name]] if config.get("validate_by_name") else []
    return [*aliases, *by_name] if config.get("validate_by_alias", True) else by_name


def _lists_only_scalars(node: Node) -> bool:
    """Say whether a node is a literal or an enum, and no container is among its values."""
    values = node.get("expected") or node.get("members") or ()
    return bool(values) and all(isinstance(getattr(one, "value", one), str | int | float | None) for one in values)


def _outline(node: Node, *, needs_members: bool = True) -> Node:
    """Copy a container's node, so that it takes any value for a member. It still asks for its length and names."""
    kind = node["type"]

    def change(child: Node) -> Node:
        if (kind in ("model", "dataclass") and child["type"] in FIELD_SETS) or child["type"].endswith("-field"):
            return _outline(child, needs_members=needs_members)
        if child["type"] == "default" or (kind.endswith("-field") and not needs_members):
            return {"type": "default", "schema": ANY, "default": None}
        return ANY

    copy = rebuilt(node, change)
    return copy | {"required": False} if kind == "typed-dict-field" and not needs_members else copy


def _with_any_members(node: Node) -> Node:
    """Give the outline of an object in which only a missing member is a fault."""
    outline = _outline(node)
    fields = outline if node["type"] == "typed-dict" else outline["schema"]
    fields["extra_behavior"] = "ignore"
    for key in ("extras_schema", "extras_keys_schema"):
        fields.pop(key, None)
    return outline


def _with_optional_members(node: Node) -> Node:
    """Give the outline of an object in which only a member too many is a fault."""
    return _outline(node, needs_members=False)
