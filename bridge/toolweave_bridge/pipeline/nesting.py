"""The pipeline as a script inside a run has it: its caller's, with fewer tools and perhaps lower limits."""

import contextvars
from collections.abc import Callable
from dataclasses import replace

from toolweave_bridge.limits import LimitExceeded, Limits
from toolweave_bridge.pipeline.calls import CallState
from toolweave_bridge.pipeline.groups import CallGroup
from toolweave_bridge.pipeline.state import Budget
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import ToolBackend


class _InnerBudget(Budget):
    """Counts a saved script's calls, bytes and fuel, and has its caller's budget count them first."""

    def __init__(self, limits: Limits, outer: Budget) -> None:
        super().__init__(limits)
        self._outer = outer

    def count_call(self, size: int, reusable: int) -> None:
        self._outer.count_call(0, reusable)
        if self.calls >= self.limits.calls + reusable:
            self._outer.uncount_call()
        super().count_call(size, reusable)

    def uncount_call(self) -> None:
        self._outer.uncount_call()
        super().uncount_call()

    def count_execution(self) -> None:
        self._outer.count_execution()
        super().count_execution()

    def count_transfer(self, bytes_in: int = 0, bytes_out: int = 0) -> None:
        self._outer.count_transfer(bytes_in, bytes_out)
        super().count_transfer(bytes_in, bytes_out)

    def count_fuel(self, amount: int) -> None:
        self._outer.count_fuel(amount)
        super().count_fuel(amount)

    def fuel_left(self) -> int:
        return min(self._outer.fuel_left(), super().fuel_left())

    def remaining(self) -> dict[str, int]:
        own = super().remaining()
        return {name: min(amount, own[name]) for name, amount in self._outer.remaining().items()}


def group_for_script(
    call: CallState,
    toolbox: Toolbox,
    limits: Limits,
    *,
    on_limit: Callable[[LimitExceeded], None],
    on_hold: Callable[[], None],
) -> CallGroup:
    """Make the group for the calls of the script that `call` runs. `on_limit` is told only of `limits` themselves."""
    outer, above = call.pipeline, call.group
    is_subagents = isinstance(call.found, ToolBackend) and call.found.delegates
    cost_limits = outer.cost_limits
    if limits.cost < outer.budget.limits.cost:
        cost_limits = {**(cost_limits or {}), f"cost of {call.id}": limits}
    # Every object of the caller's state that is not replaced here is shared with it.
    pipeline = replace(
        outer,
        outer=outer,
        toolbox=toolbox,
        budget=_InnerBudget(limits, outer.budget),
        cost_limits=cost_limits,
        on_limit=lambda exceeded: (on_limit if exceeded.limits is limits else outer.on_limit)(exceeded),
        on_hold=on_hold,
        variables=contextvars.copy_context(),
        exceeded=None,
        tasks=set(),
        told=set(),
        # Notes may quote a call, and neither a subagent nor its caller is meant to read the other's.
        notes={} if is_subagents else outer.notes,
    )
    # The script stands where its caller does: it can pause, and be reused, exactly if that can.
    beneath = CallGroup.beneath(call)
    call.children = group = replace(
        beneath,
        pipeline=pipeline,
        # A subagent runs one script after another.
        count=(call.children or beneath).count,
        read_only=above.read_only if is_subagents else beneath.read_only,
        serves_script=True,
        can_hold=above.can_hold,
        depth=above.depth,
        root_id=above.root_id,
    )
    if call.reservation:
        # Its calls need room too, and would wait for this for ever.
        call.reservation.release()
    return group
