"""A LangChain tool's own validation, done in the pipeline so that the policy judges the values that the tool gets.

It uses the tool's `args_schema`. The `tool_call_schema` that a model is shown has lost its validators and aliases.
"""

import asyncio
import math
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from copy import deepcopy
from functools import cached_property
from typing import Any, cast, get_args

from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool, InjectedToolCallId, ToolException
from langchain_core.tools.base import get_all_basemodel_annotations
from langgraph.prebuilt import ToolNode, ToolRuntime
from pydantic import BaseModel, ValidationError, v1
from pydantic_core import core_schema

from toolweave._framework_tools import Checked
from toolweave_bridge.errors import MAX_LISTED_FAULTS, ToolError, at_path, describe_invalid, list_faults
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.tools.core_schemas import FIELD_SETS, Node, definitions_in, reachable, rebuilt
from toolweave_bridge.tools.schema_validation import SchemaValidator
from toolweave_bridge.tools.typed_validation import TypedValidator, may_spell_infinity
from toolweave_bridge.tools.validation import InvalidArguments, Validator

Runtime = ToolRuntime[Any, Any]

# That of the model's call which is being served. A validator is not told of its call.
current_runtime: ContextVar[Runtime | None] = ContextVar("runtime", default=None)

# Stand for injected values until the call executes.
_UNKNOWN, _UNKNOWN_CALL_ID = object(), "unknown"
_VARIADIC = ("args", "kwargs")


class _Positional(str):
    """Text that a tool's own parser gave in place of keywords, as the function's one argument."""


class Injection:
    """The arguments of a tool that come from LangGraph, and never from a script."""

    def __init__(self, tool: BaseTool, node: ToolNode) -> None:
        self._name, self._node = tool.name, node
        model = tool.args_schema
        declared = get_all_basemodel_annotations(model) if isinstance(model, type) else {}
        shown = get_all_basemodel_annotations(cast(Any, tool.tool_call_schema)) if declared else {}
        # LangChain passes those in the function's signature as they are, and the others as it has validated them.
        self.unvalidated = tool._injected_args_keys  # noqa: SLF001 (LangChain has no public list of them)
        self.names = (declared.keys() - shown.keys()) | self.unvalidated
        self._call_ids = {name for name, kind in declared.items() if any(map(_marks_call_id, get_args(kind)[1:]))}
        self._call_ids |= self.unvalidated & {"tool_call_id"}

    def into(self, arguments: dict[str, Any], runtime: Runtime | None) -> dict[str, Any]:
        """Add the runtime, state and store to arguments, as LangGraph does."""
        if runtime is None:
            return arguments
        call = ToolCall(name=self._name, args=arguments, id=runtime.tool_call_id)
        return self._node._inject_tool_args(call, runtime)["args"]  # noqa: SLF001 (LangGraph has no public way to)

    def before_the_call(self) -> dict[str, Any]:
        """Give the injected values for the tool's validators, which may read them."""
        return self.into({}, current_runtime.get()) | dict.fromkeys(self._call_ids, _UNKNOWN_CALL_ID)

    def completed(self, keywords: dict[str, Any], runtime: Runtime | None, call_id: str) -> str | dict[str, Any]:
        """Give validated arguments with the call's own injected values."""
        if isinstance(text := keywords.get("text"), _Positional):
            return str(text)
        keywords = keywords | dict.fromkeys(self._call_ids, call_id)
        # Not so if the host gave its runtime to the engine as `deps`.
        were_known = runtime and (serving := current_runtime.get()) and serving.state is runtime.state
        for name, value in self.into({}, runtime).items():
            is_validated = were_known and name not in self.unvalidated and value is not runtime
            if not is_validated and (name in keywords or name in self.unvalidated):
                keywords[name] = value
        return keywords

    def require(self, validated: str | dict[str, Any]) -> str | dict[str, Any]:
        """Give the arguments, or raise if one of them still waits to be injected."""
        for name, value in validated.items() if isinstance(validated, dict) else ():
            if value is _UNKNOWN:
                raise ToolError(f"{self._name} needs `{name}` to be injected, and nothing here injects it")
        return validated


def _marks_call_id(marker: object) -> bool:
    return issubclass(marker if isinstance(marker, type) else type(marker), InjectedToolCallId)


def validator_of(tool: BaseTool, schema: Mapping[str, Any], injection: Injection) -> Validator | None:
    """Give a validator that does what the tool's own would, or None if LangChain passes the arguments as they are."""
    model = tool.args_schema
    has_own_parser = any("_parse_input" in vars(kind) for kind in type(tool).__mro__ if kind is not BaseTool)
    if has_own_parser or (isinstance(model, type) and not _is_plain(model)):
        return _ParserValidator(tool, schema, injection)
    return _ModelValidator(cast(type[BaseModel], model), injection) if isinstance(model, type) else None


def _is_plain(model: type) -> bool:
    """Say whether a model is one of pydantic 2, whose core schema is all of its validation."""
    own_code = {"model_validate", "__get_pydantic_core_schema__"}
    subclasses = (kind for kind in model.__mro__ if kind is not BaseModel)
    return (
        model is not BaseModel and issubclass(model, BaseModel) and all(map(own_code.isdisjoint, map(vars, subclasses)))
    )


_injected: ContextVar[dict[str, Any]] = ContextVar("injected")


class _ModelValidator(TypedValidator):
    """Validates with a pydantic model. A field may be sent under its name, as the schema says, or under its alias."""

    def __init__(self, model: type[BaseModel], injection: Injection) -> None:
        self._injection = injection
        super().__init__(_schema_for_scripts(model, injection), _keywords_of)

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> Checked:
        injected = self._injection.names
        aliases = {alias for alias, fields in self.renamed_fields.items() if not injected.isdisjoint(fields)}
        _refuse(arguments, injected | aliases)
        # It stays set in the call's own context, for `refuse_rounded`.
        _injected.set(self._injection.before_the_call())
        keywords = await super().validate(arguments, is_large=is_large)
        return Checked(_without(keywords, injected), keywords=keywords, sent=arguments)


def _keywords_of(checked: BaseModel) -> dict[str, Any]:
    """Give the fields that LangChain would pass to the function."""
    fields, given = type(checked).model_fields, checked.model_fields_set
    # A function's own `*args` and `**kwargs` are fields too.
    passed = [name for name, one in fields.items() if not one.exclude and (name in given or name not in _VARIADIC)]
    return {name: getattr(checked, name) for name in passed} | (checked.model_extra or {})


def _schema_for_scripts(model: type[BaseModel], injection: Injection) -> Node:
    """Rewrite a model's core schema to take the fields' names, add the injected ones, and refuse unknown members."""
    root = cast(Node, model.__pydantic_core_schema__)
    definitions = definitions_in(root)
    own = next(node for node in reachable(root, {}) if node.get("type") == "model" and node["cls"] is model)
    fields: Node = next((node for node in reachable(own, {}) if node.get("type") == "model-fields"), {"fields": {}})
    injected = {id(field): name for name, field in fields["fields"].items() if name in injection.names}
    validated = (fields["fields"][name] for name in injected.values() if name not in injection.unvalidated)
    lenient = {id(node) for field in validated for node in reachable(field, definitions)}

    def rewrite(original: Node, config: Mapping[str, Any]) -> Node:
        config = original.get("config", config)
        node = rebuilt(original, lambda child: rewrite(child, config))
        if original is own:
            node["config"] = {**config, "validate_by_name": True}
        if id(original) in injected:
            node["schema"] = _as_injected(node["schema"], is_validated=id(original) in lenient)
        is_undecided = "extra_fields_behavior" not in config and "extra_behavior" not in node
        if node.get("type") in FIELD_SETS and is_undecided and id(original) not in lenient:
            # A misspelt argument would otherwise be dropped without a word.
            node["extra_behavior"] = "forbid"
        elif node.get("type") in ("function-before", "function-wrap"):
            _leave_extras_to_validator(original, node)
        return node

    schema = rewrite(root, {})
    if not injected:
        return schema
    if schema["type"] == "definitions":
        return {**schema, "schema": core_schema.no_info_before_validator_function(_with_injected, schema["schema"])}
    return dict(core_schema.no_info_before_validator_function(_with_injected, schema))


def _leave_extras_to_validator(original: Node, node: Node) -> None:
    """Let the fields beneath a validator ignore unknown members, since it may have read them or added some."""
    while "schema" in original and original.get("type") not in FIELD_SETS:
        original, node = original["schema"], node["schema"]
    if "extra_behavior" not in original:
        node.pop("extra_behavior", None)


def _as_injected(schema: Node, *, is_validated: bool) -> Node:
    """Give the schema of an injected field, whose value may not be known yet."""
    if schema["type"] == "default":
        return schema if is_validated else {**schema, "schema": core_schema.any_schema()}
    inner = schema if is_validated else core_schema.any_schema()
    return dict(core_schema.with_default_schema(inner, default=_UNKNOWN, validate_default=False))


def _with_injected(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | _injected.get()


class _ParserValidator(Validator):
    """Validates with the tool's own parser. That serves a pydantic 1 model, and a class that parses for itself."""

    def __init__(self, tool: BaseTool, schema: Mapping[str, Any], injection: Injection) -> None:
        self._tool, self._schema, self._injection = tool, schema, injection
        model = tool.args_schema
        is_v1 = isinstance(model, type) and issubclass(model, v1.BaseModel)
        self._aliases: dict[str, str] = _aliases_in(cast(Any, model)) if is_v1 else {}

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> Checked:
        injected = self._injection.names
        _refuse(arguments, injected | {self._aliases.get(name, name) for name in injected})
        if not isinstance(self._tool.args_schema, type):
            await self._json_schema.validate(arguments, is_large=is_large)
        keywords = await asyncio.to_thread(self._parse, arguments) if is_large else self._parse(arguments)
        if isinstance(keywords, str):
            return Checked(dict.fromkeys(arguments, keywords), keywords={"text": _Positional(keywords)}, sent=arguments)
        named = {self._aliases.get(name, name): value for name, value in _without(keywords, injected).items()}
        judged = await sliced(_without_v1_models, named)
        if await sliced(may_spell_infinity, arguments) and await sliced(_has_infinity, judged):
            raise InvalidArguments("Input should be a finite number")
        return Checked(judged, keywords=keywords, sent=arguments)

    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        await self._json_schema.refuse_rounded(arguments, is_large=is_large)

    @cached_property
    def _json_schema(self) -> SchemaValidator:
        return SchemaValidator(self._schema)

    def _parse(self, arguments: dict[str, Any]) -> str | dict[str, Any]:
        given = deepcopy(arguments) | self._injection.before_the_call()
        try:
            return self._tool._parse_input(given, _UNKNOWN_CALL_ID)  # noqa: SLF001 (it cannot be had without a call)
        except v1.ValidationError as error:
            faults = error.errors()[: MAX_LISTED_FAULTS + 1]
            raise InvalidArguments(list_faults([at_path(fault["loc"], fault["msg"]) for fault in faults])) from None
        except ValidationError as error:
            raise InvalidArguments(describe_invalid(error)) from None
        except ToolException as error:
            raise InvalidArguments(str(error)) from None


def _aliases_in(model: type[v1.BaseModel]) -> dict[str, str]:
    return {name: field.alias for name, field in model.__fields__.items()}


def _without_v1_models(value: Any) -> Any:
    """Put a dict in place of each pydantic 1 model, which a policy cannot read."""
    checkpoint()
    if isinstance(value, v1.BaseModel):
        aliases = _aliases_in(type(value))
        members = {aliases.get(name, name): member for name, member in value}
        return _without_v1_models(members.get("__root__", members) if value.__custom_root_type__ else members)
    if isinstance(value, dict):
        return {key: _without_v1_models(member) for key, member in value.items()}
    return list(map(_without_v1_models, value)) if isinstance(value, list | tuple | set) else value


def _has_infinity(value: Any) -> bool:
    checkpoint()
    if isinstance(value, dict | list):
        return any(map(_has_infinity, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not math.isfinite(value)


def _refuse(arguments: dict[str, Any], names: Collection[str]) -> None:
    if sent := sorted(name for name in names if name in arguments):
        raise InvalidArguments(at_path((sent[0],), "Extra inputs are not permitted"))


def _without(keywords: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in names}
