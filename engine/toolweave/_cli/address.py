"""Sessions as the command line names and opens them. As the operator, it may open any principal's."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import click

from toolweave._cli.terminal import warn
from toolweave._core import stored_sessions
from toolweave._run_files import is_among_saved_files
from toolweave._sessions.session import Session, SessionAccess
from toolweave._sessions.state import SessionState
from toolweave._sessions.summaries import list_folder
from toolweave._storage.files import RUNS_SUFFIX, SUFFIX
from toolweave._storage.locations import sessions_in_database, storage_at
from toolweave._storage.urls import is_url, read_url
from toolweave_bridge.errors import UsageError
from toolweave_bridge.principals import WHOLE_PRINCIPAL, Identity, Principal


@dataclass(frozen=True)
class Address:
    """Where a session is: `FILE`, `FOLDER#ID` or `URL#ID`. With no id, a folder or URL means all its sessions."""

    typed: str = field(repr=False)

    def __post_init__(self) -> None:
        if not self.is_database and is_among_saved_files(self.parts[0]):
            raise UsageError(f"A script made what is in {self.typed}, so it is not taken for a session")

    @property
    def parts(self) -> tuple[str, str | None]:
        """The location, and the session's id if there is one."""
        location, mark, session_id = self.typed.rpartition("#")
        # The mark may be part of a path or a password.
        if not mark or "/" in session_id or os.sep in session_id:
            return self.typed, None
        is_whole = "@" in session_id if self.is_database else Path(self.typed).is_file()
        return (self.typed, None) if is_whole else (location or ".", session_id)

    @property
    def is_database(self) -> bool:
        return is_url(self.typed)

    @property
    def is_many(self) -> bool:
        """Whether it stands for all the sessions of a folder or database."""
        return self.parts[1] is None and (self.is_database or Path(self.typed).is_dir())

    @property
    def shown(self) -> str:
        """The address without its password."""
        location, session_id = self.parts
        if not self.is_database:
            return self.typed
        url = read_url(location).shown
        return f"{url}#{session_id}" if session_id else url

    @property
    def name(self) -> str:
        """The session's id, or its file's name without the suffix."""
        location, session_id = self.parts
        return session_id or Path(location).name.removesuffix(SUFFIX)

    def absolute(self) -> "Address":
        """Give the address that means the same in any working folder."""
        return self if self.is_database else Address(str(Path(self.typed).expanduser().absolute()))

    def with_id(self, session_id: str) -> "Address":
        return Address(f"{self.typed}#{session_id}")

    def member(self, name: str) -> "Address":
        """Give the address of one of this place's sessions, by its file's name or its id in a database."""
        return self.with_id(name) if self.is_database else Address(str(Path(self.typed, name)))

    async def each(self, *, with_damaged: bool = False) -> list["Address"]:
        """Give the address of each session that this one stands for. Damaged ones are left out with a warning."""
        if not self.is_many:
            return [self]
        if self.is_database:
            return list(map(self.with_id, await sessions_in_database(self.typed, "all")))
        summaries = [listed.summary for listed in await list_folder(Path(self.typed)) if listed.summary]
        if with_damaged:
            names = {summary.file for summary in summaries}
            # Its first line may be what is damaged, and then only its journals show that it was a session.
            names |= {
                path.stem for path in Path(self.typed).glob(f"*{SUFFIX}{RUNS_SUFFIX}") if path.with_suffix("").exists()
            }
            return list(map(self.member, sorted(names)))
        for summary in summaries:
            if summary.error:
                warn(f"Warning: {summary.error}")
        return [self.member(summary.file) for summary in summaries if not summary.error]

    async def read(self) -> SessionState:
        """Open the session as it is, and write nothing."""
        return await stored_sessions.open_existing(*self.parts)

    async def read_if_there(self) -> SessionState | None:
        session = SessionState(storage_at(*self.parts))
        return session if await session.open() else None

    async def existing(self, at: str | None = None) -> Session:
        """Open and repair a session that exists, as its owner. `at` is the entry to branch from."""
        return await _as_operator(await self.read(), at, None)

    async def for_run(
        self, at: str | None, principal: Principal, *, create: bool, identity: Identity = WHOLE_PRINCIPAL
    ) -> Session:
        """Open the session for a new run. With no `principal`, the run is that of the session's owner.

        A `principal` that has the owner's identity is the owner's from now on.
        """
        session = await (stored_sessions.open_any(*self.parts, principal) if create else self.read())
        if principal is not None:
            await stored_sessions.admit(session, principal, identity)
        return await _as_operator(session, at, principal)


async def _as_operator(session: SessionState, at: str | None, principal: Principal) -> Session:
    await stored_sessions.repair(session)
    if at is not None:
        session.move(at)
    return Session(SessionAccess(session, session.principal if principal is None else principal))


def session_option(*, required: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    explanation = "The session: a file, FOLDER#ID or postgresql://…#ID."
    return click.option("--session", "address", type=Address, metavar="PATH", required=required, help=explanation)
