"""`Transcript`: the session, as one run of the agent reads and writes it."""

import copy
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

from toolweave._agent.messages import has_failed
from toolweave._results import RunResult
from toolweave._run_files import files_in
from toolweave._sessions.entries import QUEUED_TYPE, USER_TEXT, Entry, custom
from toolweave._sessions.projection import Message, message_of, project
from toolweave._sessions.session import Session, message_entry, session_state
from toolweave_bridge.values.checked import json_object
from toolweave_sandbox.host.messages import OutputItem

Listener = Callable[[dict[str, Any]], object]
Queue = Literal["steer", "follow_up"]

_logger = logging.getLogger("toolweave")


class Prompt(NamedTuple):
    """A message for the model. `user_text` has the user's own words, if they are not all of `text`."""

    text: str
    user_text: str | None = None


class Transcript:
    """Keeps an agent's messages and queued input in its session, and sends events to the listener."""

    def __init__(self, session: Session, listener: Listener | None) -> None:
        self.session = session
        self._state = session_state(session)
        self._listener = listener
        self.files: list[OutputItem] = []
        self._decoded: dict[str, Message | None] = {}

    def emit(self, kind: str, /, **members: Any) -> None:
        """Send an event to the listener. What that raises is only logged."""
        try:
            if self._listener:
                self._listener({"type": kind, **members})
        except Exception:
            _logger.exception("The agent's listener raised")

    def hand_over(self, result: RunResult) -> None:
        """Give the files of a call's run to the listener, and keep them for the agent's result."""
        if files := files_in(result.output):
            self.files += (item for item in result.output if item.type == "file")
            self.emit("files", run_id=result.run_id, files=list(map(asdict, files)))

    def path(self) -> list[Entry]:
        """List the branch's entries, oldest first."""
        return self._state.tree.path(self._state.leaf)

    def context(self) -> list[tuple[str, Message]]:
        """List the messages of the branch's context, each with its entry's id. They must not be changed."""
        return project(self.path(), self._message_of)

    def copy_of_messages(self) -> list[Message]:
        """Give the context's messages for the host's own code, which may change them."""
        return copy.deepcopy([message for _, message in self.context()])

    def count_replies(self) -> int:
        """Count the branch's replies that did not fail, with those that a summary stands for."""
        messages = filter(None, map(self._message_of, self.path()))
        return sum(message["role"] == "assistant" and not has_failed(message) for message in messages)

    def _message_of(self, entry: Entry) -> Message | None:
        # A turn looks at the context many times, and a message may take megabytes.
        if entry.id not in self._decoded:
            self._decoded[entry.id] = message_of(entry)
        return self._decoded[entry.id]

    async def add(self, message: Message) -> str:
        """Add a message, and give its entry's id.

        A reply is synced, so that no power cut keeps a call's effects and loses the call.
        """
        fields = message_entry(json_object(message, "message"))
        entry_id = await self._state.add(lambda _: fields, durable=message["role"] == "assistant")
        assert entry_id
        self.emit("message", entry_id=entry_id, message=fields["message"])
        return entry_id

    async def add_prompt(self, prompt: Prompt, **members: str) -> None:
        await self.add({"role": "user", "content": prompt.text, **_marks_of(prompt), **members})

    async def enqueue(self, queue: Queue, prompt: Prompt) -> None:
        await self._state.add(lambda _: custom(QUEUED_TYPE, {"queue": queue, "text": prompt.text, **_marks_of(prompt)}))

    def queued(self, queue: Queue) -> list[tuple[str, Prompt]]:
        """List the entry id and text of each message that still waits in a queue.

        The message that delivers a queued one names it, so each is delivered once whenever the process dies.
        """
        waiting: dict[str, Prompt] = {}
        for entry in self.path():
            if entry.is_custom(QUEUED_TYPE) and (data := entry.fields()["data"])["queue"] == queue:
                waiting[entry.id] = Prompt(data["text"], data.get(USER_TEXT))
            elif waiting and entry.type == "message":
                waiting.pop(entry.fields()["message"].get("queuedId"), None)
        return list(waiting.items())

    async def deliver(self, queue: Queue, most: int | None = None) -> bool:
        """Move up to `most` queued messages into the conversation. Tell whether there were any."""
        await self._state.refresh()
        due = self.queued(queue)[:most]
        for entry_id, prompt in due:
            await self.add_prompt(prompt, queuedId=entry_id)
        return bool(due)

    async def add_usage(self, kind: str, provider: str, model: str, usage: dict[str, Any]) -> None:
        """Add an entry with the usage of a request that leaves no message."""
        members = {"kind": kind, "provider": provider, "model": model, "usage": usage}
        await self.session.add_entry({"type": "usage", **members})
        self.emit("usage", **members)


def _marks_of(prompt: Prompt) -> dict[str, str]:
    return {} if prompt.user_text is None else {USER_TEXT: prompt.user_text}
