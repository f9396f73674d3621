"""A worker that runs scripts for Temporal."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker

from toolweave._arguments import check_positive
from toolweave._conversations import Conversations
from toolweave._engine import Engine, engine_state
from toolweave._storage.locations import StrPath, lease_at
from toolweave._temporal.activities import Activities
from toolweave._temporal.firing import FiringActivity
from toolweave._temporal.orphans import OrphanFinder
from toolweave._temporal.payload_limit import limit_of
from toolweave._temporal.payloads import TASK_QUEUE
from toolweave._temporal.schedules import firing_queue_of
from toolweave._temporal.workflow import FiringWorkflow, RunWorkflow
from toolweave_bridge.errors import UsageError

# Temporal first offers a workflow's next step to the worker that had the last, which may be gone.
_STICKY_WAIT = timedelta(seconds=2)


@asynccontextmanager
async def working(
    engine: Engine,
    client: Client,
    *,
    sessions: StrPath,
    task_queue: str = TASK_QUEUE,
    max_runs: int = 64,
    drain: float = 25.0,
) -> AsyncIterator[None]:
    """Work with an open engine while the block lasts. Runs then get `drain` seconds, and the rest go elsewhere."""
    if not (isinstance(engine, Engine) and isinstance(client, Client) and sessions):
        raise UsageError("A worker takes an open Engine, a Temporal Client, and where the `sessions` are")
    check_positive(max_runs=max_runs, drain=drain)
    engine_state(engine).require_open()
    conversations = Conversations(engine, sessions)
    await conversations.check()
    activities = Activities(engine, conversations, client.data_converter, await limit_of(client))
    worker = Worker(
        client,
        task_queue=task_queue,
        workflows=[RunWorkflow],
        activities=[activities.run, activities.cancel],
        max_concurrent_activities=int(max_runs),
        sticky_queue_schedule_to_start_timeout=_STICKY_WAIT,
        graceful_shutdown_timeout=timedelta(seconds=drain),
    )
    firing_worker = Worker(
        client,
        task_queue=firing_queue_of(task_queue),
        workflows=[FiringWorkflow],
        activities=[FiringActivity(client, conversations, sessions).fire],
        # Its history is a few events long, and with no cache it never waits for a worker that is gone.
        max_cached_workflows=0,
    )
    sweeping = asyncio.Task(conversations.keep_expiring_journals())
    waking = asyncio.Task(OrphanFinder(client, sessions, task_queue).keep_waking(lease_at(sessions)))
    try:
        async with firing_worker, worker:
            yield
    finally:
        sweeping.cancel()
        waking.cancel()
