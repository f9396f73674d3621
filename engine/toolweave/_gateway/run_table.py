"""`RunTable`: the gateway's background runs."""

import asyncio
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from toolweave._conversations import ID_LENGTH, ConversationId, Conversations
from toolweave._core.manager import RunManager
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._core.spec import call_job
from toolweave._engine import Engine, engine_state, engine_view
from toolweave._gateway import elicitation
from toolweave._gateway.background_run import BackgroundRun
from toolweave._gateway.fair_queue import FairQueue, Ticket
from toolweave._journal.history import History
from toolweave._results import RunResult, RunStatus, still_running
from toolweave._sessions.session import Session, access_of, session_state
from toolweave._storage.urls import is_url
from toolweave_bridge.decisions import ApprovalRequest, Decision
from toolweave_bridge.errors import ToolError, ToolweaveError, UsageError
from toolweave_bridge.principals import Principal, is_equal
from toolweave_mcp.callbacks import Question

# It begins with its session's id, so that any gateway finds the run from this alone.
_RUN_ID = re.compile(rf"([0-9a-f]{{{ID_LENGTH}}})-[0-9a-f]{{12}}")
_POLL_SECONDS = 0.25

_OpenSession = Callable[[], Awaitable[Session]]
# Starts or resumes a run.
_Work = Callable[[Engine, Session], Awaitable[RunResult]]

_logger = logging.getLogger("toolweave.gateway")


class NoSuchRun(ToolError):
    """The run does not exist, or is another principal's."""


class RunTable:
    """Starts background runs through a fair queue, finds them again by id, and ends them."""

    def __init__(self, engine: Engine, conversations: Conversations, max_runs: int) -> None:
        self.is_draining = False
        # Whether the sessions are in a database, where other gateways may use them.
        self.is_shared = is_url(conversations.location)
        self._engine = engine
        self._conversations = conversations
        self.identity = conversations.identity
        self._queue = FairQueue(max_runs)
        self._active: dict[str, BackgroundRun] = {}

    async def start(
        self, principal: Principal, modes: frozenset[str], conversation: str, name: str, arguments: Any, *, keep: bool
    ) -> BackgroundRun:
        """Start a call of the tool `name` in the background. `keep` says that the conversation is likely to go on."""
        named = self._conversations.id_of(principal, conversation)
        session_id = await self._conversations.locate(named) if keep else named.current
        run = BackgroundRun(f"{session_id}-{secrets.token_hex(6)}", principal, modes)

        async def work(engine: Engine, session: Session) -> RunResult:
            manager = RunManager(engine_state(engine))
            job = call_job(name, arguments)
            return await manager.start(
                job, access_of(session), run_id=run.run_id, is_new=True, progress=run.on_progress
            )

        open_session = partial(self._conversations.open, principal, ConversationId(session_id), keep=keep)
        return self._spawn(run, open_session, work)

    async def find(
        self, principal: Principal, modes: frozenset[str], run_id: str, seconds: float
    ) -> BackgroundRun | RunResult:
        """Give the run if it is going on here, or its result if it has ended. An unfinished one is resumed.

        If another process has it, wait up to `seconds`. Another principal's run raises `NoSuchRun`, just like one that
        never was.
        """
        not_found = NoSuchRun(f"There is no run {run_id[:64]!r}")
        deadline = asyncio.get_running_loop().time() + seconds
        if run := self._active.get(run_id):
            if not self.identity.is_same(run.principal, principal):
                raise not_found
            if is_equal(run.principal, principal):
                return run
            # No approval may let it go on with the old principal. It pauses, and is resumed with the new one.
            run.withdraw_approvals()
            while not run.task.done():
                if run.has_open_question:
                    return run
                if asyncio.get_running_loop().time() >= deadline:
                    return still_running(run_id)
                await run.wait_for_change(deadline - asyncio.get_running_loop().time())
        if not (session := await self._session_of(principal, run_id)):
            raise not_found
        recorded = RecordedRuns(session_state(session))
        while await recorded.is_running(run_id) and run_id not in self._active:
            if asyncio.get_running_loop().time() >= deadline:
                return still_running(run_id)
            await asyncio.sleep(_POLL_SECONDS)
        try:
            history = await recorded.history(run_id)
        except UsageError:
            raise not_found from None
        if not (history.is_unfinished or history.status is RunStatus.ABORTED):
            return await result_of(history)
        # Another request may have resumed it meanwhile.
        return self._active.get(run_id) or self._resume(BackgroundRun(run_id, principal, modes), session)

    async def history(self, principal: Principal, run_id: str) -> History | None:
        """Read the journal of one of this principal's runs, and resume nothing. Give None if there is none."""
        if session := await self._session_of(principal, run_id):
            with suppress(UsageError):
                return await RecordedRuns(session_state(session)).history(run_id)
        return None

    async def decide(
        self, principal: Principal, run_id: str, decisions: Mapping[str, Decision], seconds: float
    ) -> None:
        """Record decisions in a paused run's journal, for the next `find` to go on with."""
        if session := await self._conversations.find(principal, run_id[:ID_LENGTH]):
            await RecordedRuns(session_state(session)).decide(run_id, decisions, seconds)

    def cancel(self, run: BackgroundRun) -> None:
        """Cancel a run for good, since its request was lost.

        While draining, a lost request is the gateway's doing, so the run is left to be collected.
        """
        if not (self.is_draining or run.is_cancelled):
            run.is_cancelled = True
            run.task.cancel()

    async def forward_question(self, question: Question) -> Mapping[str, Any] | None:
        """Put an MCP server's question to the client of the run that caused it."""
        run = self._active.get(question.run_id or "")
        return await elicitation.forward_question(run, question) if run else None

    async def drain(self, seconds: float) -> None:
        """Refuse new runs, and wait up to `seconds` for the others to end."""
        self.is_draining = True
        if self._active:
            await asyncio.wait([run.task for run in self._active.values()], timeout=seconds)

    async def _session_of(self, principal: Principal, run_id: str) -> Session | None:
        parts = _RUN_ID.fullmatch(run_id)
        return await self._conversations.find(principal, parts[1]) if parts else None

    def _resume(self, run: BackgroundRun, session: Session) -> BackgroundRun:
        async def work(engine: Engine, session: Session) -> RunResult:
            return await engine.resume(run.run_id, session=session, progress=run.on_progress)

        return self._spawn(run, lambda: asyncio.sleep(0, result=session), work)

    async def _approve(self, run: BackgroundRun, request: ApprovalRequest) -> dict[str, Decision]:
        """Ask the run's client for approval. The calls that get no decision pause the run.

        A run keeps its place while its form is open. Half of a principal's places may go to that, and further runs
        pause without asking.
        """
        if not run.may_ask_approval:
            return {}
        if elicitation.ANY_GATEWAY in run.modes:
            # A run cannot pause inside a tool, so only such calls are asked about from here.
            request = replace(request, calls=[call for call in request.calls if run.is_nested.get(call.id)])
        asking = (other for other in self._active.values() if other.elicitations)
        open_forms = sum(self.identity.is_same(other.principal, run.principal) for other in asking)
        return await elicitation.approve(run, request) if 2 * open_forms < self._queue.share else {}

    def _spawn(self, run: BackgroundRun, open_session: _OpenSession, work: _Work) -> BackgroundRun:
        """Add a run to the table and the queue, and give it its task."""
        if self.is_draining:
            raise ToolError("The gateway is shutting down, and started nothing. Try again shortly.")
        owner = self.identity.key_of(run.principal)
        # Taken now, so that a run which is still waiting at shutdown is recorded, and can be collected.
        engine = engine_view(self._engine, approver=partial(self._approve, run) if "form" in run.modes else None)
        ticket = self._queue.take(owner)

        def on_done(task: "asyncio.Task[RunResult]") -> None:
            del self._active[run.run_id]
            self._queue.release(owner, ticket)
            if not task.cancelled() and (error := task.exception()):
                _logger.error("Run %s failed: %s", run.run_id, error)

        self._active[run.run_id] = run
        run.task = asyncio.Task(self._run(engine, run, ticket, open_session, work))
        run.task.add_done_callback(on_done)
        return run

    async def _run(
        self, engine: Engine, run: BackgroundRun, ticket: Ticket, open_session: _OpenSession, work: _Work
    ) -> RunResult:
        """Wait for a place, open the session, and do the work."""
        await ticket
        session = await open_session()
        try:
            result = await work(engine, session)
        except asyncio.CancelledError:
            if run.is_cancelled:
                with suppress(ToolweaveError):
                    await engine.cancel(run.run_id, session=session)
            raise
        if result.status == "paused" and elicitation.ANY_GATEWAY not in run.modes:
            _logger.warning("Run %s waits for a decision, in %s", run.run_id, session_state(session).storage.location)
        return result
