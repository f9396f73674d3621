"""Reading all pages of a server's list."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from toolweave_bridge.errors import ToolError
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.connection_config import Transient

Item = dict[str, Any]
# Takes a cursor, or None for the first page. Gives that page's items, and the next cursor as the server wrote it.
Fetch = Callable[[Any], Awaitable[tuple[list[Item], Any]]]


class TooLong(ToolError):
    """A list has more pages or items than we read."""


async def all_pages(fetch: Fetch, key: Callable[[Item], Hashable], *, most_pages: int, most_items: int) -> list[Item]:
    """Give the items of every page, each once by its `key`. A cursor may be any JSON value.

    Some servers give the same cursor for each page, and others go in a circle. So a cursor that comes again ends the
    list only if its page brought nothing new.
    """
    items: dict[Hashable, Item] = {}
    cursor, seen = None, set()
    for _ in range(most_pages):
        count = len(items)
        try:
            page, following = await fetch(cursor)
        except ToolError as error:
            # To some servers these are cursors. To others they mean the end, and are refused.
            if cursor in ("", 0) and not isinstance(error, Transient):
                return list(items.values())
            raise
        items |= {key(item): item for item in page}
        if len(items) > most_items:
            break
        is_known = encode(following) in seen
        if following is None or following is False or (is_known and len(items) == count):
            return list(items.values())
        seen.add(encode(cursor := following))
    raise TooLong(f"it lists over {most_items:,} items or {most_pages:,} pages")
