"""How a run's files reach a client's user: saved in a folder over stdio, and as resources over HTTP."""

import asyncio
import re
from urllib.parse import quote, unquote

from mcp import types

from toolweave._gateway.tool_list import COLLECT
from toolweave._journal.history import History
from toolweave._results import RunResult
from toolweave._run_files import HandedFile, files_in, save_files
from toolweave._storage.locations import StrPath

_URI = re.compile(r"toolweave://files/([^/]+)/([^/]+)")
# The first version of the protocol that has resource links.
_LINKS_SINCE = "2025-06-18"


async def saved_files(result: RunResult, output: StrPath | None) -> list[types.ContentBlock]:
    """Save the run's files, and give the text that tells where they are."""
    if not (files := files_in(result.output)):
        return []
    saved = await asyncio.to_thread(save_files, result.run_id, files, output)
    lines = saved.describe()
    if not saved.is_complete:
        lines.append(
            f'The user lacks the rest. Once they have mended that, {COLLECT}({{"run_id": "{result.run_id}"}}) saves it.'
        )
    return [types.TextContent(text="\n".join(lines))]


def linked_files(result: RunResult, protocol_version: str) -> list[types.ContentBlock]:
    """Give a link to each of the run's files. A client from before resource links gets their URIs as text."""
    links = [
        types.ResourceLink(
            uri=f"toolweave://files/{result.run_id}/{quote(file.name, safe='')}",
            name=file.name,
            mime_type=file.mime_type,
            size=file.size,
        )
        for file in files_in(result.output)
    ]
    if protocol_version < _LINKS_SINCE:
        return [types.TextContent(text=f"The file is the resource {link.uri}") for link in links]
    return list(links)


def run_and_name_of(uri: str) -> tuple[str, str]:
    """Take a link's URI apart. Both parts are empty if it is not one of ours."""
    parts = _URI.fullmatch(uri)
    return (parts[1], unquote(parts[2])) if parts else ("", "")


async def recorded_file(history: History, name: str) -> HandedFile | None:
    """Find a file in a run's journal. Earlier outcomes count too, since a paused run may be running again."""
    for outcome in reversed(history.outcomes):
        for file in files_in((await history.outcome_data(outcome)).output):
            if file.name == name:
                return file
    return None
