"""A run's branch, as the pipeline uses it."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from toolweave._sessions.entries import CHARGE_TYPE, LOADED_TYPE, RUN_TYPE, TAINT_TYPE, custom, new_id
from toolweave._sessions.state import Fields, Place, SessionState
from toolweave._sessions.tree import RunEntryData
from toolweave._storage.interface import ClaimedJournal
from toolweave_bridge.batching import Batcher
from toolweave_bridge.charges import Charge, Totals, add_amounts, amounts_of, first_over
from toolweave_bridge.pipeline.run_policy import Branch

if TYPE_CHECKING:
    from toolweave._sessions.lineage import KnownAt


class SessionBranch(Branch):
    """The `Branch` of a run in a session. It keeps charges, taint and loaded tools as the session's entries."""

    can_pause = True

    def __init__(self, state: SessionState, began: Place, run_id: str, claim: ClaimedJournal) -> None:
        super().__init__()
        self._state, self._tree = state, state.tree
        self._began, self._run_id, self._claim = began, run_id, claim
        self._reserving: Batcher[Sequence[Charge], Charge | None] | None = None
        # The end of the branch as last seen, and what is known there.
        self._tip = began
        self._known: KnownAt | None = None
        self._tainting = asyncio.Lock()
        self._entries_seen = -1
        self._gather_taint()

    @property
    def totals(self) -> Mapping[str, Decimal]:
        return self._tree.totals

    async def reserve(self, charges: Sequence[Charge]) -> Charge | None:
        """Add all of the charges, or add none and give the one that would exceed its cap.

        Calls that wait at the same time share one entry and one sync.
        """
        self._reserving = self._reserving or Batcher()
        return await self._reserving.submit(charges, self._reserve_batch)

    async def refresh(self) -> None:
        await self._state.refresh()
        self._gather_taint()

    def knowledge(self) -> "KnownAt":
        if not self._known or self._tip.position != len(self._tree.entries):
            # A power cut may have taken the entry.
            if self._tip.entry is not None and self._tip.entry not in self._tree.by_id:
                self._tip = Place(None, len(self._tree.entries))
            self._tip = Place(self._tree.continuation(*self._tip)[-1], len(self._tree.entries))
            self._known = self._state.known_at(self._tip.entry)
        return self._known

    def earlier_runs(self) -> list[RunEntryData]:
        """List the outcomes of runs on the branch, as last seen, newest first."""
        self.knowledge()
        entries = (entry for entry in self._tree.ancestry(self._tip.entry) if entry.is_custom(RUN_TYPE))
        return [outcome for entry in entries if (outcome := self._tree.outcomes.get(entry.id))]

    def _gather_taint(self) -> None:
        """Add the taint of the entry where the run began, and of all that has been added beneath it since."""
        tree = self._tree
        if tree.tainted_by and len(tree.entries) != self._entries_seen:
            self._entries_seen = len(tree.entries)
            for entry_id in tree.continuation(*self._began):
                self.tainted_by.update(tree.tainted_by.get(entry_id, ()))

    async def taint(self, names: Collection[str]) -> None:
        async with self._tainting:
            if new := sorted(set(names) - self.tainted_by):
                await self._state.commit(self._began, {new_id(): taint_entry(new)}, durable=True, claim=self._claim)
                self.tainted_by.update(new)

    async def load_tools(self, names: Sequence[str]) -> None:
        loaded = self._tree.loaded_at(self._state.leaf)
        if new := [name for name in names if name not in loaded]:
            await self._state.commit(self._began, {new_id(): custom(LOADED_TYPE, {"names": new})}, claim=self._claim)

    async def _reserve_batch(self, batch: Callable[[], list[Sequence[Charge]]]) -> list[Charge | None]:
        """Add one entry for the charges that fit. Give, for each call, the charge that does not or None."""
        exceeded: list[Charge | None] = []

        def build() -> Fields | None:
            exceeded.clear()
            totals, admitted = dict(self._tree.totals), Totals()
            for charges in batch():
                exceeded.append(over := first_over(charges, totals))
                if not over:
                    add_amounts(totals, amounts_of(charges))
                    add_amounts(admitted, amounts_of(charges))
            return custom(CHARGE_TYPE, {"runId": self._run_id, "amounts": admitted}) if any(admitted.values()) else None

        await self._state.add_fact_if(build, self._claim)
        return exceeded


async def carry_taint(state: SessionState, names: Collection[str], *, durable: bool = False) -> None:
    """Taint the branch at the leaf with those of the tools' names that it does not have yet."""
    if new := set(names).difference(state.tree.tainted_by.get(state.leaf, ())):
        await state.add(lambda _: taint_entry(new), durable=durable)


def taint_entry(names: Collection[str]) -> Fields:
    """Make the entry which says that a branch has received data from these tools."""
    return custom(TAINT_TYPE, {"tools": sorted(names)})
