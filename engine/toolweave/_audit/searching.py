"""The queries on the index. Each takes a connection, and so is called through `Index.run`."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple

import msgspec

from toolweave._audit.filters import Filter, folded, is_visible, members_of
from toolweave._audit.index import facet, first_id_at, tool_facet
from toolweave._audit.summaries import CallSummary, Cap, RunSummary
from toolweave_bridge.values.encoding import decode

# `record` is each call, and each run that made none. A `stalled` run needs someone to go on with it.
Kind = Literal["run", "record", "waiting", "plan", "stalled"]

# Spending is added up by days of this length since 1970.
DAY_MS = 86_400_000

_LAST_ID = (1 << 63) - 1
_SHOWN_MATCHES = 3
# A shorter text is looked up by the trigrams that it begins. If those are many, it is common, and soon met by reading.
_TRIGRAM, _MANY = 3, 100

_read_run = msgspec.json.Decoder(RunSummary).decode
_read_call = msgspec.json.Decoder(CallSummary).decode


class Item(NamedTuple):
    """A call with its run, or a run alone. `id` orders items, and `version` is that of the run's journal."""

    id: int
    run: RunSummary
    call: CallSummary | None
    version: str


class FoundRun(NamedTuple):
    """A run, with the first of its calls that match a search and the count of them all."""

    id: int
    run: RunSummary
    matches: list[CallSummary]
    match_count: int


class Spent(NamedTuple):
    """What one principal used with one tool on one day. `who` is its identity as JSON, and days count from 1970."""

    who: str
    tool: str
    day: int
    calls: int
    cost: float


class Charged(NamedTuple):
    """What one run added to a cap with one tool on one day."""

    who: str
    tool: str
    day: int
    session: str
    run: int
    cap: Cap
    amount: float


def items(connection: sqlite3.Connection, kind: Kind, wanted: Filter, after: int, limit: int) -> list[Item]:
    """List the items that follow the id `after`, oldest first."""
    with _matching(connection, kind, wanted, "i.id", first=after + 1) as rows:
        return _items_by_id(connection, [row[0] for row in islice(rows, limit)])


def count(connection: sqlite3.Connection, kind: Kind, wanted: Filter, most: int) -> int:
    """Count the items, up to `most`."""
    if kind == "waiting" and wanted == Filter():
        # Each open inbox asks this every few seconds.
        return min(most, int(connection.execute("SELECT count(*) FROM items WHERE request IS NOT NULL").fetchone()[0]))
    with _matching(connection, kind, wanted, "1") as rows:
        return sum(1 for _ in islice(rows, most))


def runs(connection: sqlite3.Connection, wanted: Filter, before: int | None, limit: int) -> list[FoundRun]:
    """List the runs that precede the id `before`, newest first."""
    kind: Kind = "record" if wanted.is_about_calls else "run"
    last = _LAST_ID if before is None else before - 1
    with _matching(connection, kind, wanted, "i.run, i.id", last=last, is_newest_first=True) as rows:
        found = [(run, [row[1] for row in group]) for run, group in islice(groupby(rows, lambda row: row[0]), limit)]
        shown = [_items_by_id(connection, ids[::-1][:_SHOWN_MATCHES]) for _, ids in found]
    return [
        FoundRun(run, matches[0].run, [one.call for one in matches if one.call], len(ids))
        for (run, ids), matches in zip(found, shown, strict=True)
        if matches
    ]


def plans(connection: sqlite3.Connection, wanted: Filter, limit: int) -> list[RunSummary]:
    """List the dry runs whose plan has not been applied, newest first."""
    is_there = "SELECT 1 FROM journals WHERE session = ? AND run = ? AND standing IS NOT NULL"
    with _matching(connection, "plan", wanted, "r.summary", is_newest_first=True) as rows:
        found = (_read_run(row[0]) for row in rows)
        left = (run for run in found if not connection.execute(is_there, (run.key.session, run.applied_by)).fetchall())
        return list(islice(left, limit))


def requests(connection: sqlite3.Connection) -> set[str]:
    """Give the id of each request that waits for a decision."""
    return {row[0] for row in connection.execute("SELECT request FROM items WHERE request IS NOT NULL")}


def spending(connection: sqlite3.Connection, wanted: Filter) -> tuple[list[Spent], list[Charged]]:
    """Add up what was spent, and what was charged to caps. The charges are oldest first."""
    shared = f"r.who, i.tool, i.time / {DAY_MS}"
    columns, ending = (
        f"{shared}, sum(i.has_executed), sum(i.cost)",
        "AND (i.has_executed OR i.cost) GROUP BY 1, 2, 3, 4",
    )
    with _matching(connection, "record", wanted, columns, ending=ending) as rows:
        spent = [Spent(*row) for row in rows]
    read_cap = cache(msgspec.json.Decoder(Cap).decode)
    columns, join = f"{shared}, r.session, r.id, c.cap, sum(c.amount)", "CROSS JOIN charges c ON c.item = i.id"
    with _matching(connection, "record", wanted, columns, join=join, ending="GROUP BY 6, 3, 4, 7 ORDER BY 6") as rows:
        return spent, [Charged._make((*place, read_cap(cap), amount)) for *place, cap, amount in rows]


def _items_by_id(connection: sqlite3.Connection, ids: Sequence[int]) -> list[Item]:
    """Fetch items. One that has been replaced since its id was found is left out."""
    statement = f"""
        SELECT i.id, r.summary, i.summary, r.version FROM items i JOIN runs r ON r.id = i.run
        WHERE i.id IN ({",".join("?" * len(ids))}) ORDER BY i.id
    """
    read_run, rows = cache(_read_run), connection.execute(statement, ids).fetchall()
    return [Item(item_id, read_run(run), call and _read_call(call), version) for item_id, run, call, version in rows]


@contextmanager
def _matching(
    connection: sqlite3.Connection,
    kind: Kind,
    wanted: Filter,
    columns: str,
    *,
    first: int = 0,
    last: int = _LAST_ID,
    is_newest_first: bool = False,
    join: str = "",
    ending: str = "",
) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Give these columns of the matching items `i` and their runs `r`, in the order of their ids or of `ending`."""
    conditions, values = ["search MATCH ?", "search.rowid BETWEEN ? AND ?"], list[object]()
    if wanted.since is not None:
        # A run may have paused for days before its last call.
        longest = connection.execute("SELECT max(span) FROM runs").fetchone()[0] if kind in ("record", "waiting") else 0
        first = max(first, first_id_at(wanted.since - (longest or 0)))
    if wanted.until is not None:
        last = min(last, first_id_at(wanted.until + 1))
    for condition, value in (
        ("i.time >= ?", wanted.since),
        ("i.time < ?", wanted.until),
        ("i.tool GLOB ?", wanted.tool if _is_pattern(wanted.tool) else None),
        ("instr(i.text, ?)", wanted.text if 0 < len(wanted.text) < _TRIGRAM else None),
    ):
        if value is not None:
            conditions.append(condition)
            values.append(value)
    statement = f"""
        SELECT r.principal, {columns}
        FROM search CROSS JOIN items i ON i.id = search.rowid {join} CROSS JOIN runs r ON r.id = i.run
        WHERE {" AND ".join(conditions)} {ending or f"ORDER BY search.rowid {'DESC' if is_newest_first else ''}"}
    """
    # Facets ignore case, so they only narrow down what a reviewer may see.
    may_see = cache(lambda principal: is_visible(decode(principal), wanted.visible))
    with closing(connection.execute(statement, [_lookup(connection, kind, wanted), first, last, *values])) as cursor:
        yield (row[1:] for row in cursor if wanted.visible is None or may_see(row[0]))


def _lookup(connection: sqlite3.Connection, kind: Kind, wanted: Filter) -> str:
    """Write a filter in the language of the full-text table."""
    facets = [facet(kind), *(facet("member", *member) for member in wanted.members)]
    named = {"status": wanted.status, "session": wanted.session, "id": folded(wanted.run)}
    terms = [_all_of([*facets, *(facet(name, value) for name, value in named.items() if value)])]
    if wanted.tool:
        tools = [wanted.tool]
        if _is_pattern(wanted.tool):
            tools = [name for (name,) in connection.execute("SELECT name FROM tools WHERE name GLOB ?", tools)]
        terms.append(_any_of(_all_of([tool_facet(name)]) for name in tools))
    if wanted.visible:
        terms.append(_any_of(_all_of(facet("member", *member) for member in members_of(one)) for one in wanted.visible))
    if len(wanted.text) >= _TRIGRAM:
        terms.append(_any_of([_in_text(wanted.text), _all_of([facet("id", wanted.text)])]))
    elif wanted.text and len(trigrams := list(islice(_trigrams_from(connection, wanted.text), _MANY))) < _MANY:
        terms.append(_any_of(map(_in_text, trigrams)))
    return " AND ".join(terms)


def _trigrams_from(connection: sqlite3.Connection, start: str) -> Iterator[str]:
    """Give the trigrams that begin with a shorter text."""
    # The tokenizer reads these two as U+FFFD.
    start = start.replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd")
    statement, after = "SELECT term FROM trigrams WHERE term >= ? LIMIT 1", start
    while (found := connection.execute(statement, [after]).fetchall()) and found[0][0].startswith(start):
        yield found[0][0]
        after = f"{found[0][0]}\x01"


def _is_pattern(tool: str) -> bool:
    return any(mark in tool for mark in "*?[")


def _all_of(facets: Iterable[str]) -> str:
    return " AND ".join(f'facets : "{one}"' for one in facets)


def _any_of(terms: Iterable[str]) -> str:
    return f"({' OR '.join(f'({term})' for term in terms) or _all_of([facet('nothing')])})"


def _in_text(text: str) -> str:
    quoted = text.replace('"', '""')
    return f'text : "{quoted}"'
