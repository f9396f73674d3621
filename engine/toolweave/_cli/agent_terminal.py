"""The agent on a terminal: what the user types and signals, and the events that are printed.

It needs the `agent` extra, so `toolweave agent` imports it only after checking for that.
"""

import asyncio
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from toolweave._cli.address import Address
from toolweave._cli.advice import advice_on
from toolweave._cli.prompting import terminal_lock
from toolweave._cli.saving import tell_where
from toolweave._cli.terminal import ExitCode, one_line, say, warn
from toolweave._model_text.truncate import cut
from toolweave._results import RunResult
from toolweave._run_files import HandedFile, files_in, save_files
from toolweave._sessions.projection import text_of
from toolweave.agent import Agent, AgentResult
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.values.encoding import encode
from toolweave_system.paths import shell_word
from toolweave_system.signals import on_stop
from toolweave_system.streams import has_typed_ahead, read_some

_LATER = "/later "
_EXIT_CODES = {"completed": ExitCode.COMPLETED, "paused": ExitCode.PAUSED, "aborted": ExitCode.INTERRUPTED}
_SHOWN_CHARACTERS, _COMMAND_CHARACTERS = 1000, 120


class InputLoop:
    """Passes the user's lines and signals to an agent."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._listening: asyncio.Task[None] | None = None
        # None stands for the end of the input.
        self._typed: asyncio.Queue[str | None] = asyncio.Queue()
        self._is_working = False
        self._has_ended = False
        on_stop(self._interrupt, self._terminate)

    async def answer(self, prompt: str | None) -> ExitCode:
        """Run the agent on one prompt, and read no input."""
        result = await self._run(prompt)
        return _EXIT_CODES.get(result.status, ExitCode.FAILED)

    async def converse(self, is_continued: bool) -> ExitCode:
        """Run the agent on each line that is typed, until the input ends."""
        terminal_lock.clear_display = self._not_listening
        self._listening = asyncio.Task(self._read_input())
        if is_continued:
            await self._run_and_steer(None)
        while not self._has_ended or not self._typed.empty():
            print("> ", end="", file=sys.stderr, flush=True)
            if (line := await self._typed.get()) is None:
                break
            await self._run_and_steer(line.removeprefix(_LATER))
        print(file=sys.stderr)
        return ExitCode.COMPLETED

    async def _run(self, prompt: str | None) -> AgentResult:
        self._is_working = True
        try:
            return await self._agent.run(prompt)
        finally:
            self._is_working = False

    async def _run_and_steer(self, prompt: str | None) -> None:
        """Run the agent, and queue the lines that are typed meanwhile as its messages."""
        running = asyncio.Task(self._run(prompt))
        while not running.done():
            typed = asyncio.Task(self._typed.get())
            await asyncio.wait([running, typed], return_when=asyncio.FIRST_COMPLETED)
            # Cancelling fails if a line has come.
            if not typed.cancel() and (line := typed.result()):
                if line.startswith(_LATER):
                    await self._agent.follow_up(line.removeprefix(_LATER))
                else:
                    await self._agent.steer(line)
                # It came too late for the run to see it.
                if running.done() and running.result().status == "completed":
                    running = asyncio.Task(self._run(None))
        await running

    async def _read_input(self) -> None:
        """Queue all waiting input as one message, since a terminal gives pasted text one line at a time."""
        received = b""
        while not self._has_ended:
            received += (more := await read_some(0))
            if more and has_typed_ahead():
                continue
            if text := received.decode(errors="replace").strip():
                self._typed.put_nowait(text)
            received = b""
            if not more:
                self._end_input()

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening.cancel()

    def _end_input(self) -> None:
        self._has_ended = True
        self._stop_listening()
        self._typed.put_nowait(None)

    def _interrupt(self) -> None:
        if self._is_working:
            self._agent.abort()
        else:
            self._end_input()

    def _terminate(self) -> None:
        self._agent.abort()
        self._end_input()

    @contextmanager
    def _not_listening(self) -> Iterator[None]:
        """Stop reading input while an approval or a server's question has the keyboard."""
        self._stop_listening()
        try:
            yield
        finally:
            if not self._has_ended:
                self._listening = asyncio.Task(self._read_input())


class EventPrinter:
    """Prints an agent's events. Replies go to standard output, the work to standard error, and files to `output`."""

    def __init__(self, address: Address, options: list[str], output: Path | None, *, as_json: bool) -> None:
        self.has_failed_to_save = False
        self._output = output
        self._address = address
        self._options = options
        self._as_json = as_json
        self._is_mid_line = False

    def begin(self, commands: Mapping[str, str] | None) -> None:
        """Print where the session is. For a conversation, which has `commands`, also print how to hold it."""
        if self._as_json:
            self.show({"type": "session", "location": self._address.shown})
        else:
            warn(f"Session: {self._address.shown}")
        if commands is not None:
            warn("Type while the model works to steer it, or begin with /later to wait for it. Ctrl-C stops it.")
            for command, description in commands.items():
                warn(one_line(f"  {command}  {description}")[:_COMMAND_CHARACTERS])

    def show(self, event: dict[str, Any]) -> None:
        if event["type"] == "settled" and event["paused"]:
            # Whoever decides may want to see them first.
            paused = RunResult.model_validate(event["paused"])
            if files := files_in(paused.output):
                self._save(paused.run_id, files)
        if event["type"] == "files":
            self._save(event["run_id"], [HandedFile(**file) for file in event["files"]])
        elif self._as_json:
            say(encode(event).decode())
        elif event["type"] == "text":
            say(event["text"], end="")
            self._is_mid_line = not event["text"].endswith("\n")
        elif event["type"] != "thinking":
            if self._is_mid_line:
                say("")
                self._is_mid_line = False
            if text := self._describe(event):
                warn(text)

    def _save(self, run_id: str, files: list[HandedFile]) -> None:
        """Save a run's files, and tell their paths."""
        saved = save_files(run_id, files, self._output)
        self.has_failed_to_save |= bool(saved.problems)
        if self._as_json:
            listed = [asdict(file) | {"path": saved.path_of(file.name)} for file in files]
            say(encode({"type": "files", "run_id": run_id, "files": listed}).decode())
        tell_where(saved)
        if not saved.is_complete:
            session = shell_word(self._address.shown)
            warn(f"To save them elsewhere: toolweave replay {run_id} --session {session} --output DIR")

    def _describe(self, event: dict[str, Any]) -> str | None:
        match event:
            case {"type": "message", "message": {"role": "assistant", "content": blocks}}:
                return "\n".join(_describe_call(block) for block in blocks if block["type"] == "toolCall")
            case {"type": "message", "message": {"role": "toolResult", "content": blocks}}:
                return _quoted(cut(text_of(blocks), _SHOWN_CHARACTERS), "<")
            case {"type": "call", "call": call} if call["parent_id"] and call["status"] != "pending":
                return one_line(f"  {call['status']} {call['tool']} {cut(encode(call['arguments']).decode(), 80)}")
            case {"type": "subagent", "call_id": call_id, "session": location}:
                return one_line(f"  subagent {call_id.partition('/')[2]} works in {location}")
            case {"type": "compaction", "tokens_before": tokens}:
                return f"Older messages were summarised, at about {tokens:,} tokens."
            case {"type": "settled"}:
                return self._describe_result(event)
        return None

    def _describe_result(self, result: dict[str, Any]) -> str:
        lines = [f"Error: {result['error']}"] if result["error"] else []
        if result["paused"]:
            lines.append(advice_on(self._address, RunResult.model_validate(result["paused"]), self._options) or "")
            lines.append("Then give the same `toolweave agent` command with --continue, and no prompt.")
        if result["turns"]:
            tokens = f"{result['input_tokens']:,} tokens in, {result['output_tokens']:,} out"
            lines.append(f"[turns: {result['turns']}, {tokens}, ${result['cost']:.4f}]")
        return "\n".join(lines) or "No reply is due."


def _describe_call(block: dict[str, Any]) -> str:
    code = block["arguments"].get("code") if block["name"] == CODEMODE else None
    if isinstance(code, str):
        return _quoted(code.strip(), "|")
    return one_line(f"| {block['name']} {cut(encode(block['arguments']).decode(), _SHOWN_CHARACTERS)}")


def _quoted(text: str, mark: str) -> str:
    """Put a mark before each line, so that none can pass for the program's own."""
    return "\n".join(f"{mark} {one_line(line.expandtabs(4))}" for line in text.splitlines())
