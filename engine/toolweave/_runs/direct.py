"""A run that is one tool call, with no script."""

from toolweave._runs.result import RunError
from toolweave._runs.run import Order, Run, Services
from toolweave._runs.text import Ending, call_text
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.values.encoding import NotJson, encode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_sandbox.wire import MAX_VALUE_BYTES


class DirectRun(Run[Reply]):
    def __init__(self, services: Services, order: Order, name: str, arguments: object) -> None:
        super().__init__(services, order, parent_id=None)
        self._name, self._arguments = name, arguments

    async def _drive(self) -> Ending:
        try:
            json = encode(self._arguments)
            if len(json) > MAX_VALUE_BYTES:
                raise NotJson("they take more than 64 MiB")
        except NotJson as error:
            return Ending(RunError("script", f"Invalid arguments for {self._name[:256]}: {error}"))
        self._scope.start(self._name, json, self.end, call_id=self._order.call_id or self._order.run_id)
        reply = await self._ended
        if isinstance(reply, RunError):
            return Ending(reply)
        if reply.error is not None:
            return Ending(RunError("script", reply.error))
        try:
            return Ending(value=decode_untrusted(reply.json), json=reply.json)
        except NotJson as error:
            return Ending(RunError("script", f"{self._name} ran, but its result cannot be read: {error}"))

    def _text(self, ending: Ending) -> str:
        return call_text(ending, self._pipeline.records, self._limits.output_tokens)
