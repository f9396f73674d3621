"""Validation against a JSON Schema: a host's as it was written, and another program's as that program may read it."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import jsonschema_rs

from toolweave_bridge.errors import MAX_LISTED_FAULTS, at_path, list_faults
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.rounding import ROUNDED, large_doubles, with_integers_but
from toolweave_bridge.tools.schema_compiling import compile_schema, fits, with_checkpoints, with_exact_integers
from toolweave_bridge.tools.schema_faults import Explainer
from toolweave_bridge.tools.schema_relaxing import as_declared, checkable
from toolweave_bridge.tools.validation import InvalidArguments, Validator

# So many large doubles are each tried alone, to tell a rounded integer from a large number.
_MAX_DOUBLES_TRIED = 20


class SchemaValidator(Validator):
    """Checks arguments against a JSON Schema, and passes them on as they are."""

    def __init__(self, schema: Mapping[str, Any], *, is_foreign: bool = False) -> None:
        """Raise `ValueError` if the schema does not compile, unless it `is_foreign`.

        A foreign schema is that of another program, which checks its own arguments. It is read on first use, in slices.
        """
        self._schema = schema
        self._readings = [] if is_foreign else _own_readings(dict(schema))

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> dict[str, Any]:
        await sliced(self.check, arguments)
        return arguments

    def check(self, arguments: dict[str, Any]) -> None:
        """Raise `InvalidArguments` with the first few faults."""
        if not self._fitting(arguments):
            raise InvalidArguments(self._readings[-1].explain(arguments))

    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        await sliced(self._refuse_rounded, arguments)

    def _refuse_rounded(self, arguments: dict[str, Any]) -> None:
        paths = list(islice(large_doubles(arguments), _MAX_DOUBLES_TRIED))
        if paths and (reading := self._fitting(arguments)) and not reading.fits_exactly(arguments):
            rounded = (path for path in paths if not reading.fits_exactly(with_integers_but(arguments, path)))
            raise InvalidArguments(at_path(next(rounded, ()), ROUNDED))

    def _fitting(self, arguments: dict[str, Any]) -> "_Reading | None":
        """Give the first reading of the schema that takes the arguments."""
        if not self._readings:
            self._readings = [_foreign_reading(self._schema)]
        for reading in self._readings:
            if reading.fits(arguments):
                return reading
        return None


class _Reading:
    """One way to read a schema, compiled. What only faults and large doubles need is built when they occur."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = with_checkpoints(schema)
        self._compiled = compile_schema(self._schema)
        self._exact: jsonschema_rs.Validator | None = None
        self._explainer: Explainer | None = None

    def fits(self, arguments: dict[str, Any]) -> bool:
        return fits(self._compiled, arguments)

    def fits_exactly(self, arguments: dict[str, Any]) -> bool:
        """Say whether the arguments fit, where no large double passes for an integer."""
        if self._exact is None:
            self._exact = compile_schema(with_exact_integers(self._schema))
        return fits(self._exact, arguments)

    def explain(self, arguments: dict[str, Any]) -> str:
        """List the first few faults of arguments that do not fit."""
        faults: list[str] = []
        # A schema may lead back to itself, be too large, or have a part that cannot be compiled alone.
        with suppress(RecursionError, ValueError):
            if self._explainer is None or self._explainer.is_worn:
                self._explainer = Explainer(self._schema, self._compiled)
            found = islice(self._explainer.faults(self._schema, arguments), MAX_LISTED_FAULTS + 1)
            faults += (at_path(*fault) for fault in found)
        return list_faults(list(dict.fromkeys(faults))) or "they do not fit the tool's schema"


def _own_readings(schema: dict[str, Any]) -> list[_Reading]:
    """Read a host's schema as it was written, and also as it is declared if that differs."""
    try:
        readings = [_Reading(schema)]
    except RecursionError:
        raise ValueError("it is nested too deep, or holds itself") from None
    # A reference may lead into a part that the second reading has moved.
    with suppress(RecursionError, ValueError):
        if (declared := as_declared(schema)) != schema:
            readings.append(_Reading(declared))
    return readings


def _foreign_reading(schema: Mapping[str, Any]) -> _Reading:
    try:
        return _Reading(checkable(schema))
    except (RecursionError, ValueError):
        # It holds a value that the library cannot take, such as a constant that is nested too deep.
        return _Reading({})
