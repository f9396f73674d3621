"""Check a call's JSON arguments, and turn them into the handler's keyword arguments."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import SchemaValidator, core_schema

from toolweave_bridge.errors import at_path, describe_invalid, list_faults
from toolweave_bridge.values.encoding import encode

Validator = Callable[[dict[str, Any]], dict[str, Any]]


class InvalidArguments(Exception):
    """The arguments do not fit the tool."""


def model_validator(model: type[BaseModel]) -> Validator:
    """Validate with pydantic, which also builds the declared Python types."""
    parameters = {name: field.serialization_alias or name for name, field in model.model_fields.items()}
    validator: Any = model.__pydantic_validator__
    if "'type': 'bytes'" in repr(model.__pydantic_core_schema__):
        validator = SchemaValidator(_with_base64(model.__pydantic_core_schema__), _use_prebuilt=False)

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            checked = validator.validate_python(arguments)
        except ValidationError:
            checked = _validate_as_json(validator, arguments)
        keywords = {parameter: getattr(checked, name) for name, parameter in parameters.items()}
        return {**checked.model_extra, **keywords} if checked.model_extra else keywords

    return validate


def _with_base64(schema: Any) -> Any:
    """Bytes cross as base64, which a model inside the arguments would take for the bytes themselves."""
    if type(schema) in (list, tuple):
        return type(schema)(map(_with_base64, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "function-after" and "EncodedBytes" in repr(schema["function"]):
        # A type such as Base64Bytes decodes for itself, and must get the text as it was sent.
        return core_schema.no_info_before_validator_function(
            lambda text: text.encode() if isinstance(text, str) else text, schema
        )
    copy = {key: member if key == "default" else _with_base64(member) for key, member in schema.items()}
    if copy.get("type") in ("model", "dataclass", "typed-dict"):
        copy["config"] = {"val_json_bytes": "base64", **copy.get("config", {})}
    return copy


def _validate_as_json(validator: SchemaValidator, arguments: dict[str, Any]) -> Any:
    """Slower, but only so does a strict model take a date from text or a tuple from an array."""
    try:
        return validator.validate_json(encode(arguments))
    except ValidationError as error:
        raise InvalidArguments(describe_invalid(error)) from None


def schema_validator(schema: Mapping[str, Any]) -> Validator:
    """Validate against a JSON Schema. Raise `ValueError` if it does not compile."""
    import jsonschema_rs

    try:
        compiled = jsonschema_rs.validator_for(dict(schema), retriever=_refuse_to_fetch, mask="the value")
    except jsonschema_rs.ReferencingError as error:
        raise ValueError(str(error)) from error

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        if compiled.is_valid(arguments):
            return arguments
        faults = islice(compiled.iter_errors(arguments), 10)
        raise InvalidArguments(list_faults([at_path(tuple(f.instance_path), f.message[:300]) for f in faults]))

    return validate


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError(f"a schema may not refer to another document ({uri})")
