"""Submitting, following, deciding and cancelling runs, from a program that has no tools itself."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from toolweave._arguments import check_decisions, tool_patterns
from toolweave._core import stored_sessions
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._core.spec import check_run_id, new_run_id, script_job
from toolweave._journal.history import History
from toolweave._results import RunResult, still_running
from toolweave._sessions.state import SessionState
from toolweave._storage.locations import StrPath
from toolweave._storage.urls import DEFAULT_LEASE, is_url, read_url
from toolweave._temporal import submissions
from toolweave._temporal.payloads import TASK_QUEUE, RunRequest
from toolweave._temporal.standing import is_at_rest
from toolweave._temporal.submissions import Submission
from toolweave._temporal.workflow import WAKE, WORKFLOW, workflow_id
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.limits import Limits, overridden
from toolweave_bridge.values.checked import json_object

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Runs:
    """A client of the workers that share `sessions`. Each method is safe to repeat after a failure."""

    def __init__(self, client: Client, *, sessions: StrPath, task_queue: str = TASK_QUEUE) -> None:
        if not (isinstance(client, Client) and sessions):
            raise UsageError("Runs takes a Temporal Client, and where the `sessions` are")
        self._client, self._sessions, self._task_queue = client, sessions, task_queue
        self._lease = read_url(sessions).lease if is_url(sessions) else DEFAULT_LEASE

    async def submit(
        self,
        code: str,
        *,
        session: str,
        run_id: str | None = None,
        principal: Mapping[str, Any] | None = None,
        inputs: Mapping[str, Any] | None = None,
        tools: Iterable[str] | None = None,
        limits: Limits | None = None,
        dry_run: bool = False,
    ) -> str:
        """Queue a script in the session with this id, which is made if need be. Give the run's id."""
        check_run_id(run_id := new_run_id() if run_id is None else run_id)
        overridden(Limits(), limits)
        submission = Submission(
            code=_source_of(code),
            inputs=json_object({} if inputs is None else inputs, "inputs"),
            limits=limits.model_dump(exclude_unset=True) if limits else {},
            tools=tool_patterns(tools),
            dry_run=bool(dry_run),
        )
        owner = None if principal is None else json_object(principal, "principal")
        state = await stored_sessions.open_own(self._sessions, session, owner)
        await submissions.keep(state, run_id, submission, 2 * self._lease)
        await self._start(session, run_id)
        return run_id

    async def follow(self, run_id: str, *, session: str) -> AsyncIterator[RunResult]:
        """Give the run as it stands and after each change, until it has ended or waits for a decision."""
        state, shown, pause = await self._open(session, run_id), None, _FIRST_PAUSE
        has_stopped = False
        while True:
            if shown is None or await state.storage.read_journal(run_id, shown, 1):
                history = await RecordedRuns(state).find(run_id)
                result, pause = await _as_it_stands(state, run_id, history), _FIRST_PAUSE
                shown = history.size if history else 0
                has_stopped = False
                yield result
                if result.status != "running":
                    return
            elif has_stopped:
                raise UsageError(f"Neither a worker nor its own workflow has run {run_id}. Submit it again")
            await asyncio.sleep(pause)
            if pause == _LONGEST_PAUSE:
                has_stopped = not (await RecordedRuns(state).is_running(run_id) or await self._is_open(session, run_id))
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    async def result(self, run_id: str, *, session: str) -> RunResult:
        """Wait until the run has ended or waits for a decision."""
        async for result in self.follow(run_id, session=session):
            last = result
        return last

    async def decide(self, run_id: str, decisions: Mapping[str, Decision], *, session: str) -> None:
        """Record decisions in the run's journal, and have a worker go on with it."""
        check_decisions(decisions)
        await RecordedRuns(await self._open(session, run_id)).decide(run_id, decisions, 2 * self._lease)
        await self._start(session, run_id, start_signal=WAKE)

    async def cancel(self, run_id: str, *, session: str) -> RunResult:
        """End the run for good. Its finished writes stand."""
        state = await self._open(session, run_id)
        with _reported():
            await self._handle(session, run_id).cancel()
        # Temporal tells the worker only at its next heartbeat, and no write may start meanwhile.
        await state.storage.revoke(run_id)
        return await submissions.cancel(state, run_id, 4 * self._lease)

    async def _open(self, session: str, run_id: str) -> SessionState:
        check_run_id(run_id)
        return await stored_sessions.open_existing(self._sessions, session)

    async def _start(self, session: str, run_id: str, start_signal: str | None = None) -> None:
        with _reported():
            await self._client.start_workflow(
                WORKFLOW,
                args=[RunRequest(session=session, run_id=run_id), self._lease],
                id=workflow_id(session, run_id),
                task_queue=self._task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=start_signal,
            )

    def _handle(self, session: str, run_id: str) -> WorkflowHandle[Any, Any]:
        return self._client.get_workflow_handle(workflow_id(session, run_id))

    async def _is_open(self, session: str, run_id: str) -> bool:
        with _reported():
            return (await self._handle(session, run_id).describe()).status == WorkflowExecutionStatus.RUNNING
        return False


async def _as_it_stands(state: SessionState, run_id: str, history: History | None) -> RunResult:
    if not history:
        if not await submissions.read(state, run_id):
            # It has only just run, or else this raises.
            await RecordedRuns(state).history(run_id)
        return still_running(run_id)
    if is_at_rest(history):
        return await result_of(history)
    for call in history.calls.values():
        if not call.has_ended:
            call.record.status = "pending"
    return still_running(run_id).model_copy(update={"calls": [call.record for call in history.calls.values()]})


def _source_of(code: object) -> str:
    if not isinstance(code, str):
        raise UsageError(f"A script is a str, not a {type(code).__name__}")
    job = script_job(code)
    if job.fault:
        raise UsageError(job.fault.message)
    return job.code or ""


@contextmanager
def _reported() -> Iterator[None]:
    """A workflow that is not there is no fault."""
    try:
        yield
    except RPCError as error:
        lacks_namespace = any(detail.Is(NamespaceNotFoundFailure.DESCRIPTOR) for detail in error.grpc_status.details)
        if error.status != RPCStatusCode.NOT_FOUND or lacks_namespace:
            raise StorageError(f"Cannot use Temporal: {error.message}") from error
