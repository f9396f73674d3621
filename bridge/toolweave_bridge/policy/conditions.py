"""Expressions in CEL, which see `args` and `principal`."""

import dataclasses
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from typing import Any

from pydantic import AliasChoices, BaseModel
from pydantic.fields import FieldInfo

from toolweave_bridge.values.encoding import decode, encode


class Unevaluable(Exception):
    """The message holds no value, since any may be a secret."""


@cache
def _environment() -> Any:
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_strings

    return cel.NewEnv(
        variables={"args": cel.Type.DYN, "principal": cel.Type.DYN}, extensions=[ext_strings.ExtStrings()]
    )


class Expression:
    def __init__(self, source: str, *types: str) -> None:
        """`types` are the names in CEL of what it may give. Raise `ValueError` if it does not compile."""
        self.source, self._types = source, types
        try:
            self._program = _environment().compile(source)
        except RuntimeError as error:
            cause = str(error).splitlines()[0].partition("<input>:")[2].partition(": ")[2] or str(error)
            raise ValueError(cause.replace(" (in container '')", ". It sees `args` and `principal`")) from None
        if (given := str(self._program.return_type())) not in ("DYN", *types):
            raise ValueError(f"it gives {given.lower()}, not {types[0].lower()}")

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        try:
            result = self._program.eval(data=variables)
        except RuntimeError:
            raise Unevaluable("it takes over 10,000 steps") from None
        if (kind := str(result.type())) in self._types:
            return result.value()
        if kind == "ERROR" and str(result.value()).startswith("NOT_FOUND"):
            raise Unevaluable("a member that it reads is missing")
        raise Unevaluable("a value has the wrong type or is out of range")


def _declared_name(name: str, field: FieldInfo | None) -> str:
    alias = field.validation_alias if field else None
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)


def plain(value: Any) -> Any:
    """A tool's validated arguments as a condition sees them, so that "500" cannot pass for less than 500."""
    match value:
        case str():
            if "\0" in value:
                # The CEL library would see only the text before it.
                raise Unevaluable("a text holds a NUL character")
            return str.__str__(value)
        case None | bool():
            return value
        case Decimal():
            return float(value)
        case Mapping():
            return {str(plain(key)): plain(member) for key, member in value.items()}
        case list() | tuple() | set() | frozenset():
            return [plain(item) for item in value]
        case BaseModel():
            fields = type(value).model_fields
            return {_declared_name(name, fields.get(name)): plain(member) for name, member in value}
    if type(value) in (int, float):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return plain(value.get_secret_value() if hasattr(value, "get_secret_value") else decode(encode(value)))
