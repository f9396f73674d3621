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
def _jobs() -> "queue.Queue[Callable[[], object]]":
    jobs: queue.Queue[Callable[[], object]] = queue.Queue(_BACKLOG)

    def work() -> None:
        while True:
            try:
                jobs.get()()
            except Exception:
                logging.getLogger("toolweave").warning("Telemetry failed", exc_info=True)

    threading.Thread(target=work, name="toolweave-telemetry", daemon=True).start()
    atexit.register(flush)
    return jobs


def later(job: Callable[[], object]) -> None:
    with suppress(queue.Full):
        _jobs().put_nowait(job)


def end_later(span: trace.Span) -> None:
    if span.is_recording():
        later(partial(span.end, time.time_ns()))


def flush() -> None:
    done = threading.Event()
    later(done.set)
    done.wait(_EXIT_SECONDS)


class UnhurriedTracer:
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
