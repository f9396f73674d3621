"""Translate one document, visiting each part once: a part that is needed twice gets a name."""

from collections import deque
from collections.abc import Callable, Mapping, Set
from functools import partial

from toolweave_bridge.declarations.expression import NEVER, UNKNOWN, TsType
from toolweave_bridge.declarations.keywords import type_of
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph, is_leaf

# A member nested deeper gets a name and is translated later, which bounds the indentation and Python's stack.
_DEEPEST_INLINE = 16
# Operands cannot wait like members, since their cycles must be seen. Deeper ones become `unknown`.
_DEEPEST_OPERAND = 48
# Up to this length, repeating a type costs about as little as naming it.
_LONGEST_REPEATED = 40


class Translation:
    """The translation of one document: its `type`, and the `aliases` that it uses.

    `common` has the identities of parts to name even if this document uses them once.
    """

    def __init__(self, document: SchemaGraph, common: Set[int], choose_name: Callable[[Schema], str]) -> None:
        self._document = document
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
            return TsType(self._name(schema))
        # An alias may hold itself as a member, but `type A = A | B` means nothing.
        if id(schema) in self._in_progress or depth > _DEEPEST_OPERAND:
            return UNKNOWN
        return self._define(schema, depth)

    def _expand(self, schema: Schema, depth: int, is_member: bool) -> TsType:
        return type_of(
            schema,
            [target for _, target in self._document.references(schema)],
            operand=partial(self._translate, depth=depth + 1, is_member=is_member),
            member=partial(self._translate, depth=depth + 1, is_member=True),
        )

    def _define(self, schema: Schema, depth: int) -> TsType:
        """Translate a reused part, and return what stands for it."""
        if id(schema) not in self._finished:
            self._in_progress.add(id(schema))
            body = self._expand(schema, depth, is_member=False)
            self._in_progress.remove(id(schema))
            if id(schema) in self._names or len(body.commented()) > _LONGEST_REPEATED:
                self.aliases[self._name(schema)] = body
                body = TsType(self._name(schema), needs_members=body.needs_members)
            self._finished[id(schema)] = body
        return self._finished[id(schema)]

    def _name(self, schema: Schema) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._choose_name(schema)
        return self._names[id(schema)]
