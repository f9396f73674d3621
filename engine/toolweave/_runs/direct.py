"""A run that is one tool call, with no script."""

from toolweave._runs.order import Order, Services
from toolweave._runs.result import RunError
from toolweave._runs.run import Run
from toolweave._runs.text import Ending, call_text
from toolweave_bridge.pipeline.invocation import Reply
from toolweave_bridge.pipeline.ledger import Origin
from toolweave_bridge.slicing import LONG_JSON_BYTES
from toolweave_bridge.tools.remote import blocks_of, text_of
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import decode_long, decode_untrusted
from toolweave_sandbox.host.execution import IMAGE_TYPES
from toolweave_sandbox.host.messages import OutputItem


class DirectRun(Run[Reply]):
    def __init__(self, services: Services, order: Order) -> None:
        super().__init__(services, order, parent_id=None)

    async def _drive(self) -> Ending:
        order, name = self.order, self.order.job.tool or ""
        if order.history:
            self._take_over(order.history)
        request = order.open_requests[0] if order.open_requests else None
        if request and request.reply:
            self.end(request.reply)
        elif request and request.call:
            self._scope.start_again(request.call, request.json, self.end)
        else:
            self._scope.start(
                name, order.job.inputs, self.end, call_id=order.call_id or order.run_id, origin=Origin(0, name)
            )
        if self._journal:
            self._journal.flush()
        reply = await self._ended
        if isinstance(reply, Ending):
            return reply
        if reply.error is not None:
            return Ending(RunError("script", reply.error))
        try:
            is_long = len(reply.json) > LONG_JSON_BYTES
            value = await decode_long(reply.json) if is_long else decode_untrusted(reply.json)
        except NotJson as error:
            return Ending(RunError("script", f"{name} ran, but its result cannot be read: {error}"))
        ending = Ending(value=value, json=reply.json)
        if order.toolbox.kind_of(self._pipeline.records[0].tool) == "mcp" and (wording := text_of(ending.value)):
            ending.wording, self._output = wording, _images_in(ending.value)
        return ending

    def _text(self, ending: Ending) -> str:
        order = self.order
        return call_text(ending, self._pipeline.records, self._limits.output_tokens, order.kept_id, order.toolbox)


def _images_in(result: object) -> list[OutputItem]:
    return [
        OutputItem(type="image", data=block["data"], mime_type=block["mimeType"])
        for block in blocks_of(result)
        if block.get("mimeType") in IMAGE_TYPES and isinstance(block.get("data"), str)
    ]
