"""The tools that list and read the servers' resources, under the names that Pi and Codex use."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from toolweave_bridge.catalog import normalize_name
from toolweave_bridge.errors import ToolError
from toolweave_bridge.pipeline.calls import call_state_of
from toolweave_bridge.tools.context import Context, running_call
from toolweave_bridge.tools.tool import Namespace, PythonBackend, Tool
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.paging import TooLong, all_pages
from toolweave_mcp.server import Server
from toolweave_mcp.source import Source

_NAMESPACE = Namespace("mcp_resources", "The resources that MCP servers offer")
_MAX_PAGES, _MAX_ITEMS = 100, 1_000_000
# By the tool's name: the method, the result's member that holds the list, and the description's words for it.
_LISTS = {
    "list_mcp_resources": ("resources/list", "resources", "resources"),
    "list_mcp_resource_templates": ("resources/templates/list", "resourceTemplates", "URI templates"),
}


class _ResourceBackend(PythonBackend):
    """Names a call as a tool of each server that it reads, so a rule on `mcp__crm__*` covers its resources."""

    has_aliases = True

    def __init__(self, servers: Sequence[Server], tool: Tool) -> None:
        super().__init__(tool)
        self._servers = servers

    def names_for(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        name = arguments.get("server")
        read = (
            one
            for one in self._servers
            if name is None or normalize_name(name) in map(normalize_name, (one.name, one.prefix))
        )
        return (*super().names_for(arguments), *(one.prefix + self.tool.name for one in read))


class ResourceTools:
    """The three resource tools, over the servers that are not hidden."""

    def __init__(self, sources: Sequence[Source]) -> None:
        servers = (source for source in sources if isinstance(source, Server))
        self._servers = [server for server in servers if server.entry and server.entry.exposure != "hidden"]

    def __call__(self) -> Sequence[Tool]:
        """Give the tools, unless every server is known to have no resources."""
        may_have_some = False
        for server in self._servers:
            if server.has_resources and server.entry and server.entry.exposure == "direct":
                return self._direct_tools
            may_have_some = may_have_some or server.has_resources or server.state == "connecting"
        return self._tools if may_have_some else ()

    @cached_property
    def _direct_tools(self) -> list[Tool]:
        return [replace(tool, exposure="direct") for tool in self._tools]

    @cached_property
    def _tools(self) -> list[Tool]:
        make = partial(
            Tool, read_only=True, namespace=_NAMESPACE, _make_backend=partial(_ResourceBackend, self._servers)
        )
        listers = [
            make(
                name=name,
                description=f"List one page of a server's {what}, or with no `server` all of them. "
                f"Gives {{{member}: [{{server, ...}}], nextCursor?}}.",
                input_schema=_schema("server", "cursor", required=False),
                handler=partial(self._list, method, member),
            )
            for name, (method, member, what) in _LISTS.items()
        ]
        reader = make(
            name="read_mcp_resource",
            description="Read a server's resource. Gives {server, uri, contents: [{text} or {blob, mimeType}]}.",
            input_schema=_schema("server", "uri", required=True),
            handler=self._read,
        )
        return [*listers, reader]

    async def _read(self, server: str, uri: str, ctx: Context) -> dict[str, Any]:
        chosen = self._named(server, ctx)
        result = await _request(chosen, "resources/read", uri, ctx)
        return {"server": chosen.name, "uri": uri, "contents": result.get("contents", [])}

    async def _list(
        self, method: str, member: str, ctx: Context, server: str | None = None, cursor: Any = None
    ) -> dict[str, Any]:
        if server is not None:
            chosen = self._named(server, ctx)
            page = await _request(chosen, method, cursor, ctx)
            following = {"nextCursor": page["nextCursor"]} if page.get("nextCursor") else {}
            return {"server": chosen.name, member: _visible_items(chosen, page.get(member)), **following}
        servers = self._allowed_servers(ctx)
        await call_state_of(ctx).pipeline.toolbox.wait_for_tools(servers)
        servers = [one for one in servers if one.has_resources]
        lists = await asyncio.gather(
            *(_list_all_pages(one, method, member, ctx) for one in servers), return_exceptions=True
        )
        errors = [str(found) for found in lists if not isinstance(found, list)]
        items = [item for found in lists if isinstance(found, list) for item in found]
        return {member: items, **({"errors": errors} if errors else {})}

    def _allowed_servers(self, ctx: Context) -> list[Server]:
        """List the servers that the calling run may use."""
        allowed = call_state_of(ctx).pipeline.toolbox.sources
        return [server for server in self._servers if server in allowed]

    def _named(self, name: str, ctx: Context) -> Server:
        """Find a server by its name or namespace, or by a loose spelling that fits only one."""
        servers = self._allowed_servers(ctx)
        exact = [one for one in servers if name in (one.name, one.namespace.name)]
        fitting = exact or [one for one in servers if normalize_name(one.name) == normalize_name(name)]
        if len(fitting) != 1:
            raise ToolError(f"There is no server {name[:100]!r}. These are: {', '.join(one.name for one in servers)}")
        return fitting[0]


def _schema(*names: str, required: bool) -> dict[str, Any]:
    # A cursor is whatever the server wrote.
    properties = {name: {} if name == "cursor" else {"type": "string"} for name in names}
    required_names = list(names) if required else []
    return {"type": "object", "properties": properties, "required": required_names, "additionalProperties": False}


async def _request(server: Server, method: str, subject: Any, ctx: Context) -> dict[str, Any]:
    """Make a request of a server. Reading changes nothing, so it may be sent again."""
    async with server.slot() as admitted:
        return await server.send(
            lambda connection: connection.request_resources(method, subject, running_call(ctx)),
            admitted,
            may_repeat=True,
        )


async def _list_all_pages(server: Server, method: str, member: str, ctx: Context) -> list[dict[str, Any]]:
    """Give the items on all pages of a server's list."""

    async def fetch(cursor: Any) -> tuple[list[dict[str, Any]], Any]:
        page = await _request(server, method, cursor, ctx)
        return _visible_items(server, page.get(member)), page.get("nextCursor")

    try:
        return await all_pages(fetch, encode, most_pages=_MAX_PAGES, most_items=_MAX_ITEMS)
    except TooLong as error:
        raise ToolError(f"MCP server {server.name!r}: {error}. List them with `server` and `cursor`") from None


def _visible_items(server: Server, items: object) -> list[dict[str, Any]]:
    """Give a page's items, each with its server.

    Icons and MCP Apps' pages are left out: only a window could show them.
    """
    return [
        {**{key: value for key, value in item.items() if key != "icons"}, "server": server.name}
        for item in (items if isinstance(items, list) else ())
        if isinstance(item, dict) and not str(item.get("uri", item.get("uriTemplate"))).startswith("ui://")
    ]
