"""What a principal has spent and received, across all its sessions. It is one document in their location."""

import asyncio
import math
import os
import random
import time
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from weakref import WeakValueDictionary

import msgspec

from toolweave_bridge.batching import Batcher
from toolweave_bridge.charges import Charge, amounts_of
from toolweave_bridge.errors import StorageError
from toolweave_bridge.learning.memory import SharedDocuments
from toolweave_bridge.principals import Principal
from toolweave_bridge.values.encoding import digest_of

_VERSION = 1
# Times within so small a part of a window are merged into the latest, so a document never grows past a fixed size.
_PARTS_OF_WINDOW = 1000
_LONGEST_PART_SECONDS = 60.0

# The runs of one process take turns at a document, so that they race only with other processes.
_turns: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()


class _Total(msgspec.Struct):
    """The charges against one cap within one window, oldest first, each with its time."""

    window: float | None
    # When a rule with this window was last charged.
    used: float
    charges: list[tuple[float, Decimal]]


class Account(msgspec.Struct):
    """A principal's document. Times are seconds since 1970."""

    version: int = _VERSION
    # New with each write, by which a writer knows its own.
    revision: str = ""
    # Hosts with different policies may give one cap different windows. Each charge goes into all of its totals.
    totals: dict[str, list[_Total]] = {}
    # When the principal last received from each tool that an `after` names.
    received: dict[str, float] = {}

    def spent(self, charge: Charge, now: float) -> Decimal:
        """Give what counts against a charge's cap."""
        return sum((amount for _, amount in _within(charge.window, self._charges_like(charge), now)), Decimal(0))

    def reserve(self, charges: Sequence[Charge], now: float) -> Charge | None:
        """Add all of the charges, or add none and give the one that would exceed its cap."""
        if over := next((one for one in charges if self.spent(one, now) + one.amount > one.cap), None):
            return over
        for charge in charges:
            totals = self.totals.setdefault(charge.key, [])
            if not (own := next((total for total in totals if total.window == charge.window), None)):
                totals.append(own := _Total(charge.window, now, list(self._charges_like(charge))))
            own.used = max(own.used, now)
        for key, amount in amounts_of(charges).items():
            for total in self.totals[key]:
                _add(total, amount, now)
        return None

    def drop_expired(self, now: float) -> None:
        for key, totals in list(self.totals.items()):
            totals[:] = [total for total in totals if not total.window or total.used > now - total.window]
            for total in totals:
                total.charges = _within(total.window, total.charges, now)
            if not totals:
                del self.totals[key]

    def _charges_like(self, charge: Charge) -> list[tuple[float, Decimal]]:
        """Give the charges of the total with this one's window, or else of that with the longest."""
        totals = self.totals.get(charge.key)
        best = max(totals or (), key=lambda one: (one.window == charge.window, one.window or math.inf), default=None)
        return best.charges if best else []


def _within(window: float | None, charges: list[tuple[float, Decimal]], now: float) -> list[tuple[float, Decimal]]:
    return [charge for charge in charges if not window or charge[0] > now - window]


def _add(total: _Total, amount: Decimal, now: float) -> None:
    charges = total.charges
    # A correction comes off the latest charges, so that it never outlasts what it corrects.
    while amount < 0 and charges:
        now, latest = charges.pop()
        amount += latest
    if amount <= 0:
        return
    part = total.window and total.window / _PARTS_OF_WINDOW
    if charges and (not part or now // part <= charges[-1][0] // part):
        charges[-1] = max(now, charges[-1][0]), charges[-1][1] + amount
    else:
        charges.append((now, amount))


class Ledger:
    """A run's access to its principal's account. Each change is atomic across processes, and synced."""

    def __init__(self, storage: SharedDocuments, who: Principal) -> None:
        self._storage, self._name = storage, f"totals-{digest_of(who)[:32]}"
        # As it was last seen.
        self.account = Account()
        self._reserving: Batcher[Sequence[Charge], Charge | None] = Batcher()

    async def refresh(self) -> None:
        self.account = self._decoded(await self._storage.read_shared(self._name))

    async def reserve(self, charges: Sequence[Charge]) -> Charge | None:
        """Add all of the charges, or add none and give the one that would exceed its cap."""
        return await self._reserving.submit(charges, self._reserve_batch)

    async def note_received(self, tools: Collection[str], shortest_window: float | None) -> None:
        """Record that the principal receives from these tools. The time is rounded up, which spares most writes."""
        ahead = min((shortest_window or math.inf) / _PARTS_OF_WINDOW, _LONGEST_PART_SECONDS)
        began = time.time()

        def note(account: Account, now: float) -> None:
            account.received |= {name: now + ahead for name in tools if account.received.get(name, 0) < began}

        if any(self.account.received.get(name, 0) < began for name in tools):
            await self._update(note)

    async def _reserve_batch(self, batch: Callable[[], list[Sequence[Charge]]]) -> list[Charge | None]:
        exceeded: list[Charge | None] = []

        def reserve(account: Account, now: float) -> None:
            exceeded[:] = [account.reserve(charges, now) for charges in batch()]

        await self._update(reserve)
        return exceeded

    async def _update(self, change: Callable[[Account, float], None]) -> None:
        """Change the account, and do it again on top of what another process has written meanwhile."""
        async with _turns.setdefault((asyncio.get_running_loop(), self._name), asyncio.Lock()):
            while True:
                old = await self._storage.read_shared(self._name)
                account, now = self._decoded(old), time.time()
                change(account, now)
                if account == self._decoded(old):
                    break
                account.drop_expired(now)
                account.revision = os.urandom(8).hex()
                if await self._storage.swap_shared(self._name, old, msgspec.json.encode(account)):
                    break
                await asyncio.sleep(random.uniform(0, 0.004))
        self.account = account

    def _decoded(self, document: bytes | None) -> Account:
        where = f"The principal's totals ({self._name}) beside {self._storage.location}"
        try:
            account = Account() if document is None else msgspec.json.decode(document, type=Account)
        except ValueError as error:
            raise StorageError(f"{where} are damaged: {error}. Remove that document to start them from zero") from None
        if account.version > _VERSION:
            raise StorageError(f"{where} have format version {account.version}, not {_VERSION}. Upgrade Toolweave")
        return account
