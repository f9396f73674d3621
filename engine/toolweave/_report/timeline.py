"""Placing a run's calls on a timeline."""

from collections.abc import Sequence
from typing import NamedTuple

from toolweave._journal.history import History
from toolweave_bridge.records import CallRecord

# A longer time with no call, as for an approval, is drawn this short.
_MAX_GAP_SHARE = 0.25
_MIN_GAP_MS = 50


class Bar(NamedTuple):
    """One call on a run's timeline."""

    call: CallRecord
    depth: int
    # In percent of the timeline.
    left: float
    width: float


def bars_of(history: History, calls: Sequence[CallRecord]) -> list[Bar]:
    """Place each call of a run on its timeline."""
    ends = {c.id: history.calls[c.id].time if c.id in history.calls else history.start.time for c in calls}
    longest_gap = max(_MIN_GAP_MS, _MAX_GAP_SHARE * max((call.duration_ms for call in calls), default=0))
    starts = {}
    # The latest end so far.
    reached = float(history.start.time)
    # The time that is not drawn: all before the run, and the excess of each long gap.
    skipped = float(history.start.time)
    for call in sorted(calls, key=lambda call: ends[call.id] - call.duration_ms):
        start = max(ends[call.id] - call.duration_ms, history.start.time)
        skipped += max(0, start - reached - longest_gap)
        starts[call.id] = start - skipped
        reached = max(reached, start + call.duration_ms)
    scale = 100 / max(reached - skipped, 1)
    return [
        Bar(call, depth, round(starts[call.id] * scale, 2), round(call.duration_ms * scale, 2))
        for call, depth in _as_tree(calls)
    ]


def _as_tree(calls: Sequence[CallRecord]) -> list[tuple[CallRecord, int]]:
    """Order the calls so that each follows its parent, and give each one's depth."""
    paths: dict[str | None, tuple[int, ...]] = {}
    for number, call in enumerate(calls):
        paths[call.id] = (*paths.get(call.parent_id, ()), number)
    return [(call, len(paths[call.id]) - 1) for call in sorted(calls, key=lambda call: paths[call.id])]
