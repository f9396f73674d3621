"""A tool, and the backend that runs it.

`Tool` is the public description. All that differs between kinds of tool is in a `ToolBackend`, so no other code asks
which kind a tool is in order to run it.
"""

import math
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, get_args

from toolweave_bridge.callbacks import waiting_thread
from toolweave_bridge.charges import as_decimal
from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.tools.context import RunningCall
from toolweave_bridge.tools.declared_members import DeclaredMembers
from toolweave_bridge.tools.handler import Handler, Method
from toolweave_bridge.tools.secrecy import marked_secret
from toolweave_bridge.tools.validation import Validator
from toolweave_sandbox.host.messages import OutputItem

Exposure = Literal["direct", "codemode", "deferred", "hidden"]

_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,256}")
# Shared, since thousands of empty sets would slow each garbage collection.
_NO_SECRETS = frozenset[str]()


def as_identifier(name: str) -> str:
    """Spell a name so that it is a JavaScript identifier."""
    return re.sub(r"^(?=\d)|[^A-Za-z0-9_$]", "_", name)


def spellings_of(name: str) -> tuple[str, ...]:
    """Give a tool's name, and its identifier if that is another. A policy matches either."""
    return tuple(dict.fromkeys([name, as_identifier(name)]))


def is_vague(schema: object) -> bool:
    """Say whether a result's schema is absent, or tells no more than `str`, `dict`, `list` or `list[dict]` does."""
    said = _telling_part(schema)
    if isinstance(said, dict) and said.get("type") == "array":
        return said.keys() <= {"type", "items"} and _telling_part(said.get("items")) in (None, {}, {"type": "object"})
    return said in (None, {}, {"type": "string"}, {"type": "object"})


def _telling_part(schema: object) -> object:
    if not isinstance(schema, Mapping):
        return schema
    return {key: value for key, value in schema.items() if key not in ("title", "$schema") and value not in (True, {})}


class AnswerLost(ToolError):
    """A backend sent the call and got no answer, so a write may have taken effect."""


class ConcurrencyLimit(NamedTuple):
    """How many calls of a run may execute at once, among the tools whose limit has this name."""

    name: str
    calls: int


_ONE_THREAD = ConcurrencyLimit("the waiting thread", 1)


class Spent(NamedTuple):
    """What a call really used, when that is known only from its result."""

    input_tokens: int
    output_tokens: int
    cost: Decimal


class Payload(NamedTuple):
    """The data in a result: blocks of text, or else a JSON value."""

    texts: Sequence[str] | None
    value: Any = None


class ToolBackend:
    """Runs one tool, and knows what its calls cost and what its results mean.

    Each kind of tool has a subclass. It must give `kind` and `invoke`. The defaults suit a tool that needs no
    connection, has a fixed cost, returns plain JSON and raises its errors.
    """

    # Names the kind in traces.
    kind: ClassVar[str]
    # What a write gives in a dry run, as JSON. With None it runs, which suits a tool that writes only by its own calls.
    dry_run_result: ClassVar[bytes | None] = b"null"
    # Whether it runs a script in the run's own journal. Such a call has no effect but that of its calls, and a later
    # attempt goes on inside it. So it is never in doubt, and it may be held.
    runs_script: ClassVar[bool] = False
    # Whether it hands its work to a model that writes such scripts. It is read-only, and yet its calls may write
    # wherever its caller's may. Its result is reused as a write's is, and makes no value known.
    delegates: ClassVar[bool] = False
    # Whether it asks a model, and so is held to the run's `tokens`.
    uses_tokens: ClassVar[bool] = False
    # Whether a script may get a failure as a result that it must look at. Otherwise the call throws.
    errors_are_results: ClassVar[bool] = False
    # Whether the input schema may mark arguments as secret, which hides them from whoever approves the call.
    may_mark_secrets: ClassVar[bool] = True
    # Whether the input schema is that of another program, which checks its own arguments. Such a schema is repaired,
    # and refuses only what that program surely would.
    has_foreign_schema: ClassVar[bool] = False
    # TypeScript that `result_type` refers to. It is declared once for all such tools.
    shared_types: ClassVar[str] = ""
    # The kinds of text, as `learning/texts.py` names them, that a method of the result parses for a script.
    parsed_kinds: ClassVar[tuple[Literal["json", "python", "markdown"], ...]] = ()
    # Takes the place of the run's `concurrent_calls`. It is for a kind of tool that calls no other.
    slot_limit: ConcurrencyLimit | None = None
    # The members that its results may have, if its owner declared them.
    declared: DeclaredMembers | None = None
    # The tool's owner says that it only reads, and the host has not confirmed that. It is believed only in that a call
    # is not reused, and is not reported as uncertain.
    is_hinted_read = False
    # Whether `names_for` may give more than the spellings of the tool's own name.
    has_aliases = False
    # Names the setting, if there is one, by which each call needs approval though no policy says so.
    approval_rule: str | None = None
    # Built on first use. `cached_property` has a lock in Python 3.11, which sliced work would hold while it pauses.
    _repaired_schema: dict[str, Any] | None = None
    _provider_schema: dict[str, Any] | None = None

    def __init__(self, tool: "Tool", typed_validator: Validator | None = None) -> None:
        """Without a `typed_validator`, arguments are checked against the tool's input schema."""
        self.tool, self.typed_validator = tool, typed_validator
        secret = {*tool.secret, *(marked_secret(tool.input_schema) if self.may_mark_secrets else ())}
        self.secret_names = (
            frozenset(typed_validator.secret_names(secret) if typed_validator else secret) or _NO_SECRETS
        )

    # What the pipeline asks, in the order of its stages.

    @cached_property
    def validator(self) -> Validator:
        """What checks the arguments, and turns them into those of `invoke`."""
        if self.typed_validator:
            return self.typed_validator
        # Its library takes long to import, and a typed function never needs it.
        from toolweave_bridge.tools.schema_validation import SchemaValidator

        try:
            return SchemaValidator(self.tool.input_schema, is_foreign=self.has_foreign_schema)
        except (TypeError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise ToolError(f"The input schema of {self.tool.name} does not compile: {cause}") from error

    def names_for(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        """Give every name by which a policy knows a call with these arguments."""
        return self._own_names

    def estimate_cost(self, arguments: Mapping[str, Any]) -> Decimal | None:
        """Give the US dollars to charge before the call, or None if the tool is free."""
        return as_decimal(self.tool.cost) if self.tool.cost else None

    def as_planned(self, arguments: dict[str, Any]) -> object:
        """Give what must be as in a dry run, for the approval of that plan to cover a call."""
        return arguments

    def turn_limits(self) -> tuple[ConcurrencyLimit, ...]:
        """Give the limits under which the call needs a turn, once it is ready to execute."""
        return self._own_turn_limits

    def admit(self) -> AbstractAsyncContextManager[Any] | None:
        """Give what the call must hold while it runs, such as a connection, or None if it needs nothing.

        The pipeline enters it before it records the intent to write, so a call that fails or is cancelled while it
        waits here certainly had no effect. It is left without being told how the call ended.
        """
        return None

    @cached_property
    def must_finish(self) -> bool:
        """Whether a run that exceeds a limit waits for the call. Cutting off a write would leave it uncertain."""
        return not (self.tool.read_only or self.runs_script)

    @cached_property
    def seems_to_read(self) -> bool:
        """Whether a model is told of its calls as reads."""
        return self.tool.read_only or self.is_hinted_read

    def invoke(self, arguments: dict[str, Any], call: RunningCall, admitted: Any) -> Awaitable[Any]:
        """Run the tool and give its result. `admitted` is what `admit` yielded.

        An exception fails the call. Raise `AnswerLost` if the tool may have run all the same.
        """
        raise NotImplementedError

    def spent_on(self, result: Any) -> Spent | None:
        """Give what the call really used, to be charged in place of the estimate. None lets the estimate stand."""
        return None

    def error_in(self, result: Any) -> str | None:
        """Give the message of a result that reports a failure."""
        return None

    def error_after_hooks(self, result: Any, error: str) -> str:
        """Give the message of such a result, now that `after_call` hooks may have changed it."""
        return error

    def promised_by_schema(self, result: Any) -> Payload | None:
        """Give the part of a result that must fit the output schema, or None if nothing holds the tool to that."""
        return Payload(None, result)

    def with_data(self, result: Any) -> Any:
        """Give a decoded result with any member that a script sees beside those of its JSON. A trust reads this."""
        return result

    # What a model is told.

    @property
    def original_name(self) -> str:
        """The name as the tool's owner spells it. A misspelt name is compared with this too."""
        return self.tool.name

    @property
    def input_schema(self) -> Mapping[str, Any]:
        """The tool's input schema, repaired if it is foreign. That may take long, so it is best read in sliced work."""
        if not self.has_foreign_schema:
            return self.tool.input_schema
        if self._repaired_schema is None:
            from toolweave_bridge.tools.schema_repair import repaired_arguments

            self._repaired_schema = repaired_arguments(self.tool.input_schema)
        return self._repaired_schema

    def direct_schema(self) -> dict[str, Any] | None:
        """Give the input schema in the form that model providers take, or None if they would refuse the tool.

        Scripts can call it either way.
        """
        from toolweave_bridge.tools.provider_schemas import for_providers

        if not self.has_foreign_schema:
            return for_providers(self.input_schema)
        if self._provider_schema is None:
            self._provider_schema = for_providers(self.input_schema)
        return self._provider_schema

    def result_type(self, output_type: str) -> str:
        """Give the TypeScript type that a script receives, from the type of the output schema."""
        return output_type

    def describe_result(self, result: Any, shape_of: Callable[[Any], str]) -> str:
        """Describe a result for a model whose script misread it. `shape_of` spells the type of a JSON value."""
        return shape_of(result)

    def content_of(self, result: Any) -> tuple[str, list[OutputItem]] | None:
        """Give the text and images that a model gets from a direct call, or None if it reads the result's JSON."""
        return None

    # What is learned from results.

    @cached_property
    def has_unknown_result(self) -> bool:
        """Whether the shape of its results is learned, since no schema tells it."""
        return is_vague(self.tool.output_schema)

    def sample_of(self, json: bytes, size: int) -> bytes:
        """Give JSON, cut at `size`, from which `payload_of` can tell a result's data."""
        return json[:size]

    def payload_of(self, result: Any, *, is_cut: bool) -> Payload | None:
        """Give the data in a result that was decoded from a sample, or None if it has none."""
        return Payload([result]) if isinstance(result, str) else Payload(None, result)

    def observed_type(self, data_type: str, parsed_type: str | None) -> str:
        """Give the TypeScript type that a script receives, from that of the data, and of what its text parses to."""
        return data_type

    @cached_property
    def _own_turn_limits(self) -> tuple[ConcurrencyLimit, ...]:
        owners = {"tool": self.tool, "namespace": self.tool.namespace}
        limited = ((kind, one) for kind, one in owners.items() if one)
        return tuple(
            ConcurrencyLimit(f"{kind} {one.name}", one.concurrency) for kind, one in limited if one.concurrency
        )

    @cached_property
    def _own_names(self) -> tuple[str, ...]:
        return spellings_of(self.tool.name)


class PythonBackend(ToolBackend):
    """Runs a tool's `handler`."""

    kind = "python"

    def __init__(
        self, tool: "Tool", typed_validator: Validator | None = None, declared: DeclaredMembers | None = None
    ) -> None:
        super().__init__(tool, typed_validator)
        # A copy of the tool may have been given another schema.
        self.declared = declared if declared and declared.output_schema is tool.output_schema else None

    def turn_limits(self) -> tuple[ConcurrencyLimit, ...]:
        if not self._handler.is_async and waiting_thread():
            return (*self._own_turn_limits, _ONE_THREAD)
        return self._own_turn_limits

    def invoke(self, arguments: dict[str, Any], call: RunningCall, admitted: None) -> Awaitable[Any]:
        return self._handler.invoke(arguments, call)

    @cached_property
    def _handler(self) -> Handler:
        return Handler(self.tool.handler)


@dataclass(frozen=True)
class Namespace:
    """A heading for related tools. It never changes their names. They share its `concurrency`."""

    name: str
    description: str = ""
    concurrency: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_concurrency(self.concurrency, self.name)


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
    concurrency: int | None = None
    # A factory, so that a copy made by `dataclasses.replace` gets a backend of the same kind for its own fields.
    _make_backend: Callable[["Tool"], ToolBackend] = field(default=PythonBackend, repr=False)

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
        _check_concurrency(self.concurrency, self.name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the handler as any function is called, with no validation, hooks or policy."""
        return self.handler(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        """Give a method's tool for one instance of its class. Any other tool is an ordinary attribute."""
        if not isinstance(self.handler, Method) or (bound := self.handler.bound_to(instance, owner)) is None:
            return self
        return replace(self, handler=bound)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the backend out of a copy, since it belongs to the original."""
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    @cached_property
    def _backend(self) -> ToolBackend:
        return self._make_backend(self)


def _check_concurrency(concurrency: object, name: str) -> None:
    if concurrency is not None and not (type(concurrency) is int and concurrency > 0):
        raise UsageError(f"The concurrency of {name} must be a whole number, at least 1")


def backend_of(tool: Tool) -> ToolBackend:
    """Give the backend that runs a tool."""
    return tool._backend  # noqa: SLF001 (a public member would be promised for good)


def no_handler(**arguments: object) -> None:
    """Stand in as the `handler` of a tool whose backend runs no Python function."""
    raise TypeError("This tool has no function of its own. It is called with `engine.call`")
