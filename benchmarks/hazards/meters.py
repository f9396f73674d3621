"""Measure this process's memory and event loop."""

import asyncio
import gc
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import psutil  # type: ignore[import-untyped]

_TICK_SECONDS = 0.002


def resident_bytes(pid: int | None = None) -> int:
    """The memory that a process holds now; none if it has ended."""
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.NoSuchProcess:
        return 0


def reset_peak() -> int:
    """Have Linux forget this process's peak of memory, and give what it holds now."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def peak_resident_bytes() -> int:
    """The kernel's own high-water mark, since sampling would miss a short peak."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@dataclass
class Stall:
    """The longest time for which the event loop did not turn."""

    seconds: float = 0.0
    # Counted from the start of the watch.
    began_after: float = 0.0
    # The longest that Python's garbage collector ran meanwhile, which stalls the loop too.
    collection_seconds: float = 0.0


@asynccontextmanager
async def longest_stall() -> AsyncIterator[Stall]:
    """Find the longest time by which a timer fires late during the block."""
    longest = Stall()
    started = perf_counter()
    watching, collection_started = True, started

    def time_collection(phase: str, _: object) -> None:
        nonlocal collection_started
        if phase == "start":
            collection_started = perf_counter()
        else:
            longest.collection_seconds = max(longest.collection_seconds, perf_counter() - collection_started)

    async def tick() -> None:
        due = started
        while True:
            if (lateness := perf_counter() - due) > longest.seconds:
                longest.seconds, longest.began_after = lateness, due - started
            if not watching:
                return
            due = perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)

    ticker = asyncio.create_task(tick())
    gc.callbacks.append(time_collection)
    try:
        yield longest
    finally:
        # The ticker is not cancelled: its last tick sees a stall that ends with the block.
        watching = False
        await ticker
        gc.callbacks.remove(time_collection)
