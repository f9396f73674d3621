"""Spans end on a thread of their own, because a span processor may export inside `end`."""

import atexit
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

from opentelemetry import trace

# Past this, telemetry is dropped, or a stuck exporter would fill the memory.
_BACKLOG = 50_000
_EXIT_SECONDS = 2.0


@cache
def _work_queue() -> "queue.Queue[Callable[[], object]]":
    """Give the telemetry thread's queue, and start the thread on first use."""
    waiting: queue.Queue[Callable[[], object]] = queue.Queue(_BACKLOG)

    def work() -> None:
        while True:
            try:
                waiting.get()()
            except Exception:
                logging.getLogger("toolweave").warning("Telemetry failed", exc_info=True)

    threading.Thread(target=work, name="toolweave-telemetry", daemon=True).start()
    atexit.register(flush)
    return waiting


def run_later(action: Callable[[], object]) -> None:
    """Queue work for the telemetry thread, or drop it if the queue is full."""
    with suppress(queue.Full):
        _work_queue().put_nowait(action)


def end_later(span: trace.Span) -> None:
    """Have the telemetry thread end a span, with the present time as its end."""
    if span.is_recording():
        run_later(partial(span.end, time.time_ns()))


def flush() -> None:
    """Wait briefly for the telemetry thread to finish what is queued."""
    done = threading.Event()
    run_later(done.set)
    done.wait(_EXIT_SECONDS)


class BackgroundTracer:
    """Stands in for another library's tracer, whose spans would otherwise end on the event loop."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    @contextmanager
    def start_as_current_span(self, name: str, **options: Any) -> Iterator[trace.Span]:
        span: trace.Span = trace.INVALID_SPAN
        try:
            with self._tracer.start_as_current_span(name, end_on_exit=False, **options) as span:
                yield span
        finally:
            end_later(span)
