"""A session's entries as a tree, kept up to date as lines arrive."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from toolweave._sessions.entries import (
    CHARGE_TYPE,
    EXPIRY_TYPE,
    LOADED_TYPE,
    OUTSIDE_TYPE,
    PRINCIPAL_TYPE,
    REUSE_TYPE,
    RUN_TYPE,
    STORE_TYPE,
    TAINT_TYPE,
    VERSION,
    Entry,
    Header,
    read_entry,
)
from toolweave._sessions.store import EMPTY_STORE, Store
from toolweave_bridge.charges import Totals, add_amounts
from toolweave_bridge.errors import StorageError
from toolweave_bridge.values.encoding import to_valid_unicode

_CACHED_STORES = 16


class NotASession(StorageError):
    """The first line is not a session's header."""


class JournalAnchor(msgspec.Struct, gc=False):
    """Where a run's journal stood at one of its outcomes."""

    hash: str
    bytes: int


class RunEntryData(msgspec.Struct, rename="camel", gc=False):
    """What is looked up in a `toolweave-run` entry."""

    run_id: str
    session: str
    status: str
    journal: JournalAnchor
    unfinished: bool = False


class _RunEntry(msgspec.Struct):
    data: RunEntryData


class _PrincipalEntry(msgspec.Struct):
    data: dict[str, dict[str, Any]]


_read_run = msgspec.json.Decoder(_RunEntry).decode


class Tree:
    """The entries of a session that have been read so far, with indexes of what its custom entries say."""

    def __init__(self, location: str) -> None:
        self.header: Header | None = None
        self.entries: list[Entry] = []
        # As they are stored. The entries share their bytes.
        self.lines: list[bytes] = []
        self.by_id: dict[str, Entry] = {}
        # The owner's principal as the header has it, and then as it became, on whichever branch that was recorded.
        self.principals: list[dict[str, Any] | None] = []
        # Each run's outcomes, in order.
        self.runs: dict[str, list[RunEntryData]] = {}
        # The same, by the id of their entries.
        self.outcomes: dict[str, RunEntryData] = {}
        self.expired: set[str] = set()
        # The run that last took each reused run's place.
        self.successors: dict[str, str] = {}
        # What all its branches have been charged.
        self.totals: Totals = {}
        # For each entry that has any, the tools whose data its branch has received.
        self.tainted_by: dict[str | None, frozenset[str]] = {}
        self._loaded: dict[str, list[str]] = {}
        self._location = location
        self._stores: dict[str, Store] = {}

    @property
    def newest(self) -> str | None:
        """The id of the entry that was added last."""
        return self.entries[-1].id if self.entries else None

    def add_lines(self, lines: Sequence[bytes]) -> None:
        """Add all of the lines, or none."""
        header = self.header
        new: dict[str, Entry] = {}
        for number, line in enumerate(lines, len(self.lines) + 1):
            try:
                if not line.strip():
                    continue
                if header:
                    entry = read_entry(line)
                    self._check_place(entry, new)
                    new[entry.id] = entry
                else:
                    header = self._read_header(line)
            except (ValueError, RecursionError) as error:
                if header:
                    raise StorageError(f"{self._location} is damaged: line {number}: {error}") from None
                raise NotASession(f"{self._location} is not a session: line {number}: {error}") from None
        if header and not self.header:
            self.principals.append(header.principal)
        self.header = header
        self.lines += lines
        self.by_id |= new
        self.entries += new.values()
        for entry in new.values():
            if entry.parent_id in self.tainted_by:
                self.tainted_by[entry.id] = self.tainted_by[entry.parent_id]
            if entry.custom_type:
                self._index(entry)

    def ancestry(self, entry_id: str | None) -> Iterator[Entry]:
        """Give the entries from this one up to its root."""
        while entry_id is not None:
            entry = self.by_id[entry_id]
            yield entry
            entry_id = entry.parent_id

    def path(self, entry_id: str | None) -> list[Entry]:
        """List the entries from the root down to this one."""
        return list(self.ancestry(entry_id))[::-1]

    def continuation(self, entry_id: str | None, position: int) -> list[str | None]:
        """List the entry, then what was added beneath it once the session had `position` entries, oldest first.

        Older descendants are left out, since they are the branch that someone stepped back from.
        """
        ids = {entry_id: None}  # An ordered set.
        for entry in self.entries[position:]:
            if entry.parent_id in ids:
                ids[entry.id] = None
        return list(ids)

    def store_at(self, entry_id: str | None) -> Store:
        """Give the stored values as they are at an entry, building on the nearest ancestor whose store is cached."""
        changes = []
        store = EMPTY_STORE
        for entry in self.ancestry(entry_id):
            if entry.id in self._stores:
                store = self._stores[entry.id]
                break
            if entry.is_custom(STORE_TYPE) or entry.is_custom(OUTSIDE_TYPE):
                changes.append(entry)
        if changes:
            store = store.updated(reversed(changes))
        if entry_id is not None:
            self._stores[entry_id] = store
            if len(self._stores) > _CACHED_STORES:
                del self._stores[next(iter(self._stores))]
        return store

    def loaded_at(self, entry_id: str | None) -> list[str]:
        """List the tools that `tool_search` loaded along a branch, in order."""
        path = self.path(entry_id) if self._loaded else ()
        return list(dict.fromkeys(name for entry in path for name in self._loaded.get(entry.id, ())))

    def _read_header(self, line: bytes) -> Header:
        header = msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8), type=Header)
        if header.type != "session":
            raise ValueError("it does not begin with a session header")
        if header.version != VERSION:
            remedy = "Upgrade Toolweave" if header.version > VERSION else "Open it once in Pi, which converts it"
            raise StorageError(f"{self._location} has format version {header.version}, not {VERSION}. {remedy}")
        return header

    def _check_place(self, entry: Entry, new: dict[str, Entry]) -> None:
        if entry.id in self.by_id or entry.id in new:
            raise ValueError(f"an earlier entry has the id {entry.id!r}")
        if not (entry.parent_id is None or entry.parent_id in new or entry.parent_id in self.by_id):
            raise ValueError(f"no earlier line holds its parent, {entry.parent_id!r}")

    def _index(self, entry: Entry) -> None:
        """Note what a custom entry says, if it is of a type that is looked up."""
        # One that cannot be read is kept as any unknown entry is. `verify` then finds its journal unaccounted for.
        with suppress(ValueError, KeyError, TypeError):
            if entry.is_custom(RUN_TYPE):
                outcome = self.outcomes[entry.id] = _read_run(entry.line).data
                self.runs.setdefault(outcome.run_id, []).append(outcome)
            elif entry.is_custom(EXPIRY_TYPE):
                self.expired.update(entry.fields()["data"]["runIds"])
            elif entry.is_custom(LOADED_TYPE):
                self._loaded[entry.id] = [str(name) for name in entry.fields()["data"]["names"]]
            elif entry.is_custom(TAINT_TYPE):
                named = frozenset(to_valid_unicode(str(name)) for name in entry.fields()["data"]["tools"])
                self.tainted_by[entry.id] = named.union(self.tainted_by.get(entry.id, ()))
            elif entry.is_custom(CHARGE_TYPE):
                add_amounts(self.totals, msgspec.convert(entry.fields()["data"]["amounts"], Totals))
            elif entry.is_custom(PRINCIPAL_TYPE):
                self.principals.append(msgspec.json.decode(entry.line, type=_PrincipalEntry).data["principal"])
            elif entry.is_custom(REUSE_TYPE):
                data = entry.fields()["data"]
                self.successors[data["runId"]] = str(data["by"])
