"""From the bytes of an OpenAPI document to its parts. A reference is followed only within it."""

import json
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec

from toolweave_bridge.errors import UsageError
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import at_pointer
from toolweave_mcp.config.reading import Members, fence_in, members
from toolweave_mcp.openapi.addresses import PLACEHOLDER

MAX_MEBIBYTES = 128
_LONGEST_CHAIN, _LONGEST_URL = 32, 2048
_JSON_START = re.compile(rb"\s*(?:[{\[]|/[/*])")
_CONVERT = (
    "it is Swagger 2, and only OpenAPI 3 is read. Convert it with: npx swagger2openapi DOCUMENT --outfile openapi.json"
)

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
# Unlike msgspec, this takes half a surrogate pair and a number that is out of range.
_decode = json.JSONDecoder(parse_constant=str).decode


class Unreadable(Exception):
    """A part of a document cannot be used. The message says why, in words that may follow the part's name."""


class Document:
    """An OpenAPI 3 document. Making one raises `UsageError` if it is none, and suits sliced work.

    In JSON, each path and component is decoded only when it is asked for, so those are not to be read from `root`.
    """

    def __init__(self, content: bytes) -> None:
        self.root = _checked(_parsed(content.removeprefix(b"\xef\xbb\xbf")))
        self._targets: dict[str, object] = {}

    def target_of(self, reference: str) -> object:
        """Give what a reference leads to, or None if that is nothing or lies in another document."""
        if reference not in self._targets:
            self._targets[reference] = self._at(unquote(reference[1:])) if reference.startswith("#/") else None
        return self._targets[reference]

    def section(self, *keys: str) -> Members:
        """Give the object that some keys lead to, such as the paths, or an empty one."""
        found = members(self._at("".join(f"/{key}" for key in keys)))
        return {name: _decoded_in(found, name) for name in list(found)}

    def _at(self, pointer: str) -> object:
        part: object = self.root
        for segment in pointer.split("/")[1:]:
            key = segment.replace("~1", "/").replace("~0", "~")
            part = _decoded_in(part, key) if isinstance(part, dict) else at_pointer(part, f"/{segment}")
        return part

    def resolved(self, part: object, what: str) -> Members:
        """Give an object, or the one that it refers to. Raise `Unreadable`, which calls it `what`, if there is none."""
        for _ in range(_LONGEST_CHAIN):
            if not isinstance(part, dict):
                raise Unreadable(f"{what} is not an object")
            if not isinstance(reference := part.get("$ref"), str):
                return part
            if not isinstance(target := self.target_of(reference), dict):
                where = "is not in the document" if reference.startswith("#") else "is in another file, and is not read"
                raise Unreadable(f"{what} refers to {reference[:200]}, which {where}")
            # What stands beside a reference, such as a description, wins.
            part = target | {key: value for key, value in part.items() if key != "$ref"} if len(part) > 1 else target
        raise Unreadable(f"{what} refers to itself")

    def resolved_or_empty(self, part: object) -> Members:
        """Do as `resolved`, for a part that an operation can do without."""
        with suppress(Unreadable):
            return self.resolved(part, "it")
        return {}


def text_at(part: Members, key: str) -> str:
    """Give the text under a key. A value of any other kind counts as empty."""
    value = part.get(key)
    return value.strip() if isinstance(value, str) else ""


def is_true(value: object) -> bool:
    """Read a flag, even if it is in quotes or is a word of YAML 1.1."""
    return value is True or (isinstance(value, str) and value.lower() in ("true", "yes", "on"))


def server_urls(part: Members) -> list[str]:
    """List the `servers` of a document, path or operation, with their variables at their defaults."""
    servers = part.get("servers")
    return [_url_of(members(server)) for server in servers] if isinstance(servers, list) else []


def _url_of(server: Members) -> str:
    variables = members(server, "variables")

    def filled(placeholder: re.Match[str]) -> str:
        checkpoint()
        if placeholder[1] not in variables:
            return placeholder[0]
        default = members(variables, placeholder[1]).get("default")
        return str(default)[:_LONGEST_URL] if isinstance(default, str | int | float) else ""

    # In one pass, or defaults that name other variables could double the text again and again.
    return PLACEHOLDER.sub(filled, text_at(server, "url")[:_LONGEST_URL])[:_LONGEST_URL].rstrip("/")


def _parsed(content: bytes) -> Any:
    """Parse JSON or YAML. The content decides, since a name or a media type is often wrong."""
    try:
        text = content.decode()
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError("it is not UTF-8 text. Save it as UTF-8")
    if text.lstrip().startswith("<"):
        raise UsageError("it is HTML or XML. Give the JSON or YAML itself, and not a page that shows it")
    checkpoint()
    if is_json := _JSON_START.match(content):
        with suppress(ValueError, RecursionError):
            return _outline(content)
    try:
        if is_json:
            # This names the line of a fault.
            return _decode(text)
        from toolweave_mcp.openapi.yaml_reading import parse_yaml

        return parse_yaml(text)
    except (ValueError, RecursionError) as error:
        fence = fence_in(text.lstrip().partition("\n")[0])
        raise UsageError(fence or f"it is not valid {'JSON' if is_json else 'YAML'}: {error}") from None


def _outline(content: bytes) -> Members:
    """Split JSON into its paths and components. Much of a large document is examples and events that nothing uses."""
    root: Members = _split(content)
    for key in root.keys() & {"paths", "components"}:
        checkpoint()
        root[key] = _split(root[key])
    components = members(root, "components")
    for kind in components:
        checkpoint()
        with suppress(msgspec.ValidationError):
            components[kind] = _split(components[kind])
    for key in ("openapi", "info", "servers", "security"):
        _decoded_in(root, key)
    return root


def _decoded_in(holder: Members, key: str) -> Any:
    """Give an object's member, and first decode it if it is still JSON."""
    if isinstance(member := holder.get(key), msgspec.Raw):
        checkpoint()
        holder[key] = None
        # What cannot be decoded is reported as missing, by whatever needs it.
        with suppress(ValueError, RecursionError):
            holder[key] = _decode(bytes(member).decode())
    return holder.get(key)


def _checked(root: Any) -> Members:
    if not isinstance(root, dict):
        raise UsageError("it is empty" if root is None else "it is no OpenAPI document, since it holds no object")
    if "openapi" not in root:
        is_swagger = root.keys() & {"swagger", "swaggerVersion"}
        raise UsageError(_CONVERT if is_swagger else "it is no OpenAPI document, since it has no `openapi` member")
    if (version := str(root["openapi"]).strip()).partition(".")[0] != "3":
        raise UsageError(_CONVERT if version.startswith("2") else f"it is OpenAPI {version[:20]}, and only 3 is read")
    if not isinstance(root.get("paths"), dict | None):
        raise UsageError("its `paths` is not an object")
    return root
