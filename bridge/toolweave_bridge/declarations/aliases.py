"""Translate JSON Schemas to types, and name the parts that are needed more than once.

A `Translation` covers one schema document, and visits each part once. `Aliases` holds the named types of all tools
together: equal definitions share a name, and different ones never do.
"""

import re
from collections import Counter
from collections.abc import Iterable

from toolweave_bridge.declarations.expression import TsType
from toolweave_bridge.declarations.text import preview
from toolweave_bridge.declarations.translation import Translation
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph

# A part's name and how it begins. It only suggests that two parts are equal; their translations decide.
Fingerprint = tuple[str, str]

_LONGEST_NAME = 40
_COMPARED_LENGTH = 500


class Aliases:
    """Translates the documents that it was made with, and collects their named types."""

    def __init__(self, documents: Iterable[SchemaGraph]) -> None:
        self._occurrences = Counter(
            fingerprint for document in documents for fingerprint in set(_fingerprints(document).values())
        )
        self._shared_names: dict[Fingerprint, str] = {}
        self._stems: Counter[str] = Counter()
        self._bodies: dict[str, TsType] = {}

    def translate(self, document: SchemaGraph) -> TsType:
        """Give a document's type, and collect the aliases that it uses."""
        fingerprints = _fingerprints(document)
        common = {part for part, fingerprint in fingerprints.items() if self._occurrences[fingerprint] > 1}
        taken: set[str] = set()

        def new_name(schema: Schema) -> str:
            return self._new_name(_fingerprint(document, schema)[0])

        def shared_name(schema: Schema) -> str:
            fingerprint = _fingerprint(document, schema)
            if fingerprint not in self._shared_names or self._shared_names[fingerprint] in taken:
                self._shared_names[fingerprint] = new_name(schema)
            taken.add(self._shared_names[fingerprint])
            return self._shared_names[fingerprint]

        translation = Translation(document, common, shared_name)
        if any(self._bodies.get(name, body) != body for name, body in translation.aliases.items()):
            # Whatever refers to the part that differs is different too, so this document shares nothing.
            translation = Translation(document, common, new_name)
        self._bodies |= translation.aliases
        return translation.type

    def declarations(self) -> list[str]:
        """Give a `type Name = ...;` for each alias so far."""
        return [body.commented(f"type {name} = {body.text};") for name, body in self._bodies.items()]

    def _new_name(self, stem: str) -> str:
        self._stems[stem] += 1
        # The `$` keeps a definition called `Promise` or `Node` apart from TypeScript's own.
        return f"${stem}" if self._stems[stem] == 1 else f"${stem}_{self._stems[stem]}"


def _fingerprints(document: SchemaGraph) -> dict[int, Fingerprint]:
    """Give the fingerprint of each named part of a document, by the part's identity."""
    return {part: _fingerprint(document, schema) for part, (_, schema) in document.named_parts.items()}


def _fingerprint(document: SchemaGraph, schema: Schema) -> Fingerprint:
    name, _ = document.named_parts.get(id(schema), ("", schema))
    stem = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", name))[:_LONGEST_NAME]
    # By its properties, since a model is one tool's root, with `$defs`, and another's definition, without.
    return stem or "Type", preview(schema.get("properties", schema), _COMPARED_LENGTH)
