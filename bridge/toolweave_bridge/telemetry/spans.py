"""A span for a run and for each of its calls, after the GenAI conventions, and metrics of what it used."""

import logging
import os
from collections.abc import Mapping
from functools import partial

from opentelemetry import context, metrics, trace

from toolweave_bridge.catalog import CODEMODE, UnknownTool
from toolweave_bridge.records import CallRecord
from toolweave_bridge.telemetry.background import end_later, later
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import encode

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_SUCCESSES = ("ok", "reused", "planned", "pending")
_ATTRIBUTES_BY_KIND = {"mcp": {"gen_ai.tool.type": "extension", "mcp.method.name": "tools/call"}}
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 2.5, 10, 30, 120)

_tracer, _meter = trace.get_tracer("toolweave"), metrics.get_meter("toolweave")
_run_seconds, _call_seconds = (
    _meter.create_histogram(f"toolweave.{what}.duration", "s", explicit_bucket_boundaries_advisory=_SECONDS)
    for what in ("run", "call")
)
_UNITS = {"fuel": "{unit}", "calls": "{call}", "bytes_in": "By", "bytes_out": "By", "cost": "USD"}
_counters = {name: _meter.create_counter(f"toolweave.usage.{name}", unit) for name, unit in _UNITS.items()}


def is_configured() -> bool:
    providers = trace.get_tracer_provider(), metrics.get_meter_provider()
    # The API's own providers do nothing.
    own = ("opentelemetry.trace", "opentelemetry.metrics")
    return any(not type(provider).__module__.startswith(own) for provider in providers)


class RunTrace:
    def __init__(self, run_id: str, *, is_script: bool) -> None:
        attributes = {"toolweave.run.id": run_id} | (_tool_attributes(CODEMODE, run_id) if is_script else {})
        self._run = _start(f"execute_tool {CODEMODE}" if is_script else "toolweave.call", None, attributes)
        self._open: dict[str, trace.Span] = {}
        self._captures = os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")

    def begin_call(self, record: CallRecord, found: ToolBackend | UnknownTool | None) -> None:
        """Start a call's span. With nothing `found` yet, the call is for an MCP server that is still connecting."""
        kind = found.kind if isinstance(found, ToolBackend) else "python" if found else "mcp"
        parent = trace.set_span_in_context(self._open.get(record.parent_id or "", self._run))
        attributes = _tool_attributes(record.tool, record.id, kind)
        self._open[record.id] = _start(f"execute_tool {record.tool}", parent, attributes)

    def enter_call(self, record: CallRecord) -> None:
        """From the call's own task, so that the tool's spans and its server's come beneath it."""
        context.attach(trace.set_span_in_context(self._open.get(record.id, self._run)))

    def end_call(self, record: CallRecord) -> None:
        if not (span := self._open.pop(record.id, None)):
            return
        # A name that a script made up would add a time series each time.
        name = "_OTHER" if record.status in ("invalid", "cancelled") else record.tool
        labels = {"gen_ai.tool.name": name, "toolweave.call.status": record.status}
        extra = {"toolweave.policy.verdict": record.verdict, "toolweave.policy.rule": record.rule}
        if self._captures:
            extra["gen_ai.tool.call.arguments"] = encode(record.arguments).decode()
        span.set_attributes({key: value for key, value in extra.items() if value})
        span.set_attribute("toolweave.call.status", record.status)
        _end(span, None if record.status in _SUCCESSES else record.status)
        later(partial(_call_seconds.record, record.duration_ms / 1000, labels))

    def end(self, status: str, error_kind: str | None, seconds: float, used: Mapping[str, float]) -> None:
        """`used` is what this attempt added."""
        labels = {"toolweave.run.status": status} | ({"error.type": error_kind} if error_kind else {})
        self._run.set_attributes({**labels, **{f"toolweave.usage.{name}": amount for name, amount in used.items()}})
        _end(self._run, error_kind)
        later(partial(_run_seconds.record, seconds, labels))
        for name, amount in used.items():
            later(partial(_counters[name].add, max(amount, 0)))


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
    """An error's message is left out, since it may hold data."""
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)
    end_later(span)
