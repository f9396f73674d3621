"""Media types, and how a script holds bytes."""

import re
from typing import Any, Literal

MediaKind = Literal["json", "form", "multipart", "text", "binary"]

_TOKEN = r"[\w!#$&^.+*-]{1,127}"
MEDIA_TYPE = re.compile(rf"{_TOKEN}/{_TOKEN}(?: *;[ -~]{{0,200}})?", re.ASCII)
_JSON = re.compile(r".*[/+]json|.*/x-(?:amz-)?json(?:-[\d.]+)?")
_TEXT = re.compile(r"text/.*|.*[/+-](?:xml|yaml|ndjson|jsonl|jsonlines|json-seq|javascript|graphql|sql|csv|toml|jwt)")

# Bytes reach the host as base64 text, so a bare string could mean either. An answer's file fits this too.
FILE_ARGUMENT: dict[str, Any] = {
    "type": "object",
    "description": "A file. Give `text` or `blob`.",
    "properties": {
        "text": {"type": "string"},
        "blob": {"type": "string", "description": "Base64, or a Uint8Array."},
        "name": {"type": "string"},
        "mimeType": {"type": "string"},
    },
}
# As MCP's resources are, so that `file()` takes it.
FILE_RESULT: dict[str, Any] = {
    "type": "object",
    "description": "A file, with base64 in `blob`. `file(data)` hands it to the user.",
    "properties": {name: {"type": "string"} for name in ("uri", "mimeType", "blob")},
    "required": ["uri", "mimeType", "blob"],
}


def essence_of(media_type: str) -> str:
    """Give a media type without its parameters, in lower case."""
    return media_type.partition(";")[0].strip().lower()


def kind_of(media_type: str) -> MediaKind:
    """Say how content of a media type is written."""
    essence = essence_of(media_type)[:300]
    if _JSON.fullmatch(essence):
        return "json"
    if essence == "application/x-www-form-urlencoded":
        return "form"
    if essence.startswith("multipart/"):
        return "multipart"
    return "text" if _TEXT.fullmatch(essence) or "charset=" in media_type.lower() else "binary"
