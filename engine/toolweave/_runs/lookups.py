"""A script's open questions about tools."""

import asyncio
from collections.abc import Callable

from toolweave_bridge.discovery.services import MAX_REQUEST_BYTES, look_up
from toolweave_bridge.errors import describe
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.pipeline.ledger import Json
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.encoding import mend


class Lookups:
    """They take turns, since the host computes them and other runs need it too."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox, self._turn = toolbox, asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, name: str, json: Json, on_reply: Callable[[Reply], None]) -> None:
        task = asyncio.create_task(self._answer(name, json[: MAX_REQUEST_BYTES + 1], on_reply))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _answer(self, name: str, json: Json, on_reply: Callable[[Reply], None]) -> None:
        async with self._turn:
            await asyncio.sleep(0)
            try:
                reply = Reply(await look_up(self._toolbox, name, json))
            except Exception as error:
                reply = Reply(error=mend(describe(error)))
        on_reply(reply)
