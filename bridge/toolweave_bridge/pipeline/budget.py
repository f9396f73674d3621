"""What a run's calls have used, at any depth."""

from toolweave_bridge.limits import LimitPassed, Limits


class Budget:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.calls = self.bytes_in = self.bytes_out = 0
        self.executed = 0

    def charge_call(self, reusable: int) -> None:
        """Calls that turn out invalid or denied count too, since each leaves a record.

        Up to `reusable` of those made so far may yet turn out free, so execution is checked again.
        """
        if self.calls >= self.limits.calls + reusable:
            raise LimitPassed(self.limits, "calls")
        self.calls += 1

    def charge_execution(self) -> None:
        if self.executed >= self.limits.calls:
            raise LimitPassed(self.limits, "calls")
        self.executed += 1

    def charge_transfer(self, *, bytes_in: int = 0, bytes_out: int = 0) -> None:
        self.bytes_in += bytes_in
        self.bytes_out += bytes_out
        if self.bytes_in + self.bytes_out > self.limits.transfer:
            raise LimitPassed(self.limits, "transfer")

    def remaining(self) -> dict[str, int]:
        return {
            "calls": max(0, self.limits.calls - self.calls),
            "transfer": self.limits.transfer - self.bytes_in - self.bytes_out,
        }
