"""Find the faults that partly known arguments have under a JSON Schema, whatever their unknown parts are.

A part that is known throughout goes to the real validator. Above it we follow only the keywords that every value must
meet, and pass over those, such as `if` and `not`, that an unknown part could turn either way.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any

import jsonschema_rs

from toolweave_bridge.errors import MAX_LISTED_FAULTS, at_path, list_faults
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_compiling import compile_schema, with_checkpoints
from toolweave_bridge.tools.schema_faults import Explainer, Fault
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph, list_at, map_at, with_parts
from toolweave_bridge.tools.schema_relaxing import as_declared, checkable
from toolweave_bridge.tools.schema_shapes import UNIONS
from toolweave_bridge.tools.written.values import UNKNOWN, Partial, PartialObject, as_if_undefined, is_literal
from toolweave_bridge.values.encoding import Path

# What these refuse of a container's known members, they refuse with any others too.
_OF_KNOWN_MEMBERS = ("type", "minItems", "maxItems", "maxProperties")
# What these refuse where every unknown member is sent, they refuse where some are not.
_OF_ALL_MEMBERS = ("required", "minProperties")
_BEFORE_2019 = (jsonschema_rs.Draft4Validator, jsonschema_rs.Draft6Validator, jsonschema_rs.Draft7Validator)
# So many of a real call's faults are searched for those that are certain.
_MOST_FAULTS_COMPARED = 100


class PartialSchemaCheck:
    """Judges partly known arguments by each reading that `SchemaValidator` gives a schema."""

    def __init__(self, schema: Schema, *, is_foreign: bool) -> None:
        self._schema, self._is_foreign = schema, is_foreign
        self._readings: list[_Reading] = []

    def certain_faults(self, arguments: PartialObject) -> str:
        """List the first few faults that every such call has. The text is empty if one might be valid."""
        try:
            self._readings = self._readings or self._read()
            found = [_Search(reading).explain(arguments) for reading in self._readings]
        except (RecursionError, ValueError):
            # The schema is too large or too deep, or has a part that cannot be compiled alone.
            return ""
        return found[-1] if all(found) else ""

    def _read(self) -> "list[_Reading]":
        if self._is_foreign:
            return [_Reading(checkable(self._schema))]
        written, declared = dict(self._schema), as_declared(self._schema)
        return [_Reading(written)] if declared == written else [_Reading(written), _Reading(declared)]


class _Reading:
    """One reading of a schema, with what is compiled for its parts."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.root = with_checkpoints(schema)
        self._graph, self._compiled = SchemaGraph(self.root), compile_schema(self.root)
        self._explainer = Explainer(self.root, self._compiled)
        self._draft = jsonschema_rs.validator_cls_for(self.root)
        self._outlines: dict[int, _OutlineRules] = {}

    def faults(self, part: Any, value: Any, path: Path) -> Iterator[Fault]:
        """Give the real faults of a value that is known throughout."""
        if self._explainer.is_worn:
            self._explainer = Explainer(self.root, self._compiled)
        return self._explainer.faults(part, value, path)

    def outline_rules(self, part: Schema) -> "_OutlineRules":
        if id(part) not in self._outlines:
            self._outlines[id(part)] = _OutlineRules(part)
        return self._outlines[id(part)]

    def target_of(self, part: Schema) -> object:
        """Give what a part's `$ref` leads to, or None if it has none or that is in doubt."""
        if "$ref" not in part or self.has_inner_documents:
            return None
        return next((target for _, target in self._graph.references({"$ref": part["$ref"]})), None)

    def is_only_a_reference(self, part: Schema) -> bool:
        """Say whether the keywords beside a part's `$ref` are ignored."""
        return "$ref" in part and self._draft in _BEFORE_2019

    def item_schemas(self, part: Schema, length: int) -> list[Any]:
        """Give the schema of each item of an array, or None where it has none."""
        if isinstance(part.get("items"), list | tuple):
            first, rest = part["items"], part.get("additionalItems")
        elif self._draft is jsonschema_rs.Draft202012Validator:
            first, rest = list_at(part, "prefixItems"), part.get("items")
        else:
            first, rest = (), None if "prefixItems" in part else part.get("items")
        return [*first[:length], *[rest] * (length - len(first))]

    @cached_property
    def has_inner_documents(self) -> bool:
        """Whether a part has an address of its own, and so its own draft and its own base for references."""
        inner: list[Schema] = []

        def gather(part: Any, keyword: str) -> None:
            if isinstance(part, dict):
                inner.append(part)
                with_parts(part, gather)

        with_parts(self.root, gather)
        return any(isinstance(part.get(key), str) for part in inner for key in ("$id", "id", "$schema"))


class _OutlineRules:
    """The keywords of one part that look only at a container's kind, size and keys."""

    def __init__(self, part: Schema) -> None:
        of_known = {keyword: part[keyword] for keyword in _OF_KNOWN_MEMBERS if keyword in part}
        if part.get("additionalProperties") is False:
            for keyword in part.keys() & ("properties", "patternProperties"):
                of_known[keyword] = dict.fromkeys(map_at(part, keyword), True)
            of_known["additionalProperties"] = False
        self._of_known = compile_schema(of_known)
        self._of_all = compile_schema({keyword: part[keyword] for keyword in _OF_ALL_MEMBERS if keyword in part})

    def messages(self, value: Partial) -> list[str]:
        if not isinstance(value, PartialObject):
            errors = list(self._of_known.iter_errors([None] * len(value)))
        else:
            errors = list(self._of_known.iter_errors(dict.fromkeys(value.known)))
            errors += () if value.is_open else self._of_all.iter_errors(dict.fromkeys(value))
        return [error.message for error in errors]


class _Search:
    """The search for the faults of one call's arguments, under one reading."""

    def __init__(self, reading: _Reading) -> None:
        self._reading = reading
        self._found: dict[tuple[int, int], list[Fault]] = {}
        # Every fault that was met, also under a union's alternatives.
        self._met: set[Fault] = set()

    def explain(self, arguments: PartialObject) -> str:
        """Word the certain faults as a real call does, which knows the alternative that was most likely meant."""
        if not (certain := self._faults(self._reading.root, arguments, ())):
            return ""
        real = islice(self._reading.faults(self._reading.root, as_if_undefined(arguments), ()), _MOST_FAULTS_COMPARED)
        places = {fault.path for fault in self._met}
        worded = [
            fault for fault in real if fault in self._met or (fault.path in places and _is_told(arguments, fault.path))
        ]
        return list_faults([at_path(*fault) for fault in dict.fromkeys(worded or certain)])

    def _faults(self, part: Any, value: Any, path: Path) -> list[Fault]:
        """Give the first few certain faults of a value under a part of the schema."""
        checkpoint()
        if value is UNKNOWN:
            return []
        if is_literal(value) or not isinstance(part, dict):
            return self._first(self._reading.faults(part, value, path))
        key = id(part), id(value)
        if key not in self._found:
            # What a circle of references finds on its way back here.
            self._found[key] = []
            self._found[key] = self._first(self._partial_faults(part, value, path))
        return self._found[key]

    def _first(self, faults: Iterator[Fault]) -> list[Fault]:
        first = list(islice(faults, MAX_LISTED_FAULTS + 1))
        self._met.update(first)
        return first

    def _partial_faults(self, part: Schema, value: Partial, path: Path) -> Iterator[Fault]:
        reading = self._reading
        if "$schema" in part and part is not reading.root:
            return
        yield from self._faults(reading.target_of(part), value, path)
        if reading.is_only_a_reference(part):
            return
        yield from (Fault(path, message) for message in reading.outline_rules(part).messages(value))
        yield from chain.from_iterable(self._faults(other, value, path) for other in list_at(part, "allOf"))
        for alternatives in filter(None, (list_at(part, keyword) for keyword in UNIONS)):
            if all(self._faults(alternative, value, path) for alternative in alternatives):
                yield Fault(path, "the value is not valid under any of the alternatives")
        if isinstance(value, PartialObject):
            declared = map_at(part, "properties")
            rest = None if "patternProperties" in part else part.get("additionalProperties") or None
            for name, member in value.items():
                yield from self._faults(declared.get(name, rest), member, (*path, name))
        else:
            for index, schema in enumerate(reading.item_schemas(part, len(value))):
                yield from self._faults(schema, value[index], (*path, index))


def _is_told(value: Any, path: Path) -> bool:
    """Say whether what lies at a path is known throughout, or is an array, whose length is."""
    for step in path:
        value = value[step]
    return value is not UNKNOWN and not isinstance(value, PartialObject)
