"""The gateway's runs: starting them in turn, finding them again, and ending them."""

import asyncio
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from toolweave._conversations import ID_LENGTH, Conversations, Principal, session_id_of
from toolweave._core.manager import RunManager
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._core.spec import call_job
from toolweave._engine import Engine, engine_state, engine_view
from toolweave._gateway import asking
from toolweave._gateway.flight import Flight
from toolweave._gateway.turns import Turn, Turns
from toolweave._results import RunResult, RunStatus, still_running
from toolweave._sessions.session import Session, access_of, session_state
from toolweave._storage.urls import is_url
from toolweave_bridge.decisions import ApprovalRequest, Decision
from toolweave_bridge.errors import ToolError, ToolweaveError, UsageError
from toolweave_bridge.values.encoding import digest_of
from toolweave_mcp.callbacks import Question

# It begins with its session's id, so that any gateway finds the run from this alone.
_RUN_ID = re.compile(rf"([0-9a-f]{{{ID_LENGTH}}})-[0-9a-f]{{12}}")
_POLL_SECONDS = 0.25

_logger = logging.getLogger("toolweave.gateway")


class NoSuchRun(ToolError):
    pass


class Flights:
    def __init__(self, engine: Engine, conversations: Conversations, places: int) -> None:
        self.is_draining, self.is_shared = False, is_url(conversations.location)
        self._engine, self._conversations, self._turns = engine, conversations, Turns(places)
        self._flying: dict[str, Flight] = {}

    def start(
        self, principal: Principal, modes: frozenset[str], conversation: str, name: str, arguments: Any, *, keep: bool
    ) -> Flight:
        """`keep` says that the conversation is likely to go on."""
        session_id = session_id_of(principal, conversation)
        flight = Flight(f"{session_id}-{secrets.token_hex(6)}", principal, modes)

        async def work(engine: Engine, session: Session) -> RunResult:
            manager, job = RunManager(engine_state(engine)), call_job(name, arguments)
            return await manager.start(job, access_of(session), run_id=flight.run_id, progress=flight.note)

        return self._launch(flight, partial(self._conversations.open, principal, session_id, keep=keep), work)

    async def find(
        self, principal: Principal, modes: frozenset[str], run_id: str, seconds: float
    ) -> Flight | RunResult:
        """Another principal's run is as absent as one that never was. One that another process has is waited for."""
        absence = NoSuchRun(f"There is no run {run_id[:64]!r}")
        if flight := self._flying.get(run_id):
            if digest_of(flight.principal) != digest_of(principal):
                raise absence
            return flight
        parts = _RUN_ID.fullmatch(run_id)
        if not (parts and (session := await self._conversations.find(principal, parts[1]))):
            raise absence
        deadline = asyncio.get_running_loop().time() + seconds
        while await RecordedRuns(session_state(session)).is_running(run_id) and run_id not in self._flying:
            if asyncio.get_running_loop().time() >= deadline:
                return still_running(run_id)
            await asyncio.sleep(_POLL_SECONDS)
        try:
            history = await RecordedRuns(session_state(session)).history(run_id)
        except UsageError:
            raise absence from None
        if not (history.is_unfinished or history.status is RunStatus.ABORTED):
            return await result_of(history)
        return self._flying.get(run_id) or self._launch(
            flight := Flight(run_id, principal, modes),
            lambda: asyncio.sleep(0, session),
            lambda engine, session: engine.resume(run_id, session=session, progress=flight.note),
        )

    async def decide(
        self, principal: Principal, run_id: str, decisions: Mapping[str, Decision], seconds: float
    ) -> None:
        if session := await self._conversations.find(principal, run_id[:ID_LENGTH]):
            await RecordedRuns(session_state(session)).decide(run_id, decisions, seconds)

    def cancel(self, flight: Flight) -> None:
        """While draining, a lost request is the gateway's doing, and the run stays fit to be collected."""
        if not (self.is_draining or flight.is_cancelled):
            flight.is_cancelled = True
            flight.task.cancel()

    async def pass_on(self, question: Question) -> Mapping[str, Any] | None:
        flight = self._flying.get(question.run_id or "")
        return await asking.pass_on(flight, question) if flight else None

    async def drain(self, seconds: float) -> None:
        self.is_draining = True
        if self._flying:
            await asyncio.wait([flight.task for flight in self._flying.values()], timeout=seconds)

    async def _approve(self, flight: Flight, request: ApprovalRequest) -> dict[str, Decision]:
        """A run keeps its place while its form is open. Half of a principal's places may go to that, and more pause."""
        if asking.ROAMING in flight.modes:
            # A run cannot pause inside a tool, so only such calls are asked about from here.
            request = replace(request, calls=[call for call in request.calls if flight.is_nested.get(call.id)])
        open_forms = sum(bool(other.asks) and other.principal == flight.principal for other in self._flying.values())
        return await asking.approve(flight, request) if 2 * open_forms < self._turns.share else {}

    def _launch(
        self,
        flight: Flight,
        open_session: Callable[[], Awaitable[Session]],
        work: Callable[[Engine, Session], Awaitable[RunResult]],
    ) -> Flight:
        if self.is_draining:
            raise ToolError("The gateway is shutting down, and started nothing. Try again shortly.")
        owner = digest_of(flight.principal)
        # Taken now, so that a run which is still waiting at shutdown is recorded, and can be collected.
        engine = engine_view(self._engine, approver=partial(self._approve, flight) if "form" in flight.modes else None)
        turn = self._turns.take(owner)

        def land(task: "asyncio.Task[RunResult]") -> None:
            del self._flying[flight.run_id]
            self._turns.give_back(owner, turn)
            if not task.cancelled() and (error := task.exception()):
                _logger.error("Run %s failed: %s", flight.run_id, error)

        self._flying[flight.run_id] = flight
        flight.task = asyncio.create_task(self._fly(engine, flight, turn, open_session, work))
        flight.task.add_done_callback(land)
        return flight

    async def _fly(
        self,
        engine: Engine,
        flight: Flight,
        turn: Turn,
        open_session: Callable[[], Awaitable[Session]],
        work: Callable[[Engine, Session], Awaitable[RunResult]],
    ) -> RunResult:
        await turn
        session = await open_session()
        try:
            result = await work(engine, session)
        except asyncio.CancelledError:
            if flight.is_cancelled:
                with suppress(ToolweaveError):
                    await engine.cancel(flight.run_id, session=session)
            raise
        if result.status == "paused" and asking.ROAMING not in flight.modes:
            _logger.warning(
                "Run %s waits for a decision, in %s", flight.run_id, session_state(session).storage.location
            )
        return result
