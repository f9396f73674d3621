"""What a host reports, and the goals that it is held to."""

from dataclasses import dataclass

MOST_DELAY_MS = 100


@dataclass(frozen=True)
class Goals:
    """The most harm that a hazard may do."""

    growth_mb: int
    stall_ms: int
    overshoot_ms: int


@dataclass(frozen=True)
class Harm:
    """What one hazard did to its host."""

    endings: list[str]
    call_statuses: list[str]
    seconds: float
    growth_mb: float
    overshoot_ms: float
    stall_ms: float
    collection_ms: float

    def missed_goals(self, goals: Goals) -> list[str]:
        misses = []
        if self.growth_mb > goals.growth_mb:
            misses.append(f"the host grew by {self.growth_mb:.0f} MB, over {goals.growth_mb}")
        if self.stall_ms > goals.stall_ms:
            misses.append(f"the event loop stalled for {self.stall_ms:.0f} ms, over {goals.stall_ms}")
        if self.overshoot_ms > goals.overshoot_ms:
            misses.append(f"a deadline was overshot by {self.overshoot_ms:.0f} ms, over {goals.overshoot_ms}")
        return misses


@dataclass(frozen=True)
class Responsiveness:
    """How long a short script takes, and the event loop's longest stall meanwhile."""

    median_ms: float
    slowest_ms: float
    stall_ms: float

    def missed_goals(self, alone: "Responsiveness") -> list[str]:
        delays = {"another script": self.slowest_ms - alone.median_ms, "the event loop": self.stall_ms}
        return [
            f"{victim} was delayed by {ms:.0f} ms, over {MOST_DELAY_MS}"
            for victim, ms in delays.items()
            if ms > MOST_DELAY_MS
        ]
