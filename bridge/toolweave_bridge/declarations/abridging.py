"""Shorter schemas for a lookup's answer. They leave detail out, and say nothing that is not so."""

from collections.abc import Collection, Mapping
from typing import Any

from toolweave_bridge.declarations.text import one_line
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph, list_at, map_at
from toolweave_bridge.tools.schema_shapes import shape_of

# An object with fewer members is short enough as it is.
_FEWEST_OUTLINED = 5
_DEEPEST = 6


class Repeats:
    """Takes out the description of a member if an earlier schema gave the same one for the same name."""

    def __init__(self) -> None:
        self._said: set[tuple[str, str]] = set()

    def removed_from(self, schema: Any) -> Any:
        said: set[tuple[str, str]] = set()
        shorter = self._without(schema, _DEEPEST, said, {})
        self._said |= said
        return shorter

    def _without(self, schema: Any, depth: int, said: set[tuple[str, str]], done: dict[int, Any]) -> Any:
        """`done` has the copy of each part so far, so that one which is used twice stays one part."""
        checkpoint()
        if not (depth and isinstance(schema, Mapping)) or id(schema) in done:
            return done.get(id(schema), schema)
        copy = done[id(schema)] = dict(schema)
        if "items" in schema:
            copy["items"] = self._without(schema["items"], depth - 1, said, done)
        if members := map_at(schema, "properties"):
            copy["properties"] = {name: self._without(one, depth - 1, said, done) for name, one in members.items()}
            for name, member in copy["properties"].items():
                if isinstance(member, Mapping) and isinstance(text := member.get("description"), str):
                    said.add((name, text))
                    if (name, text) in self._said:
                        copy["properties"][name] = {key: part for key, part in member.items() if key != "description"}
        return copy


def outlined(schema: Schema, whole: Collection[str] = ()) -> Schema | None:
    """Copy an object's schema with only the keys of its members that are large objects, or lists of them.

    The members named in `whole` stay as they are. Give None if nothing is left out.
    """
    document, members = SchemaGraph(schema), map_at(schema, "properties")
    outlines = {
        name: outline
        for name, member in members.items()
        if name not in whole and isinstance(member, Mapping) and (outline := _outline(document, member))
    }
    return {**schema, "properties": {**members, **outlines}} if outlines else None


def _outline(document: SchemaGraph, member: Schema) -> Schema | None:
    options = [one for one in list_at(member, "anyOf") if one != {"type": "null"}]
    shape = shape_of(document, options[0] if len(options) == 1 else member)
    items = next((part["items"] for part in shape.parts if "items" in part), None)
    record = shape_of(document, items) if items else shape
    if len(record.properties) < _FEWEST_OUTLINED:
        return None
    keys = ", ".join(name if name in record.required else f"{name}?" for name in record.properties)
    description = f"{one_line(member.get('description'))} Keys: {keys}"
    if items:
        return {"type": "array", "items": {"type": "object"}, "description": description}
    return {"type": "object", "description": description}
