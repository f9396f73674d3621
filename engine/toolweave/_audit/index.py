"""The index: a SQLite file that has the summary of each run and call, and can always be built again from the journals.

A run and each of its calls is an item, whose id begins with the time when the run began. All that a filter can ask of
an item is in one full-text table: the text of its arguments, and a made-up word, or facet, for each other fact about
it. So any mix of filters is one lookup, which gives items in the order of time and stops when a page is full.

`searching.py` has the queries.
"""

import asyncio
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import msgspec

from toolweave._audit.filters import folded, members_of
from toolweave._audit.summaries import CallSummary, RunSummary, SummarisedRun
from toolweave._storage.interface import RunKey
from toolweave_bridge.errors import StorageError
from toolweave_bridge.tools.tool import as_identifier
from toolweave_bridge.values.encoding import encode
from toolweave_system.files import open_file

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# It is part of the file's name. Raise it whenever the tables or the summaries change.
VERSION = 1
_BITS_BENEATH_TIME, _LATEST_TIME = 21, (1 << 42) - 2
_LOCK_SECONDS = 60.0
_TABLES = """
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS stamps (group_name TEXT PRIMARY KEY, stamp TEXT NOT NULL) WITHOUT ROWID;
    -- Every journal, even one that has no line yet. `id` is that of the run's own item.
    CREATE TABLE IF NOT EXISTS journals (
        session TEXT, run TEXT, group_name TEXT, version TEXT, standing TEXT, is_final INTEGER, id INTEGER,
        PRIMARY KEY (run, session)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS journals_by_group ON journals (group_name);
    CREATE INDEX IF NOT EXISTS open_journals ON journals (standing) WHERE NOT is_final;
    -- `span` is the time from its beginning to its last call.
    CREATE TABLE IF NOT EXISTS runs (
        id INTEGER PRIMARY KEY, last_item INTEGER, span INTEGER, session TEXT, version TEXT, principal TEXT, who TEXT,
        summary BLOB
    );
    CREATE INDEX IF NOT EXISTS runs_by_span ON runs (span);
    CREATE TABLE IF NOT EXISTS items (
        id INTEGER PRIMARY KEY, run INTEGER, time INTEGER, tool TEXT, has_executed INTEGER, cost REAL, request TEXT,
        summary BLOB, facets TEXT, text TEXT
    );
    CREATE INDEX IF NOT EXISTS requests ON items (request) WHERE request IS NOT NULL;
    CREATE TABLE IF NOT EXISTS charges (item INTEGER, cap BLOB, amount REAL, PRIMARY KEY (item, cap)) WITHOUT ROWID;
    CREATE VIRTUAL TABLE IF NOT EXISTS search USING fts5 (
        facets, text, content = items, content_rowid = id, columnsize = 0, tokenize = 'trigram case_sensitive 1'
    );
    CREATE VIRTUAL TABLE IF NOT EXISTS trigrams USING fts5vocab (search, instance);
    -- The tools that exist, which a pattern is matched against.
    CREATE TABLE IF NOT EXISTS tools (name TEXT PRIMARY KEY) WITHOUT ROWID;
    -- It only says that the tables are there.
    PRAGMA user_version = 1;
    COMMIT;
"""


class Indexed(NamedTuple):
    """How the index has a journal. `standing` is None for one that has no line."""

    version: str
    standing: str | None


class Update(NamedTuple):
    """What is to be kept of a journal. With no `version` it is gone, and with no `run` it has no line."""

    key: RunKey
    group: str
    version: str | None
    run: SummarisedRun | None = None


class Index:
    """An open index. With no path it is in memory, and then takes one operation at a time."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._idle: list[sqlite3.Connection] = []
        self._is_closed = False

    async def run(
        self,
        operation: Callable[Concatenate[sqlite3.Connection, _Parameters], _Result],
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> _Result:
        """Call one of the functions that take a connection, in a thread. Raise `StorageError` if SQLite fails."""

        def work() -> _Result:
            with self._connection() as connection:
                return operation(connection, *args, **kwargs)

        try:
            return await asyncio.to_thread(work)
        except (sqlite3.Error, OSError) as error:
            cure = (
                "It needs SQLite 3.34 or later" if "no such" in str(error) else "`toolweave audit --reindex` mends it"
            )
            advice = "" if isinstance(error, OSError) or "full" in str(error) else f". {cure}"
            raise StorageError(f"Cannot use the index {self._path or 'in memory'}: {error}{advice}") from error

    async def open(self, *, empty: bool = False) -> None:
        """Make the file if need be. One that is damaged is made anew, and with `empty` so are its contents."""
        try:
            await self.run(_empty if empty else stamps)
        except StorageError as error:
            # Subclasses stand for a full disk, a lock and the like.
            if not self._path or type(error.__cause__) is not sqlite3.DatabaseError:
                raise
            for ending in ("", "-wal", "-shm"):
                Path(f"{self._path}{ending}").unlink(missing_ok=True)
            await self.run(stamps)

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        if self._is_closed:
            self.close()

    def _connect(self) -> sqlite3.Connection:
        # Closing a descriptor of a file that SQLite has open would drop its locks.
        if self._path and not self._path.exists():
            os.close(open_file(self._path, os.O_CREAT | os.O_WRONLY))
        place = self._path or ":memory:"
        connection = sqlite3.connect(place, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            _use_write_ahead_log(connection)
            connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
            if not connection.execute("PRAGMA user_version").fetchone()[0]:
                connection.executescript(_TABLES)
        except BaseException:
            connection.close()
            raise
        return connection


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Let readers go on beside a writer. SQLite does not wait for another process that makes this change at once."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def first_id_at(milliseconds: int) -> int:
    """Give the lowest id that an item of a run which began at this time can have."""
    return max(0, min(milliseconds, _LATEST_TIME)) << _BITS_BENEATH_TIME


@lru_cache(maxsize=4096)
def facet(*words: str) -> str:
    """Give the word for a fact. It has three characters, which the full-text table looks up in one step."""
    digest = blake2b("\0".join(words).encode(), digest_size=6).digest()
    return "".join(chr(0x20000 + int.from_bytes(digest[at : at + 2])) for at in (0, 2, 4))


def tool_facet(name: str) -> str:
    return facet("tool", folded(as_identifier(name) if name.isascii() else name))


def stamps(connection: sqlite3.Connection) -> dict[str, str]:
    """Give each group's stamp, which is empty unless the index has that group as it then was."""
    return dict(connection.execute("SELECT group_name, stamp FROM stamps"))


def open_runs(connection: sqlite3.Connection) -> dict[str, list[str]]:
    """List the runs that may yet go on, by session."""
    found = defaultdict(list)
    for session, run in connection.execute("SELECT session, run FROM journals WHERE NOT is_final"):
        found[session].append(run)
    return found


def journals_of(connection: sqlite3.Connection, group: str) -> dict[RunKey, Indexed]:
    rows = connection.execute("SELECT session, run, version, standing FROM journals WHERE group_name = ?", [group])
    return {RunKey(session, run): Indexed(version, standing) for session, run, version, standing in rows}


def write(
    connection: sqlite3.Connection,
    updates: Sequence[Update],
    finished: Mapping[str, tuple[str | None, Mapping[RunKey, str]]],
) -> None:
    """Take in updates. `finished` has the groups that they complete, each with its stamp and its journals' versions."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        for update in updates:
            _remove(connection, update)
        # The full-text table is fastest when its ids rise.
        ordered = sorted(updates, key=lambda update: update.run.summary.began if update.run else 0)
        searched = [row for update in ordered if update.version is not None for row in _add(connection, update)]
        connection.executemany("INSERT INTO search (rowid, facets, text) VALUES (?, ?, ?)", searched)
        connection.executemany("REPLACE INTO stamps VALUES (?, '')", {(update.group,) for update in updates})
        for group, (stamp, versions) in finished.items():
            # Another process may have put in what it read earlier. A run that is running may stop and leave no trace.
            indexed = journals_of(connection, group)
            if {key: one.version for key, one in indexed.items() if one.standing != "running"} != versions:
                connection.execute("REPLACE INTO stamps VALUES (?, '')", [group])
            elif stamp is None:
                connection.execute("DELETE FROM stamps WHERE group_name = ?", [group])
            else:
                connection.execute("REPLACE INTO stamps VALUES (?, ?)", [group, stamp])


def _empty(connection: sqlite3.Connection) -> None:
    names = ("trigrams", "search", "tools", "charges", "items", "runs", "journals", "stamps")
    tables = "".join(f"DROP TABLE IF EXISTS {name};" for name in names)
    connection.executescript(_TABLES.replace("BEGIN IMMEDIATE;", f"BEGIN IMMEDIATE; {tables}"))


def _remove(connection: sqlite3.Connection, update: Update) -> None:
    """Remove what the index has of a journal. One that has left a group may by now be in another."""
    found = connection.execute(
        "SELECT group_name, id, last_item FROM journals j LEFT JOIN runs USING (id) WHERE j.session = ? AND run = ?",
        update.key,
    ).fetchone()
    if not found or (update.version is None and found[0] != update.group):
        return
    connection.execute("DELETE FROM journals WHERE session = ? AND run = ?", update.key)
    for statement in (
        "INSERT INTO search (search, rowid, facets, text) SELECT 'delete', id, facets, text FROM items WHERE id",
        "DELETE FROM items WHERE id",
        "DELETE FROM charges WHERE item",
        "DELETE FROM runs WHERE id",
    ):
        connection.execute(f"{statement} BETWEEN ? AND ?", found[1:])


def _add(connection: sqlite3.Connection, update: Update) -> list[tuple[int, str, str]]:
    """Add a journal with its items, and give their rows for the full-text table."""
    known = (*update.key, update.group, update.version)
    if not update.run:
        connection.execute("INSERT INTO journals VALUES (?, ?, ?, ?, NULL, 0, NULL)", known)
        return []
    run, calls = update.run.summary, update.run.calls
    first = first_id_at(run.began)
    bounds = first, first + (1 << _BITS_BENEATH_TIME) - 1
    taken = connection.execute("SELECT max(id) FROM items WHERE id BETWEEN ? AND ?", bounds).fetchone()[0]
    run_id = first if taken is None else taken + 1
    span = max((call.summary.time - run.began for call in calls), default=0)
    principal, who = encode(run.principal).decode(), msgspec.json.encode(run.who, order="sorted").decode()
    connection.execute(
        "INSERT INTO journals VALUES (?, ?, ?, ?, ?, ?, ?)", (*known, run.standing, run.is_final, run_id)
    )
    connection.execute(
        "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (run_id, run_id + len(calls), span, run.key.session, update.version, principal, who, msgspec.json.encode(run)),
    )
    shared = "".join(_shared_facets(run))
    searched = [(run_id, own := shared + "".join(_own_facets(run)), "")]
    rows: list[tuple[object, ...]] = [(run_id, run_id, run.began, "", False, 0.0, None, None, own, "")]
    for item_id, call in enumerate(calls, run_id + 1):
        # Padded, so that its last characters begin a trigram too.
        one, facets, text = call.summary, shared + "".join(_call_facets(call.summary)), f"{folded(call.text)}\n\n"
        values = one.time, one.tool, one.has_executed, one.cost, one.request, msgspec.json.encode(one)
        rows.append((item_id, run_id, *values, facets, text))
        searched.append((item_id, facets, text))
        charges = [(item_id, msgspec.json.encode(cap), amount) for cap, amount in call.charges]
        connection.executemany("INSERT INTO charges VALUES (?, ?, ?)", charges)
    connection.executemany("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    tools = {(call.summary.tool,) for call in calls if call.summary.status != "invalid"}
    connection.executemany("INSERT OR IGNORE INTO tools VALUES (?)", tools)
    return searched


def _shared_facets(run: RunSummary) -> Iterator[str]:
    """Give the facets that a run shares with its calls."""
    yield from (facet("status", run.standing), facet("session", run.key.session), facet("id", folded(run.key.run)))
    for name, value in members_of(run.principal):
        yield from (facet("member", name, value), facet("member", "", value))


def _own_facets(run: RunSummary) -> Iterator[str]:
    yield facet("run")
    # In the record of calls, a run that made none stands for itself.
    if not run.calls:
        yield facet("record")
    if run.planned:
        yield facet("plan")
    if run.is_stalled:
        yield facet("stalled")


def _call_facets(call: CallSummary) -> Iterator[str]:
    yield facet("record")
    # A cancelled run is found by that status, and a call that was merely not awaited is not.
    if call.status != "cancelled":
        yield facet("status", call.status)
    # A server's tool is also found by its own name.
    yield from {tool_facet(call.tool), tool_facet(call.tool.rpartition("__")[2])}
    if any(decision.action == "approve" for decision in call.decisions):
        yield facet("status", "approved")
    if call.repeats_secret:
        yield facet("status", "masked")
    if call.waits:
        yield facet("waiting")
