"""Blobs: long JSON that a session keeps once, under a name made from its hash.

A blob is kept as a journal is, so every kind of storage syncs, copies and deletes it with the session. Its bytes are
broken into lines of a megabyte, so that one that was cut off can be completed.
"""

import asyncio
from hashlib import sha256
from typing import Annotated, Literal

import msgspec

from toolweave._storage.claims import require_claim
from toolweave._storage.interface import Chunk, Storage
from toolweave._storage.pieces import PIECE_BYTES, pieces_of
from toolweave_bridge.errors import StorageError

# A long list of tools, stored values, the list of those, a module's source as a string, and a scheduled script.
BlobKind = Literal["tools", "value", "keys", "module", "schedule"]
# A name that is read from a file becomes a file's name, so it is checked.
BlobName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z]+\.[0-9a-f]{32}\Z")]

_CLAIM_SECONDS = 30.0


def blob_name(kind: BlobKind, json: Chunk) -> str:
    return f"{kind}.{sha256(json).hexdigest()[:32]}"


class Blobs:
    """The blobs of one session."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # Those that this process has seen to be whole and synced.
        self.kept: set[str] = set()

    async def keep(self, name: str, json: Chunk) -> None:
        """Return once the blob would survive a power cut. `json` has no line break."""
        if name in self.kept:
            return
        if not await self._complete(name, memoryview(json)):
            # Its name says what it must hold, so a damaged one is simply written anew.
            await self._storage.remove_journal(name)
            if not await self._complete(name, memoryview(json)):
                raise self._damaged(name)
        self.kept.add(name)

    async def _complete(self, name: str, view: memoryview) -> bool:
        """Write what the blob lacks, and sync it. Give False if it holds other bytes."""
        claim = await require_claim(self._storage, name, _CLAIM_SECONDS)
        try:
            there = (await self._contents(name, claim.size))[0]
            if there != view[: len(there)]:
                return False
            for at in range(len(there), len(view), PIECE_BYTES):
                claim.append([view[at : at + PIECE_BYTES], b"\n"])
                # What a database has not taken yet would pile up in memory.
                await (asyncio.sleep(0) if claim.is_kept_at_once else claim.sync())
            await claim.sync()
        finally:
            await claim.close(is_finished=True)
        return True

    async def read(self, name: str) -> bytearray:
        """Give a blob. Raise `StorageError` unless it is there and has its hash."""
        json, digest = await self._contents(name, None)
        if not name.endswith(f".{digest[:32]}"):
            self.kept.discard(name)
            raise self._damaged(name)
        return json

    async def _contents(self, name: str, size: int | None) -> tuple[bytearray, str]:
        json, hasher = bytearray(), sha256()
        async for lines in pieces_of(self._storage, name, 0, size):
            piece = lines.replace(b"\n", b"")
            hasher.update(piece)
            json += piece
        return json, hasher.hexdigest()

    def _damaged(self, name: str) -> StorageError:
        return StorageError(f"{self._storage.journal_location(name)} is missing or was changed")
