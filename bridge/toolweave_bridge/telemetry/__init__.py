"""OpenTelemetry, through its API alone."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolweave_bridge.telemetry.spans import RunTrace


def begin_trace(run_id: str, *, is_script: bool) -> "RunTrace | None":
    """Start a run's trace, or give None if the host has not configured OpenTelemetry.

    A host that never imported it cannot have, so it is not imported to find out.
    """
    if "opentelemetry.trace" not in sys.modules and "opentelemetry.metrics" not in sys.modules:
        return None
    from toolweave_bridge.telemetry import spans

    return spans.RunTrace(run_id, is_script=is_script) if spans.is_configured() else None
