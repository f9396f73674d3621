"""What a run's calls have used, at any depth."""

from toolweave_bridge.limits import LimitPassed, Limits


class Budget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.calls = self.bytes_in = self.bytes_out = 0

    def charge_call(self) -> None:
        """Calls that turn out invalid or denied count too, since each leaves a record."""
        if self.calls >= self.limits.calls:
            raise LimitPassed(self.limits, "calls")
        self.calls += 1

    def charge_transfer(self, *, bytes_in: int = 0, bytes_out: int = 0) -> None:
        self.bytes_in += bytes_in
        self.bytes_out += bytes_out
        if self.bytes_in + self.bytes_out > self.limits.transfer:
            raise LimitPassed(self.limits, "transfer")

    def remaining(self) -> dict[str, int]:
        return {
            "calls": self.limits.calls - self.calls,
            "transfer": self.limits.transfer - self.bytes_in - self.bytes_out,
        }
