"""Validation with pydantic, which also builds the declared Python types.

As pydantic builds it, a validator cannot be interrupted, collects every fault, and tries each branch of a recursive
union anew at every level. So ours are built from a rewritten schema, which accepts the same arguments.
"""

import math
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from hashlib import sha256
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import ErrorDetails, PydanticCustomError, SchemaValidator, ValidationError, core_schema

from toolweave_bridge.errors import at_path, describe_invalid, first_faults
from toolweave_bridge.slicing import checkpoint, sliced, sliced_once
from toolweave_bridge.tools.core_schemas import (
    FIELD_SETS,
    Node,
    children_of,
    definitions_in,
    reachable,
    rebuilt,
    secret_fields,
)
from toolweave_bridge.tools.rounding import ROUNDED, with_fractions
from toolweave_bridge.tools.validation import InvalidArguments, Validator, containers_in
from toolweave_bridge.values.encoding import encode

_CONFIGURED = ("model", "dataclass", "typed-dict")
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
# A list of these is checked too quickly to need checkpoints.
_QUICK_ITEMS = ("int", "float", "bool", "str", "any")
# Each unknown member is a fault. An object with so many is refused as a whole.
_SPARE_MEMBERS, _MAX_MEMBERS_AS_JSON = 1000, 50_000
# A union is remembered for a value only if it led to so many others, which keeps the memory small.
_WORTH_REMEMBERING = 8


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
        self._schema: Node = schema
        self._to_keywords, self._config, self._modes, self._options = to_keywords, config or {}, modes, options
        self._takes_base64 = takes_base64
        self._built: dict[tuple[bool, bool], SchemaValidator] = {}

    @classmethod
    def of_parameters(cls, model: type[BaseModel]) -> Self:
        """Make the validator of a function whose parameters are this model's fields."""
        parameters = {name: field.serialization_alias or name for name, field in model.model_fields.items()}

        def to_keywords(checked: BaseModel) -> dict[str, Any]:
            keywords = {parameter: getattr(checked, name) for name, parameter in parameters.items()}
            return {**checked.model_extra, **keywords} if checked.model_extra else keywords

        # JSON is slower, but only so does a strict model take a date from text or a tuple from an array.
        return cls(model.__pydantic_core_schema__, to_keywords, modes=("python", "json"), takes_base64=True)

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> dict[str, Any]:
        try:
            if is_large or self._branching_unions:
                return self._to_keywords(await sliced_once(self._build_values, arguments, is_large))
            return self._to_keywords(self._build_values(arguments, is_large))
        except ValidationError as error:
            raise InvalidArguments(describe_invalid(error)) from None

    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        if (probe := await sliced(with_fractions, arguments)) is arguments:
            return
        try:
            await sliced_once(self._build_values, probe, is_large)
        except ValidationError as error:
            for fault in error.errors(include_url=False, include_input=False, include_context=False):
                if fault["type"] == "int_from_float":
                    raise InvalidArguments(at_path(fault["loc"], ROUNDED)) from None

    def secret_names(self, declared: Collection[str]) -> Collection[str]:
        return secret_fields(self._schema, declared)

    def _build_values(self, arguments: dict[str, Any], is_large: bool) -> Any:
        *earlier, last = self._modes_for(arguments) if is_large else self._modes
        for mode in earlier:
            try:
                return self._in_mode(mode, arguments, is_large)
            except ValidationError:
                checkpoint()
        return self._in_mode(last, arguments, is_large)

    def _modes_for(self, arguments: dict[str, Any]) -> tuple[str, ...]:
        """Choose the modes for large arguments. JSON costs a second copy, and cannot refuse an object as a whole."""
        if "json" not in self._modes or ("python" in self._modes and not self._depends_on_mode):
            return ("python",)
        is_crowded = any(isinstance(one, dict) and len(one) > _MAX_MEMBERS_AS_JSON for one in containers_in(arguments))
        return ("python",) if is_crowded else self._modes

    def _in_mode(self, mode: str, arguments: dict[str, Any], is_large: bool) -> Any:
        is_json = mode == "json"
        if not (validator := self._built.get(key := (is_large, is_large and not is_json))):
            rewriter = _Rewriter(self._branching_unions, self._takes_base64, self._options.get("extra"), *key)
            validator = self._built[key] = rewriter.build(self._schema, self._config)
        if self._branching_unions:
            # Each validation of this kind has a thread, and so a context, of its own.
            _attempt.set(_Attempt(is_json, self._options))
        if not is_json:
            return validator.validate_python(arguments, **self._options)
        json = encode(arguments)
        checkpoint()
        return validator.validate_json(json, **self._options)

    @cached_property
    def _depends_on_mode(self) -> bool:
        return any(
            node.get("strict") or node.get("config", {}).get("strict") or node.get("type") == "json-or-python"
            for node in reachable(self._schema, {})
        )

    @cached_property
    def _branching_unions(self) -> set[int]:
        """The identities of the unions with several choices that lead back to them. Each level would multiply work."""
        definitions = definitions_in(self._schema)

        def leads_back(choice: Node, union: Node) -> bool:
            return any(node is union for node in reachable(choice, definitions))

        unions = [node for node in reachable(self._schema, {}) if node.get("type") == "union"]
        return {id(union) for union in unions if sum(leads_back(choice, union) for choice in children_of(union)) > 1}


@dataclass
class _Rewriter:
    """Builds one validator from a schema."""

    branching_unions: Collection[int]
    takes_base64: bool
    # What the caller says of unknown members, over what each model does.
    extra: str | None
    # It stops at a collection's first wrong item, and has checkpoints.
    is_careful: bool
    counts_members: bool
    _definitions: list[Node] = field(default_factory=list)

    def build(self, schema: Node, config: Any) -> SchemaValidator:
        rewritten = self._rewrite(schema, config, may_be_infinite=False)
        self._definitions += rewritten.get("definitions", ())
        return SchemaValidator(rewritten, config, _use_prebuilt=False)

    def _rewrite(self, original: Node, config: Mapping[str, Any], *, may_be_infinite: bool) -> Node:
        kind = original.get("type")
        if self.takes_base64 and kind == "function-after" and "EncodedBytes" in repr(original["function"]):
            # A type such as Base64Bytes decodes for itself, and must get the text as it was sent.
            return dict(core_schema.no_info_before_validator_function(_as_bytes, original))
        if kind in _CONFIGURED:
            # Bytes cross as base64, which a model inside the arguments would take for the bytes themselves.
            config = ({"val_json_bytes": "base64"} if self.takes_base64 else {}) | original.get("config", {})
        may_be_infinite = kind not in FIELD_SETS and (may_be_infinite or _makes_own_value(original))
        node = rebuilt(original, lambda child: self._rewrite(child, config, may_be_infinite=may_be_infinite))
        if kind in _CONFIGURED:
            node["config"] = config
        if kind == "float":
            # Otherwise the text "NaN" would become a number that no bound holds.
            node.setdefault("allow_inf_nan", config.get("allow_inf_nan", may_be_infinite))
        if kind in _COLLECTIONS and self.is_careful:
            _make_careful(node)
        if kind in FIELD_SETS and self.counts_members and self._forbids_extras(node, config):
            return _with_member_count(node)
        return self._remembering(node, config) if id(original) in self.branching_unions else node

    def _forbids_extras(self, node: Node, config: Mapping[str, Any]) -> bool:
        return (self.extra or node.get("extra_behavior") or config.get("extra_fields_behavior")) == "forbid"

    def _remembering(self, union: Node, config: Any) -> Node:
        """Give a node that validates a value against the union once, however many branches above it ask."""
        ref = union.pop("ref", None)

        @cache
        def validator() -> SchemaValidator:
            whole = core_schema.definitions_schema(union, list(self._definitions))
            return SchemaValidator(whole, config, _use_prebuilt=False)

        def union_of(value: Any) -> Any:
            return _attempt.get().validate(validator(), value)

        return dict(core_schema.no_info_plain_validator_function(union_of, ref=ref))


@dataclass
class _Attempt:
    """One validation, with what each branching union has made of each value so far."""

    is_json: bool
    options: Mapping[str, Any]
    _visits: int = 0
    # The value is kept, so that no other takes its identity.
    _known: dict[tuple[int, object], tuple[Any, Any, list[ErrorDetails]]] = field(default_factory=dict)

    def validate(self, validator: SchemaValidator, value: Any) -> Any:
        checkpoint()
        self._visits += 1
        json = encode(value) if self.is_json else None
        key = id(validator), id(value) if json is None else sha256(json).digest()
        if known := self._known.get(key):
            _, result, faults = known
        else:
            visits, result, faults = self._visits, None, []
            try:
                check = validator.validate_python if json is None else validator.validate_json
                result = check(json or value, **self.options)
            except ValidationError as error:
                faults = first_faults(error)
            if self._visits - visits >= _WORTH_REMEMBERING:
                self._known[key] = None if json else value, result, faults
        if faults:
            lines: list[Any] = [
                {"type": PydanticCustomError(fault["type"], fault["msg"]), "loc": fault["loc"], "input": None}
                for fault in faults
            ]
            raise ValidationError.from_exception_data("union", lines)
        return result


_attempt: ContextVar[_Attempt] = ContextVar("validation")


def _as_bytes(text: Any) -> Any:
    return text.encode() if isinstance(text, str) else text


def _makes_own_value(node: Node) -> bool:
    """Whether the tool's own code may put an infinity here on purpose."""
    default = node.get("default")
    is_checked_infinity = node.get("validate_default") and isinstance(default, float) and not math.isfinite(default)
    return bool(is_checked_infinity) or node.get("type") in ("function-before", "function-wrap")


def _make_careful(collection: Node) -> None:
    """Have it stop at its first wrong item, and pass a checkpoint after each right one."""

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
