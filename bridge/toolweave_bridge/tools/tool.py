"""`Tool`, and the decorator that makes one from a function."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, TypedDict, Unpack, get_args, overload

from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.tools.remote import Remote
from toolweave_bridge.tools.secrecy import marked_secret
from toolweave_bridge.tools.signature import context_parameter, read_signature
from toolweave_bridge.tools.typed_validation import TypedValidator
from toolweave_bridge.tools.validation import Validator

Exposure = Literal["direct", "codemode", "deferred", "hidden"]
Kind = Literal["python", "mcp", "model"]

_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,256}")
# Shared, since thousands of empty sets would slow each garbage collection.
_NO_SECRETS = frozenset[str]()


def as_identifier(name: str) -> str:
    return re.sub(r"^(?=\d)|[^A-Za-z0-9_$]", "_", name)


@dataclass(frozen=True)
class Namespace:
    """A heading for related tools. It never changes their names."""

    name: str
    description: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Tool:
    """Something that a script or a model may call. The handler takes keyword arguments."""

    name: str
    description: str = ""
    input_schema: Mapping[str, Any] = field(default_factory=lambda: {"type": "object"})
    output_schema: Mapping[str, Any] | None = None
    handler: Callable[..., Any]
    read_only: bool = False
    idempotent: bool = False
    exposure: Exposure = "codemode"
    timeout: float | None = None
    namespace: Namespace | None = None
    cost: float = 0.0
    secret: Collection[str] = ()
    # A field, so that `dataclasses.replace` keeps a decorated function's typed validation.
    _typed_validator: Validator | None = field(default=None, repr=False)
    # Set for an MCP server's tool, whose handler gives a `CallToolResult`.
    _remote: Remote | None = field(default=None, repr=False)
    # Gives further names by which a policy knows a call with these arguments.
    _aliases: Callable[[Mapping[str, Any]], Iterable[str]] | None = field(default=None, repr=False)
    # Set for a model operation, whose cost is known only afterwards. It gives what to reserve until then.
    _estimate: Callable[[Mapping[str, Any]], Decimal] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise UsageError(f"A tool's name is 1 to 256 characters, none of them control characters: {self.name!r}")
        if not callable(self.handler):
            raise UsageError(f"The handler of {self.name} is not callable")
        if not (isinstance(self.read_only, bool) and isinstance(self.idempotent, bool)):
            raise UsageError(f"`read_only` and `idempotent` of {self.name} must be True or False")
        if self.exposure not in get_args(Exposure):
            raise UsageError(f"The exposure of {self.name} is {self.exposure!r}, not one of {get_args(Exposure)}")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise UsageError(f"The timeout of {self.name} must be a positive number of seconds")
        if not isinstance(self.namespace, Namespace | None):
            raise UsageError(f"The namespace of {self.name} must be a Namespace(name, description)")
        if type(self.cost) not in (int, float) or not 0 <= self.cost < math.inf:
            raise UsageError(f"The cost of {self.name} must be a number of US dollars, at least 0")
        if isinstance(self.secret, str) or not isinstance(self.secret, Collection):
            raise UsageError(f"`secret` of {self.name} takes a list of the names of arguments")

    @property
    def _kind(self) -> Kind:
        return "mcp" if self._remote else "model" if self._estimate else "python"

    def _names_for(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        return (*self._own_names, *self._aliases(arguments)) if self._aliases else self._own_names

    @cached_property
    def _own_names(self) -> tuple[str, ...]:
        return tuple({self.name: None, as_identifier(self.name): None})

    @cached_property
    def _secret_names(self) -> frozenset[str]:
        # A server could mark every argument, and so hide it from whoever approves the call.
        names = {*self.secret, *(() if self._remote else marked_secret(self.input_schema))}
        return frozenset(self._typed_validator.secret_names(names) if self._typed_validator else names) or _NO_SECRETS

    @cached_property
    def _validator(self) -> Validator:
        if self._typed_validator:
            return self._typed_validator
        # Its library takes long to import, and a typed function never needs it.
        from toolweave_bridge.tools.schema_validation import SchemaValidator

        try:
            return SchemaValidator(self.input_schema)
        except (TypeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise ToolError(f"The input schema of {self.name} does not compile: {cause}") from error

    @cached_property
    def _context_parameter(self) -> str | None:
        return context_parameter(self.handler)

    @cached_property
    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.handler)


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
    model, input_schema, output_schema = read_signature(function)
    if absent := [name for name in options.get("secret", ()) if f"{name!r}" not in repr(input_schema)]:
        raise UsageError(
            f"`secret` takes a list of the names of arguments, and {function.__name__} has no {absent[0]!r}"
        )
    settings: _Options = {"name": function.__name__, "description": inspect.getdoc(function) or "", **options}
    return Tool(
        input_schema=input_schema,
        output_schema=output_schema,
        handler=function,
        _typed_validator=TypedValidator.of_parameters(model),
        **settings,
    )
