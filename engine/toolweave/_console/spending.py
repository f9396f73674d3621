"""What the page of spending shows: totals by principal, tool and day, and how near each cap is."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from toolweave._audit.searching import Charged, Spent
from toolweave._audit.summaries import Cap
from toolweave._storage.interface import Storage
from toolweave_bridge.charges import NO_CAP, Charge
from toolweave_bridge.policy.ledger import Ledger
from toolweave_bridge.policy.policy import RuleSet
from toolweave_bridge.values.encoding import decode

ROWS = 50
_CHARTED_DAYS = 366
_EPOCH = date(1970, 1, 1)


class Measure(NamedTuple):
    """Something that is added up: cost, calls, or the use of a cap."""

    id: str
    title: str
    is_money: bool = False


class Row(NamedTuple):
    """One principal, tool or day, with its total of each measure."""

    name: Any
    amounts: list[float]


class CapUse(NamedTuple):
    """How much of a cap one principal has used now, or has used at most in one run or session."""

    cap: Cap
    principal: Any
    used: float


@dataclass(slots=True, kw_only=True)
class Spending:
    """The totals of a period. Each table has the rows that matter most first."""

    measures: list[Measure]
    totals: list[float]
    by_principal: list[Row]
    by_tool: list[Row]
    by_day: list[Row]
    # For the chart, with the days on which nothing was spent.
    days: list[Row]
    caps: list[CapUse]


def add_up(spent: Sequence[Spent], charged: Sequence[Charged], rules: RuleSet | None, period: range) -> Spending:
    """Add up a period of days. A cap is named and sized as the present policy has it, or else as it last was."""
    caps, unused = {one.cap.key: one.cap for one in charged}, list[CapUse]()
    for rule in rules.rules if rules else ():
        for cap in Cap.all_of(rule):
            if cap.key in caps:
                caps[cap.key] = cap
            else:
                unused.append(CapUse(cap, None, 0.0))
    measures = [Measure("cost", "Cost", is_money=True), Measure("calls", "Calls")]
    measures += [Measure(f"cap {key}", f"{cap.rule}: {cap.counts}", cap.is_money) for key, cap in caps.items()]
    columns = {key: number for number, key in enumerate(caps, 2)}

    def table(name_of: Callable[[Spent | Charged], Any]) -> dict[Any, list[float]]:
        totals: dict[Any, list[float]] = defaultdict(lambda: [0.0] * len(measures))
        for one in spent:
            totals[name_of(one)][0] += one.cost
            totals[name_of(one)][1] += one.calls
        for charge in charged:
            totals[name_of(charge)][columns[charge.cap.key]] += charge.amount
        return totals

    by_day, by_principal = table(lambda one: one.day), _largest_first(table(lambda one: one.who).items())
    return Spending(
        measures=measures,
        totals=table(lambda one: None)[None],
        by_principal=[Row(decode(row.name), row.amounts) for row in by_principal],
        by_tool=_largest_first(table(lambda one: one.tool).items()),
        by_day=[Row(_EPOCH + timedelta(day), by_day[day]) for day in sorted(by_day, reverse=True)],
        days=[Row(_EPOCH + timedelta(day), by_day[day]) for day in period[-_CHARTED_DAYS:]],
        caps=[*_fullest(charged, caps), *unused],
    )


async def with_present_totals(uses: Sequence[CapUse], storage: Storage) -> list[CapUse]:
    """Put in what counts now against each cap of a principal. Its own totals have that, even once journals are gone."""
    present, now = [], time.time()
    for use in uses:
        if use.cap.per == "principal" and use.principal is not None:
            await (ledger := Ledger(storage, use.principal)).refresh()
            charge = Charge(use.cap.key, Decimal(0), NO_CAP, "principal", window=use.cap.window)
            use = use._replace(used=float(ledger.account.spent(charge, now)))
        present.append(use)
    return sorted(present, key=_share_used, reverse=True)


def _largest_first(totals: Iterable[tuple[Any, list[float]]]) -> list[Row]:
    return sorted((Row(*total) for total in totals), key=lambda row: row.amounts, reverse=True)


def _fullest(charged: Sequence[Charged], caps: dict[str, Cap]) -> list[CapUse]:
    """Give, for each cap, the principals that used the most of it within what it bounds."""
    totals: dict[tuple[str, str, object], float] = defaultdict(float)
    today = time.time() // 86400
    for one in charged:
        cap = caps[one.cap.key]
        has_left_window = cap.window and one.day < today - cap.window / 86400 - 1
        bounded = {"run": one.run, "session": one.session, "principal": None}[cap.per]
        totals[cap.key, one.who, bounded] += 0 if has_left_window else one.amount
    fullest: dict[str, dict[str, float]] = defaultdict(dict)
    for (key, who, _), used in sorted(totals.items(), key=lambda total: -total[1]):
        if len(fullest[key]) < ROWS:
            fullest[key].setdefault(who, used)
    return [CapUse(caps[key], decode(who), used) for key, uses in fullest.items() for who, used in uses.items()]


def _share_used(use: CapUse) -> float:
    return use.used / use.cap.limit if use.cap.limit else 1.0
