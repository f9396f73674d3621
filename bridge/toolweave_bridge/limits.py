"""The limits of a run, and what a script is told when it exceeds one."""

from typing import Annotated, Any, SupportsFloat, overload

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from toolweave_bridge.errors import UsageError, describe_invalid

_MIB = 1 << 20
_MAX_COUNT = 1 << 62
NO_TOKEN_LIMIT = 1 << 50


class Limits(BaseModel):
    """What one run may use. Where limits are layered, only the fields that were set override."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    timeout: Annotated[float, Field(gt=0)] = 120.0
    fuel: Annotated[int, Field(gt=0, le=_MAX_COUNT)] = 100_000_000_000
    memory: Annotated[int, Field(ge=_MIB, le=2048 * _MIB)] = 256 * _MIB
    calls: Annotated[int, Field(ge=0, le=1_000_000_000)] = 1000
    concurrent_calls: Annotated[int, Field(gt=0)] = 32
    transfer: Annotated[int, Field(ge=0, le=_MAX_COUNT)] = 256 * _MIB
    store: Annotated[int, Field(ge=0, le=_MAX_COUNT)] = 256 * _MIB
    cost: Annotated[float, Field(ge=0)] = 5.0
    session_cost: Annotated[float, Field(ge=0)] = 50.0
    output_tokens: Annotated[int, Field(gt=0)] = 10_000
    tokens: Annotated[int, Field(ge=0, le=_MAX_COUNT)] = NO_TOKEN_LIMIT

    # Any number is taken, since `fuel=1e9` and `cost=Decimal(2)` work.
    @overload
    def __init__(
        self,
        /,
        *,
        timeout: SupportsFloat = ...,
        fuel: SupportsFloat = ...,
        memory: SupportsFloat = ...,
        calls: SupportsFloat = ...,
        concurrent_calls: SupportsFloat = ...,
        transfer: SupportsFloat = ...,
        store: SupportsFloat = ...,
        cost: SupportsFloat = ...,
        session_cost: SupportsFloat = ...,
        output_tokens: SupportsFloat = ...,
        tokens: SupportsFloat = ...,
    ) -> None: ...

    # For `Limits(**mapping)`, whatever its values' type. A type checker assumes that it may hold the required name.
    @overload
    def __init__(self, /, *, _unpacked_mapping: object, **fields: object) -> None: ...

    def __init__(self, /, **fields: Any) -> None:
        if unknown := fields.keys() - Limits.model_fields.keys():
            raise UsageError(f"There is no limit {min(unknown)!r}. The limits are {', '.join(Limits.model_fields)}")
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise UsageError(f"Bad limit: {describe_invalid(error)}") from None


class ScriptLimits(Limits):
    """The limits of a saved script, within those of its run."""


def overridden(base: Limits, override: Limits | None) -> Limits:
    """Give `base` with the fields that were set in `override`."""
    if override is None:
        return base
    if not isinstance(override, Limits):
        raise UsageError(f"`limits` takes a Limits, not a {type(override).__name__}")
    changes = {name: getattr(override, name) for name in override.model_fields_set}
    return base.model_copy(update=changes) if changes else base


_ADVICE = {
    "timeout": "Make independent calls in parallel, or do part of the work and store() a cursor",
    "fuel": "Look for an endless loop, or compute less",
    "memory": "Fetch in pages, and keep only the fields you need",
    "calls": "Use tools that take a batch, or do part of the work and store() a cursor",
    "transfer": "Ask for less data, and pass ids in place of contents",
    "cost": "Make fewer paid calls. `await remaining()` tells what is left",
    "tokens": "Ask models less often, or send them less text",
    "session_cost": "The session has spent its budget, so ask the user",
}
_UNITS = {"timeout": " s", "memory": " bytes", "transfer": " bytes", "cost": " USD", "session_cost": " USD"}


class LimitExceeded(Exception):
    """A run exceeded one of its limits, and must end. The message advises the model."""

    def __init__(self, limits: Limits, name: str) -> None:
        self.limits, value = limits, getattr(limits, name)
        amount = f"{value:g}" if isinstance(value, float) else f"{value:,}"
        who = "The saved script" if isinstance(limits, ScriptLimits) else "The run"
        super().__init__(f"{who} passed its `{name}` limit of {amount}{_UNITS.get(name, '')}. {_ADVICE[name]}.")
