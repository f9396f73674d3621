"""Answering the calls of the latest reply, whether they are new or an earlier process left them."""

import sys
from functools import partial
from typing import Any, NamedTuple

import msgspec

from toolweave._agent.hooks import StopAgent
from toolweave._agent.messages import INTERRUPTED, calls_of, tool_result
from toolweave._agent.spending import AgentSpending
from toolweave._agent.transcript import Transcript
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._core.spec import run_id_of
from toolweave._engine import Engine
from toolweave._journal.history import History
from toolweave._results import RunResult
from toolweave._sessions.projection import Message
from toolweave._sessions.session import session_state
from toolweave._storage.interface import ClaimedJournal
from toolweave_bridge.catalog import SUBAGENT
from toolweave_bridge.charges import as_decimal
from toolweave_bridge.errors import UsageError
from toolweave_bridge.models.pricing import TokenCounts
from toolweave_bridge.records import Progress

_NOT_BEGUN = "The call did not run, since the one before it was interrupted."


class OpenCall(NamedTuple):
    """A model's call that has no result yet. `block` is its part of the reply."""

    block: dict[str, Any]
    # For the engine. A provider's own ids may repeat, and the engine would take a repeat for a retry.
    id: str
    is_cut_off: bool


def open_calls(transcript: Transcript) -> list[OpenCall]:
    """List the latest reply's calls that have no result. There are none once the conversation has moved on."""
    answered: list[str] = []
    for entry_id, message in reversed(transcript.context()):
        if message["role"] == "toolResult":
            answered.append(message.get("toolCallId", ""))
        elif message["role"] != "system":
            calls = []
            for number, block in enumerate(calls_of(message), 1):
                if block["id"] in answered:
                    answered.remove(block["id"])
                else:
                    calls.append(OpenCall(block, f"{entry_id}.{number}", message.get("stopReason") == "length"))
            return calls
    return []


class CallRunner:
    """Makes a model's calls through the engine, and adds their results to the transcript."""

    def __init__(
        self, engine: Engine, transcript: Transcript, spending: AgentSpending, claim: ClaimedJournal, deps: Any
    ) -> None:
        """`claim` is the agent's own on the session."""
        self._engine, self._transcript, self._spending, self._claim = engine, transcript, spending, claim
        self._session = transcript.session
        self._call = partial(engine.call, session=self._session, deps=deps, progress=self._emit_call)

    async def describe(self) -> tuple[list[dict[str, Any]], str]:
        return await self._engine.definitions(self._session), await self._engine.instructions(self._session)

    async def go_on(self) -> None:
        if await self._are_journaled_here():
            await self.make_open(sys.maxsize)
        await self.close_all()

    async def make_open(self, output_tokens: int) -> None:
        for call in open_calls(self._transcript):
            self._claim.check_claim()
            if paused := await self._make(call, output_tokens):
                raise StopAgent("paused", paused=paused)

    async def _make(self, call: OpenCall, output_tokens: int) -> RunResult | None:
        """Make the call, or go on from its journal. If it waits for approval, give its run and leave it open."""
        if fault := fault_of(call):
            await self._refuse(call, fault)
            return None
        history = await self._history(call)
        limits = self._spending.limits_for_call(output_tokens, history.limits if history else None)
        result = await self._call(call.block["name"], call.block["arguments"], call_id=call.id, limits=limits)
        return await self._conclude(call, result)

    async def close_all(self) -> None:
        """Answer each open call with what has happened, and execute nothing more."""
        are_journaled_here = await self._are_journaled_here()
        for call in open_calls(self._transcript):
            if history := await self._history(call):
                result = await result_of(history)
                await self._answer(call, await self._cancel(result) if history.is_unfinished else result)
            else:
                await self._refuse(call, _NOT_BEGUN if are_journaled_here else INTERRUPTED)

    async def _are_journaled_here(self) -> bool:
        """Tell whether this session's journals show what became of the open calls.

        Calls run in order. So if the first open one has a journal here, a later one with none never began. Otherwise
        they may have run elsewhere: in Pi, or in the session that this one is a fork or a copy of.
        """
        calls = open_calls(self._transcript)
        return bool(calls and await self._history(calls[0]))

    async def _history(self, call: OpenCall) -> History | None:
        try:
            return await RecordedRuns(session_state(self._session)).history(run_id_of(call.id))
        except UsageError:
            return None

    async def _conclude(self, call: OpenCall, result: RunResult) -> RunResult | None:
        """Answer the call with its result, or give the result back if it waits for approval."""
        if result.status == "running":
            raise UsageError(f"Run {result.run_id} is still running, in another process")
        if result.status == "paused":
            if all(pending.reason == "approval" for pending in result.pending):
                return result
            # The model can look whether an uncertain write happened, and the text tells it to.
            result = await self._cancel(result)
        await self._answer(call, result)
        return None

    async def _cancel(self, result: RunResult) -> RunResult:
        return await self._engine.cancel(result.run_id, session=self._session)

    async def _answer(self, call: OpenCall, result: RunResult) -> None:
        usage = result.usage
        message = _message_of(call, result)
        self._spending.count(usage.input_tokens, usage.output_tokens, as_decimal(usage.cost))
        # Before the call counts as answered, so that a crash in between hands them over again and loses none.
        self._transcript.hand_over(result)
        await self._transcript.add(message)

    async def _refuse(self, call: OpenCall, text: str) -> None:
        await self._transcript.add(tool_result(call.block, text, is_error=True))

    def _emit_call(self, progress: Progress) -> None:
        run_id, call = progress.run_id, progress.call
        if call.tool == SUBAGENT and progress.message:
            self._transcript.emit("subagent", run_id=run_id, call_id=call.id, session=progress.message)
        else:
            self._transcript.emit("call", run_id=run_id, call=msgspec.to_builtins(call))


def fault_of(call: OpenCall) -> str | None:
    """Say why the call must not run, if there is a reason."""
    if call.is_cut_off:
        return "The call did not run, since the reply was cut off at its output limit. Send less at once."
    malformed = call.block.get("malformed")
    return f"The call did not run. Its arguments are not a JSON object: {malformed['cause']}" if malformed else None


def _message_of(call: OpenCall, result: RunResult) -> Message:
    message = tool_result(call.block, result.text, is_error=not result.ok, output=result.output)
    message["details"] = {"runId": result.run_id}
    usage = result.usage
    if usage.cost or usage.input_tokens:
        message["usage"] = TokenCounts(input=usage.input_tokens, output=usage.output_tokens).as_usage(
            as_decimal(usage.cost)
        )
    return message
