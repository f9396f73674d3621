"""The lookups by the names under which a script requests them."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec

from toolweave_bridge.discovery import lookups
from toolweave_bridge.discovery.api import Query, api
from toolweave_bridge.discovery.lookups import LookupFailed, SearchOptions, Text
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.encoding import encode

MAX_REQUEST_BYTES = 1 << 16
_Subjects = Annotated[list[Text | Query], msgspec.Meta(max_length=50)]


async def _list_models(toolbox: Toolbox, kind: str, available: bool) -> list[dict[str, Any]]:
    if kind not in ("classifier", "image", "chat"):
        raise LookupFailed('The type of a model is "classifier", "image" or "chat"')
    return toolbox.models_of(kind, available=available)


# Each with the type of its list of arguments, and how a script calls it.
SERVICES: dict[str, tuple[Callable[..., Awaitable[Any]], Any, str]] = {
    "searchTools": (lookups.search_tools, tuple[Text, SearchOptions | None], "query, {limit?, namespace?}?"),
    "describeTool": (lookups.describe_tool, tuple[Text], "name"),
    "describeNamespace": (lookups.describe_namespace, tuple[Text], "name"),
    "listModels": (_list_models, tuple[Any, bool], "type"),
    "api": (api, tuple[_Subjects], "...(namespace | tool | query | {query?, namespace?, limit?})"),
}


async def look_up(toolbox: Toolbox, name: str, json: bytes | bytearray) -> bytes:
    """Raise `LookupFailed` with a message for the script."""
    service, argument_types, usage = SERVICES[name]
    if len(json) > MAX_REQUEST_BYTES:
        raise LookupFailed(f"The arguments of {name} take over 64 KiB")
    try:
        arguments = msgspec.json.decode(json, type=argument_types)
    except msgspec.DecodeError as error:
        raise LookupFailed(f"Use {name}({usage}): {error}") from None
    return encode(await service(toolbox, *arguments))
