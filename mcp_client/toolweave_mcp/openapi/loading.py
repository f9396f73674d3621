"""Loading an API: getting its document, and making a tool of each operation."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx2

from toolweave_bridge.catalog import as_identifier_pattern
from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.slicing import checkpoint, sliced_once
from toolweave_bridge.tools.tool import Namespace, Tool, no_handler
from toolweave_mcp.config.entries import ApiEntry, matches
from toolweave_mcp.config.reading import members, read_bytes
from toolweave_mcp.limiter import CallLimiter
from toolweave_mcp.naming import plain_name, tool_names
from toolweave_mcp.openapi.addresses import Route, Routes, route_of, without_secrets
from toolweave_mcp.openapi.backend import ApiBackend
from toolweave_mcp.openapi.caller import MAX_REDIRECTS, Access, Caller
from toolweave_mcp.openapi.document import MAX_MEBIBYTES, Document, server_urls, text_at
from toolweave_mcp.openapi.operations import Operation, Skipped, name_from_route, read_operations
from toolweave_mcp.openapi.requests import RequestBuilder
from toolweave_mcp.openapi.security import BEARER, Credentials, configured_credentials, schemes_of
from toolweave_mcp.openapi.transport import Response, with_credentials
from toolweave_mcp.secrets import MIN_IN_DATA


class LoadedApi(NamedTuple):
    """All that is kept of a document."""

    namespace: Namespace
    instructions: str
    tools: Sequence[Tool]
    skipped: Sequence[str]


async def load(access: Access, file: Path | None, namespace: Namespace, limiter: CallLimiter) -> LoadedApi:
    """Read an API's document, from `file` or else its URL, while the event loop goes on. Raise `UsageError`."""
    content = await asyncio.to_thread(read_bytes, file, MAX_MEBIBYTES) if file else await _download(access)
    where = file or without_secrets(access.entry.openapi)
    try:
        document = await sliced_once(Document, content)
    except UsageError as error:
        raise UsageError(f"Cannot read {where}: {error}") from None
    return await sliced_once(_loaded, document, access, namespace, limiter)


async def _download(access: Access) -> bytes:
    try:
        response = await _get(access, None)
        # Most documents are open to all, and a host's function may well expect a principal.
        if response.status in (401, 403) and access.base.is_origin_of(response.url):
            token = await access.token_of(None)
            response = await _get(access, token) if token else response
        if response.status != 200:
            raise ToolError(f"it answered {response.status_line}")
    except (ToolError, httpx2.InvalidURL) as error:
        raise UsageError(f"Cannot read {without_secrets(access.entry.openapi)}: {error}") from None
    # A portal may put its reader's own key into the examples.
    return bytes(access.config.secrets.mask_bytes(response.content, MIN_IN_DATA))


async def _get(access: Access, token: str | None) -> Response:
    """Request the document, and follow its redirects. Only the API's own origin gets credentials."""
    entry, transport = access.entry, await access.transport()
    own = configured_credentials(entry, access.base, access.config.secrets)
    # It is for the API's answers.
    own.values["header"].pop("accept", None)
    if token:
        own.add(BEARER, token, access.config.secrets)
    url = httpx2.URL(entry.openapi)
    for _ in range(MAX_REDIRECTS + 1):
        credentials = own if access.base.is_origin_of(url) else Credentials()
        request = with_credentials("GET", url, {"accept": "application/json, */*;q=0.8"}, None, credentials)
        response = await transport.exchange(request, seconds=entry.startup_timeout, max_bytes=MAX_MEBIBYTES << 20)
        if not (target := response.redirect_target):
            return response
        if url.scheme == "https" != target.scheme:
            raise ToolError("it redirects from HTTPS to an address that is not secure")
        url = target
    raise ToolError(f"it redirected more than {MAX_REDIRECTS} times")


def _loaded(document: Document, access: Access, namespace: Namespace, limiter: CallLimiter) -> LoadedApi:
    info = members(document.root, "info")
    namespace = Namespace(namespace.name, namespace.description or text_at(info, "title")[:1000])
    server = next(iter(server_urls(document.root)), "")
    declared_path = "".join(server.partition("://")[2].partition("/")[1:]) if "://" in server else server
    caller = Caller(access, schemes_of(document), limiter, declared_path)
    found = list(read_operations(document, access.base, caller.security))
    skipped = [one for one in found if isinstance(one, Skipped)]
    named = _named(namespace.name, [one for one in found if isinstance(one, Operation)], skipped)
    notice = f"Operations that are left out: {len(skipped)}. `toolweave mcp list` says why." if skipped else ""
    instructions = "\n".join(filter(None, [notice, text_at(info, "description")]))
    tools = _make_tools(named, skipped, namespace, access, caller)
    return LoadedApi(namespace, instructions, tools, list(map(str, skipped)))


def _named(namespace: str, operations: Sequence[Operation], skipped: list[Skipped]) -> dict[str, Operation]:
    """Give the operations by their tools' names. Those that share an id each get their method and path after it."""
    counts = Counter(operation.name for operation in operations)
    by_own_name: dict[str, Operation] = {}
    for operation in operations:
        name, route = operation.name, name_from_route(operation.method, operation.path)
        if counts[name] > 1 and name != route:
            name = f"{name}_{route}"
        # `/a/{b}` and `/a/b` give the same words.
        while name in by_own_name:
            name += "_"
        by_own_name[name] = operation
    names = tool_names(namespace, by_own_name)
    clashing = (operation for name, operation in by_own_name.items() if name not in names)
    skipped += (Skipped(one.method, one.path, one.name, "another has the same name") for one in clashing)
    return {name: by_own_name[own_name] for own_name, name in names.items()}


def _make_tools(
    named: Mapping[str, Operation], skipped: Sequence[Skipped], namespace: Namespace, access: Access, caller: Caller
) -> list[Tool]:
    prefix = f"{namespace.name}__"
    plain = {name: plain_name(namespace.name, operation.name) for name, operation in named.items()}
    suffixed = {name.removeprefix(prefix): one.removeprefix(prefix) for name, one in plain.items() if one != name}
    entry = _with_tool_names(access.entry, suffixed)

    def route(name: str, operation: Operation) -> Route:
        own_name = name.removeprefix(prefix)
        is_restricted = entry.exposure_of(own_name) == "hidden" or entry.asks_before(own_name)
        return route_of(name, operation.method, operation.path, is_restricted=is_restricted)

    by_name = {name: route(name, operation) for name, operation in named.items()}
    left_out = (route_of(f"{one.method} {one.path}", one.method, one.path, is_restricted=True) for one in skipped)
    routes = Routes([*by_name.values(), *left_out])
    tools = []
    for name, operation in named.items():
        checkpoint()
        own_name = name.removeprefix(prefix)
        builder = RequestBuilder(operation, by_name[name], routes, access.base, caller.security)
        aliases = () if plain[name] == name else (plain[name], prefix + operation.name)
        approval_rule = f"`ask` of the API {access.config.name}" if entry.asks_before(own_name) else None
        tools.append(
            Tool(
                name=name,
                description=operation.description,
                input_schema=operation.input_schema,
                output_schema=operation.output_schema,
                handler=no_handler,
                read_only=operation.method in ("GET", "HEAD") or matches(own_name, entry.read_only),
                exposure=entry.exposure_of(own_name),
                namespace=namespace,
                cost=entry.cost_of(own_name),
                secret=entry.secret,
                _make_backend=partial(ApiBackend, caller, builder, aliases, approval_rule),
            )
        )
    return tools


def _with_tool_names(entry: ApiEntry, suffixed: Mapping[str, str]) -> ApiEntry:
    """Respell an entry's patterns for tools' names, so that `issues/create` and `issues_create` both find that tool.

    `suffixed` has each name that got a suffix, with the name that it would have had, which must still find it.
    """

    def spellings(pattern: str) -> list[str]:
        mark = "!" if pattern.startswith("!") else ""
        spelled = as_identifier_pattern(pattern.removeprefix(mark))
        others = (name for name, plain in suffixed.items() if fnmatchcase(plain, spelled[:100]))
        return [mark + name for name in (spelled, *others)]

    def respelled(setting: object) -> object:
        if isinstance(setting, dict):
            return {name: value for pattern, value in setting.items() for name in spellings(pattern)}
        return [name for pattern in setting for name in spellings(pattern)] if isinstance(setting, list) else setting

    keys = ("tool_exposure", "include_tools", "exclude_tools", "ask", "read_only", "cost")
    return entry.model_copy(update={key: respelled(getattr(entry, key)) for key in keys})
