"""Copying a whole session, with its journals, from one storage to another."""

from collections.abc import Sequence

from toolweave._lifecycle.commits import is_finished
from toolweave._sessions.cursor import Cursor
from toolweave._storage.interface import Storage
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
    content = await source.storage.read_journal(name) or b""
    # A torn last line is no part of it.
    content = content[: content.rfind(b"\n") + 1]
    if not (log := await target.claim(name)):
        raise UsageError(f"Run {name} is running in {target.location}")
    is_whole = False
    try:
        if not content.startswith(log.earlier):
            raise UsageError(f"{target.journal_location(name)} is there already, and has other lines")
        if rest := content[len(log.earlier) :]:
            log.append([rest])
            await log.sync()
        is_whole = True
    finally:
        await log.close(is_finished=is_whole and is_finished(source, name, len(content)))
