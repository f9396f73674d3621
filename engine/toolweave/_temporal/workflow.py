"""The workflows. Open histories replay against them, so a change to their commands needs `workflow.patched`."""

import asyncio
import re
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, is_cancelled_exception

from toolweave._temporal.payloads import (
    CANCEL_ACTIVITY,
    FIRE_ACTIVITY,
    RUN_ACTIVITY,
    RunRequest,
    RunState,
    ScheduleRequest,
)

WORKFLOW, WAKE = "toolweave.run", "wake"
FIRING_WORKFLOW = "toolweave.firing"
_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=30))
# The run's own limits bound it, and heartbeats show a worker that has gone.
_NO_TIMEOUT = timedelta(days=365)
# An operator may finish a paused run with no word to Temporal.
_LOOK_AGAIN_SECONDS = 3600.0
# A firing only stores a script. If its worker dies meanwhile, another takes over after this long.
_FIRING_TIMEOUT = timedelta(minutes=1)


def workflow_id(session: str, run_id: str) -> str:
    return f"toolweave/{session}/{run_id}"


def session_and_run_of(workflow_id: str) -> tuple[str, str] | None:
    """Take a workflow's id apart, or give None if it is not one of ours."""
    found = re.fullmatch(r"toolweave/([\w.-]+)/([\w.-]+)", workflow_id)
    return (found[1], found[2]) if found else None


# The sandbox would import all of Toolweave anew for each run.
@workflow.defn(name=WORKFLOW, sandboxed=False)
class RunWorkflow:
    """Repeats the run's activity until the run ends. While it is paused, waits for a signal or an expiry."""

    def __init__(self) -> None:
        self._is_woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        """Note that the run may have changed: it has a decision, is gone, or was submitted anew."""
        self._is_woken = True

    @workflow.run
    async def run(self, request: RunRequest, lease: float) -> RunState:
        try:
            while True:
                state = await self._advance(request, lease)
                if state.status != "paused":
                    return state
                seconds = _LOOK_AGAIN_SECONDS if state.expires_in is None else state.expires_in
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._is_woken, timeout=min(seconds, _LOOK_AGAIN_SECONDS))
                if workflow.info().is_continue_as_new_suggested():
                    workflow.continue_as_new(args=[request, lease])
        except (Exception, asyncio.CancelledError) as error:
            if is_cancelled_exception(error):
                await asyncio.shield(_execute(CANCEL_ACTIVITY, request, lease))
            raise

    async def _advance(self, request: RunRequest, lease: float) -> RunState:
        """Take the run as far as it can go.

        If it ends and a signal came meanwhile, look again: its id may now be that of a run in a new session.
        """
        while True:
            self._is_woken = False
            try:
                state = await _execute(RUN_ACTIVITY, request, lease)
            except ActivityError as error:
                if is_cancelled_exception(error) or not self._must_look_again():
                    raise
            else:
                if state.status == "paused" or not self._must_look_again():
                    return state

    def _must_look_again(self) -> bool:
        return self._is_woken and workflow.patched("look-again-at-the-end")


@workflow.defn(name=FIRING_WORKFLOW, sandboxed=False)
class FiringWorkflow:
    """Submits the run for one of a schedule's times, and gives its id. The run then has a workflow like any other."""

    @workflow.run
    async def run(self, request: ScheduleRequest) -> str:
        run_id: str = await workflow.execute_activity(
            FIRE_ACTIVITY,
            args=[request, workflow.info().workflow_start_time.timestamp()],
            result_type=str,
            start_to_close_timeout=_FIRING_TIMEOUT,
            retry_policy=_RETRIES,
        )
        return run_id


async def _execute(activity: str, request: RunRequest, lease: float) -> RunState:
    state: RunState = await workflow.execute_activity(
        activity,
        request,
        result_type=RunState,
        start_to_close_timeout=_NO_TIMEOUT,
        heartbeat_timeout=timedelta(seconds=lease),
        retry_policy=_RETRIES,
    )
    return state
