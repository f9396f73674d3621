"""Tell whether a call's written arguments can never pass its tool's validation."""

from functools import cached_property
from typing import Any, Protocol

from toolweave_bridge.errors import ToolError
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.secrecy import masked_text, secret_values
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.tools.typed_validation import TypedValidator
from toolweave_bridge.tools.validation import NOT_AN_OBJECT, InvalidArguments, Validator, is_large
from toolweave_bridge.tools.written.pure_schemas import without_own_code
from toolweave_bridge.tools.written.typed import PartialTypedCheck
from toolweave_bridge.tools.written.values import UNKNOWN, PartialObject, as_if_undefined, from_sketch
from toolweave_bridge.values.encoding import encode


class _PartialCheck(Protocol):
    def certain_faults(self, arguments: PartialObject) -> str: ...


class WrittenArgumentsCheck:
    """Judges the calls of one tool, one at a time. It runs none of that tool's code."""

    def __init__(self, backend: ToolBackend) -> None:
        self._backend = backend

    async def refusal(self, sketch: Any) -> str | None:
        """Give the message with which every call with such arguments fails, or None if one might be valid."""
        # The guest sends an empty object for null, and for no argument.
        arguments = {} if sketch is None else await sliced(from_sketch, sketch)
        try:
            await self._validate(arguments)
        except InvalidArguments as error:
            return await sliced(self._masked, f"Invalid arguments for {self._backend.tool.name}: {error}", arguments)
        return None

    async def _validate(self, arguments: Any) -> None:
        if arguments is UNKNOWN:
            return
        if not isinstance(arguments, dict):
            raise InvalidArguments(NOT_AN_OBJECT)
        if not (checks := self._checks):
            return
        whole, partial = checks
        if not isinstance(arguments, PartialObject):
            are_large = is_large(encode(arguments))
            await whole.validate(arguments, is_large=are_large)
            await whole.refuse_rounded(arguments, is_large=are_large)
        elif faults := await sliced(partial.certain_faults, arguments):
            raise InvalidArguments(faults)

    def _masked(self, message: str, arguments: Any) -> str:
        return masked_text(message, secret_values(as_if_undefined(arguments), self._backend.secret_names))

    @cached_property
    def _checks(self) -> tuple[Validator, _PartialCheck] | None:
        """What judges wholly and partly known arguments, or None if only the tool's own code could."""
        backend = self._backend
        if isinstance(typed := backend.typed_validator, TypedValidator):
            pure = typed.with_schema(without_own_code(typed.schema))
            return pure, PartialTypedCheck(pure)
        if typed:
            return None
        # Its library takes long to import, and a typed function never needs it.
        from toolweave_bridge.tools.written.json_schemas import PartialSchemaCheck

        try:
            whole = backend.validator
        except ToolError:
            return None
        return whole, PartialSchemaCheck(backend.tool.input_schema, is_foreign=backend.has_foreign_schema)
