"""A run's branch, as the pipeline uses it."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from functools import partial

from toolweave._sessions.entries import CHARGE_TYPE, LOADED_TYPE, TAINT_TYPE, custom, new_id
from toolweave._sessions.state import Fields, Place, SessionState
from toolweave._storage.interface import ClaimedJournal
from toolweave_bridge.charges import Charge, Totals, add_amounts, amounts_of, first_over
from toolweave_bridge.pipeline.state import Branch

# One call's charges, and the future that is given the charge which would exceed its cap, or None.
_PendingCharges = tuple[Sequence[Charge], "asyncio.Future[Charge | None]"]


class SessionBranch(Branch):
    """The `Branch` of a run in a session. It keeps charges, taint and loaded tools as the session's entries."""

    can_pause = True

    def __init__(self, state: SessionState, began: Place, run_id: str, claim: ClaimedJournal) -> None:
        super().__init__()
        self._state, self._tree = state, state.tree
        self._began, self._run_id, self._claim = began, run_id, claim
        self._waiting: list[_PendingCharges] = []
        self._reserving: asyncio.Task[None] | None = None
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
        reserved: asyncio.Future[Charge | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((charges, reserved))
        if not self._reserving or self._reserving.done():
            self._reserving = asyncio.Task(self._reserve_all())
        return await reserved

    async def refresh_taint(self) -> None:
        await self._state.refresh()
        self._gather_taint()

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

    async def _reserve_all(self) -> None:
        """Answer the calls that wait in `reserve`, with one entry for each batch of them."""
        while self._waiting:
            batch, self._waiting = self._waiting, []
            exceeded: list[Charge | None] = []
            try:
                await self._state.add_fact_if(partial(self._charge_entry, batch, exceeded), self._claim)
            except Exception as error:
                for _, reserved in batch:
                    if not reserved.done():
                        reserved.set_exception(error)
            for (_, reserved), over in zip(batch, exceeded, strict=False):
                if not reserved.done():
                    reserved.set_result(over)

    def _charge_entry(self, batch: Sequence[_PendingCharges], exceeded: list[Charge | None]) -> Fields | None:
        """Give the entry for the charges that fit. `exceeded` gets, for each call, the charge that does not or None."""
        exceeded.clear()
        totals = dict(self._tree.totals)
        admitted = Totals()
        for charges, reserved in batch:
            over = first_over(charges, totals)
            exceeded.append(over)
            if not (over or reserved.cancelled()):
                add_amounts(totals, amounts_of(charges))
                add_amounts(admitted, amounts_of(charges))
        return custom(CHARGE_TYPE, {"runId": self._run_id, "amounts": admitted}) if any(admitted.values()) else None


def taint_entry(names: Collection[str]) -> Fields:
    """Make the entry which says that a branch has received data from these tools."""
    return custom(TAINT_TYPE, {"tools": sorted(names)})
