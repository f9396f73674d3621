"""The activities. Each may run any number of times, on any worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime

from temporalio import activity
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from toolweave._conversations import Conversations
from toolweave._core.manager import RunManager
from toolweave._core.recorded import RecordedRuns
from toolweave._core.spec import check_run_id, run_id_of
from toolweave._engine import Engine, engine_state
from toolweave._journal.history import History
from toolweave._results import RunResult, RunStatus
from toolweave._sessions.session import Session, SessionAccess, access_of, session_state
from toolweave._temporal import submissions
from toolweave._temporal.payload_limit import size_of
from toolweave._temporal.payloads import CANCEL_ACTIVITY, RUN_ACTIVITY, RunRequest, RunState
from toolweave._temporal.submissions import PlanSubmission, Submission
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits

_HEARTBEATS_PER_TIMEOUT = 4
_DEFAULT_HEARTBEAT_SECONDS = 5.0
_CLAIM_SECONDS = 30.0
# A script that kills its worker each time must not be tried for ever.
_MAX_SANDBOX_FAULTS = 3
# A message may quote what the caller sent, and counts against Temporal's limit too.
_MAX_MESSAGE_CHARACTERS = 2000


class Activities:
    """The two activities that a Temporal worker offers: one runs, and one cancels."""

    def __init__(self, engine: Engine, conversations: Conversations, converter: DataConverter, max_bytes: int) -> None:
        self._engine = engine
        self._conversations = conversations
        self._converter = converter
        self._max_bytes = max_bytes

    @activity.defn(name=RUN_ACTIVITY)
    async def run(self, request: RunRequest) -> RunState:
        """Take a run as far as it can go. A fault that another try may get past is raised."""
        run_id = request.run_id or _run_id_of_activity()
        async with self._session_for(request, run_id) as session:
            stored = session_state(session)
            submission = await submissions.read(stored, run_id) if request.code is None else None
            if request.code is not None:
                result = await self._start(session, run_id, Submission(code=request.code, inputs=request.inputs or {}))
            elif isinstance(submission, PlanSubmission):
                result = await self._apply(session, run_id, submission)
            elif submission:
                result = await self._start(session, run_id, submission)
            else:
                result = await self._resume(session, run_id)
            await _raise_if_needs_worker(session, result)
            if submission:
                await submissions.discard(stored, run_id)
            state = _state_of(request, result)
            if state.value is not None:
                await self._check_size(state)
            return state

    @activity.defn(name=CANCEL_ACTIVITY)
    async def cancel(self, request: RunRequest) -> RunState:
        """End a run for good, whether or not it has begun."""
        run_id = request.run_id or ""
        async with self._session_for(request, run_id) as session:
            return _state_of(request, await submissions.cancel(session_state(session), run_id, _CLAIM_SECONDS))

    async def _start(self, session: Session, run_id: str, given: Submission) -> RunResult:
        allowed_tools = () if given.tools is None else (given.tools,)
        try:
            return await self._engine.run(
                given.code,
                session=Session(SessionAccess(session_state(session), session.principal, allowed_tools)),
                run_id=run_id,
                inputs=given.inputs,
                limits=Limits(**given.limits),
                dry_run=given.dry_run,
            )
        except UsageError as error:
            # Only a run that has begun can lack tools that another worker has.
            if (history := await _history_of(session, run_id)) and history.start_data.code == given.code:
                raise
            raise _non_retryable(error) from None

    async def _apply(self, session: Session, run_id: str, given: PlanSubmission) -> RunResult:
        manager = RunManager(engine_state(self._engine))
        try:
            return await manager.apply(given.applies, access_of(session), given.approval.as_decision())
        except UsageError as error:
            if await _history_of(session, run_id):
                raise
            # The workers' policy may want other reviewers, who must then be able to approve it.
            await submissions.discard(session_state(session), run_id)
            raise _non_retryable(error) from None

    async def _resume(self, session: Session, run_id: str) -> RunResult:
        try:
            await RecordedRuns(session_state(session)).history(run_id)
        except UsageError as error:
            raise _non_retryable(error) from None
        return await self._engine.resume(run_id, session=session)

    async def _check_size(self, state: RunState) -> None:
        """Fail for good if Temporal would refuse this result. The error's one detail is the state without its value."""
        if (size := await size_of(state, self._converter) or 0) > self._max_bytes:
            raise ApplicationError(
                f"Run {state.run_id} completed, but its value takes {size:,} bytes, and Temporal carries at most "
                f"{self._max_bytes:,}. Read it with Runs.result({state.run_id!r}, session={state.session!r})",
                replace(state, value=None),
                type="ValueTooLarge",
                non_retryable=True,
            )

    @asynccontextmanager
    async def _session_for(self, request: RunRequest, run_id: str) -> AsyncIterator[Session]:
        """Open the request's session, and send heartbeats while the block lasts.

        A `UsageError` in opening it is final. One from the block is retried.
        """
        # Heartbeats hand the session's identity from one try to the next. If the session is deleted in between, a
        # request with `code` would make another, and repeat its writes there.
        identities = list(activity.info().heartbeat_details)
        heartbeats = asyncio.Task(_send_heartbeats(identities))
        is_open = False
        try:
            check_run_id(run_id)
            may_create = request.code is not None and not identities
            async with self._conversations.as_its_owner(request.session, create=may_create) as session:
                if request.code is not None:
                    await _keep_to_one_session(session, identities)
                is_open = True
                yield session
        except UsageError as error:
            if is_open:
                raise ApplicationError(_shortened(str(error)), type="UsageError") from None
            raise _non_retryable(error) from None
        finally:
            heartbeats.cancel()


async def _keep_to_one_session(session: Session, identities: list[str]) -> None:
    """Note the session's identity in `identities` and tell Temporal, or raise if an earlier try noted another."""
    stored = session_state(session)
    # It may come from the cache, and have been deleted since.
    await stored.refresh()
    if not identities:
        identities.append(stored.header.identity)
        activity.heartbeat(*identities)
    elif identities != [stored.header.identity]:
        raise UsageError(f"{stored.storage.location} was deleted after this run began")


def needs_worker(history: History) -> bool:
    """Tell whether a Temporal worker should try the run again.

    It should not if the run waits for a decision, or has ended by its own doing or for good.
    """
    if history.status is RunStatus.SANDBOX_FAILED:
        faults = sum(1 for outcome in history.outcomes if outcome.status is RunStatus.SANDBOX_FAILED)
        return faults < _MAX_SANDBOX_FAULTS
    return history.status.is_interrupted


async def _raise_if_needs_worker(session: Session, result: RunResult) -> None:
    """Fail the activity, so that Temporal retries it, if the run was interrupted or another host has it."""
    if result.status == "running":
        raise ApplicationError(f"Another host has run {result.run_id}", type="Running")
    if result.error and RunStatus.after(result.status, result.error).is_interrupted:
        history = await _history_of(session, result.run_id)
        if not history or needs_worker(history):
            # A divergence quotes arguments, and Temporal's history must hold no data.
            message = result.error.message.partition(": the journal has")[0]
            raise ApplicationError(_shortened(message), type="Interrupted")


async def _history_of(session: Session, run_id: str) -> History | None:
    return await RecordedRuns(session_state(session)).find(run_id)


def _state_of(request: RunRequest, result: RunResult) -> RunState:
    expiries = [call.expires_at for call in result.pending if call.expires_at and call.reason == "approval"]
    return RunState(
        session=request.session,
        run_id=result.run_id,
        status=result.status,
        expires_in=max(1.0, (min(expiries) - datetime.now(UTC)).total_seconds()) if expiries else None,
        value=result.value if request.return_value else None,
    )


def _run_id_of_activity() -> str:
    """Derive a run id that is the same in each try of the current activity."""
    info = activity.info()
    return run_id_of(f"{info.workflow_id}/{info.workflow_run_id}/{info.activity_id}")


def _non_retryable(error: Exception) -> ApplicationError:
    return ApplicationError(_shortened(str(error)), type=type(error).__name__, non_retryable=True)


def _shortened(message: str) -> str:
    return message if len(message) <= _MAX_MESSAGE_CHARACTERS else f"{message[:_MAX_MESSAGE_CHARACTERS]}…"


async def _send_heartbeats(details: list[str]) -> None:
    timeout = activity.info().heartbeat_timeout
    while True:
        await asyncio.sleep(
            timeout.total_seconds() / _HEARTBEATS_PER_TIMEOUT if timeout else _DEFAULT_HEARTBEAT_SECONDS
        )
        activity.heartbeat(*details)
