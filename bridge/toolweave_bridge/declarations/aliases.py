"""Translate JSON Schemas to types, and name the parts that are needed more than once.

A `Translation` covers one schema document, and visits each part once. `Aliases` holds the named types of all tools
together: equal definitions share a name, and different ones never do.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial

from toolweave_bridge.declarations.expression import NEVER, UNKNOWN, TsType
from toolweave_bridge.declarations.hidden_rules import Facts
from toolweave_bridge.declarations.keywords import type_of
from toolweave_bridge.declarations.text import preview
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph, is_leaf

# A member nested deeper gets a name and is translated later, which bounds the indentation and Python's stack.
_DEEPEST_INLINE = 16
# Operands cannot wait like members, since their cycles must be seen. Deeper ones become `unknown`.
_DEEPEST_OPERAND = 48
# Up to this length, repeating a type costs about as little as naming it.
_LONGEST_REPEATED = 40

# A part's name and how it begins. It only suggests that two parts are equal; their translations decide.
Fingerprint = tuple[str, str]

_LONGEST_NAME = 40
_COMPARED_LENGTH = 500


class Translation:
    """The translation of one document: its `type`, and the `aliases` that it uses.

    `common` has the identities of parts to name even if this document uses them once. `facts` has more for the comments
    of some parts, by their identities.
    """

    def __init__(
        self, document: SchemaGraph, common: Set[int], facts: Facts, choose_name: Callable[[Schema], str]
    ) -> None:
        self._document = document
        self._facts = facts
        self._common = common
        self._choose_name = choose_name
        self._names: dict[int, str] = {}
        self._finished: dict[int, TsType] = {}
        self._in_progress: set[int] = set()
        self._postponed: deque[Schema] = deque()
        self.aliases: dict[str, TsType] = {}
        self.type = self._translate(document.root, depth=0, is_member=False)
        while self._postponed:
            self._define(self._postponed.popleft(), depth=0)

    def _translate(self, schema: object, *, depth: int, is_member: bool) -> TsType:
        checkpoint()
        if not isinstance(schema, Mapping):
            return NEVER if schema is False else UNKNOWN
        is_reused = self._document.is_shared(schema) or id(schema) in self._common
        if not is_reused and not (is_member and depth > _DEEPEST_INLINE):
            return self._expand(schema, depth, is_member) if depth <= _DEEPEST_OPERAND else UNKNOWN
        if id(schema) in self._finished:
            return self._finished[id(schema)]
        if is_member and (id(schema) in self._names or not is_leaf(schema)):
            self._postponed.append(schema)
            is_object = schema.get("type") == "object" and not schema.get("nullable")
            return TsType(self._name(schema), is_object=is_object)
        # An alias may hold itself as a member, but `type A = A | B` means nothing.
        if id(schema) in self._in_progress or depth > _DEEPEST_OPERAND:
            return UNKNOWN
        return self._define(schema, depth)

    def _expand(self, schema: Schema, depth: int, is_member: bool) -> TsType:
        whole = type_of(
            schema,
            [target for _, target in self._document.references(schema)],
            operand=partial(self._translate, depth=depth + 1, is_member=is_member),
            member=partial(self._translate, depth=depth + 1, is_member=True),
        )
        return whole.with_comment(facts=self._facts[id(schema)]) if id(schema) in self._facts else whole

    def _define(self, schema: Schema, depth: int) -> TsType:
        """Translate a reused part, and return what stands for it."""
        if id(schema) not in self._finished:
            self._in_progress.add(id(schema))
            body = self._expand(schema, depth, is_member=False)
            self._in_progress.remove(id(schema))
            if id(schema) in self._names or len(body.commented()) > _LONGEST_REPEATED:
                self.aliases[self._name(schema)] = body
                body = TsType(self._name(schema), needs_members=body.needs_members, is_object=body.is_object)
            self._finished[id(schema)] = body
        return self._finished[id(schema)]

    def _name(self, schema: Schema) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._choose_name(schema)
        return self._names[id(schema)]


class Aliases:
    """Translates the documents that it was made with, and collects their named types."""

    def __init__(self, documents: Iterable[SchemaGraph]) -> None:
        self._occurrences = Counter(
            fingerprint for document in documents for fingerprint in set(_fingerprints(document).values())
        )
        self._shared_names: dict[Fingerprint, str] = {}
        self._stems: Counter[str] = Counter()
        self._bodies: dict[str, TsType] = {}

    def translate(self, document: SchemaGraph, facts: Facts) -> TsType:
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

        translation = Translation(document, common, facts, shared_name)
        if any(self._bodies.get(name, body) != body for name, body in translation.aliases.items()):
            # Whatever refers to the part that differs is different too, so this document shares nothing.
            translation = Translation(document, common, facts, new_name)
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
