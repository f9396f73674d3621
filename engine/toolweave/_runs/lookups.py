"""A script's requests that take time and are no tool calls: discovery, timers and earlier output."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Annotated

import msgspec

from toolweave._runs.order import Order
from toolweave_bridge.discovery.services import MAX_REQUEST_BYTES, SERVICES, look_up
from toolweave_bridge.errors import ToolError, describe
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.pipeline.ledger import Json
from toolweave_bridge.values.encoding import mend

_read_delay = msgspec.json.Decoder(Annotated[float, msgspec.Meta(ge=0, lt=2**31)]).decode


class Lookups:
    def __init__(self, order: Order, variables: contextvars.Context) -> None:
        self._order, self._variables, self._turn = order, variables, asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def are_open(self) -> bool:
        return not all(task.done() for task in self._tasks)

    def serves(self, name: str) -> bool:
        return name in SERVICES or name == "readOutput" or (name == "sleep" and self._order.job.has_timers)

    def start(self, name: str, json: Json, on_reply: Callable[[Reply], None]) -> None:
        answering = self._answer(name, json[: MAX_REQUEST_BYTES + 1], on_reply)
        task = asyncio.create_task(answering, context=self._variables.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _answer(self, name: str, json: Json, on_reply: Callable[[Reply], None]) -> None:
        try:
            reply = Reply(await self._work(name, json))
        except Exception as error:
            reply = Reply(error=mend(describe(error)))
        on_reply(reply)

    async def _work(self, name: str, json: Json) -> bytes:
        if name == "sleep":
            return await asyncio.sleep(_read_delay(json) / 1000, b"null")
        # In turns, since the host computes these and other runs need it too.
        async with self._turn:
            await asyncio.sleep(0)
            if name in SERVICES:
                return await look_up(self._order.toolbox, name, json)
            if not self._order.recall:
                raise ToolError("readOutput() needs a session, and this run has none")
            return await self._order.recall(msgspec.json.decode(json, type=str))
