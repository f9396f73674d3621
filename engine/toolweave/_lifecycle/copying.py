"""Copying a whole session, with its journals, from one storage to another."""

from collections.abc import Sequence

from toolweave._lifecycle.commits import is_finished
from toolweave._sessions.cursor import Cursor
from toolweave._storage.interface import Log, Storage
from toolweave._storage.pieces import pieces_of
from toolweave_bridge.errors import UsageError


async def copy_session(source: Cursor, target: Storage) -> None:
    """Every byte stays as it is. A copy that was cut off, or whose source has grown, is completed by another."""
    names = sorted(await source.storage.journals())
    for name in names:
        if await source.storage.is_claimed(name):
            raise UsageError(f"Run {name} is running, so {source.storage.location} cannot be copied")
    await source.refresh()
    there: list[bytes] = []

    def missing_lines() -> Sequence[bytes]:
        if source.tree.lines[: len(there)] != there:
            raise UsageError(f"{target.location} is there already, and has other entries")
        return source.tree.lines[len(there) :]

    await target.append(there.extend, missing_lines, durable=True)
    for name in names:
        await _copy_journal(source, target, name)


async def _copy_journal(source: Cursor, target: Storage, name: str) -> None:
    if not (log := await target.claim(name)):
        raise UsageError(f"Run {name} is running in {target.location}")
    is_whole = False
    try:
        if not await _begins_with(source.storage, target, name, log.size):
            raise UsageError(f"{target.journal_location(name)} is there already, and has other lines")
        await _copy_rest(source.storage, name, log)
        is_whole = True
    finally:
        await log.close(is_finished=is_whole and is_finished(source, name, log.size))


async def _begins_with(source: Storage, target: Storage, name: str, size: int) -> bool:
    position = 0
    async for piece in pieces_of(target, name, 0, size):
        if piece != await source.read_journal(name, position, len(piece)):
            return False
        position += len(piece)
    return True


async def _copy_rest(source: Storage, name: str, log: Log) -> None:
    """Append the whole lines that the log lacks. A torn last line is no part of the journal."""
    unended, size = list[bytes](), log.size
    async for piece in pieces_of(source, name, size):
        lines, line_break, rest = piece.rpartition(b"\n")
        if line_break:
            log.append([*unended, lines, line_break])
            unended.clear()
            # What a database has not taken yet would pile up in memory.
            if not log.is_kept_at_once:
                await log.sync()
        unended.append(rest)
    if log.size > size:
        await log.sync()
