"""Scripts that run at set times. Temporal keeps the times, and the session keeps the script."""

import asyncio
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

import msgspec
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionExecutionStartWorkflow,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleDescription,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleState,
    ScheduleUpdate,
    WorkflowExecutionStatus,
    WorkflowFailureError,
)
from temporalio.exceptions import ApplicationError

from toolweave._sessions.state import SessionState
from toolweave._storage.blobs import blob_name
from toolweave._temporal.client import unless_not_found
from toolweave._temporal.payloads import RunState, ScheduleRequest
from toolweave._temporal.submissions import Submission
from toolweave._temporal.timetables import Timetable
from toolweave._temporal.workflow import FIRING_WORKFLOW, workflow_id
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.values.encoding import encode

# The type of the error with which a firing ends that was not to run.
SKIPPED = "Skipped"
# The note on a schedule that a worker has paused. Unlike a person's pause, it ends when the script is submitted again.
SESSION_IS_GONE = "Its session was deleted, or is not where the workers look. Submit the script again, or remove it"

_VERSION = 1
_ID_PREFIX = "toolweave/"
# A run's id is this and a time, in at most 64 characters.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")

Change = Literal["created", "updated", "unchanged"]


class ScheduledScript(msgspec.Struct, kw_only=True):
    """What a schedule submits, as it is stored. It is a blob, so a changed script is a new one."""

    version: int = _VERSION
    # The session's random identity. With it in the hash, those who can read Temporal cannot guess at the inputs.
    session: str
    submission: Submission
    # The member of `inputs` that gets the time at which a run is due.
    time_input: str | None = None

    def submission_at(self, due: datetime) -> Submission:
        time = {} if self.time_input is None else {self.time_input: f"{due:%Y-%m-%dT%H:%M:%SZ}"}
        return msgspec.structs.replace(self.submission, inputs=self.submission.inputs | time)


class _Versioned(msgspec.Struct):
    version: int


@dataclass(frozen=True)
class Firing:
    """What came of one of a schedule's times."""

    run_id: str
    status: str
    # Why there is no run.
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class ScheduleSummary:
    """A schedule as it is listed."""

    id: str
    session: str
    name: str
    cron: str
    time_zone: str
    task_queue: str
    paused: bool
    note: str | None
    next_times: list[datetime]
    # How many times passed while Temporal itself was down.
    missed: int
    # How many a backfill dropped, since they overlapped.
    overlapped: int
    # The last few, oldest first.
    firings: list[Firing]


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"A schedule's --name is up to 40 letters, digits, dashes or underscores, "
            f"and begins with a letter or digit, not {name!r}"
        )


def schedule_id(session: str, name: str) -> str:
    return f"{_ID_PREFIX}{session}/{name}"


def firing_queue_of(task_queue: str) -> str:
    """Give the task queue of firings. There they wait behind no run, and reach no worker of an earlier release."""
    return f"{task_queue}.schedules"


def due_time_of(firing_id: str) -> datetime:
    """Give the time for which a firing is. Temporal ends its workflow's id with that, whenever it starts it."""
    return datetime.fromisoformat(firing_id[-len("2000-01-01T00:00:00Z") :])


def recent_firing_ids(described: ScheduleDescription) -> list[str]:
    """List the workflows of the last firings that Temporal remembers, in the order of their times."""
    actions = [result.action for result in described.info.recent_actions]
    return sorted({one.workflow_id for one in actions if isinstance(one, ScheduleActionExecutionStartWorkflow)})


def run_id_at(name: str, due: datetime) -> str:
    return f"{name}-{due.astimezone(UTC):%Y%m%dT%H%M%SZ}"


async def read_script(session: SessionState, blob: str) -> ScheduledScript:
    """Read what a schedule submits. Raise `StorageError` if it is damaged, or from a later release."""
    content = await session.blobs.read(blob)
    if (version := msgspec.json.decode(content, type=_Versioned).version) != _VERSION:
        location = session.storage.journal_location(blob)
        raise StorageError(f"{location} has format version {version}, not {_VERSION}. Upgrade Toolweave")
    return msgspec.json.decode(content, type=ScheduledScript)


class Schedules:
    """The schedules of scripts in one namespace of Temporal. Each is known by its session's id and its name."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def put(
        self,
        session: SessionState,
        session_id: str,
        name: str,
        script: ScheduledScript,
        timetable: Timetable,
        task_queue: str,
    ) -> Change:
        """Make a schedule, or make the one of that name be this."""
        blob = blob_name("schedule", content := encode(script))
        request = ScheduleRequest(session=session_id, name=name, blob=blob, cron=timetable.cron, task_queue=task_queue)
        found = await self.find(session_id, name)
        if found and not (found[0].schedule.state.note == SESSION_IS_GONE and found[1].task_queue == task_queue):
            await _check_is_ours(found[1], session)
        # First, since it may fire at once.
        await session.blobs.keep(blob, content)
        wanted = _schedule_for(request, timetable)
        if not found:
            try:
                with unless_not_found():
                    await self._client.create_schedule(schedule_id(session_id, name), wanted)
            except ScheduleAlreadyRunningError:
                return await self.put(session, session_id, name, script, timetable, task_queue)
            return "created"
        present, earlier = found[0].schedule, found[1]
        state = ScheduleState() if present.state.note == SESSION_IS_GONE else present.state
        if (earlier, present.spec, present.state) == (request, timetable.spec, state):
            return "unchanged"
        with unless_not_found():
            handle = self._client.get_schedule_handle(schedule_id(session_id, name))
            await handle.update(lambda _: ScheduleUpdate(replace(wanted, state=state)))
            return "updated"
        raise UsageError(f"The schedule {name} was removed meanwhile. Submit the script again")

    async def find(self, session: str, name: str) -> tuple[ScheduleDescription, ScheduleRequest] | None:
        """Give a schedule as it is now, or None if there is none."""
        with unless_not_found():
            described = await self._client.get_schedule_handle(schedule_id(session, name)).describe()
            action = described.schedule.action
            if not (isinstance(action, ScheduleActionStartWorkflow) and action.workflow == FIRING_WORKFLOW):
                raise UsageError(f"Temporal's schedule {described.id} is not one that Toolweave made")
            [request] = await self._client.data_converter.decode(action.args, [ScheduleRequest])
            return described, request
        return None

    async def remove(self, session: str, name: str) -> None:
        """End a schedule. The runs that it has submitted go on."""
        if not await self.find(session, name):
            raise UsageError(f"Session {session} has no schedule {name}. `toolweave schedule list` shows them")
        with unless_not_found():
            await self._client.get_schedule_handle(schedule_id(session, name)).delete()

    async def summaries(self, only_session: str | None) -> list[ScheduleSummary]:
        """List the schedules of one session, or of all. A new one may take a moment to appear."""
        names = []
        with unless_not_found():
            async for listed in await self._client.list_schedules():
                action = listed.schedule and listed.schedule.action
                if listed.id.startswith(_ID_PREFIX) and getattr(action, "workflow", None) == FIRING_WORKFLOW:
                    session, _, name = listed.id.removeprefix(_ID_PREFIX).partition("/")
                    names.append((session, name))
        found = [await self.summary(*one) for one in sorted(names) if only_session in (None, one[0])]
        return [summary for summary in found if summary]

    async def summary(self, session: str, name: str) -> ScheduleSummary | None:
        """Describe a schedule and its last firings, or give None if there is none."""
        if not (found := await self.find(session, name)):
            return None
        described, request = found
        firings = await asyncio.gather(*(self._firing(request, one) for one in recent_firing_ids(described)))
        return ScheduleSummary(
            id=described.id,
            session=session,
            name=name,
            cron=request.cron,
            time_zone=described.schedule.spec.time_zone_name or "UTC",
            task_queue=request.task_queue,
            paused=described.schedule.state.paused,
            note=described.schedule.state.note,
            next_times=list(described.info.next_action_times),
            missed=described.info.num_actions_missed_catchup_window,
            overlapped=described.info.num_actions_skipped_overlap,
            firings=[firing for firing in firings if firing],
        )

    async def _firing(self, request: ScheduleRequest, firing_id: str) -> Firing | None:
        """Tell what came of a firing, or give None if Temporal has forgotten it."""
        run_id = run_id_at(request.name, due_time_of(firing_id))
        firing = self._client.get_workflow_handle(firing_id)
        run = self._client.get_workflow_handle(workflow_id(request.session, run_id), result_type=RunState)
        with unless_not_found():
            if (await firing.describe()).status == WorkflowExecutionStatus.RUNNING:
                return Firing(run_id, "waiting")
            try:
                await firing.result()
            except WorkflowFailureError as error:
                cause = error.cause.__cause__ or error.cause
                return Firing(run_id, "skipped", cause.message if isinstance(cause, ApplicationError) else str(cause))
            status = (await run.describe()).status
            if status == WorkflowExecutionStatus.COMPLETED:
                return Firing(run_id, (await run.result()).status)
            is_open = status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
            return Firing(run_id, "unfinished" if is_open else "failed")
        return None


async def _check_is_ours(present: ScheduleRequest, session: SessionState) -> None:
    """Refuse to take over the schedule of a session that has the same id in another location."""
    if await session.storage.read_journal(present.blob, 0, 1) is None:
        raise UsageError(
            f"The schedule {present.name} belongs to another session with the id {present.session}, on the task queue "
            f"{present.task_queue}. Check the location, give another --name, or remove that schedule"
        )


def _schedule_for(request: ScheduleRequest, timetable: Timetable) -> Schedule:
    return Schedule(
        action=ScheduleActionStartWorkflow(
            FIRING_WORKFLOW,
            request,
            id=f"toolweave-firing/{request.session}/{request.name}",
            task_queue=firing_queue_of(request.task_queue),
        ),
        spec=timetable.spec,
        # Any other overlap drops or delays times without a word while the workers are down. The window lets Temporal
        # make up for only the last time that it missed while it was down itself.
        policy=SchedulePolicy(overlap=ScheduleOverlapPolicy.ALLOW_ALL, catchup_window=timetable.shortest_gap),
    )
