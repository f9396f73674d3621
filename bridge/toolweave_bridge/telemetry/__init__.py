"""OpenTelemetry, through its API alone."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolweave_bridge.telemetry.spans import RunTrace


def is_configured() -> bool:
    """Say whether the host has set a tracer provider or a meter provider.

    A host that never imported OpenTelemetry cannot have, so it is not imported to find out.
    """
    trace, metrics = sys.modules.get("opentelemetry.trace"), sys.modules.get("opentelemetry.metrics")
    return bool(
        (trace and _is_hosts(trace.get_tracer_provider())) or (metrics and _is_hosts(metrics.get_meter_provider()))
    )


def _is_hosts(provider: object) -> bool:
    # The API's own providers do nothing.
    return not type(provider).__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics"))


def begin_trace(run_id: str, *, is_script: bool) -> "RunTrace | None":
    """Start a run's trace, or give None if the host has not configured OpenTelemetry."""
    if not is_configured():
        return None
    from toolweave_bridge.telemetry.spans import RunTrace

    return RunTrace(run_id, is_script=is_script)
