"""From a configuration file to its document, or to an error that names the file and its fault."""

import json
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.encoding import MAX_DEPTH, TOO_DEEP

Members = dict[str, Any]

# What a web page or a word processor puts in place of a space or a quote, or between two letters.
_LOOKALIKE = re.compile("[\u00a0\u00ad\u2000-\u200f\u2018\u2019\u201c-\u201e\u202f\u2060\u3000\ufeff]")
_ONLY_COMMENTS = re.compile(r"(?:\s|//[^\n]*|/\*.*?\*/)*+", re.DOTALL)


def read_bytes(path: Path, max_mebibytes: int = 16) -> bytes:
    """Read a file of a bounded size, or raise `UsageError`."""
    try:
        with path.open("rb") as file:
            content = file.read((max_mebibytes << 20) + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise UsageError(f"Cannot read {str(path)!r}: no file can have that name") from None
    if len(content) > max_mebibytes << 20:
        raise UsageError(f"Cannot read {path}: it is larger than {max_mebibytes} MiB")
    return content


def as_text(content: bytes, path: Path) -> str:
    """Decode a file's content as UTF-8, or raise `UsageError`."""
    refusal = UsageError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8")
    # UTF-16 with no byte order mark would decode, with a NUL beside each letter.
    if b"\0" in content:
        raise refusal
    try:
        return content.decode("utf-8-sig")
    except UnicodeError:
        raise refusal from None


def has_content(text: str) -> bool:
    """Say whether a file's text holds more than white space and JSON's comments."""
    return not _ONLY_COMMENTS.fullmatch(text)


def parse(content: bytes, path: Path) -> Members:
    """Parse a file that names servers. It must hold an object, and give no key two values."""
    document = parse_value(content, path, refuses_conflicts=True)
    if not isinstance(document, dict):
        raise UsageError(f'Cannot read {path}: it must hold an object, such as {{"mcpServers": {{...}}}}')
    return document


def parse_value(content: bytes, path: Path, *, refuses_conflicts: bool) -> Any:
    """Parse a file's content as TOML, or as JSON with comments and trailing commas."""
    text = as_text(content, path)
    if not has_content(text):
        return {}
    try:
        if path.suffix.lower() == ".toml":
            return _shallow(tomllib.loads(text))
        return _shallow(_parse_json(text, _without_conflicts if refuses_conflicts else dict))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: {_cause(text, str(error).replace('<string>:', 'line '))}") from None


def _shallow(document: Any) -> Any:
    """Give a document back, unless it is too deep for the code that walks it by recursion."""
    level: list[Any] = [[document]]
    for _ in range(MAX_DEPTH + 1):
        inner = (one for outer in level for one in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [one for one in inner if isinstance(one, dict | list)]):
            return document
    raise ValueError(TOO_DEEP)


def _parse_json(text: str, make_object: Any) -> Any:
    try:
        return json.loads(text, object_pairs_hook=make_object)
    except json.JSONDecodeError:
        # It is a thousand times slower, and some clients keep megabytes of history in the same file.
        import json5

        return json5.loads(text, object_pairs_hook=make_object)


def _without_conflicts(pairs: Any) -> Members:
    """Make an object of its pairs, and refuse a key that has two different values."""
    members = dict(pairs)
    if len(members) < len(pairs) and (conflicts := {name for name, value in pairs if members[name] != value}):
        raise ValueError(f"{min(conflicts)!r} is given twice, with different values")
    return members


def _cause(text: str, complaint: str) -> str:
    """Explain a parser's complaint, where pasting is what spoiled the text."""
    if fence := fence_in(text):
        return fence
    if re.match(r'\s*"[^"\n]*"\s*:', text):
        return "it begins with a key. Put { and } around the whole text"
    if place := re.search(r"line (\d+)(?:, | .* at )column (\d+)", complaint):
        line = "".join(text.split("\n")[int(place[1]) - 1 :][:1])
        # A parser may stop one character past it.
        if character := lookalike_in(line[: int(place[2])][-2:]):
            return f"line {place[1]} has {character} near column {place[2]}. Type it again"
    return complaint


def fence_in(text: str) -> str | None:
    """Tell of the first Markdown fence in a text, if it has one."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.lstrip().startswith(("```", "~~~")):
            return f"line {number} is a Markdown fence. Keep only what is between the fences"
    return None


def lookalike_in(text: str) -> str | None:
    """Name the first character that is invisible, or only looks like a space or a quote."""
    found = _LOOKALIKE.search(text)
    return found and f"a {unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X})"


def members(value: object, *keys: str) -> Members:
    """Give the object that some keys lead to in a document, or an empty one."""
    for key in keys:
        value = members(value).get(key)
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[Any]:
    """Give a setting that should be a list as one. People leave out the brackets around a single item."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def names(value: object) -> list[str]:
    """Give the names that a setting lists."""
    return [item.strip() for item in items(value) if isinstance(item, str)]
