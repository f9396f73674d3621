"""A run whose journal this process alone may write: claiming it, and writing its first and last lines."""

import asyncio
from functools import lru_cache
from typing import Self

import msgspec

from toolweave._core.commit import (
    check_journal_is_kept,
    commit,
    commit_missing,
    entries_of,
    find_history,
    is_finished,
    missing_run_error,
)
from toolweave._core.modules import may_import
from toolweave._core.spec import RunSpec, ToolList, check_run_id
from toolweave._journal import codec, lines
from toolweave._journal.history import History, RecordedOutcome
from toolweave._journal.writer import JournalWriter, clock_ms
from toolweave._results import RunEnd, RunIsRunning, RunResult, RunStatus
from toolweave._sessions.branch import SessionBranch
from toolweave._sessions.state import Place, SessionState
from toolweave._sessions.store import EMPTY_STORE
from toolweave._storage.blobs import blob_name
from toolweave._storage.claims import claim_within, require_claim
from toolweave._storage.interface import ClaimedJournal
from toolweave._storage.pieces import has_a_line
from toolweave_sandbox.paths import guest_fingerprint

# Whoever only looks whether a run is claimed holds its lock for a moment.
_MOMENT = 0.25
# A longer list of tools or of stored values is kept once for the session, as a blob, and not in each run's journal.
_INLINE_TOOL_LIST_BYTES = 1 << 14
_INLINE_PLACEMENTS_BYTES = 1 << 10


class ClaimedRun:
    """Holds the claim on a run's journal. Use it in `async with`, which ends the claim."""

    def __init__(self, session: SessionState, run_id: str, claim: ClaimedJournal, history: History | None) -> None:
        # `history` is what the journal held when it was claimed, or None if the run had not begun.
        self.session, self.run_id, self.history = session, run_id, history
        self.journal = JournalWriter(claim, history.hash if history else b"")
        self._start = history.start if history else None
        self.start_data = history.start_data if history else None
        # Set if the run is cancelled while it runs, to the message that it is to end with.
        self.cancelled_as: str | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.journal.flush()
        await self.journal.close(is_finished=is_finished(self.session, self.run_id, self.journal.size))

    def branch(self, place: Place | None = None) -> SessionBranch:
        """Give the session's branch on which the run began, or the one at another place."""
        return SessionBranch(self.session, place or self._began_at, self.run_id, self.journal.claim)

    async def begin(self, spec: RunSpec, tool_list: ToolList, reuse: str | None = None) -> bytes:
        """Write the journal's first line, which holds all that a replay needs. Give the inline stored values."""
        session, job, store, place = self.session, spec.job, EMPTY_STORE, self.session.place
        data = self.start_data = lines.StartData(
            code=job.code,
            tool=job.tool,
            inputs=msgspec.Raw(job.inputs),
            principal=None if spec.principal is None else dict(spec.principal),
            allowed_tools=spec.toolbox.allowed_tools,
            identity=spec.requester.identity.members if spec.requester else (),
            plan=spec.plan,
            command=spec.command,
            secret=sorted(spec.toolbox.secret_names),
            has_deps=spec.deps is not None,
        )
        # A direct call may lead to a saved script.
        if job.code is not None or spec.has_nested_scripts:
            await self.add_tool_list(data, tool_list)
            data.timers, data.level, data.mcp_errors = spec.has_timers, lines.LEVEL, spec.mcp_errors
            store = session.tree.store_at(place.entry)
            data.store, data.modules = msgspec.Raw(store.json), spec.modules.blobs
            if len(store.outside_json) > _INLINE_PLACEMENTS_BYTES:
                data.outside_in = await self._keep(store.outside_name, store.outside_json)
            elif store.outside_json:
                data.outside = msgspec.Raw(store.outside_json)
            # Now, since the run may first import one after a pause, when the host grants another.
            if spec.modules.sources and may_import(job.code or ""):
                for name, source in spec.modules.sources.items():
                    await self._keep(name, source)
        self._start = lines.Start(
            version=lines.VERSION,
            run_id=spec.run_id,
            session=session.header.identity,
            entry=place.entry,
            position=place.position,
            time=clock_ms(),
            seed=spec.seed.hex(),
            guest=guest_fingerprint(),
            limits=vars(spec.limits),
            call_id=spec.call_id,
            reuse=reuse,
            dry_run=spec.is_dry_run,
        )
        if spec.rule_sets:
            rules = spec.rule_sets[0]
            self._start.policy, data.policy = rules.hash, msgspec.Raw(rules.json)
            data.policy_file = rules.file_name
        self.journal.write(self._start, msgspec.json.encode(data))
        return store.json

    async def add_tool_list(self, data: lines.StartData | lines.SubagentScript, tool_list: ToolList) -> None:
        """Put the tools that a script can list into a line's data, or into a blob that it names."""
        if len(tool_list.json) > _INLINE_TOOL_LIST_BYTES:
            data.tools_in = await self._keep(_tool_list_name(tool_list.json), tool_list.json)
        else:
            data.tools = msgspec.Raw(tool_list.json)
        data.names_like_mcp = list(tool_list.names_like_mcp)

    async def record_outcome(
        self, result: RunResult, end: RunEnd, *, for_good: bool = False, seconds: float | None = None
    ) -> None:
        """Write the outcome, which is the commit point, and then the session's entries, which may take `seconds`."""
        assert self._start and result.status != "running"
        journal, status = self.journal, RunStatus.after(result.status, result.error, for_good=for_good)
        outcome = lines.Outcome(
            status=result.status,
            final=status.is_final,
            unfinished=status.is_unfinished(result.calls),
            by_script=end.by_script,
            usage=result.usage,
            error=result.error,
        )
        data = lines.OutcomeData(
            text=result.text,
            calls=result.calls,
            output=result.output,
            value=lines.NOTHING if end.json is None else msgspec.Raw(end.json),
            store_changes=end.store_changes,
            stored_outside=end.stored_outside,
            tainted_by=end.tainted_by if end.store_changes else [],
            known=end.known,
        )
        await journal.write_long(outcome, await codec.encode_outcome_data(data))
        journal.check()
        recorded = RecordedOutcome(outcome, status, journal.hash.decode(), journal.size)
        is_kept = journal.claim.is_kept_at_once
        try:
            # A run that changed nothing can simply run again after a power cut.
            if journal.has_intents or end.store_changes or self.history or not is_kept:
                await journal.sync()
                is_kept = True
            await commit(self.session, self._start, recorded, data, seconds)
        except asyncio.CancelledError:
            # An outcome that may never have reached the journal is left to whoever reads that next.
            if is_kept:
                self.session.defer_commit(self._began_at, entries_of(self._start, recorded, data))
            raise

    @property
    def _began_at(self) -> Place:
        assert self._start
        return Place(self._start.entry, self._start.position)

    async def _keep(self, name: str, json: bytes) -> str:
        """Keep a blob for the whole session if it is not there yet, and give its name."""
        if name not in self.session.blobs.kept:
            # A burst of runs queues here.
            async with self.journal.resting():
                await self.session.blobs.keep(name, json)
        return name


async def claim_new_run(session: SessionState, run_id: str) -> ClaimedRun:
    """Claim a run whose id nobody else can know."""
    await session.refresh()
    claim = await session.storage.claim(run_id) or await require_claim(session.storage, run_id, 10 * _MOMENT)
    return ClaimedRun(session, run_id, claim, None)


async def claim_begun_run(session: SessionState, run_id: str, seconds: float = 0.0) -> tuple[ClaimedRun, History]:
    """Claim a run that has begun. Raise `UsageError` if there is none, or if it is still running after `seconds`."""
    check_run_id(run_id)
    await session.refresh()
    # Looked for first, since a claim makes the journal.
    if not await has_a_line(session.storage, run_id) and not await session.storage.is_claimed(run_id):
        raise missing_run_error(session, run_id)
    if not (claim := await wait_for_claim(session, run_id, seconds)):
        raise RunIsRunning(f"Run {run_id} is running")
    claimed = await read_claimed_run(session, run_id, claim)
    if not claimed.history:
        await claimed.journal.close()
        raise missing_run_error(session, run_id)
    return claimed, claimed.history


async def wait_for_claim(session: SessionState, run_id: str, seconds: float) -> ClaimedJournal | None:
    """Claim the journal of a run that may or may not have begun. Give None if someone still has it after `seconds`."""
    await session.refresh()
    check_journal_is_kept(session, run_id)
    return await claim_within(session.storage, run_id, max(seconds, _MOMENT))


async def read_claimed_run(session: SessionState, run_id: str, claim: ClaimedJournal) -> ClaimedRun:
    """Read what a journal that has just been claimed holds. If that fails, the claim ends."""
    try:
        await session.refresh()
        if history := await find_history(session, run_id, claim.size):
            await commit_missing(session, history)
        elif run_id in session.tree.runs:
            raise missing_run_error(session, run_id)
    except BaseException:
        await claim.close()
        raise
    return ClaimedRun(session, run_id, claim, history)


async def recorded_tool_list(session: SessionState, data: lines.StartData | lines.SubagentScript) -> ToolList:
    """Give the list of tools that a script began with."""
    if not data.tools_in:
        return ToolList(bytes(data.tools), data.names_like_mcp)
    return ToolList(bytes(await session.blobs.read(data.tools_in)), data.names_like_mcp)


@lru_cache(maxsize=64)
def _tool_list_name(json: bytes) -> str:
    return blob_name("tools", json)
