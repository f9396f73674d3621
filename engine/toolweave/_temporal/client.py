"""Submitting, following, deciding and cancelling runs, from a program that has no tools itself."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from toolweave._arguments import check_decisions, identity_by
from toolweave._core import stored_sessions
from toolweave._core.recorded import RecordedRuns, result_of
from toolweave._core.spec import check_run_id, new_run_id
from toolweave._journal.history import History
from toolweave._results import RunResult, still_running
from toolweave._sessions.state import SessionState
from toolweave._storage.locations import StrPath, lease_at
from toolweave._temporal import submissions
from toolweave._temporal.activities import needs_worker
from toolweave._temporal.payloads import TASK_QUEUE, RunRequest
from toolweave._temporal.workflow import WAKE, WORKFLOW, workflow_id
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.limits import Limits

_FIRST_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 1.0


class WorkflowStarter:
    """Starts the workflows of runs, on one task queue."""

    def __init__(self, client: Client, task_queue: str, lease: float) -> None:
        self._client, self._task_queue, self._lease = client, task_queue, lease

    async def start(self, session: str, run_id: str) -> None:
        """Have a worker take up a submission."""
        try:
            await self._start(session, run_id, wakes=False)
        except WorkflowAlreadyStartedError:
            # It may still wait for the run that had this id in a deleted session.
            await self.wake(session, run_id)

    async def wake(self, session: str, run_id: str) -> None:
        """Have a worker look at a run again, whether or not it has a workflow."""
        await self._start(session, run_id, wakes=True)

    async def _start(self, session: str, run_id: str, *, wakes: bool) -> None:
        """Start the run's workflow. If it is running already, wake it or else raise `WorkflowAlreadyStartedError`."""
        with unless_not_found():
            await self._client.start_workflow(
                WORKFLOW,
                args=[RunRequest(session=session, run_id=run_id), self._lease],
                id=workflow_id(session, run_id),
                task_queue=self._task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING if wakes else WorkflowIDConflictPolicy.FAIL,
                start_signal=WAKE if wakes else None,
            )


class Runs:
    """A client of the workers that share `sessions`. Each method is safe to repeat after a failure."""

    def __init__(
        self, client: Client, *, sessions: StrPath, task_queue: str = TASK_QUEUE, identity: Iterable[str] | None = None
    ) -> None:
        if not (isinstance(client, Client) and sessions):
            raise UsageError("Runs takes a Temporal Client, and where the `sessions` are")
        self._client = client
        self._sessions = sessions
        self._identity = identity_by(identity)
        self._lease = lease_at(sessions)
        self._workflows = WorkflowStarter(client, task_queue, self._lease)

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
        if run_id is None:
            run_id = new_run_id()
        check_run_id(run_id)
        submission = submissions.checked(code, inputs=inputs, limits=limits, tools=tools, dry_run=dry_run)
        owner = self._identity.checked(principal)
        stored = await stored_sessions.open_own(self._sessions, session, owner, self._identity)
        await submissions.save(stored, run_id, submission, 2 * self._lease)
        await self._workflows.start(session, run_id)
        return run_id

    async def follow(self, run_id: str, *, session: str) -> AsyncIterator[RunResult]:
        """Give the run as it stands and after each change, until it has ended or waits for a decision."""
        stored = await self._open(session, run_id)
        seen_bytes = None
        delay = _FIRST_POLL_SECONDS
        has_stopped = False
        while True:
            if seen_bytes is None or await stored.storage.read_journal(run_id, seen_bytes, 1):
                history = await RecordedRuns(stored).find(run_id)
                result = await _current_result(stored, run_id, history)
                delay = _FIRST_POLL_SECONDS
                seen_bytes = history.size if history else 0
                has_stopped = False
                yield result
                if result.status != "running":
                    return
            elif has_stopped:
                raise UsageError(f"Neither a worker nor its own workflow has run {run_id}. Submit it again")
            await asyncio.sleep(delay)
            if delay == _LONGEST_POLL_SECONDS:
                # This raises if the session was deleted.
                await stored.refresh()
                is_running = await RecordedRuns(stored).is_running(run_id)
                has_stopped = not is_running and await queue_of_open_run(self._client, session, run_id) is None
            delay = min(1.5 * delay, _LONGEST_POLL_SECONDS)

    async def result(self, run_id: str, *, session: str) -> RunResult:
        """Wait until the run has ended or waits for a decision."""
        async for result in self.follow(run_id, session=session):
            last = result
        return last

    async def decide(self, run_id: str, decisions: Mapping[str, Decision], *, session: str) -> None:
        """Record decisions in the run's journal, and have a worker go on with it."""
        check_decisions(decisions)
        stored = await self._open(session, run_id)
        # With no decision this only wakes the run, which need not have begun.
        if decisions or not await submissions.read(stored, run_id):
            await RecordedRuns(stored).decide(run_id, decisions, 2 * self._lease)
        await self._workflows.wake(session, run_id)

    async def cancel(self, run_id: str, *, session: str) -> RunResult:
        """End the run for good. Its finished writes stand."""
        stored = await self._open(session, run_id)
        with unless_not_found():
            await self._handle(session, run_id).cancel()
        # Temporal tells the worker only at its next heartbeat, and no write may start meanwhile.
        await stored.storage.revoke(run_id)
        return await submissions.cancel(stored, run_id, 4 * self._lease)

    async def _open(self, session: str, run_id: str) -> SessionState:
        check_run_id(run_id)
        return await stored_sessions.open_existing(self._sessions, session)

    def _handle(self, session: str, run_id: str) -> WorkflowHandle[Any, Any]:
        return self._client.get_workflow_handle(workflow_id(session, run_id))


async def lacks_workers(client: Client, task_queue: str) -> bool:
    """Say whether Temporal has seen no worker on a task queue lately."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    with unless_not_found():
        return not (await client.workflow_service.describe_task_queue(request, retry=True)).pollers
    return True


async def queue_of_open_run(client: Client, session: str, run_id: str) -> str | None:
    """Give the task queue of a run's workflow, if that has not ended."""
    with unless_not_found():
        described = await client.get_workflow_handle(workflow_id(session, run_id)).describe()
        return described.task_queue if described.status == WorkflowExecutionStatus.RUNNING else None
    return None


async def _current_result(stored: SessionState, run_id: str, history: History | None) -> RunResult:
    """Give the run's result, or a `running` one with its calls so far if a worker has more to do."""
    if not history:
        if not await submissions.read(stored, run_id):
            # It has only just run, or else this raises.
            await RecordedRuns(stored).history(run_id)
        return still_running(run_id)
    if not needs_worker(history):
        return await result_of(history)
    for call in history.calls.values():
        if not call.has_ended:
            call.record.status = "pending"
    return still_running(run_id).model_copy(update={"calls": [call.record for call in history.calls.values()]})


@contextmanager
def unless_not_found() -> Iterator[None]:
    """Leave the block if what it asks Temporal about is not there. Raise any other error as a `StorageError`."""
    try:
        yield
    except RPCError as error:
        lacks_namespace = any(detail.Is(NamespaceNotFoundFailure.DESCRIPTOR) for detail in error.grpc_status.details)
        if error.status != RPCStatusCode.NOT_FOUND or lacks_namespace:
            raise StorageError(f"Cannot use Temporal: {error.message}") from error
