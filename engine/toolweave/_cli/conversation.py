"""The user's side of a conversation with the agent: lines and signals."""

import asyncio
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from toolweave._cli.prompting import floor
from toolweave._cli.terminal import Exit
from toolweave.agent import Agent, AgentResult

_LATER = "/later "
_EXITS = {"completed": Exit.COMPLETED, "paused": Exit.PAUSED, "aborted": Exit.INTERRUPTED}


class Conversation:
    def __init__(self, agent: Agent) -> None:
        self._agent, self._loop = agent, asyncio.get_running_loop()
        # None stands for the end of the input.
        self._typed: asyncio.Queue[str | None] = asyncio.Queue()
        self._is_working = self._has_ended = False
        self._loop.add_signal_handler(signal.SIGINT, self._interrupt)
        self._loop.add_signal_handler(signal.SIGTERM, self._terminate)

    async def answer(self, prompt: str | None) -> Exit:
        return _EXITS.get((await self._run(prompt)).status, Exit.FAILED)

    async def converse(self, is_continued: bool) -> Exit:
        floor.clear_display = self._not_listening
        self._loop.add_reader(0, self._read)
        if is_continued:
            await self._work(None)
        while not self._has_ended or not self._typed.empty():
            print("> ", end="", file=sys.stderr, flush=True)
            if (line := await self._typed.get()) is None:
                break
            await self._work(line.removeprefix(_LATER))
        print(file=sys.stderr)
        return Exit.COMPLETED

    async def _run(self, prompt: str | None) -> AgentResult:
        self._is_working = True
        try:
            return await self._agent.run(prompt)
        finally:
            self._is_working = False

    async def _work(self, prompt: str | None) -> None:
        running = asyncio.create_task(self._run(prompt))
        while not running.done():
            typed = asyncio.create_task(self._typed.get())
            await asyncio.wait([running, typed], return_when=asyncio.FIRST_COMPLETED)
            if not typed.cancel() and (line := typed.result()):
                await (self._agent.follow_up if line.startswith(_LATER) else self._agent.steer)(
                    line.removeprefix(_LATER)
                )
                # It came too late for the run to see it.
                if running.done() and running.result().status == "completed":
                    running = asyncio.create_task(self._run(None))
        await running

    def _read(self) -> None:
        """A terminal gives one line at a time, so lines that were pasted together are gathered here."""
        received = b""
        while more := os.read(0, 1 << 16):
            received += more
            if not select.select([0], [], [], 0)[0]:
                break
        if text := received.decode(errors="replace").strip():
            self._typed.put_nowait(text)
        if not more:
            self._end()

    def _end(self) -> None:
        self._has_ended = True
        self._loop.remove_reader(0)
        self._typed.put_nowait(None)

    def _interrupt(self) -> None:
        if self._is_working:
            self._agent.abort()
        else:
            self._end()

    def _terminate(self) -> None:
        self._agent.abort()
        self._end()

    @contextmanager
    def _not_listening(self) -> Iterator[None]:
        """An approval or a server's question has the keyboard meanwhile."""
        self._loop.remove_reader(0)
        try:
            yield
        finally:
            if not self._has_ended:
                self._loop.add_reader(0, self._read)
