"""A run that is one tool call, with no script."""

from toolweave._core.engine_state import Runtime
from toolweave._core.runner import Attempt, Runner
from toolweave._model_text.result_text import Diagnosis, call_text, script_text
from toolweave._results import RunEnd, RunError
from toolweave_bridge.pipeline.interfaces import ScriptRequest
from toolweave_bridge.records import Reply
from toolweave_bridge.slicing import LONG_JSON_BYTES
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import decode_in_slices, decode_untrusted


class DirectRunner(Runner[Reply]):
    """Passes a call of the host program through the pipeline, and ends with its reply."""

    def __init__(self, runtime: Runtime, attempt: Attempt) -> None:
        super().__init__(runtime, attempt, parent_id=None)

    async def drive(self) -> RunEnd:
        spec, name = self.spec, self.spec.job.tool or ""
        if self.attempt.history:
            self.continue_from(self.attempt.history)
        request = self.attempt.open_requests.popleft() if self.attempt.open_requests else None
        if request and request.reply:
            self.end(request.reply)
        elif request and request.call:
            self.calls.start_again(request.call, request.json, self.end)
        else:
            call_id = spec.call_id or spec.run_id
            self.calls.start(name, spec.job.inputs, self.end, call_id=call_id, request=ScriptRequest(0, name))
        if self.journal:
            self.journal.flush()
        how = await self.ending
        return how if isinstance(how, RunEnd) else await self._end_with(how)

    async def _end_with(self, reply: Reply) -> RunEnd:
        if reply.error is not None:
            return RunEnd(RunError("script", reply.error))
        try:
            is_long = len(reply.json) > LONG_JSON_BYTES
            value = await decode_in_slices(reply.json) if is_long else decode_untrusted(reply.json)
        except NotJson as error:
            return RunEnd(RunError("script", f"{self.spec.job.tool} ran, but its result cannot be read: {error}"))
        end = RunEnd(value=value, json=reply.json)
        backend = self.spec.toolbox.backend_named(self.pipeline.records[0].tool)
        if backend and (content := backend.content_of(value)):
            end.text, self.output = content
        return end

    def text_for_model(self, end: RunEnd) -> str:
        kept_id = self.spec.run_id if self.spec.session else None
        pipeline = self.pipeline
        if self.saved and self.saved.has_output:
            diagnosis = Diagnosis(
                code="", toolbox=pipeline.toolbox, calls=pipeline.records, result_notes=pipeline.notes
            )
            return script_text(end, self.output, diagnosis, self.limits.output_tokens, run_id=kept_id)
        return call_text(end, pipeline.records, self.limits.output_tokens, kept_id, pipeline.toolbox, pipeline.notes)
