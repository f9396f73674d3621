"""Keeps span exporters off the event loop, since the SDK makes a span for each message."""

from functools import cache

from mcp.shared import _otel

from toolweave_bridge.telemetry.background import BackgroundTracer


@cache
def keep_exporters_off_the_loop() -> None:
    """Have the SDK's spans end in a thread, where a slow exporter holds up nothing."""
    _otel._tracer = BackgroundTracer(_otel._tracer)  # type: ignore[assignment]  # noqa: SLF001 (the SDK has no setting)
