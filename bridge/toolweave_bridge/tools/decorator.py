"""`@tool`, which makes a tool of a function from its signature and docstring."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypedDict, Unpack, overload

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.context import is_context
from toolweave_bridge.tools.tool import Exposure, Namespace, Tool, python_backend
from toolweave_bridge.tools.typed_validation import TypedValidator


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


def _read_signature(function: Callable[..., Any]) -> tuple[type[BaseModel], dict[str, Any], dict[str, Any] | None]:
    """Return the model of a function's arguments, its JSON Schema, and the schema of the result if declared."""
    try:
        signature = inspect.signature(function, eval_str=True)
        model = _arguments_model(signature)
        input_schema = model.model_json_schema(schema_generator=_ToolSchema)
    except (NameError, PydanticUserError, UsageError) as error:
        cause = str(error).splitlines()[0].partition(". Set `arbitrary")[0]
        raise UsageError(f"Cannot make a tool of {function.__name__}: {cause}") from error
    del input_schema["title"]
    return model, input_schema, _result_schema(signature.return_annotation)


def _arguments_model(signature: inspect.Signature) -> type[BaseModel]:
    """Make a pydantic model with a field for each parameter that a caller passes."""
    fields: dict[str, Any] = {}
    takes_any_keyword = False
    for index, parameter in enumerate(signature.parameters.values()):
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
    config = ConfigDict(extra="allow" if takes_any_keyword else "forbid", val_json_bytes="base64")
    return create_model("Arguments", __config__=config, **fields)


def _result_schema(annotation: Any) -> dict[str, Any] | None:
    if annotation is inspect.Signature.empty:
        return None
    try:
        return TypeAdapter(annotation).json_schema(mode="serialization", schema_generator=_ToolSchema) or None
    except PydanticUserError:
        # The result's schema only informs the model, so a type without one costs nothing else.
        return None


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


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[_Options]) -> Tool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None, /, **options: Unpack[_Options]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a `Tool` of a function, from its name, docstring and annotations."""
    if unknown := options.keys() - _Options.__annotations__.keys():
        raise UsageError(f"@tool has no option {min(unknown)!r}; it takes {', '.join(_Options.__annotations__)}")
    if function is None:
        return lambda decorated: tool(decorated, **options)
    if not inspect.isroutine(function):
        raise UsageError(f"@tool takes a function, and its options by keyword, but got {function!r}")
    model, input_schema, output_schema = _read_signature(function)
    if absent := [name for name in options.get("secret", ()) if f"{name!r}" not in repr(input_schema)]:
        raise UsageError(
            f"`secret` takes a list of the names of arguments, and {function.__name__} has no {absent[0]!r}"
        )
    settings: _Options = {"name": function.__name__, "description": inspect.getdoc(function) or "", **options}
    return Tool(
        input_schema=input_schema,
        output_schema=output_schema,
        handler=function,
        _make_backend=python_backend(TypedValidator.of_parameters(model)),
        **settings,
    )
