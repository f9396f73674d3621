"""Validation with pydantic, which also builds the declared Python types.

As pydantic builds it, a validator cannot be interrupted, collects every fault, and tries each branch of a recursive
union anew at every level. So ours are built from a rewritten schema, which accepts the same arguments.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from hashlib import sha256
from itertools import accumulate, chain, repeat
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import ErrorDetails, PydanticCustomError, SchemaValidator, ValidationError, core_schema

from toolweave_bridge.errors import at_path, first_faults, list_faults
from toolweave_bridge.slicing import checkpoint, sliced, sliced_once
from toolweave_bridge.tools.core_schemas import (
    FIELD_SETS,
    Node,
    children_of,
    definitions_in,
    fields_by_alias,
    reachable,
    rebuilt,
    runs_own_code,
    secret_fields,
)
from toolweave_bridge.tools.fresh_validator import fresh_validator
from toolweave_bridge.tools.rounding import ROUNDED, with_fractions
from toolweave_bridge.tools.typed_faults import PathNames, nearest_faults
from toolweave_bridge.tools.validation import InvalidArguments, Validator, containers_in, is_large
from toolweave_bridge.values.encoding import encode

_CONFIGURED = ("model", "dataclass", "typed-dict")
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict", "deque", "frozendict", "ordered-dict", "counter")
# A list of these is checked too quickly to need checkpoints.
_QUICK_ITEMS = ("int", "float", "bool", "str", "any")
# Each unknown member is a fault. An object with so many is refused as a whole.
_SPARE_MEMBERS, _MAX_MEMBERS_AS_JSON = 1000, 50_000
# A union's result for a value is cached only if it led to so many others, which keeps the memory small.
_WORTH_CACHING = 8
# A tool's validators may use what belongs to a thread, such as a SQLite connection. They leave the event loop's
# thread only for arguments of more members than this, which would hold it too long.
_MEMBERS_IN_PLACE, _MEMBERS_IN_PLACE_WITH_UNIONS = 20_000, 200
# Each fault holds a copy of its path.
_MAX_PATH_CHARACTERS = 1 << 15
# How pydantic's paths name the functions in `_make_fail_fast` and `_with_member_count`.
_OUR_FUNCTION = re.compile(r"function-after\[item\(\), |function-before\[members\(\), ")


class TypedValidator(Validator):
    """Checks arguments against a core schema. `to_keywords` turns what pydantic built into the handler's keywords."""

    def __init__(
        self,
        schema: Any,
        to_keywords: Callable[[Any], dict[str, Any]] = dict,
        *,
        config: Any = None,
        modes: tuple[str, ...] = ("python",),
        takes_base64: bool = False,
        **options: Any,
    ) -> None:
        """`modes` are pydantic's, in the order in which they are tried. `options` go to each validation."""
        self.schema: Node = schema
        self._to_keywords, self.config, self._modes, self._options = to_keywords, config or {}, modes, options
        self._takes_base64 = takes_base64
        self._built: dict[tuple[bool, ...], SchemaValidator] = {}

    @classmethod
    def of_parameters(cls, model: type[BaseModel]) -> Self:
        """Make the validator of a function whose parameters are this model's fields."""
        parameters = [(name, field.serialization_alias or name) for name, field in model.model_fields.items()]

        def to_keywords(checked: BaseModel) -> dict[str, Any]:
            keywords = dict(checked.__pydantic_extra__ or ())
            for name, parameter in parameters:
                keywords[parameter] = getattr(checked, name)
            return keywords

        # JSON is slower, but only so does a strict model take a date from text or a tuple from an array.
        return cls(model.__pydantic_core_schema__, to_keywords, modes=("python", "json"), takes_base64=True)

    def with_schema(self, schema: Node) -> "TypedValidator":
        """Make a validator that judges by another schema in the same way, and gives no keywords."""
        return TypedValidator(
            schema,
            lambda _: {},
            config=self.config,
            modes=self._modes,
            takes_base64=self._takes_base64,
            **self._options,
        )

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> dict[str, Any]:
        if not is_large and (validator := self._plain_validator):
            try:
                return self._to_keywords(validator.validate_python(arguments, **self._options))
            except ValidationError:
                pass
        try:
            if is_large or self._branching_unions:
                return self._to_keywords(await self._build_in_slices(arguments, is_large))
            return self._to_keywords(self._build_values(arguments, is_large))
        except ValidationError as error:
            raise InvalidArguments(as_message(nearest_faults(error, arguments, self._path_names))) from None

    def faults_in(self, arguments: dict[str, Any]) -> list[ErrorDetails]:
        """Give the first faults of the arguments. This is for sliced work, and a schema with no code of a tool's."""
        are_large = is_large(encode(arguments))
        if are_large and self._has_keys_in_paths:
            _check_keys(arguments, 0)
        try:
            self._build_values(arguments, are_large)
        except ValidationError as error:
            return nearest_faults(error, arguments, self._path_names)
        return []

    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        probe = await sliced(with_fractions, arguments)
        if probe is arguments:
            return
        try:
            await self._build_in_slices(probe, is_large)
        except ValidationError as error:
            for fault in error.errors(include_url=False, include_input=False, include_context=False):
                if fault["type"] == "int_from_float":
                    raise InvalidArguments(at_path(fault["loc"], ROUNDED)) from None

    @cached_property
    def renamed_fields(self) -> Mapping[str, Collection[str]]:
        return fields_by_alias(self.schema)

    def secret_names(self, declared: Collection[str]) -> Collection[str]:
        return secret_fields(self.schema, declared)

    async def _build_in_slices(self, arguments: dict[str, Any], is_large: bool) -> Any:
        """Build the values in slices, unless the tool's own validators run and the arguments are small."""
        if is_large and self._has_keys_in_paths:
            await sliced(_check_keys, arguments, 0)
        if not self._runs_own_code:
            return await sliced(self._build_values, arguments, is_large)
        most = _MEMBERS_IN_PLACE_WITH_UNIONS if self._branching_unions else _MEMBERS_IN_PLACE
        if await sliced(_has_at_most, most, arguments):
            return self._build_values(arguments, is_large)
        return await sliced_once(self._build_values, arguments, is_large)

    def _build_values(self, arguments: dict[str, Any], is_large: bool) -> Any:
        """Validate the arguments and build their Python values. NaN and infinities from the caller are refused."""
        try:
            return self._in_first_fitting_mode(arguments, is_large, is_finite=True)
        except ValidationError as error:
            if not _is_about_infinity(error) or may_spell_infinity(arguments):
                raise
        # The infinity is not the caller's, so the tool's own default or validator made it on purpose.
        return self._in_first_fitting_mode(arguments, is_large, is_finite=False)

    def _in_first_fitting_mode(self, arguments: dict[str, Any], is_large: bool, *, is_finite: bool) -> Any:
        modes = self._modes_for(arguments) if is_large else self._modes
        for mode in modes[:-1]:
            try:
                return self._in_mode(mode, arguments, is_large, is_finite)
            except ValidationError:
                checkpoint()
        return self._in_mode(modes[-1], arguments, is_large, is_finite)

    def _modes_for(self, arguments: dict[str, Any]) -> tuple[str, ...]:
        """Choose the modes for large arguments. JSON costs a second copy, and cannot refuse an object as a whole."""
        if "json" not in self._modes or ("python" in self._modes and not self._depends_on_mode):
            return ("python",)
        has_huge_object = any(
            isinstance(one, dict) and len(one) > _MAX_MEMBERS_AS_JSON for one in containers_in(arguments)
        )
        return ("python",) if has_huge_object else self._modes

    def _in_mode(self, mode: str, arguments: dict[str, Any], is_large: bool, is_finite: bool) -> Any:
        """Validate in one of pydantic's modes."""
        is_json = mode == "json"
        validator = self._validator(is_large, is_large and not is_json, is_finite)
        token = (
            _union_cache.set(_UnionCache(is_json, self._options, self._path_names)) if self._branching_unions else None
        )
        try:
            if not is_json:
                given = _copied(arguments) if self._may_edit_input else arguments
                return validator.validate_python(given, **self._options)
            json = encode(arguments)
            checkpoint()
            return validator.validate_json(json, **self._options)
        finally:
            if token:
                _union_cache.reset(token)

    def _validator(self, *key: bool) -> SchemaValidator:
        """Give the validator with these flags of `_Rewriter`, which is built on first use."""
        if not (validator := self._built.get(key)):
            rewriter = _Rewriter(self._branching_unions, self._takes_base64, key[0], key[1], key[2])
            validator = self._built[key] = rewriter.build(self.schema, self.config)
        return validator

    @cached_property
    def _plain_validator(self) -> SchemaValidator | None:
        """The validator that small arguments meet first, if it needs no preparing and trying it twice does no harm."""
        is_plain = self._modes[0] == "python" and not (self._branching_unions or self._runs_own_code)
        return self._validator(False, False, True) if is_plain else None

    @cached_property
    def _path_names(self) -> PathNames:
        return PathNames(self.schema)

    @cached_property
    def _has_keys_in_paths(self) -> bool:
        """Whether a key that the caller chooses may lead to a value with many faults."""
        values = (node.get("values_schema") or node.get("extras_schema") for node in reachable(self.schema, {}))
        return any(schema and schema["type"] not in _QUICK_ITEMS for schema in values)

    @cached_property
    def _runs_own_code(self) -> bool:
        return any(map(runs_own_code, reachable(self.schema, {})))

    @cached_property
    def _may_edit_input(self) -> bool:
        """Whether a validator is given the arguments as they were sent. Its edits would be validated again."""
        kinds = ("function-before", "function-wrap", "function-plain")
        return any(node.get("type") in kinds and runs_own_code(node) for node in reachable(self.schema, {}))

    @cached_property
    def _depends_on_mode(self) -> bool:
        return any(
            node.get("strict") or node.get("config", {}).get("strict") or node.get("type") == "json-or-python"
            for node in reachable(self.schema, {})
        )

    @cached_property
    def _branching_unions(self) -> set[int]:
        """The identities of the unions with several choices that lead back to them. Each level would multiply work."""
        definitions = definitions_in(self.schema)

        def leads_back(choice: Node, union: Node) -> bool:
            return any(node is union for node in reachable(choice, definitions))

        unions = [node for node in reachable(self.schema, {}) if node.get("type") == "union"]
        return {id(union) for union in unions if sum(leads_back(choice, union) for choice in children_of(union)) > 1}


@dataclass
class _Rewriter:
    """Builds one validator from a schema."""

    branching_unions: Collection[int]
    takes_base64: bool
    # Whether it stops at a collection's first wrong item, and has checkpoints.
    fails_fast: bool
    # Whether it refuses an object with far too many members in one fault.
    counts_members: bool
    # Whether it refuses NaN and infinities. Otherwise the text "NaN" would become a number that no bound holds.
    is_finite: bool
    _definitions: list[Node] = field(default_factory=list)

    def build(self, schema: Node, config: Any) -> SchemaValidator:
        rewritten = self._rewrite(schema, config)
        self._definitions += rewritten.get("definitions", ())
        return fresh_validator(rewritten, config)

    def _rewrite(self, original: Node, config: Mapping[str, Any]) -> Node:
        kind = original.get("type")
        if self.takes_base64 and kind == "function-after" and "EncodedBytes" in repr(original["function"]):
            # A type such as Base64Bytes decodes for itself, and must get the text as it was sent.
            return dict(core_schema.no_info_before_validator_function(_as_bytes, original))
        if kind in _CONFIGURED:
            # Bytes cross as base64, which a model inside the arguments would take for the bytes themselves.
            config = ({"val_json_bytes": "base64"} if self.takes_base64 else {}) | original.get("config", {})
        node = rebuilt(original, lambda child: self._rewrite(child, config))
        if kind in _CONFIGURED:
            node["config"] = config
        if kind == "float" and self.is_finite:
            node.setdefault("allow_inf_nan", config.get("allow_inf_nan", False))
        if kind in _COLLECTIONS and self.fails_fast:
            _make_fail_fast(node)
        if kind in FIELD_SETS and self.counts_members and _forbids_extras(node, config):
            return _with_member_count(node)
        return self._with_cache(node, config) if id(original) in self.branching_unions else node

    def _with_cache(self, union: Node, config: Any) -> Node:
        """Give a node that validates a value against the union once, however many branches above it ask."""
        ref = union.pop("ref", None)

        @cache
        def validator() -> SchemaValidator:
            whole = core_schema.definitions_schema(union, list(self._definitions))
            return fresh_validator(dict(whole), config)

        def union_of(value: Any) -> Any:
            return _union_cache.get().validate(validator(), value)

        return dict(core_schema.no_info_plain_validator_function(union_of, ref=ref))


@dataclass
class _UnionCache:
    """What each branching union has made of each value so far, in one validation."""

    is_json: bool
    options: Mapping[str, Any]
    path_names: PathNames
    _visits: int = 0
    # The value is kept, so that no other takes its identity.
    _known: dict[tuple[int, object], tuple[Any, Any, list[ErrorDetails]]] = field(default_factory=dict)

    def validate(self, validator: SchemaValidator, value: Any) -> Any:
        """Validate a value against a union, or repeat the result or faults that it gave before."""
        checkpoint()
        self._visits += 1
        json = encode(value) if self.is_json else None
        key = id(validator), id(value) if json is None else sha256(json).digest()
        if known := self._known.get(key):
            _, result, faults = known
        else:
            visits_before = self._visits
            result, faults = None, []
            try:
                check = validator.validate_python if json is None else validator.validate_json
                result = check(json or value, **self.options)
            except ValidationError as error:
                faults = nearest_faults(error, value, self.path_names)
            if self._visits - visits_before >= _WORTH_CACHING:
                kept_value = None if json else value
                self._known[key] = (kept_value, result, faults)
        if faults:
            lines: list[Any] = [
                {"type": PydanticCustomError(fault["type"], fault["msg"]), "loc": fault["loc"], "input": None}
                for fault in faults
            ]
            raise ValidationError.from_exception_data("union", lines)
        return result


_union_cache: ContextVar[_UnionCache] = ContextVar("validation")


def _forbids_extras(node: Node, config: Mapping[str, Any]) -> bool:
    return (node.get("extra_behavior") or config.get("extra_fields_behavior")) == "forbid"


def _as_bytes(text: Any) -> Any:
    return text.encode() if isinstance(text, str) else text


def _copied(json: Any) -> Any:
    checkpoint()
    if isinstance(json, dict):
        return {key: _copied(member) if isinstance(member, dict | list) else member for key, member in json.items()}
    return [_copied(item) if isinstance(item, dict | list) else item for item in json]


def _has_at_most(members: int, arguments: dict[str, Any]) -> bool:
    """Say whether the arguments have at most so many members and items, at all depths together."""
    return all(count <= members for count in accumulate(map(len, containers_in(arguments))))


def _check_keys(container: dict[str, Any] | list[Any], length: int) -> None:
    """Refuse a container whose path is too long. `length` is that of the keys which lead to this one."""
    for key, member in container.items() if isinstance(container, dict) else zip(repeat(""), container):
        checkpoint()
        if isinstance(member, dict | list):
            if length + len(key) > _MAX_PATH_CHARACTERS:
                raise InvalidArguments(
                    f"the keys that lead to an object or array take over {_MAX_PATH_CHARACTERS:,} characters"
                )
            _check_keys(member, length + len(key))


def _is_about_infinity(error: ValidationError) -> bool:
    return any(fault["type"] == "finite_number" for fault in first_faults(error))


def may_spell_infinity(arguments: dict[str, Any]) -> bool:
    """Say whether any key or value could be read as NaN or an infinity."""
    for container in containers_in(arguments):
        for value in chain(container, container.values() if isinstance(container, dict) else ()):
            checkpoint()
            with suppress(ValueError):
                if isinstance(value, str | int) and not math.isfinite(float(str(value))):
                    return True
    return False


def as_message(faults: Iterable[ErrorDetails]) -> str:
    """Join the first few faults into one line, each after its path."""
    return list_faults([at_path(tuple(map(_as_declared, fault["loc"])), fault["msg"]) for fault in faults])


def _as_declared(part: int | str) -> int | str:
    """Take our functions out of a part of a fault's path. Pydantic names a union's choice after its validators."""
    if isinstance(part, int):
        return part
    part = part[:1000].replace("function-plain[union_of()]", "...")
    while ours := _OUR_FUNCTION.search(part):
        end = _closing_bracket(part, ours.end())
        part = part[: ours.start()] + part[ours.end() : end] + part[end + 1 :]
    return part


def _closing_bracket(text: str, start: int) -> int:
    """Find the `]` that closes a bracket which is open at `start`, or give the text's length if none does."""
    depth = 0
    for at in range(start, len(text)):
        if text[at] == "[":
            depth += 1
        elif text[at] == "]":
            if depth == 0:
                return at
            depth -= 1
    return len(text)


def _make_fail_fast(collection: Node) -> None:
    """Have a collection's node stop at its first wrong item, and pass a checkpoint after each right one."""

    def item(value: Any) -> Any:
        checkpoint()
        return value

    def with_checkpoint(node: Node) -> Node:
        is_quick = collection["type"] in ("list", "tuple") and node["type"] in _QUICK_ITEMS and "pattern" not in node
        return node if is_quick else dict(core_schema.no_info_after_validator_function(item, node))

    collection.update(rebuilt(collection, with_checkpoint), fail_fast=True)


def _with_member_count(fields: Node) -> Node:
    """Refuse an object with far more members than there are fields, in one fault."""
    count = len(fields["fields"])

    def members(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > count + _SPARE_MEMBERS:
            raise PydanticCustomError("extra_forbidden", "Input has far more members than the few that are permitted")
        return value

    return dict(core_schema.no_info_before_validator_function(members, fields, ref=fields.pop("ref", None)))
