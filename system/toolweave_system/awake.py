"""Keeping the event loop awake for an answer that is about to come."""

import asyncio
import contextvars
from time import perf_counter

from toolweave_system.interfaces import AWAKE_SECONDS
from toolweave_system.machine import yield_processor


class StayAwake:
    """Keeps the event loop from sleeping while it waits for another process, for as long as that answers quickly.

    Waking from sleep takes about as long as a quick call. The loop does all its other work meanwhile.
    """

    def __init__(self) -> None:
        self._loop, self._no_variables = asyncio.get_running_loop(), contextvars.Context()
        self._until = 0.0
        self._was_quick = self._is_ticking = False

    def asked(self) -> None:
        """Note that an answer is now awaited."""
        self._until = perf_counter() + AWAKE_SECONDS
        if self._was_quick and not self._is_ticking:
            self._is_ticking = True
            self._loop.call_soon(self._tick, context=self._no_variables)

    def answered(self) -> None:
        if self._until:
            self._was_quick, self._until = perf_counter() < self._until, 0.0

    def _tick(self) -> None:
        self._is_ticking = perf_counter() < self._until
        if self._is_ticking:
            # The other process may need this very processor.
            yield_processor()
            self._loop.call_soon(self._tick, context=self._no_variables)
