"""`Transcript`: the session, as one run of the agent reads and writes it."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from decimal import Decimal
from typing import Any, Literal

from toolweave._results import RunResult
from toolweave._run_files import files_in
from toolweave._sessions.entries import CHARGE_TYPE, QUEUED_TYPE, Entry, custom
from toolweave._sessions.projection import Message, project
from toolweave._sessions.session import Session, message_entry, session_state
from toolweave_bridge.charges import COST
from toolweave_bridge.models.pricing import TokenCounts
from toolweave_bridge.values.checked import json_object
from toolweave_sandbox.host.messages import OutputItem

Listener = Callable[[dict[str, Any]], object]
Queue = Literal["steer", "follow_up"]

_logger = logging.getLogger("toolweave")


class Transcript:
    """Keeps an agent's messages, queued input and spending in its session, and sends events to the listener."""

    def __init__(self, session: Session, listener: Listener | None) -> None:
        self.session = session
        self._state = session_state(session)
        self._listener = listener
        self.input_tokens = self.output_tokens = 0
        self.cost = Decimal(0)
        self.files: list[OutputItem] = []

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
        """List the messages of the branch's context, each with its entry's id."""
        return project(self.path())

    async def add(self, message: Message) -> str:
        """Add a message, and give its entry's id.

        A reply is synced, so that no power cut keeps a call's effects and loses the call.
        """
        fields = message_entry(json_object(message, "message"))
        entry_id = await self._state.add(lambda _: fields, durable=message["role"] == "assistant")
        assert entry_id
        self.emit("message", entry_id=entry_id, message=fields["message"])
        return entry_id

    async def enqueue(self, queue: Queue, text: str) -> None:
        await self._state.add(lambda _: custom(QUEUED_TYPE, {"queue": queue, "text": text}))

    def queued(self, queue: Queue) -> list[tuple[str, str]]:
        """List the entry id and text of each message that still waits in a queue.

        The message that delivers a queued one names it, so each is delivered once whenever the process dies.
        """
        waiting: dict[str, str] = {}
        for entry in self.path():
            if entry.is_custom(QUEUED_TYPE) and (data := entry.fields()["data"])["queue"] == queue:
                waiting[entry.id] = data["text"]
            elif waiting and entry.type == "message":
                waiting.pop(entry.fields()["message"].get("queuedId"), None)
        return list(waiting.items())

    async def deliver(self, queue: Queue, most: int | None = None) -> bool:
        """Move up to `most` queued messages into the conversation. Tell whether there were any."""
        await self._state.refresh()
        due = self.queued(queue)[:most]
        for entry_id, text in due:
            await self.add({"role": "user", "content": text, "queuedId": entry_id})
        return bool(due)

    def count(self, input_tokens: int, output_tokens: int, cost: Decimal) -> None:
        """Add to this run's totals, and not to the session's."""
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self.cost += cost

    async def charge(self, tokens: TokenCounts, cost: Decimal) -> dict[str, Any]:
        """Count a chat request against the run and the session, and give its usage in Pi's shape."""
        self.count(tokens.input, tokens.output, cost)
        if cost:
            await self._state.add(lambda _: custom(CHARGE_TYPE, {"runId": None, "amounts": {COST: cost}}))
        return tokens.as_usage(cost)

    async def add_usage(self, kind: str, provider: str, model: str, usage: dict[str, Any]) -> None:
        """Add an entry with the usage of a request that leaves no message."""
        members = {"kind": kind, "provider": provider, "model": model, "usage": usage}
        await self.session.add_entry({"type": "usage", **members})
        self.emit("usage", **members)

    @property
    def session_cost(self) -> Decimal:
        return self._state.tree.totals.get(COST, Decimal(0))
