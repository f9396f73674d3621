"""A run in the foreground: show its progress, stop it on a signal, print its result and exit with its status."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypedDict

import click

from toolweave._cli.saving import tell_where
from toolweave._cli.terminal import ExitCode, one_line, say, warn
from toolweave._engine import Engine
from toolweave._model_text.result_text import subagents_by_call
from toolweave._results import RunResult
from toolweave._run_files import files_in, save_files
from toolweave_bridge.records import OutputCallback, ProgressCallback
from toolweave_bridge.values.encoding import encode
from toolweave_system.signals import on_stop
from toolweave_system.streams import is_terminal


class Display(TypedDict, total=False):
    """The arguments that show a run as it goes on."""

    progress: ProgressCallback
    on_output: OutputCallback


Work = Callable[[Display], Coroutine[Any, Any, RunResult]]
Adviser = Callable[[RunResult], str | None]

# A tool that ignores its cancellation would otherwise keep the process alive for good.
_EXIT_SECONDS = 2.0

result_json_option = click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")


def run_in_foreground(
    engine: Engine, work: Work, *, as_json: bool, strict: bool, output: Path | None, advise: Adviser | None = None
) -> NoReturn:
    """Open the engine, do the work, print its result, and exit. With `strict`, a failed call fails the run."""

    async def main() -> ExitCode:
        result, interrupted = await _run_until_signal(engine, work)
        is_saved = show_result(result, as_json=as_json, output=output)
        if advise and (advice := advise(result)):
            warn(advice)
        return exit_soon(ExitCode.INTERRUPTED if interrupted else exit_code_of(result, strict, is_saved))

    sys.exit(asyncio.run(main()))


def exit_soon(status: ExitCode) -> ExitCode:
    """Make sure that the process exits shortly, even if its shutdown hangs. Give `status` back."""
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    last_resort.daemon = True
    last_resort.start()
    return status


def stop_on_signal() -> asyncio.Event:
    """Give an event that SIGINT or SIGTERM sets, to stop a server. A second signal exits without draining."""
    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():
            os._exit(ExitCode.INTERRUPTED)
        stop.set()

    on_stop(on_signal, on_signal)
    return stop


def show_result(result: RunResult, *, as_json: bool, output: Path | None) -> bool:
    """Save a run's files and print its result. Tell whether each file is where it was meant to go."""
    text = result.text.removeprefix("Script completed\n")
    if not as_json:
        _tell_of_subagents_writes(result)
    if not (files := files_in(result.output)):
        say(result.model_dump_json() if as_json else text)
        return True
    # First, so that a reader who closes the pipe early does not cost the files.
    saved = save_files(result.run_id, files, output)
    if as_json or not saved.is_complete:
        shown = result.model_dump(mode="json")
        for item in shown["output"]:
            if item["type"] == "file":
                item["path"] = saved.path_of(item["name"])
        text = encode(shown).decode()
    say(text)
    tell_where(saved)
    if not saved.is_complete:
        warn("The result is printed as JSON, which holds each file as base64.")
    return not saved.problems


def _tell_of_subagents_writes(result: RunResult) -> None:
    """Show a person the arguments that a model's text leaves out: of a plan, or of a run that failed."""
    of_subagents = subagents_by_call(result.calls)
    for call in (call for call in result.calls if call.id in of_subagents):
        if call.status in ("planned", "uncertain") or (result.error and call.ran and not call.read_only):
            warn(one_line(f"By a subagent, {call.status}: {call.tool} {encode(call.arguments).decode()}"))


def exit_code_of(result: RunResult, strict: bool, is_saved: bool) -> ExitCode:
    if result.status == "paused":
        return ExitCode.PAUSED
    failed_call = any(call.status not in ("ok", "reused", "planned") for call in result.calls)
    return ExitCode.COMPLETED if result.ok and is_saved and not (strict and failed_call) else ExitCode.FAILED


async def _run_until_signal(engine: Engine, work: Work) -> tuple[RunResult, bool]:
    """Give the run's result, and whether a signal stopped it."""
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[Any] = loop.create_future()
    with _display() as display:
        # Closing the engine aborts the run, whose result still tells which writes happened.
        async with engine:
            running = loop.create_task(work(display))
            stop_listening = on_stop(signalled.cancel, signalled.cancel)
            await asyncio.wait([running, signalled], return_when=asyncio.FIRST_COMPLETED)
            stop_listening()
        return await running, signalled.done()


@contextmanager
def _display() -> Iterator[Display]:
    """Draw the run while the block lasts, if standard error is a terminal."""
    if not is_terminal(sys.stderr):
        yield {}
        return
    from toolweave._cli.call_tree import live_run

    with live_run() as (progress, on_output):
        yield {"progress": progress, "on_output": on_output}
