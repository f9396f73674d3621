"""A subagent's place in its caller's run: its turn, its session, its charges and its scripts.

Its session holds only its conversation. Its scripts run inside the run, so their calls are in the run's journal and
under the run's policy, caps, approver and branch, as any others are.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from typing import Any, NamedTuple, cast

import msgspec

from toolweave._core.claimed_run import recorded_tool_list
from toolweave._core.nested import NestedRunner, NestedScripts, Owner, ResumedNestedRunner
from toolweave._core.runner import Attempt
from toolweave._core.saved_work import SavedWork
from toolweave._core.spec import Job, script_job
from toolweave._core.subagent_queue import SubagentQueue, Ticket
from toolweave._journal import lines
from toolweave._journal.past import PastScript
from toolweave._journal.recovery import open_requests
from toolweave._model_text import prompts
from toolweave._model_text.result_text import script_text
from toolweave._results import RunEnd
from toolweave._sessions.branch import carry_taint
from toolweave._sessions.entries import OUTSIDE_TYPE, STORE_TYPE, custom, new_id
from toolweave._sessions.session import Session, SessionAccess
from toolweave._sessions.state import SessionState
from toolweave._sessions.store import Store, entry_data, outside_entry_data
from toolweave._storage.memory import MemoryStorage
from toolweave._storage.subagents import SubagentStorage, subagent_name
from toolweave._workspace.namespace import NAMESPACE
from toolweave_bridge.errors import StorageError
from toolweave_bridge.limits import LimitExceeded, Limits
from toolweave_bridge.pipeline import authorization
from toolweave_bridge.pipeline.calls import CallFailed, CallHeld, CallState
from toolweave_bridge.slicing import sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.context import RunningCall
from toolweave_bridge.tools.tool import Spent, ToolBackend
from toolweave_bridge.values.encoding import digest_of
from toolweave_sandbox.host.messages import OutputItem

# One script that hangs must not use up the time of all the run's subagents.
_SCRIPT_LIMITS = Limits(timeout=Limits().timeout)


class ScriptResult(NamedTuple):
    """What a subagent's model is told of its script."""

    text: str
    is_error: bool
    output: list[OutputItem]


def toolbox_of(call: RunningCall) -> Toolbox:
    """Give the tools that whoever made a call may use."""
    return cast(CallState, call).pipeline.toolbox


@asynccontextmanager
async def begin_subagent(backend: ToolBackend, call: RunningCall, toolbox: Toolbox) -> AsyncIterator["Subagent"]:
    """Wait for the turn of a call's subagent, which has these tools, and open its session."""
    state = cast(CallState, call)
    host = cast(NestedScripts, state.pipeline.scripts)
    runtime, parent = host.root.runtime, host.root.spec.session
    runtime.subagents = runtime.subagents or SubagentQueue()
    ticket, name = Ticket(runtime.subagents), subagent_name(call.run_id, call.id)
    writes = any(tool.namespace is NAMESPACE and not tool.read_only for tool in toolbox.catalog.tools.values())
    try:
        async with AsyncExitStack() as stack:
            stack.callback(ticket.give_back)
            with state.pipeline.waits.in_queue(call.id):
                await ticket.enter(writes_workspace=writes)
            if host.paused_writer == call.id:
                host.paused_writer = None
            elif writes and host.paused_writer and state.group.can_hold:
                # What that one has read must still be true when it goes on. This one begins in a later attempt.
                raise CallHeld
            starting = await stack.enter_async_context(AsyncExitStack())
            await starting.enter_async_context(host.starting)
            _stop_at_limit(state)
            storage = await SubagentStorage.open(parent.storage if parent else MemoryStorage(), name)
            stack.push_async_callback(storage.close)
            subagent = Subagent(host, state, backend, toolbox, ticket, storage, starting)
            stack.callback(subagent.end_estimate)
            await subagent.open(name, writes_workspace=writes)
            try:
                yield subagent
            except CallHeld:
                if writes:
                    host.paused_writer = call.id
                raise
    except StorageError as error:
        # The caller must not catch this, or an attempt that finds the storage would go another way.
        host.root.fail("aborted", str(error))
        raise


def _stop_at_limit(call: CallState) -> None:
    """Raise if the call has ended, or if a limit is about to end the run."""
    call.stop_if_ended()
    if exceeded := call.pipeline.exceeded or call.pipeline.exceeded_above:
        raise exceeded


class Subagent:
    """What the loop of one subagent needs of its caller's run."""

    def __init__(
        self,
        host: NestedScripts,
        call: CallState,
        backend: ToolBackend,
        toolbox: Toolbox,
        ticket: Ticket,
        storage: SubagentStorage,
        starting: AsyncExitStack,
    ) -> None:
        """Closing `starting` lets the run's next subagent begin."""
        self._host, self._call, self._backend, self._toolbox = host, call, backend, toolbox
        self._ticket, self._storage, self._starting = ticket, storage, starting
        self._state, history = SessionState(storage), host.root.attempt.history
        self.session = Session(SessionAccess(self._state, call.principal))
        self.limits = Limits.model_construct(**host.limits_beneath(call, _SCRIPT_LIMITS))
        self._estimated_tokens = 0
        self._corrected: asyncio.Future[None] | None = None
        # The script that an earlier attempt began last.
        self._past = history.calls[call.id].script if history and call.earlier else None

    async def open(self, name: str, *, writes_workspace: bool) -> None:
        """Record that it begins or goes on, and read or make its session."""
        call, root = self._call, self._host.root
        line = lines.Delegate(call=call.id, verdict=call.record.verdict, rule=call.record.rule, session=name)
        line.writes_workspace = writes_workspace
        self._host.write(line)
        if root.journal:
            # A later attempt finds the session by the call's id, so that id must keep its arguments.
            await root.journal.sync()
        if not await self._state.open():
            if self._past:
                raise StorageError(f"{self._storage.location} is missing or empty")
            parent = root.spec.session.storage.location if root.spec.session else None
            link = {"parentSession": parent, "parentCall": {"runId": call.run_id, "callId": call.id}}
            await self._state.create(None, link | {"principal": call.principal})
        await self._note_taint()
        if self._storage.is_lasting:
            call.report_progress(0, None, self._storage.location)

    async def describe_scripts(self) -> dict[str, Any]:
        """Give the definition of `codemode`, which is its model's one tool."""
        spec = self._host.root.spec
        settings = prompts.GivenSettings(spec.has_timers, spec.mcp_errors, list(spec.modules.blobs))
        return await prompts.only_definition(self._toolbox, self.limits, settings)

    # Requests to its model.

    async def reserve(self, estimate: Spent) -> None:
        """Get ready for a request, and charge its estimate. Raise if a limit or a cap has no room for it."""
        call, host = self._call, self._host
        await self._ticket.take_slot()
        while not await self._charge(estimate):
            if host.estimates:
                await asyncio.wait(host.estimates, return_when=asyncio.FIRST_COMPLETED)
        if journal := host.root.journal:
            journal.claim.check_claim()
        await self._starting.aclose()
        if task := asyncio.current_task():
            # It is paid for either way, so a run that meets a limit waits for the answer.
            call.pipeline.must_finish.add(task)

    async def _charge(self, estimate: Spent) -> bool:
        """Charge an estimate. Give False if it may fit once the estimates of others have been corrected."""
        call, host = self._call, self._host
        async with host.charging:
            _stop_at_limit(call)
            judged, may_fall = (call.record.verdict, call.record.rule), bool(host.estimates)
            try:
                await authorization.charge_again(call, self._backend, estimate)
            except (LimitExceeded, CallFailed):
                if not may_fall:
                    raise
                call.record.verdict, call.record.rule = judged
                return False
            self._estimated_tokens, self._corrected = estimate.input_tokens, call.loop.create_future()
            host.estimates.add(self._corrected)
        return True

    async def correct(self, spent: Spent) -> None:
        """Charge what a request used in place of its estimate. Once the call has ended, the estimate stands."""
        if self._call.is_open:
            beyond_estimate = spent._replace(input_tokens=spent.input_tokens - self._estimated_tokens)
            await authorization.correct_cost(self._call, beyond_estimate)
        self.end_estimate()

    def end_estimate(self) -> None:
        """Let those go on that wait for its estimate to be corrected."""
        if corrected := self._corrected:
            self._corrected = None
            self._host.estimates.discard(corrected)
            corrected.set_result(None)

    # Its scripts.

    def has_finished(self, model_call: str) -> bool:
        """Say whether the journal has the script of one of its model's calls as done with."""
        return bool(self._past and self._past.model_call == model_call and self._past.has_left)

    def leave_unless_open(self, model_calls: list[str]) -> None:
        """Record the end of a script whose result the session got just before a crash."""
        if (past := self._past) and not past.has_left and past.model_call not in model_calls:
            self._host.write(lines.Leave(script=self._call.id, fuel=0))
            self._call.waiting_beneath = ()

    @asynccontextmanager
    async def run_script(self, model_call: str, code: str, output_tokens: int) -> AsyncIterator[ScriptResult]:
        """Run a script, or go on with it. The block must add the result to the session."""
        call, host = self._call, self._host
        await self._starting.aclose()
        _stop_at_limit(call)
        call.pipeline.must_finish.discard(asyncio.current_task())
        if fault := (job := script_job(code)).fault:
            yield ScriptResult(fault.message, True, [])
            return
        runner, as_owner = await self._runner_for(model_call, job, output_tokens)
        end = await host.execute(runner, as_owner)
        call.waiting_beneath = ()
        text = await sliced(runner.text_for_model, end)
        if host.root.journal:
            await host.root.journal.sync()
        await self._note_taint()
        await self._keep_stored(end)
        yield ScriptResult(await call.mask(text) if call.secrets else text, bool(end.error), runner.output)
        # In this order, since a script that the journal is done with cannot give its result again.
        await self._storage.sync()
        call.stop_if_ended()
        host.write(lines.Leave(script=call.id, fuel=runner.usage.fuel))
        host.work.fuel += runner.usage.fuel

    async def _runner_for(self, model_call: str, job: Job, output_tokens: int) -> tuple["_SubagentRunner", Owner]:
        """Record that a script begins or goes on. Give its runner, and what saved scripts beneath it need."""
        call, host, root = self._call, self._host, self._host.root
        past: PastScript | None = self._past if self._past and self._past.model_call == model_call else None
        history, data = root.attempt.history, lines.SubagentScript(code=job.code or "")
        if past and history:
            data = await history.subagent_script(past)
            tools, requests = await recorded_tool_list(self._state, data), deque(await open_requests(past))
            saved = await SavedWork.beneath(past, history)
        else:
            tools, requests, saved = await host.prepare(data.code, self._toolbox), None, SavedWork()
            if root.claimed:
                await root.claimed.add_tool_list(data, tools)
        call.stop_if_ended()
        seed = bytes.fromhex(past.seed) if past else host.next_seed(self._digest, data.code)
        record = call.record
        line = lines.Enter(
            call=call.id, verdict=record.verdict, rule=record.rule, seed=seed.hex(), model_call=model_call
        )
        host.write(line, None if past else data)
        spec = msgspec.structs.replace(
            root.spec,
            job=Job(code=data.code),
            seed=seed,
            session=self._state,
            toolbox=self._toolbox,
            limits=self.limits.model_copy(update={"output_tokens": min(output_tokens, self.limits.output_tokens)}),
            # Its calls are dry if the run's are. Its store is its own, and its next script needs it.
            is_dry_run=False,
            on_output=None,
        )
        store = self._store()
        attempt = Attempt(
            spec=spec,
            tool_list=tools,
            store=store.json,
            branch=root.attempt.branch,
            claimed=root.claimed,
            history=history,
            open_requests=requests,
            past_script=past,
            saved=saved,
        )
        runner = (_ResumedSubagentRunner if past else _SubagentRunner)(host, call, attempt, store)
        runner.hold(self._ticket)
        return runner, Owner(spec, store, saved)

    @cached_property
    def _digest(self) -> str:
        return digest_of(self._call.arguments)

    def _store(self) -> Store:
        """Give the store at its last message. What follows that was stored by this very script, before a crash."""
        tree = self._state.tree
        return tree.store_at(next(entry.id for entry in tree.ancestry(self._state.leaf) if entry.type == "message"))

    async def _keep_stored(self, end: RunEnd) -> None:
        entries = [custom(STORE_TYPE, entry_data(end.store_changes))] if end.store_changes else []
        entries += [custom(OUTSIDE_TYPE, outside_entry_data(end.stored_outside))] if end.stored_outside else []
        if entries:
            await self._state.commit(self._state.place, {new_id(): entry for entry in entries})

    async def _note_taint(self) -> None:
        """Copy the branch's taint to its session, in case someone goes on with that alone."""
        await carry_taint(self._state, self._call.pipeline.policy.branch.tainted_by)


class _SubagentRunner(NestedRunner):
    """Runs a script that a subagent wrote. Its text is for the subagent alone, and its files are for the user."""

    def hold(self, ticket: Ticket) -> None:
        """Have its calls execute only while the subagent has a slot."""
        self._ticket, self.pipeline.take_subagent_slot = ticket, ticket.take_slot

    async def borrow_worker(self) -> None:
        # Scripts that wait for its slot may hold every worker.
        self.worker = await self.runtime.pool.borrow(holds_one=True)

    def review_clock_soon(self) -> None:
        super().review_clock_soon()
        self.loop.call_soon(self._release_slot_if_waiting)

    def _release_slot_if_waiting(self) -> None:
        if not self.ending.done() and self.only_waits:
            self._ticket.release_slot()

    @property
    def keeps_values(self) -> bool:
        return True

    def shares_limit(self, name: str) -> bool:
        return name != "memory"

    def printed(self, output: list[OutputItem]) -> None:
        if self.execution:
            # This places the text of its saved scripts among its own.
            self.announce_output(output)
        super().printed([item for item in output if item.type == "file"])

    def text_for_model(self, end: RunEnd) -> str:
        own = {record.id for record in self.records_by_request.values()}
        records = self.pipeline.records[self.first_record :]
        for record in records:
            if record.parent_id in own:
                own.add(record.id)
        diagnosis = self.diagnosis_of([record for record in records if record.id in own])
        return script_text(end, self.output, diagnosis, self.limits.output_tokens, run_id=None, has_store=True)


class _ResumedSubagentRunner(_SubagentRunner, ResumedNestedRunner):
    """Replays a subagent's script that an earlier attempt began, and goes on with it."""
