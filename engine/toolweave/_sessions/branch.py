"""A run's branch, as the pipeline uses it."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from functools import partial

from toolweave._sessions.entries import CHARGE_TYPE, LOADED_TYPE, TAINT_TYPE, custom, new_id
from toolweave._sessions.state import Fields, Place, SessionState
from toolweave._storage.interface import ClaimedJournal
from toolweave_bridge.charges import Charge, Totals, add, amounts_of, first_over
from toolweave_bridge.pipeline.state import Branch

_Reservation = tuple[Sequence[Charge], "asyncio.Future[Charge | None]"]


class SessionBranch(Branch):
    can_pause = True

    def __init__(self, state: SessionState, began: Place, run_id: str, claim: ClaimedJournal) -> None:
        super().__init__()
        self._state, self._tree, self._began, self._run_id = state, state.tree, began, run_id
        self._claim = claim
        self._waiting: list[_Reservation] = []
        self._reserving: asyncio.Task[None] | None = None
        self._noting = asyncio.Lock()
        self._entries_seen = -1
        self._gather_taint()

    @property
    def totals(self) -> Mapping[str, Decimal]:
        return self._tree.totals

    async def reserve(self, charges: Sequence[Charge]) -> Charge | None:
        """Calls that wait at the same time share one entry and one sync."""
        reserved: asyncio.Future[Charge | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((charges, reserved))
        if not self._reserving or self._reserving.done():
            self._reserving = asyncio.create_task(self._reserve_all())
        return await reserved

    async def refresh_taint(self) -> None:
        await self._state.refresh()
        self._gather_taint()

    def _gather_taint(self) -> None:
        tree = self._tree
        if tree.tainted_by and len(tree.entries) != self._entries_seen:
            self._entries_seen = len(tree.entries)
            self.tainted_by.update(*(tree.tainted_by.get(entry, ()) for entry in tree.continuation(*self._began)))

    async def taint(self, names: Collection[str]) -> None:
        async with self._noting:
            if new := sorted(set(names) - self.tainted_by):
                await self._state.commit(self._began, {new_id(): taint_entry(new)}, durable=True, claim=self._claim)
                self.tainted_by.update(new)

    async def load_tools(self, names: Sequence[str]) -> None:
        loaded = self._tree.loaded_at(self._state.leaf)
        if new := [name for name in names if name not in loaded]:
            await self._state.commit(self._began, {new_id(): custom(LOADED_TYPE, {"names": new})}, claim=self._claim)

    async def _reserve_all(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            outcomes: list[Charge | None] = []
            try:
                await self._state.note_if(partial(self._admit, batch, outcomes), self._claim)
            except Exception as error:
                for _, reserved in batch:
                    if not reserved.done():
                        reserved.set_exception(error)
            for (_, reserved), over in zip(batch, outcomes, strict=False):
                if not reserved.done():
                    reserved.set_result(over)

    def _admit(self, batch: Sequence[_Reservation], outcomes: list[Charge | None]) -> Fields | None:
        outcomes.clear()
        totals, admitted = dict(self._tree.totals), Totals()
        for charges, reserved in batch:
            outcomes.append(over := first_over(charges, totals))
            if not (over or reserved.cancelled()):
                add(totals, amounts_of(charges))
                add(admitted, amounts_of(charges))
        return custom(CHARGE_TYPE, {"runId": self._run_id, "amounts": admitted}) if any(admitted.values()) else None


def taint_entry(names: Collection[str]) -> Fields:
    return custom(TAINT_TYPE, {"tools": sorted(names)})
