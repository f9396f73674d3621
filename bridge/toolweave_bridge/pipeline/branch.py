"""What the pipeline keeps in a run's session."""

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal

from toolweave_bridge.policy.charges import Charge, Totals, add, amounts_of, first_over


class Branch:
    """This one is for a run with no session, and lasts as long."""

    can_pause = False

    def __init__(self) -> None:
        # The tools whose data it has received.
        self.sources: set[str] = set()
        self._totals: Totals = {}

    @property
    def totals(self) -> Mapping[str, Decimal]:
        """Of the whole session, as last seen."""
        return self._totals

    async def reserve(self, charges: Sequence[Charge]) -> Charge | None:
        """Add all of the charges, or none and give the one that would pass its cap."""
        if not (over := first_over(charges, self._totals)):
            add(self._totals, amounts_of(charges))
        return over

    async def catch_up(self) -> None:
        """Take in the sources that other runs have brought to this branch."""

    async def note_sources(self, names: Collection[str]) -> None:
        self.sources.update(names)

    async def load_tools(self, names: Sequence[str]) -> None:
        """Have the branch declare these tools from now on."""
