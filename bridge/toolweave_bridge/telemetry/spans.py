"""A span for a run and for each of its calls, after the GenAI conventions, and metrics of what it used."""

import logging
import os
from collections.abc import Mapping
from functools import partial

from opentelemetry import context, metrics, trace

from toolweave_bridge.catalog import CODEMODE, UnknownTool, normalize_name
from toolweave_bridge.records import CallRecord
from toolweave_bridge.telemetry.background import end_later, run_later
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import encode

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_SUCCESSES = ("ok", "reused", "planned", "pending")
_ATTRIBUTES_BY_KIND = {
    "mcp": {"gen_ai.tool.type": "extension", "mcp.method.name": "tools/call"},
    "api": {"gen_ai.tool.type": "extension"},
}
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 2.5, 10, 30, 120)

_tracer, _meter = trace.get_tracer("toolweave"), metrics.get_meter("toolweave")
_run_seconds, _call_seconds = (
    _meter.create_histogram(f"toolweave.{what}.duration", "s", explicit_bucket_boundaries_advisory=_SECONDS)
    for what in ("run", "call")
)
_UNITS = {"fuel": "{unit}", "calls": "{call}", "bytes_in": "By", "bytes_out": "By", "cost": "USD"}
_counters = {name: _meter.create_counter(f"toolweave.usage.{name}", unit) for name, unit in _UNITS.items()}


class RunTrace:
    """The spans and metrics of one attempt at a run."""

    def __init__(self, run_id: str, *, is_script: bool) -> None:
        attributes = {"toolweave.run.id": run_id}
        if is_script:
            attributes |= _tool_attributes(CODEMODE, run_id)
        self._run_span = _start(f"execute_tool {CODEMODE}" if is_script else "toolweave.call", None, attributes)
        self._call_spans: dict[str, trace.Span] = {}
        self._captures_arguments = os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")

    def begin_call(self, record: CallRecord, found: ToolBackend | UnknownTool | None) -> None:
        """Start a call's span. With nothing `found` yet, the call is for a server or an API that is not ready."""
        if isinstance(found, ToolBackend):
            kind = found.kind
        elif found:
            kind = "python"
        else:
            kind = "api" if normalize_name(record.tool).startswith("api") else "mcp"
        parent = trace.set_span_in_context(self._call_spans.get(record.parent_id or "", self._run_span))
        attributes = _tool_attributes(record.tool, record.id, kind)
        self._call_spans[record.id] = _start(f"execute_tool {record.tool}", parent, attributes)

    def enter_call(self, record: CallRecord) -> None:
        """Make a call's span the current one in its task, so that the tool's spans and its server's come beneath it."""
        context.attach(trace.set_span_in_context(self._call_spans.get(record.id, self._run_span)))

    def end_call(self, record: CallRecord) -> None:
        """End a call's span, and record its duration."""
        if not (span := self._call_spans.pop(record.id, None)):
            return
        # A name that a script made up would add a time series each time.
        name = "_OTHER" if record.status in ("invalid", "cancelled") else record.tool
        labels = {"gen_ai.tool.name": name, "toolweave.call.status": record.status}
        extra = {"toolweave.policy.verdict": record.verdict, "toolweave.policy.rule": record.rule}
        if self._captures_arguments:
            extra["gen_ai.tool.call.arguments"] = encode(record.arguments).decode()
        span.set_attributes({key: value for key, value in extra.items() if value})
        span.set_attribute("toolweave.call.status", record.status)
        _end(span, None if record.status in _SUCCESSES else record.status)
        run_later(partial(_call_seconds.record, record.duration_ms / 1000, labels))

    def end(self, status: str, error_kind: str | None, seconds: float, used: Mapping[str, float]) -> None:
        """End the run's span, and record its metrics. `used` is what this attempt added."""
        labels = {"toolweave.run.status": status}
        if error_kind:
            labels["error.type"] = error_kind
        self._run_span.set_attributes(
            {**labels, **{f"toolweave.usage.{name}": amount for name, amount in used.items()}}
        )
        _end(self._run_span, error_kind)
        run_later(partial(_run_seconds.record, seconds, labels))
        for name, amount in used.items():
            run_later(partial(_counters[name].add, max(amount, 0)))


def _tool_attributes(name: str, call_id: str, kind: str = "python") -> dict[str, str]:
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
    return attributes | _ATTRIBUTES_BY_KIND.get(kind, {"gen_ai.tool.type": "function"})


def _start(name: str, parent: context.Context | None, attributes: Mapping[str, str]) -> trace.Span:
    try:
        return _tracer.start_span(name, parent, attributes=attributes)
    except Exception:
        logging.getLogger("toolweave").warning("Telemetry failed", exc_info=True)
        return trace.INVALID_SPAN


def _end(span: trace.Span, error_type: str | None) -> None:
    """End a span. An error's message is left out, since it may hold data."""
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)
    end_later(span)
