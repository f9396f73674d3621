"""The activity that turns one of a schedule's times into a submitted run. It may run any number of times."""

import logging
from datetime import UTC, datetime

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from toolweave._conversations import Conversations
from toolweave._core.recorded import RecordedRuns
from toolweave._sessions.session import session_state
from toolweave._sessions.state import SessionState
from toolweave._storage.locations import StrPath, existing_journals, lease_at
from toolweave._temporal import submissions
from toolweave._temporal.client import WorkflowStarter
from toolweave._temporal.payloads import FIRE_ACTIVITY, ScheduleRequest
from toolweave._temporal.schedules import (
    SESSION_IS_GONE,
    SKIPPED,
    Schedules,
    due_time_of,
    read_script,
    recent_firing_ids,
    run_id_at,
)
from toolweave._temporal.submissions import journal_name_of


class FiringActivity:
    """Submits each firing's run under an id that follows from its time, so that no time ever gets two."""

    def __init__(self, client: Client, conversations: Conversations, sessions: StrPath) -> None:
        self._client, self._conversations, self._sessions = client, conversations, sessions
        self._lease = lease_at(sessions)

    @activity.defn(name=FIRE_ACTIVITY)
    async def fire(self, request: ScheduleRequest, fired_at: float) -> str:
        """Submit the run unless the session has it, and give its id. Fail for good if it is not to run."""
        due = due_time_of(activity.info().workflow_id or "")
        run_id = run_id_at(request.name, due)
        # An earlier try may have stored it. The submission is looked for first, since it goes once there is a journal.
        if not (await self._has(request.session, journal_name_of(run_id)) or await self._has(request.session, run_id)):
            request = await self._present_request(request, due, datetime.fromtimestamp(fired_at, UTC))
        async with self._conversations.as_its_owner(request.session, create=False) as session:
            stored = session_state(session)
            if not await submissions.read(stored, run_id):
                if await _has_had(stored, run_id):
                    return run_id
                script = await read_script(stored, request.blob)
                await submissions.save(stored, run_id, script.submission_at(due), 2 * self._lease)
        await WorkflowStarter(self._client, request.task_queue, self._lease).start(request.session, run_id)
        return run_id

    async def _present_request(self, fired: ScheduleRequest, due: datetime, fired_at: datetime) -> ScheduleRequest:
        """Give the schedule's request as it is now, since its script may have been corrected. Or skip the firing."""
        found = await Schedules(self._client).find(fired.session, fired.name)
        if not found or found[0].info.created_at > fired_at:
            raise _skipped(fired, due, "Its schedule was removed")
        described, request = found
        # By when it fired and not when it was due, so that the times of a backfill do not displace each other.
        # A time that was backfilled before it is due displaces none either.
        if any(max(due, fired_at) < due_time_of(one) <= datetime.now(UTC) for one in recent_firing_ids(described)):
            raise _skipped(fired, due, "No worker could take it before the schedule fired again")
        if not await self._has(request.session, request.blob):
            # It is not removed, since the fault may be that of a worker with the wrong location.
            await self._client.get_schedule_handle(described.id).pause(note=SESSION_IS_GONE)
            raise _skipped(fired, due, "Its session is gone, so the schedule was paused")
        return request

    async def _has(self, session: str, journal: str) -> bool:
        """Say whether a session has this journal. Raise `StorageError` if the sessions are out of reach."""
        return bool(await existing_journals(self._sessions, [(session, journal)]))


async def _has_had(session: SessionState, run_id: str) -> bool:
    """Say whether a run has begun in the session, even if its journal has expired."""
    return run_id in session.tree.runs or await RecordedRuns(session).find(run_id) is not None


def _skipped(request: ScheduleRequest, due: datetime, reason: str) -> ApplicationError:
    """Log that a firing gets no run, and give the error that ends its workflow."""
    run_id = run_id_at(request.name, due)
    logging.getLogger("toolweave").warning("Skipped run %s of session %s. %s", run_id, request.session, reason)
    # As benign, the SDK does not log it again.
    return ApplicationError(reason, type=SKIPPED, non_retryable=True, category=ApplicationErrorCategory.BENIGN)
