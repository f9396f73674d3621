"""What each kind of storage provides."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from toolweave_bridge.errors import StorageError

# Is handed each line of the session once, without its line break. If it raises, the lines are offered again.
OnLines = Callable[[Sequence[bytes]], None]
Chunk = bytes | bytearray | memoryview
Chunks = Sequence[Chunk]
# A size that no journal reaches.
EVERYTHING = 1 << 60


def is_run(name: str) -> bool:
    """Say whether a journal's name is a run's. Blobs and other data are kept beside those, under names with a dot."""
    return "." not in name


class Extent(NamedTuple):
    """A journal's size in bytes, and when it was last written, in seconds since 1970."""

    size: int
    modified: float


class ClaimLost(StorageError):
    """Another process took a journal while it rested here. See `ClaimedJournal.rest`."""


class ClaimedJournal(Protocol):
    """A journal under an exclusive claim, which ends with `close`, with its process, or as its lease runs out."""

    # The bytes of its whole lines.
    size: int
    # Whether what was appended survives this process at once. Otherwise it does only after `sync`.
    is_kept_at_once: bool

    def append(self, chunks: Chunks) -> None:
        """Add whole lines."""

    async def sync(self) -> None:
        """Return once what was appended would survive a power cut."""

    def check_claim(self) -> None:
        """Raise if someone else may have the journal by now."""

    def rest(self) -> None:
        """Give up any descriptor until `wake`, while the run only waits.

        Where the claim needs one, another process may take the journal meanwhile.
        """

    async def wake(self) -> None:
        """Hold the claim against everyone again. This and `append` raise `ClaimLost` if it is too late."""

    async def close(self, *, is_finished: bool = False) -> None:
        """End the claim. `is_finished` lets a search for unfinished runs pass it over, until more is appended."""


class Storage(Protocol):
    """One session and its journals. Every method raises `StorageError`, naming the place and the cause."""

    location: str
    # Whether it outlasts this process.
    is_lasting: bool

    async def read(self, on_lines: OnLines) -> None:
        """Pass on the lines that are new. A session that does not exist has none."""

    async def append(
        self,
        on_lines: OnLines,
        compose: Callable[[], Sequence[bytes]],
        *,
        durable: bool = False,
        claim: ClaimedJournal | None = None,
    ) -> None:
        """As one step: pass on the new lines, add what `compose` gives, and pass that on too.

        `compose` may be called again after more lines. If `claim` has been lost, nothing is added.
        """

    async def delete(self) -> None:
        """Remove the session and all its journals."""

    async def journals(self) -> dict[str, Extent]:
        """List the session's journals by name."""

    async def claim(self, name: str) -> ClaimedJournal | None:
        """Claim a journal, making it if need be. Give None if someone else has it."""

    async def revoke(self, name: str) -> None:
        """End another host's claim at once, where storage can."""

    async def is_claimed(self, name: str) -> bool: ...

    async def read_journal(self, name: str, start: int = 0, size: int = EVERYTHING) -> bytes | None:
        """Give `size` bytes from `start`, or fewer at its end, which may be part of a line.

        Give None if there is no such journal.
        """

    async def remove_journal(self, name: str) -> None: ...

    def journal_location(self, name: str) -> str:
        """Say where a journal is, for a message."""

    async def read_shared(self, name: str) -> bytes | None:
        """Give a small document that all sessions of this location share, or None if there is none."""

    async def write_shared(self, name: str, data: bytes) -> None:
        """Replace such a document in one step. The last writer wins. `name` is letters, digits and dashes."""

    async def swap_shared(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Replace such a document if it is still `old`, and say whether it was. `new` must never have been there.

        Return once that would survive a power cut.
        """


class RunKey(NamedTuple):
    """Names a run within a location. In a folder, a session is known by its file's name without the suffix."""

    session: str
    run: str


class Survey(Protocol):
    """The journals of all the runs in one location. Every method raises `StorageError`.

    They are looked at in groups. A group's stamp changes when one of its journals does, and only then is it listed.
    """

    # Without a password, and the same however the location was spelt.
    location: str

    async def stamps(self, open_runs: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """Give each group's stamp, newest group first. `open_runs` has, by session, the runs that may yet go on."""

    async def versions(self, group: str) -> dict[RunKey, str]:
        """List a group's runs, each with a text that changes when its journal does."""

    @property
    def shared(self) -> Storage:
        """A storage that is only for the documents that the location's sessions share."""

    async def storage_of(self, session: str) -> Storage:
        """Give a storage that can read a session's journals at once. The session need not exist."""
