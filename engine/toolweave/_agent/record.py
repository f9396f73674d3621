"""A run of the agent as the session and the listener get it: messages, queued input and what was spent."""

import logging
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Literal

from toolweave._sessions.entries import CHARGE_TYPE, QUEUED_TYPE, Entry, custom
from toolweave._sessions.projection import Message, project
from toolweave._sessions.session import Session, message_entry, session_state
from toolweave_bridge.charges import COST
from toolweave_bridge.models.pricing import Tokens
from toolweave_bridge.values.checked import json_object

Listener = Callable[[dict[str, Any]], object]
Queue = Literal["steer", "follow_up"]

_logger = logging.getLogger("toolweave")


class Record:
    def __init__(self, session: Session, listener: Listener | None) -> None:
        self.session, self._state, self._listener = session, session_state(session), listener
        self.input_tokens = self.output_tokens = 0
        self.cost = Decimal(0)

    def emit(self, kind: str, /, **members: Any) -> None:
        try:
            if self._listener:
                self._listener({"type": kind, **members})
        except Exception:
            _logger.exception("The agent's listener raised")

    def path(self) -> list[Entry]:
        return self._state.tree.path(self._state.leaf)

    def shown(self) -> list[tuple[str, Message]]:
        """The branch's context, each message with its entry's id."""
        return project(self.path())

    async def add(self, message: Message) -> str:
        """A reply is synced, so that no power cut keeps a call's effects and loses the call."""
        fields = message_entry(json_object(message, "message"))
        entry_id = await self._state.add(lambda _: fields, durable=message["role"] == "assistant")
        assert entry_id
        self.emit("message", entry_id=entry_id, message=fields["message"])
        return entry_id

    async def enqueue(self, queue: Queue, text: str) -> None:
        await self._state.add(lambda _: custom(QUEUED_TYPE, {"queue": queue, "text": text}))

    def waiting(self, queue: Queue) -> list[tuple[str, str]]:
        """The message that delivers a queued one names it, so each is delivered once whenever the process dies."""
        waiting: dict[str, str] = {}
        for entry in self.path():
            if entry.is_custom(QUEUED_TYPE) and (data := entry.fields()["data"])["queue"] == queue:
                waiting[entry.id] = data["text"]
            elif waiting and entry.type == "message":
                waiting.pop(entry.fields()["message"].get("queuedId"), None)
        return list(waiting.items())

    async def deliver(self, queue: Queue, most: int | None = None) -> bool:
        await self._state.refresh()
        for entry_id, text in (due := self.waiting(queue)[:most]):
            await self.add({"role": "user", "content": text, "queuedId": entry_id})
        return bool(due)

    def count(self, input_tokens: int, output_tokens: int, cost: Decimal) -> None:
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self.cost += cost

    async def charge(self, tokens: Tokens, cost: Decimal) -> dict[str, Any]:
        """Count a chat request against the run and the session, and give its usage in Pi's shape."""
        self.count(tokens.input, tokens.output, cost)
        if cost:
            await self._state.add(lambda _: custom(CHARGE_TYPE, {"runId": None, "amounts": {COST: cost}}))
        return tokens.as_usage(cost)

    async def note_usage(self, kind: str, provider: str, model: str, usage: dict[str, Any]) -> None:
        """For a request that leaves no message."""
        members = {"kind": kind, "provider": provider, "model": model, "usage": usage}
        await self.session.add_entry({"type": "usage", **members})
        self.emit("usage", **members)

    @property
    def session_cost(self) -> Decimal:
        return self._state.tree.totals.get(COST, Decimal(0))
