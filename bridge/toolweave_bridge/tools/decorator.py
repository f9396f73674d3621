"""`@tool`, which makes a tool of a function from its signature and docstring."""

import inspect
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Collection, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import GenericAlias, SimpleNamespace
from typing import (
    Annotated,
    Any,
    NamedTuple,
    TypedDict,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
    overload,
)

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, create_model, model_validator
from pydantic.alias_generators import to_snake
from pydantic.json_schema import GenerateJsonSchema

from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.context import is_context
from toolweave_bridge.tools.declared_members import DeclaredMembers, has_members
from toolweave_bridge.tools.handler import Method, underlying
from toolweave_bridge.tools.tool import Exposure, Namespace, PythonBackend, Tool
from toolweave_bridge.tools.typed_validation import TypedValidator

# A script gets a list for each of these.
_STREAMS = (Iterator, Generator, AsyncIterator, AsyncIterable, AsyncGenerator)
_PYDANTIC_LOCK = threading.RLock()


class _ToolSchema(GenerateJsonSchema):
    """Pydantic's generator of JSON Schemas, with no titles on fields, and with bytes as base64."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        """Leave titles out, since they only repeat the names and cost the model tokens."""
        return False

    def bytes_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "contentEncoding": "base64"}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        """Say that keys must be integers where they must, which pydantic leaves out."""
        described = super().dict_schema(schema)
        if self.mode == "validation" and schema.get("keys_schema", {}).get("type") == "int":
            described["propertyNames"] = {"pattern": "^-?[0-9]+$"}
        return described


class _MemberSchema(_ToolSchema):
    """The generator of a schema that only says which members a result may have. No model reads it."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        """Allow anything in place of a type that has no schema, such as a NumPy array."""
        return {}

    def dataclass_args_schema(self, schema: Any) -> dict[str, Any]:
        """Allow a field under its own name too. A dataclass is sent with aliases only inside a pydantic model."""
        described = super().dataclass_args_schema(schema)
        members = described["properties"]
        for field in schema["fields"]:
            if (alias := field.get("serialization_alias")) in members:
                members.setdefault(field["name"], members[alias])
                described["required"] = [name for name in described.get("required", ()) if name != alias]
        return described


class _Signature(NamedTuple):
    """What a function's signature tells."""

    arguments: type[BaseModel]
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None


def _read_signature(function: Callable[..., Any], name: str) -> _Signature:
    try:
        signature, fixed = _evaluated_signature(function), _fixed_keywords(function)
        with _typed_dicts_allowed():
            model = _arguments_model([one for one in signature.parameters.values() if one.name not in fixed], fixed)
            input_schema = model.model_json_schema(schema_generator=_ToolSchema)
            output_schema = _result_schema(signature.return_annotation)
    except (NameError, ValueError, PydanticUserError) as error:
        cause = str(error).splitlines()[0].partition(". Set `arbitrary")[0]
        raise UsageError(f"Cannot make a tool of {name}: {cause}") from error
    del input_schema["title"]
    return _Signature(model, input_schema, output_schema)


def _evaluated_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Give a signature with types in place of text. A `Context` or the result may name a type that is not at hand."""
    with suppress(NameError):
        return inspect.signature(function, eval_str=True)
    signature, names = inspect.signature(function), _globals_of(function)

    def evaluated(annotation: Any) -> Any:
        return eval(annotation, names) if isinstance(annotation, str) and not is_context(annotation) else annotation

    parameters = [one.replace(annotation=evaluated(one.annotation)) for one in signature.parameters.values()]
    result = signature.empty
    with suppress(NameError):
        result = evaluated(signature.return_annotation)
    return inspect.Signature(parameters, return_annotation=result)


def _globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    return getattr(inspect.unwrap(underlying(function)), "__globals__", {})


def _fixed_keywords(function: Callable[..., Any]) -> set[str]:
    """Name the arguments that a partial gives. Python lets a caller override those, and a script must not."""
    return {*function.keywords, *_fixed_keywords(function.func)} if isinstance(function, partial) else set()


@contextmanager
def _typed_dicts_allowed() -> Iterator[None]:
    """Let pydantic take a `typing.TypedDict`, at any depth.

    It refuses one on Python 3.11, where such a class does not tell its bases, and has no public way to allow it.
    """
    if sys.version_info >= (3, 12):
        yield
        return
    from pydantic._internal import _decorators, _generate_schema

    schemas, classes = vars(_generate_schema), vars(_decorators)
    with _PYDANTIC_LOCK:
        is_supported, get_bases = schemas.get("_SUPPORTS_TYPEDDICT"), classes.get("get_bases")
        if get_bases:
            schemas["_SUPPORTS_TYPEDDICT"] = True
            classes["get_bases"] = lambda kind: () if _hides_its_bases(kind) else get_bases(kind)
        try:
            yield
        finally:
            schemas["_SUPPORTS_TYPEDDICT"], classes["get_bases"] = is_supported, get_bases


def _hides_its_bases(kind: type) -> bool:
    return is_typeddict(kind) and not hasattr(kind, "__orig_bases__")


def _arguments_model(parameters: list[inspect.Parameter], fixed: set[str]) -> type[BaseModel]:
    """Make a pydantic model with a field for each parameter that a caller passes."""
    fields: dict[str, Any] = {}
    takes_any_keyword = False
    for index, parameter in enumerate(parameters):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise UsageError(f"its parameter `{parameter.name}` cannot be passed by name")
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_any_keyword = True
        elif not is_context(parameter.annotation):
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            # Aliased, since names such as `json`, `copy` or `_id` cannot be a model's fields.
            alias = Field(validation_alias=parameter.name, serialization_alias=parameter.name)
            fields[f"argument_{index}"] = (Annotated[annotation, alias], default)

    def refuse_fixed(model: BaseModel) -> BaseModel:
        if given := fixed.intersection(model.model_extra or ()):
            raise ValueError(f"{min(given)} cannot be given")
        return model

    checks: dict[str, Any] = (
        {"fixed": model_validator(mode="after")(refuse_fixed)} if takes_any_keyword and fixed else {}
    )
    config = ConfigDict(extra="allow" if takes_any_keyword else "forbid", val_json_bytes="base64")
    return create_model("Arguments", __config__=config, __validators__=checks, **fields)


def _result_schema(annotation: Any) -> dict[str, Any] | None:
    if annotation is inspect.Signature.empty:
        return None
    try:
        return TypeAdapter(_as_sent(annotation)).json_schema(mode="serialization", schema_generator=_ToolSchema) or None
    except PydanticUserError:
        # The result's schema only informs the model, so a type without one costs nothing else.
        return None


def _as_sent(annotation: Any) -> Any:
    """Give the type that a script gets for a return type."""
    is_stream = (get_origin(annotation) or annotation) in _STREAMS
    return GenericAlias(list, get_args(annotation)[:1] or Any) if is_stream else annotation


def _member_schema(function: Callable[..., Any]) -> dict[str, Any] | None:
    """Give a schema of the members that a function's return type declares. Raise `NameError` if a type is unknown."""
    annotation = inspect.signature(function).return_annotation
    if annotation is inspect.Signature.empty:
        return None
    result = get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), _globals_of(function), {}, True)["it"]
    config = ConfigDict(arbitrary_types_allowed=True)
    with _typed_dicts_allowed():
        # In a list, since pydantic takes no settings for a model or dataclass by itself.
        listed: Any = GenericAlias(list, _as_sent(result))
        adapter = TypeAdapter(listed, config=config)
        adapter.rebuild(raise_errors=True, _types_namespace=_globals_of(function))
        schema = adapter.json_schema(mode="serialization", schema_generator=_MemberSchema)
    return {"$defs": schema.get("$defs", {}), **schema["items"]}


def _is_method(function: Any) -> bool:
    """Say whether a function stands in a class's body and takes the instance or the class."""
    if isinstance(function, classmethod):
        return True
    if hasattr(function, "cache_clear") and not inspect.ismethod(function):
        # What `functools.cache` makes is no function, but binds like one.
        function = inspect.unwrap(function)
    if not inspect.isfunction(function) or next(iter(inspect.signature(function).parameters), None) != "self":
        return False
    owner = function.__qualname__.rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>")


def _name_and_description(function: Any) -> tuple[str, str]:
    """Give a function's name and docstring. A partial has those of its function, and an object those of its class."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    if hasattr(function, "__name__"):
        return function.__name__, inspect.getdoc(function) or ""
    kind = type(function)
    return to_snake(kind.__name__), inspect.cleandoc(kind.__call__.__doc__ or kind.__doc__ or "")


class _Options(TypedDict, total=False):
    name: str
    description: str
    read_only: bool
    idempotent: bool
    exposure: Exposure
    timeout: float
    namespace: Namespace
    cost: float
    secret: Collection[str]
    concurrency: int


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[_Options]) -> Tool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None, /, **options: Unpack[_Options]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a `Tool` of a function, method, partial or callable object, from its name, docstring and annotations."""
    if unknown := options.keys() - _Options.__annotations__.keys():
        raise UsageError(f"@tool has no option {min(unknown)!r}; it takes {', '.join(_Options.__annotations__)}")
    if function is None:
        return lambda decorated: tool(decorated, **options)
    if not (callable(function) or inspect.isroutine(function)) or isinstance(function, type | Tool):
        raise UsageError(f"@tool takes a function, and its options by keyword, but got {function!r}")
    if isinstance(function, partial) and isinstance(function.func, Tool):
        raise UsageError(f"{function.func.name} is a tool already. Make the partial of its `handler`")
    handler: Callable[..., Any] = function.__func__ if isinstance(function, staticmethod) else function
    name, description = _name_and_description(handler)
    # A method's signature is read as if from an instance.
    method = Method(handler) if _is_method(handler) else None
    called = (method and method.bound_to(object(), object)) or handler
    signature = _read_signature(called, name)
    if absent := [secret for secret in options.get("secret", ()) if f"{secret!r}" not in repr(signature.input_schema)]:
        raise UsageError(f"`secret` takes a list of the names of arguments, and {name} has no {absent[0]!r}")
    declared = None
    if signature.output_schema is None or has_members(signature.output_schema):
        declared = DeclaredMembers(signature.output_schema, partial(_member_schema, called))
    settings: _Options = {"name": name, "description": description, **options}
    return Tool(
        input_schema=signature.input_schema,
        output_schema=signature.output_schema,
        handler=method or handler,
        _make_backend=partial(
            PythonBackend,
            typed_validator=TypedValidator.of_parameters(signature.arguments),
            declared=declared,
        ),
        **settings,
    )
