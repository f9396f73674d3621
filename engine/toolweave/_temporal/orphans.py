"""Ending the workflows of deleted sessions. Whoever deletes a session has no client of Temporal, so workers look."""

import asyncio
import logging
import random
import time
from contextlib import suppress

from temporalio.client import Client
from temporalio.service import RPCError

from toolweave._storage.locations import StrPath, existing_journals
from toolweave._temporal.submissions import journal_name_of
from toolweave._temporal.workflow import WAKE, WORKFLOW, session_and_run_of
from toolweave_bridge.errors import ToolweaveError

# However many workflows are open, a worker spends about one part in this many of its time on them.
_REST_PER_SEARCH = 50
_BATCH = 1000


class OrphanFinder:
    """Wakes each workflow of a task queue whose run is gone. Its activity then finds no run, and it fails for good.

    Waking harms no workflow, so it is safe to race with a submission, and with other workers.
    """

    def __init__(self, client: Client, sessions: StrPath, task_queue: str) -> None:
        self._client, self._sessions = client, sessions
        quoted = task_queue.replace("\\", "\\\\").replace("'", "\\'")
        self._query = f"WorkflowType = '{WORKFLOW}' AND TaskQueue = '{quoted}' AND ExecutionStatus = 'Running'"
        # By Temporal's own run ids. One that waits for a free worker must not fill its history with signals.
        self._woken: set[str] = set()

    async def keep_waking(self, seconds: float) -> None:
        """Search about every `seconds`, until cancelled."""
        last_fault = None
        while True:
            began = time.monotonic()
            try:
                await self._search()
                rest, last_fault = max(seconds, _REST_PER_SEARCH * (time.monotonic() - began)), None
            except (RPCError, ToolweaveError) as error:
                if str(error) != last_fault:
                    logging.getLogger("toolweave").warning("Cannot look for deleted sessions' workflows: %s", error)
                rest, last_fault = seconds, str(error)
            await asyncio.sleep(rest * random.uniform(0.75, 1))

    async def _search(self) -> None:
        running = [(found.id, found.run_id) async for found in self._client.list_workflows(self._query)]
        self._woken.intersection_update(execution for _, execution in running)
        for start in range(0, len(running), _BATCH):
            await self._wake_orphans(running[start : start + _BATCH])

    async def _wake_orphans(self, workflows: list[tuple[str, str]]) -> None:
        # A run has its submission until it has a journal, so the submission is looked for first.
        wanted = {}
        for workflow_id, execution in workflows:
            if execution not in self._woken and (found := session_and_run_of(workflow_id)):
                session, run_id = found
                wanted[workflow_id, execution] = (session, journal_name_of(run_id)), (session, run_id)
        existing = await existing_journals(self._sessions, [one for pair in wanted.values() for one in pair])
        for (workflow_id, execution), pair in wanted.items():
            if existing.isdisjoint(pair):
                # It may have ended since it was listed. If it has not, the next search tries again.
                with suppress(RPCError):
                    await self._client.get_workflow_handle(workflow_id, run_id=execution).signal(WAKE)
                    self._woken.add(execution)
