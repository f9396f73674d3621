"""The rules of a schema by which a value of the declared type may still be refused. A comment must show them."""

from collections.abc import Mapping, Sequence

from toolweave_bridge.declarations.text import preview
from toolweave_bridge.tools.schema_graph import SchemaGraph, list_at, map_at
from toolweave_bridge.tools.schema_shapes import may_overlap, shape_of, wrongly_closed

# What to say of some parts of a schema, by their identities.
Facts = Mapping[int, Sequence[str]]

_LONGEST_NAMES = 300
# Each pair of alternatives is compared.
_MOST_COMPARED = 50


def hidden_rules(document: SchemaGraph) -> Facts:
    """Give the facts for a schema that is checked as it was written.

    `A | B` takes a value that is both, and `oneOf` does not. `A & B` has the members of both, which either may refuse.
    """
    facts: dict[int, list[str]] = {}
    for part in wrongly_closed(document):
        named = map_at(part, "properties")
        if part.get("additionalProperties") is not False:
            named = shape_of(document, part).properties
        facts[id(part)] = [f"only the keys {preview(list(named), _LONGEST_NAMES)}"]
    for part in document.parts:
        alternatives = list_at(part, "oneOf")
        if len(alternatives) > _MOST_COMPARED or may_overlap(document, alternatives):
            facts.setdefault(id(part), []).append("must fit exactly one option")
    return facts
