"""`toolweave session import` and `export`."""

import asyncio
from pathlib import Path

import click

from toolweave._cli.address import Address
from toolweave._cli.terminal import one_line, say, warn
from toolweave._core.recorded import RecordedRuns
from toolweave._core.stored_sessions import copy_session
from toolweave._storage.locations import storage_at


@click.command("import")
@click.argument("source", metavar="FILE|FOLDER", type=Address)
@click.argument("target", metavar="URL[#ID]", type=Address)
def import_sessions(source: Address, target: Address) -> None:
    """Copy a session with its journals, or all of a folder's, into a database. The id defaults to the file's name."""
    if source.is_database or not target.is_database:
        raise click.UsageError("Give a file or folder first, and then the database's URL.")
    asyncio.run(_copy_each(source, target))


@click.command("export")
@click.argument("source", metavar="URL[#ID]", type=Address)
@click.argument("target", metavar="FILE|FOLDER", type=Address)
def export_sessions(source: Address, target: Address) -> None:
    """Copy a session with its journals, or all of them, out of a database."""
    if target.is_database or not source.is_database:
        raise click.UsageError("Give the database's URL first, and then a file or folder.")
    asyncio.run(_copy_each(source, target))


async def _copy_each(source: Address, target: Address) -> None:
    if source.is_many and not target.is_many:
        raise click.UsageError("Many sessions need a URL with no id, or a folder that exists.")
    for one in await source.each():
        state, (location, session_id) = await one.read(), one.parts
        place = target.with_id(session_id or Path(location).name.removesuffix(".jsonl")) if target.is_many else target
        await copy_session(state, storage := storage_at(*place.parts))
        say(one_line(storage.location))
        if left := await RecordedRuns(state).unfinished_ids():
            warn(one_line(f"Warning: resume {', '.join(left)} in one copy only, or their writes happen twice"))
