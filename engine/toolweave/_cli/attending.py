"""See one run through: show its progress, stop it on a signal, print its result and exit with its status."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, NoReturn

from toolweave._cli.terminal import Exit, say
from toolweave._engine import Engine
from toolweave._runs.result import RunResult
from toolweave_bridge.pipeline.records import Progress

Watcher = Callable[[Progress], object] | None
Work = Callable[[Watcher], Coroutine[Any, Any, RunResult]]


def attend(engine: Engine, work: Work, *, as_json: bool, strict: bool) -> NoReturn:
    endings: list[tuple[RunResult, bool]] = []

    async def main() -> None:
        # Not returned, since asyncio takes the repr of a task's result, which is slow for a large one.
        endings.append(await _until_signal(engine, work))

    with redirect_stdout(sys.stderr):
        asyncio.run(main())
    result, interrupted = endings[0]
    say(result.model_dump_json() if as_json else result.text.removeprefix("Script completed\n"))
    if interrupted:
        sys.exit(Exit.INTERRUPTED)
    failed_call = any(call.status != "ok" for call in result.calls)
    sys.exit(Exit.COMPLETED if result.ok and not (strict and failed_call) else Exit.FAILED)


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
