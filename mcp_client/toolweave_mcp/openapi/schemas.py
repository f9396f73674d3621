"""From a document's schemas to those of tools, each of which must stand alone.

Each component is converted once for each use, and shared by all the tools that refer to it. Flaws are left as they
are, since `schema_repair.py` mends a tool's schema when it is first needed.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import unquote

from toolweave_bridge.slicing import checkpoint
from toolweave_mcp.config.reading import Members, members
from toolweave_mcp.openapi.document import Document
from toolweave_mcp.openapi.media import FILE_ARGUMENT

Use = Literal["request", "upload", "answer"]

# In some documents, each schema leads to nearly all the others. The nearest are kept.
_MOST_DEFINITIONS = 100
_DEEPEST = 48
_COMBINING = ("allOf", "anyOf", "oneOf")
_HOLDS_NAMED = frozenset(("properties", "patternProperties", "dependentSchemas"))
_HOLDS_SCHEMAS = frozenset(
    (
        *(*_COMBINING, "not", "if", "then", "else", "propertyNames", "additionalProperties", "unevaluatedProperties"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    )
)
# They tell a script nothing, or would change where references lead.
_LEFT_OUT = frozenset(
    ("xml", "externalDocs", "discriminator", "$id", "$schema", "$anchor", "$defs", "definitions", "example", "examples")
)
_NOT_DECLARED: Members = {"description": "Its members are not declared here."}
_READ_ONLY: Members = {"readOnly": True}


class Schemas:
    """Converts one document's schemas for one use. An upload is a request whose binary members are files."""

    def __init__(self, document: Document, use: Use) -> None:
        self._document, self._use = document, use
        self._other_way = "writeOnly" if use == "answer" else "readOnly"
        # The name in `$defs` for each reference, and what each name stands for.
        self._names: dict[str, str] = {}
        self._targets: dict[str, object] = {}
        # Each converted definition, with the names that it refers to.
        self._definitions: dict[str, tuple[Any, list[str]]] = {}

    def converted(self, schema: object, uses: list[str]) -> Members:
        """Convert a schema, and add the names of the definitions that it refers to to `uses`."""
        converted = self._part(schema, uses, frozenset(), 0)
        return converted if isinstance(converted, dict) else {}

    def definitions(self, uses: list[str]) -> Members:
        """Give the `$defs` that these names lead to, nearest first."""
        found: Members = {}
        waiting = deque(uses)
        while waiting:
            if (name := waiting.popleft()) in found:
                continue
            if len(found) >= _MOST_DEFINITIONS:
                found[name] = _NOT_DECLARED
                continue
            if name not in self._definitions:
                inner: list[str] = []
                converted = self._part(self._targets[name], inner, frozenset(), 0)
                self._definitions[name] = converted, list(dict.fromkeys(inner))
            found[name], further = self._definitions[name]
            waiting += further
        return found

    def _part(self, schema: Any, uses: list[str], one_way: frozenset[str], depth: int) -> Any:
        """Convert what stands in the place of a schema. `one_way` has members that belong to the other direction."""
        if type(schema) is list and depth < _DEEPEST:
            return [self._part(part, uses, one_way, depth + 1) for part in schema]
        if type(schema) is not dict:
            return {} if type(schema) is list else schema
        checkpoint()
        if depth >= _DEEPEST:
            return {}
        if self._use == "upload" and is_binary(schema):
            return file_argument(schema)
        if "properties" in schema or "allOf" in schema:
            one_way = one_way.union(self._one_way_members(schema))
        copy: Members = {}
        for keyword, value in schema.items():
            if keyword in _HOLDS_SCHEMAS:
                copy[keyword] = self._part(value, uses, one_way if keyword in _COMBINING else frozenset(), depth + 1)
            elif keyword in _HOLDS_NAMED and type(value) is dict:
                copy[keyword] = self._members(value, uses, one_way, depth + 1)
            elif keyword == "$ref":
                copy |= self._reference(value, uses)
            elif keyword not in _LEFT_OUT and not keyword.startswith("x-"):
                copy[keyword] = value
        if one_way and type(copy.get("required")) is list:
            copy["required"] = [name for name in copy["required"] if type(name) is str and name not in one_way]
        # In a request, a short example shows a format that nothing else may tell.
        if self._use != "answer" and type(example := schema.get("example")) is str and "enum" not in schema:
            copy["example"] = example
        return copy

    def _members(self, named: Members, uses: list[str], one_way: frozenset[str], depth: int) -> Members:
        kept = {name: self._part(one, uses, frozenset(), depth) for name, one in named.items() if name not in one_way}
        if one_way and self._use != "answer":
            # A script may send back a whole object that it read.
            kept |= {name: _READ_ONLY for name in named if name in one_way}
        return kept

    def _one_way_members(self, schema: Members) -> Iterator[str]:
        """Name an object's members that are only read, for a request, or only written, for an answer."""
        for part in parts_of(self._document, schema, ("allOf",)) if "allOf" in schema else [schema]:
            for name, member in members(part, "properties").items():
                if type(member) is dict:
                    reference = member.get("$ref")
                    target = members(self._document.target_of(reference)) if type(reference) is str else member
                    if member.get(self._other_way, target.get(self._other_way)) is True:
                        yield name

    def _reference(self, reference: object, uses: list[str]) -> Members:
        if not isinstance(reference, str):
            return {}
        if reference not in self._names:
            if not isinstance(target := self._document.target_of(reference), dict | bool):
                return {"description": f"Defined at {reference[:200]}, which is not in the document."}
            stem = name = re.sub(r"[^A-Za-z0-9_.-]", "_", unquote(reference.rpartition("/")[2])[:100]) or "Type"
            if name in self._targets:
                name = f"{stem}__{len(self._targets)}"
            self._names[reference], self._targets[name] = name, target
        uses.append(self._names[reference])
        return {"$ref": f"#/$defs/{self._names[reference]}"}


def parts_of(document: Document, schema: object, keywords: tuple[str, ...] = _COMBINING) -> Iterator[Members]:
    """Give a schema, and each that it refers to or holds under these keywords, once."""
    waiting, seen = [schema], set()
    while waiting:
        checkpoint()
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += (part.get(keyword) for keyword in keywords)
            if isinstance(reference := part.get("$ref"), str):
                waiting.append(document.target_of(reference))


def is_binary(schema: Members) -> bool:
    """Say whether a schema stands for raw bytes, in the words of OpenAPI 3.0 or 3.1."""
    if schema.get("format") == "binary" or schema.get("type") == "file":
        return schema.get("type") != "array"
    is_raw = "contentMediaType" in schema and not schema.keys() & {"contentEncoding", "contentSchema"}
    return is_raw and schema.get("type") not in ("object", "array")


def file_argument(described: Members) -> Members:
    """Give the schema of a file to send, with the description of the part that it stands for."""
    about = described.get("description")
    return FILE_ARGUMENT | {"description": f"{about} {FILE_ARGUMENT['description']}"} if about else FILE_ARGUMENT
