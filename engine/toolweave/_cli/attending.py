"""See one run through: show its progress, stop it on a signal, print its result and exit with its status."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from toolweave._cli.terminal import Exit, say, warn
from toolweave._engine import Engine
from toolweave._results import RunResult
from toolweave_bridge.records import Progress

Watcher = Callable[[Progress], object] | None
Work = Callable[[Watcher], Coroutine[Any, Any, RunResult]]
Adviser = Callable[[RunResult], str | None]

# A tool that ignores its cancellation would otherwise keep the process alive for good.
_EXIT_SECONDS = 2.0


def attend(engine: Engine, work: Work, *, as_json: bool, strict: bool, advise: Adviser | None = None) -> NoReturn:
    async def main() -> Exit:
        result, interrupted = await _until_signal(engine, work)
        show_result(result, as_json=as_json)
        if advise and (advice := advise(result)):
            warn(advice)
        return exit_soon(Exit.INTERRUPTED if interrupted else _status(result, strict))

    sys.exit(asyncio.run(main()))


def exit_soon(status: Exit) -> Exit:
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    last_resort.daemon = True
    last_resort.start()
    return status


def stop_on_signal() -> asyncio.Event:
    """For a service. A second signal does not wait for it to drain."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: os._exit(Exit.INTERRUPTED) if stop.is_set() else stop.set()
        )
    return stop


def show_result(result: RunResult, *, as_json: bool) -> None:
    say(result.model_dump_json() if as_json else result.text.removeprefix("Script completed\n"))


def _status(result: RunResult, strict: bool) -> Exit:
    if result.status == "paused":
        return Exit.PAUSED
    failed_call = any(call.status not in ("ok", "reused", "planned") for call in result.calls)
    return Exit.COMPLETED if result.ok and not (strict and failed_call) else Exit.FAILED


async def _until_signal(engine: Engine, work: Work) -> tuple[RunResult, bool]:
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[Any] = loop.create_future()
    with _display() as watcher:
        # Closing the engine aborts the run, whose result still tells which writes happened.
        async with engine:
            running = loop.create_task(work(watcher))
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, signalled.cancel)
            await asyncio.wait([running, signalled], return_when=asyncio.FIRST_COMPLETED)
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.remove_signal_handler(number)
        return await running, signalled.done()


def _display() -> AbstractContextManager[Watcher]:
    if not sys.stderr.isatty():
        return nullcontext()
    from toolweave._cli.call_tree import live_calls

    return live_calls()
