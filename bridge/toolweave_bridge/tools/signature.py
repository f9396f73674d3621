"""Read a handler's signature: its context parameter, and models of its arguments and result."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.context import Context

_CONTEXT_AS_TEXT = re.compile(r"(toolweave\.)?Context( \| None)?")


class _ToolSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """They only repeat the names, and cost the model tokens."""
        return False

    def bytes_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "contentEncoding": "base64"}


def _is_context(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return bool(_CONTEXT_AS_TEXT.fullmatch(annotation))
    return annotation is Context or get_args(annotation) in ((Context, type(None)), (type(None), Context))


def context_parameter(handler: Callable[..., Any]) -> str | None:
    """Name the parameter that takes a `Context`, if there is one."""
    try:
        parameters = inspect.signature(handler).parameters.values()
    except ValueError:
        return None  # Some built-ins have no signature.
    # Annotations that name what is imported only for type checking are matched as text.
    with suppress(Exception):
        parameters = inspect.signature(handler, eval_str=True).parameters.values()
    return next((parameter.name for parameter in parameters if _is_context(parameter.annotation)), None)


def read_signature(function: Callable[..., Any]) -> tuple[type[BaseModel], dict[str, Any], dict[str, Any] | None]:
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
    fields: dict[str, Any] = {}
    takes_any_keyword = False
    for index, parameter in enumerate(signature.parameters.values()):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise UsageError(f"its parameter `{parameter.name}` cannot be passed by name")
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_any_keyword = True
        elif not _is_context(parameter.annotation):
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
