"""Sessions as the command line names and opens them. It is the operator, so it opens anyone's."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from toolweave._cli.terminal import warn
from toolweave._core import stored_sessions
from toolweave._sessions.session import Session, SessionAccess
from toolweave._sessions.state import SessionState
from toolweave._sessions.summaries import summarise_folder
from toolweave._storage.locations import sessions_in_database, storage_at
from toolweave._storage.urls import is_url, read_url
from toolweave_bridge.values.checked import json_object


@dataclass(frozen=True)
class Address:
    """`FILE`, `FOLDER#ID` or `URL#ID`. Without an id, a folder or URL stands for all its sessions."""

    typed: str = field(repr=False)

    @property
    def parts(self) -> tuple[str, str | None]:
        location, mark, session_id = self.typed.rpartition("#")
        # The mark may be part of a path or a password.
        is_whole = (
            not mark or "/" in session_id or ("@" in session_id if self.is_database else Path(self.typed).is_file())
        )
        return (self.typed, None) if is_whole else (location or ".", session_id)

    @property
    def is_database(self) -> bool:
        return is_url(self.typed)

    @property
    def is_many(self) -> bool:
        return self.parts[1] is None and (self.is_database or Path(self.typed).is_dir())

    @property
    def shown(self) -> str:
        """Without a password."""
        location, session_id = self.parts
        return read_url(location).shown + f"#{session_id}" * bool(session_id) if self.is_database else self.typed

    @property
    def for_shell(self) -> str:
        return shlex.quote(self.shown)

    def with_id(self, session_id: str) -> "Address":
        return Address(f"{self.typed}#{session_id}")

    async def each(self, *, only_unfinished: bool = False) -> list["Address"]:
        """Only a database can pass over sessions with no unfinished run."""
        if not self.is_many:
            return [self]
        if self.is_database:
            found = await sessions_in_database(self.typed, "unfinished" if only_unfinished else "all")
            return list(map(self.with_id, found))
        summaries = await summarise_folder(folder := Path(self.typed))
        for summary in summaries:
            if summary.error:
                warn(f"Warning: {summary.error}")
        return [Address(str(folder / summary.file)) for summary in summaries if not summary.error]

    async def read(self) -> SessionState:
        """Open it as it is, and write nothing."""
        return await stored_sessions.open_existing(*self.parts)

    async def read_if_there(self) -> SessionState | None:
        state = SessionState(storage_at(*self.parts))
        return state if await state.open() else None

    async def existing(self, at: str | None = None) -> Session:
        return await _as_operator(await self.read(), at, None)

    async def for_run(self, at: str | None, principal: Any, *, create: bool) -> Session:
        """With no `principal`, the run is that of the session's owner."""
        if principal is not None:
            principal = json_object(principal, "--principal")
        state = await (stored_sessions.open_any(*self.parts, principal) if create else self.read())
        return await _as_operator(state, at, principal)


async def _as_operator(state: SessionState, at: str | None, principal: Any) -> Session:
    await stored_sessions.repair(state)
    if at is not None:
        state.move(at)
    return Session(SessionAccess(state, state.header.principal if principal is None else principal))


def session_option(*, required: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    explanation = "The session: a file, FOLDER#ID or postgresql://…#ID."
    return click.option("--session", "address", type=Address, metavar="PATH", required=required, help=explanation)
