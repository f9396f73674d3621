"""Handing one run's writes to the corrected script that follows it, which is called its successor."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from toolweave._core.claimed_run import ClaimedRun, claim_begun_run
from toolweave._core.commit import find_history
from toolweave._core.recorded import end_for_good
from toolweave._core.spec import RunSpec, check_run_id
from toolweave._journal import lines
from toolweave._journal.history import History, Outline
from toolweave._journal.reading import InJournal, InMemory
from toolweave._journal.recovery import tools_heard_from, writes_for_reuse
from toolweave._sessions.entries import REUSE_TYPE, custom
from toolweave._sessions.state import SessionState
from toolweave_bridge.errors import UsageError
from toolweave_bridge.pipeline.interfaces import PastWrite
from toolweave_bridge.pipeline.run_policy import Branch
from toolweave_bridge.policy.policy import tainting_tools
from toolweave_bridge.slicing import Pacer


class ReusedRun(NamedTuple):
    """What a successor takes from the run before it."""

    run_id: str
    seed: bytes
    writes: Sequence[PastWrite]
    # The tools whose data the results of those writes may hold.
    tainted_by: Sequence[str]


async def reuse_run(claimed: ClaimedRun, spec: RunSpec, branch: Branch, run_id: str) -> ReusedRun:
    """Make a run that has begun the successor of an earlier one."""
    async with load_reusable(claimed.session, spec, run_id) as reused:
        return await record_reuse(claimed, spec, branch, reused)


@asynccontextmanager
async def load_reusable(session: SessionState, successor: RunSpec, run_id: str) -> AsyncIterator[ReusedRun]:
    """Give an earlier run's writes, and end it for good, since resuming it too would repeat its successor's writes.

    If that run already has a successor, the latest one's writes are given, which include all of its own. Whichever run
    they come from stays claimed during the block, so that its journal cannot expire before they have been copied.
    """
    latest, visited = run_id, {successor.run_id}
    while latest not in visited:
        visited.add(latest)
        claimed, history = await claim_begun_run(session, latest)
        async with claimed:
            if history.start.dry_run:
                raise UsageError(f"Run {latest} was a dry run, and has no writes to reuse")
            if not successor.is_dry_run:
                await end_for_good(claimed, history, f"Run {successor.run_id} took the place of this run")
            later = session.tree.successors.get(latest, successor.run_id)
            if later == successor.run_id or not await _has_recorded_reuse(session, later):
                if not successor.is_dry_run:
                    entry = custom(REUSE_TYPE, {"runId": latest, "by": successor.run_id})
                    await session.add_fact(entry, claimed.journal.claim)
                seed = bytes.fromhex(history.seed)
                yield ReusedRun(run_id, seed, await writes_for_reuse(history), tools_heard_from(history))
                return
        latest = later
    raise UsageError(f"Run {latest} cannot reuse itself")


async def record_reuse(claimed: ClaimedRun, spec: RunSpec, branch: Branch, reused: ReusedRun) -> ReusedRun:
    """Copy the writes into the successor's journal, so that it outlives the earlier one. Give them as copied."""
    await branch.taint(tainting_tools(spec.rule_sets, reused.tainted_by))
    copies, pacer = [], Pacer()
    for write in reused.writes:
        if pacer.must_wait:
            await pacer.wait()
        copies.append(await _copy_write(claimed, write))
    claimed.journal.write(
        lines.Reuse(run_id=reused.run_id, seed=reused.seed.hex(), count=len(copies), tainted_by=list(reused.tainted_by))
    )
    # Whoever reuses the earlier run next must find this successor, even while it queues and holds no lock.
    await claimed.journal.drain()
    await claimed.journal.send()
    return reused._replace(writes=copies)


def recorded_reuse(history: History) -> ReusedRun | None:
    """Give what a run's journal says that it took from an earlier run."""
    if not history.reused_run:
        return None
    return ReusedRun(history.reused_run, bytes.fromhex(history.seed), history.inherited, history.inherited_taint)


async def _has_recorded_reuse(session: SessionState, run_id: str) -> bool:
    """Say whether a successor got its writes. One that crashed before then made no call, and is passed over."""
    check_run_id(run_id)
    if run_id in session.tree.expired or await session.storage.is_claimed(run_id):
        return True
    history = await find_history(session, run_id, kind=Outline)
    return bool(history and history.reused_run)


async def _copy_write(claimed: ClaimedRun, write: PastWrite) -> PastWrite:
    journal = claimed.journal
    result = await write.result.load() if write.result else None
    line = lines.Inherited(
        call=write.call_id, tool=write.tool, digest=write.digest, beneath=write.beneath, ran=write.ran
    )
    line.is_subagent, line.part_of = write.is_subagent, write.part_of
    if not result or isinstance(write.result, InMemory):
        journal.write(line, result or None)
        journal.flush_if_long()
        return write
    # A long result stays out of memory, and is read from the copy when it is needed.
    encoded = await journal.write_long(line, [result])
    start = journal.size - sum(map(len, encoded.chunks[1:]))
    copy = InJournal(claimed.session.storage, claimed.run_id, start, len(result), encoded.hasher, encoded.hash)
    return write._replace(result=copy)
