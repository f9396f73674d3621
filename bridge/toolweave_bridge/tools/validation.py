"""Check a call's JSON arguments, and turn them into the handler's keyword arguments."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import jsonschema_rs
from pydantic import BaseModel, ValidationError

from toolweave_bridge.errors import at_path, describe_invalid, list_faults
from toolweave_bridge.values.encoding import encode

Validator = Callable[[dict[str, Any]], dict[str, Any]]


class InvalidArguments(Exception):
    """The arguments do not fit the tool."""


def model_validator(model: type[BaseModel]) -> Validator:
    """Validate with pydantic, which also builds the declared Python types."""
    parameters = {name: field.serialization_alias or name for name, field in model.model_fields.items()}

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            checked = model.model_validate(arguments)
        except ValidationError:
            checked = _validate_as_json(model, arguments)
        keywords = {parameter: getattr(checked, name) for name, parameter in parameters.items()}
        return {**checked.model_extra, **keywords} if checked.model_extra else keywords

    return validate


def _validate_as_json(model: type[BaseModel], arguments: dict[str, Any]) -> BaseModel:
    """Slower, but only so does a strict model take a date from text or a tuple from an array."""
    try:
        return model.model_validate_json(encode(arguments))
    except ValidationError as error:
        raise InvalidArguments(describe_invalid(error)) from None


def schema_validator(schema: Mapping[str, Any]) -> Validator:
    """Validate against a JSON Schema. Raise `ValueError` if it does not compile."""
    compiled = jsonschema_rs.validator_for(dict(schema), retriever=_refuse_to_fetch, mask="the value")

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        if compiled.is_valid(arguments):
            return arguments
        faults = islice(compiled.iter_errors(arguments), 10)
        raise InvalidArguments(list_faults([at_path(tuple(f.instance_path), f.message[:300]) for f in faults]))

    return validate


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError(f"a schema may not refer to another document ({uri})")
