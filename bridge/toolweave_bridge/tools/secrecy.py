"""Arguments that are declared secret. A name counts at any depth."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

MASK = "[secret]"
# A shorter value would turn up in ordinary text.
_MIN_CHARACTERS = 3
# Of lists and maps around a secret. A schema built in Python may hold itself.
_MAX_DEPTH = 5


def marked_secret(schema: object) -> Iterator[str]:
    """The properties that a schema calls write-only or passwords, as pydantic does a `SecretStr`."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(part := waiting.pop(), Mapping | list) or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, Mapping) and isinstance(members := part.get("properties"), Mapping):
            yield from (name for name, member in members.items() if _is_marked(member))
        waiting += part.values() if isinstance(part, Mapping) else part


def _is_marked(member: object, depth: int = 0) -> bool:
    if not isinstance(member, Mapping):
        return False
    choices = member["anyOf"] if isinstance(member.get("anyOf"), list) else ()
    inner = (member.get("items"), member.get("additionalProperties"), *choices)
    is_marked = member.get("writeOnly") is True or member.get("format") == "password"
    return is_marked or (depth < _MAX_DEPTH and any(_is_marked(form, depth + 1) for form in inner))


def names_holding(arguments: Any, secrets: Collection[str]) -> set[str]:
    """The arguments in which a tool passes on a secret that it was given."""
    members = arguments.items() if isinstance(arguments, dict) else ()
    return {name for name, value in members if masked_text(repr(value), secrets) != repr(value)}


def masked(value: Any, names: Collection[str]) -> Any:
    if names and isinstance(value, dict):
        return {key: MASK if key in names else masked(member, names) for key, member in value.items()}
    return [masked(item, names) for item in value] if names and isinstance(value, list) else value


def secret_texts(value: Any, names: Collection[str], *, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from secret_texts(member, names, is_secret=is_secret or key in names)
    elif isinstance(value, list):
        for item in value:
            yield from secret_texts(item, names, is_secret=is_secret)
    elif is_secret and type(value) in (str, int) and len(str(value)) >= _MIN_CHARACTERS:
        yield str(value)


def masked_text(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK).replace(repr(secret)[1:-1], MASK)
    return text
