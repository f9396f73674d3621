"""OpenTelemetry, through its API alone."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolweave_bridge.telemetry.spans import RunTrace


def is_configured() -> bool:
    """Say whether the host has set a tracer provider or a meter provider.

    A host that never imported OpenTelemetry cannot have, so it is not imported to find out.
    """
    return _is_set("opentelemetry.trace", "get_tracer_provider") or _is_set(
        "opentelemetry.metrics", "get_meter_provider"
    )


def _is_set(module: str, getter: str) -> bool:
    # Another thread may be half way through importing it.
    get_provider = getattr(sys.modules.get(module), getter, None)
    # The API's own providers do nothing.
    return get_provider is not None and not type(get_provider()).__module__.startswith(module)


def begin_trace(run_id: str, *, is_script: bool) -> "RunTrace | None":
    """Start a run's trace, or give None if the host has not configured OpenTelemetry."""
    if not is_configured():
        return None
    from toolweave_bridge.telemetry.spans import RunTrace

    return RunTrace(run_id, is_script=is_script)
