"""The tools that a run saw. A long list is kept once for the session, under its hash."""

from functools import lru_cache
from hashlib import sha256

from toolweave._journal.records import Setting
from toolweave._journal.writer import Journal
from toolweave._sessions.cursor import Cursor
from toolweave._storage.claims import claim_within
from toolweave_bridge.errors import StorageError

MAX_INLINE_BYTES = 1 << 14
_CLAIM_SECONDS = 30.0


@lru_cache(maxsize=64)
def _name_of(listing: bytes) -> str:
    return f"tools.{sha256(listing).hexdigest()[:32]}"


async def keep_listing(cursor: Cursor, listing: bytes, journal: Journal) -> str:
    """Store it if need be, and give its name. A burst of runs queues here, so the run's `journal` rests."""
    name = _name_of(listing)
    if name not in cursor.kept_listings:
        async with journal.resting():
            await _store(cursor, name, listing)
        cursor.kept_listings.add(name)
    return name


async def _store(cursor: Cursor, name: str, listing: bytes) -> None:
    if not (log := await claim_within(cursor.storage, name, _CLAIM_SECONDS)):
        raise StorageError(f"Another process keeps {cursor.storage.journal_location(name)} locked")
    try:
        if not log.size:
            log.append([listing, b"\n"])
            await log.sync()
    finally:
        await log.close()


async def listing_of(cursor: Cursor, setting: Setting) -> bytes:
    if not setting.tools_in:
        return bytes(setting.tools)
    listing = (await cursor.storage.read_journal(setting.tools_in) or b"").removesuffix(b"\n")
    if _name_of(listing) != setting.tools_in:
        raise StorageError(f"{cursor.storage.journal_location(setting.tools_in)} is missing or was changed")
    return listing
