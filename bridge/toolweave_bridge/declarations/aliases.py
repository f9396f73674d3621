"""The named types of all tools together: equal definitions share a name, and different ones never do."""

import re
from collections import Counter
from collections.abc import Iterable

from toolweave_bridge.declarations.expression import Type
from toolweave_bridge.declarations.text import preview
from toolweave_bridge.declarations.translation import Translation
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph

# A part's name and how it begins. It only suggests that two parts are equal; their translations decide.
Likeness = tuple[str, str]

_LONGEST_NAME = 40
_COMPARED_LENGTH = 500


class Aliases:
    """Translates the documents that it was made with, and collects their named types."""

    def __init__(self, documents: Iterable[SchemaGraph]) -> None:
        self._occurrences = Counter(
            likeness for document in documents for likeness in set(_likenesses(document).values())
        )
        self._usual_names: dict[Likeness, str] = {}
        self._stems: Counter[str] = Counter()
        self._bodies: dict[str, Type] = {}

    def translate(self, document: SchemaGraph) -> Type:
        likenesses = _likenesses(document)
        common = {part for part, likeness in likenesses.items() if self._occurrences[likeness] > 1}
        taken: set[str] = set()

        def new_name(schema: Schema) -> str:
            return self._new_name(_likeness(document, schema)[0])

        def usual_name(schema: Schema) -> str:
            likeness = _likeness(document, schema)
            if likeness not in self._usual_names or self._usual_names[likeness] in taken:
                self._usual_names[likeness] = new_name(schema)
            taken.add(self._usual_names[likeness])
            return self._usual_names[likeness]

        translation = Translation(document, common, usual_name)
        if any(self._bodies.get(name, body) != body for name, body in translation.aliases.items()):
            # Whatever refers to the part that differs is different too, so this document shares nothing.
            translation = Translation(document, common, new_name)
        self._bodies |= translation.aliases
        return translation.type

    def declarations(self) -> list[str]:
        return [body.commented(f"type {name} = {body.text};") for name, body in self._bodies.items()]

    def _new_name(self, stem: str) -> str:
        self._stems[stem] += 1
        # The `$` keeps a definition called `Promise` or `Node` apart from TypeScript's own.
        return f"${stem}" if self._stems[stem] == 1 else f"${stem}_{self._stems[stem]}"


def _likenesses(document: SchemaGraph) -> dict[int, Likeness]:
    return {part: _likeness(document, schema) for part, (_, schema) in document.named_parts.items()}


def _likeness(document: SchemaGraph, schema: Schema) -> Likeness:
    name, _ = document.named_parts.get(id(schema), ("", schema))
    stem = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", name))[:_LONGEST_NAME]
    # By its properties, since a model is one tool's root, with `$defs`, and another's definition, without.
    return stem or "Type", preview(schema.get("properties", schema), _COMPARED_LENGTH)
