"""Server objects of the calling program, in what it passes as `mcp`. They are recognised without importing the SDK."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

from toolweave_bridge.errors import UsageError

# By package and name. The SDK's own `FastMCP` is of its version 1, and so leads to the error about that version.
_CLASSES = {("mcp", "Server"), ("mcp", "MCPServer"), ("mcp", "FastMCP"), ("fastmcp", "FastMCP")}


class ServerObject(Protocol):
    """The SDK's `MCPServer` or low-level `Server`, or a `fastmcp.FastMCP`."""

    @property
    def name(self) -> str: ...

    def run(self, *args: Any, **kwargs: Any) -> Any: ...


def is_server_object(value: object) -> TypeGuard[ServerObject]:
    return any((kind.__module__.partition(".")[0], kind.__name__) in _CLASSES for kind in type(value).__mro__)


def without_objects(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, ServerObject]]:
    """Take the server objects out of a dictionary. Give what is left, and the objects by the names of their entries.

    The dictionary has its servers under `mcpServers`, is itself a map of servers, or is one object's entry.
    """
    if is_server_object(config.get("server")):
        config = {"mcpServers": {config["server"].name: config}}
    elif "mcpServers" not in config and any(map(_object_in, config.values())):
        config = {"mcpServers": config}
    entries = config.get("mcpServers")
    if not isinstance(entries, Mapping):
        return config, {}
    objects = {name: found for name, entry in entries.items() if (found := _object_in(entry)) is not None}
    if not all(isinstance(name, str) for name in objects):
        raise UsageError("Bad `mcp`: a server's name must be text")
    return {**config, "mcpServers": {**entries, **{name: _settings_in(entries[name]) for name in objects}}}, objects


def _object_in(entry: object) -> ServerObject | None:
    found = entry.get("server") if isinstance(entry, Mapping) else entry
    return found if is_server_object(found) else None


def _settings_in(entry: object) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key != "server"} if isinstance(entry, Mapping) else {}
