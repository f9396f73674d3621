"""Arguments that are declared secret: finding them by name, and masking their values in text."""

import html
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import SchemaGraph, list_at, map_at
from toolweave_bridge.values.encoding import decode, encode

MASK = "[secret]"
# A name counts at any depth. One that begins so is a regular expression, for the names of the arguments themselves.
PATTERN_PREFIX = "pattern:"

_SAME_VALUE = ("allOf", "anyOf", "oneOf", "then", "else")
_UNNAMED_MEMBERS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)

# A shorter value would turn up in ordinary text.
_MIN_CHARACTERS = 3
# A secret is sought by its start, so that one which was cut short is found too.
_HEAD_CHARACTERS = 32
# These bound the work of masking one message.
_MAX_SECRETS, _MAX_CHARACTERS, _MAX_COMPARISONS, _MAX_ESCAPINGS = 10_000, 1 << 14, 5_000_000, 3
_MAX_PARSED_CHARACTERS = 1 << 18
# So many are found faster one by one than by looking up each place in a text.
_FEW_SECRETS = 100

_JSON_START = re.compile(r"\s{0,100}[{\[]")
_BYTE = r"(?:%|\\x)"
_ESCAPE = re.compile(
    rf"(?P<utf8>{_BYTE}(?:[cd].|e.{_BYTE}[89ab].|f.(?:{_BYTE}[89ab].){{2}}){_BYTE}[89ab].)"
    r"|(?P<utf16>\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2})"
    rf"|{_BYTE}(?P<byte>[\da-f]{{2}})|\\(?:(?-i:U)00(?P<long>[\da-f]{{6}})|u(?P<unit>[\da-f]{{4}}))"
    r"""|\\(?P<character>[\W_bfnrt])|(?P<entity>&#?\w{2,8};)|(?P<quote>['"])(?P=quote)""",
    re.IGNORECASE,
)
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


def marked_secret(schema: Mapping[str, Any]) -> set[str]:
    """List the members that a JSON Schema calls write-only or passwords, by whatever way it leads to that mark."""
    parts = list(_objects_in(schema))
    marked = [part for part in parts if part.get("writeOnly") is True or part.get("format") == "password"]
    if not marked:
        return set()
    document = SchemaGraph(schema)
    # For each part, those that a mark on it makes secret too.
    parents = defaultdict(list)
    for part in parts:
        members = (*_schemas_under(part, _UNNAMED_MEMBERS), *map_at(part, "patternProperties").values())
        for inner in (*_applied_with(part, document), *members):
            parents[id(inner)].append(part)
    secret = {id(part) for part in _reachable(marked, lambda part: parents[id(part)])}
    names = {name for part in parts for name, member in map_at(part, "properties").items() if id(member) in secret}
    # The arguments themselves have no name by which to mask those of them that are not listed.
    for root in _reachable([schema], lambda part: _applied_with(part, document)):
        patterns = [pattern for pattern, member in map_at(root, "patternProperties").items() if id(member) in secret]
        if any(
            id(other) in secret for other in _schemas_under(root, ("additionalProperties", "unevaluatedProperties"))
        ):
            listed = "|".join(map(re.escape, map_at(root, "properties")))
            patterns.append(rf"^(?!(?:{listed})$)")
        names.update(PATTERN_PREFIX + pattern for pattern in patterns)
    return names


def _reachable(starts: Iterable[Any], following: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Give these and all that follows from them, each once. A schema built in Python may hold itself."""
    waiting, seen = list(starts), set()
    while waiting:
        part = waiting.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += following(part)


def _objects_in(schema: object) -> Iterator[Mapping[str, Any]]:
    """Give every object in a schema, at any depth."""

    def members(part: Any) -> Iterable[Any]:
        if isinstance(part, Mapping):
            return part.values()
        return part if isinstance(part, list | tuple) else ()

    return (part for part in _reachable([schema], members) if isinstance(part, Mapping))


def _schemas_under(schema: Mapping[str, Any], keywords: Iterable[str]) -> list[Mapping[str, Any]]:
    """List the schemas under these keywords."""
    found = (part for keyword in keywords for part in list_at(schema, keyword) or [schema.get(keyword)])
    return [part for part in found if isinstance(part, Mapping)]


def _applied_with(schema: Mapping[str, Any], document: SchemaGraph) -> list[Mapping[str, Any]]:
    """List the schemas that apply to the same value as this one."""
    targets = [target for _, target in document.references(schema) if isinstance(target, Mapping)]
    return [*targets, *_schemas_under(schema, _SAME_VALUE)]


def has_patterns(names: Collection[str]) -> bool:
    """Say whether any of the secret names is a regular expression."""
    return any(name.startswith(PATTERN_PREFIX) for name in names)


def matching_names(keys: Iterable[str], names: Collection[str]) -> set[str]:
    """List those of the arguments' own keys that a pattern among `names` makes secret."""
    patterns = [name.removeprefix(PATTERN_PREFIX) for name in names if name.startswith(PATTERN_PREFIX)]
    if not patterns:
        return set()
    return {key for key in keys if any(_matches(pattern, key) for pattern in patterns)}


def _matches(pattern: str, key: str) -> bool:
    checkpoint()
    try:
        return len(key) > 256 or bool(re.search(pattern, key))
    except re.error:
        # JSON Schema's dialect is not quite Python's. In doubt, the value is hidden.
        return True


def masked(arguments: Any, names: Collection[str]) -> Any:
    """Copy the arguments, with a mask in place of each secret one."""

    def copy(value: Any, secret_keys: Collection[str] = ()) -> Any:
        checkpoint()
        if isinstance(value, dict):
            return {key: MASK if key in names or key in secret_keys else copy(one) for key, one in value.items()}
        if isinstance(value, list):
            return [copy(item) for item in value]
        return MASK if _is_json_with_secret(value, names) else value

    return copy(arguments, matching_names(arguments, names) if isinstance(arguments, dict) else ())


def secret_values(arguments: Any, names: Collection[str]) -> set[str]:
    """List the text of the secret arguments, up to one more than can be masked."""
    values: set[str] = set()

    def gather(value: Any, is_secret: bool, secret_keys: Collection[str] = ()) -> None:
        checkpoint()
        if len(values) > _MAX_SECRETS:
            return
        if isinstance(value, dict):
            for key, member in value.items():
                gather(member, is_secret or key in names or key in secret_keys)
        elif isinstance(value, list):
            for item in value:
                gather(item, is_secret)
        elif is_secret and type(value) in (str, int, float) and len(text := str(value)) >= _MIN_CHARACTERS:
            values.add(text[:_MAX_CHARACTERS])
        elif _is_json_with_secret(value, names) and len(value) <= _MAX_PARSED_CHARACTERS:
            with suppress(ValueError, RecursionError):
                gather(decode(value), False)

    gather(arguments, False, matching_names(arguments, names) if isinstance(arguments, dict) else ())
    return values


def _is_json_with_secret(value: Any, names: Collection[str]) -> bool:
    """Say whether a value is an object written as text, as a model may send one, that names a secret member."""
    return isinstance(value, str) and bool(_JSON_START.match(value)) and any(f'"{name}"' in value for name in names)


def remember_prefixes(starts: set[str], secrets: Iterable[str]) -> None:
    """Add enough of each secret to `starts` to find it again, in bounded memory."""
    if len(starts) <= _MAX_SECRETS:
        starts.update(secret[:_HEAD_CHARACTERS] for secret in secrets)


def names_holding(arguments: Any, secrets: Collection[str]) -> set[str]:
    """List the arguments in which a tool passes on a secret that it was given."""
    members = arguments.items() if isinstance(arguments, dict) else ()
    return {name for name, value in members if shows_secret(encode(value).decode(), secrets)}


def shows_secret(text: str, secrets: Collection[str]) -> bool:
    """Say whether a text holds any of the secrets, escaped or not. With too many to look for, assume so."""
    if len(secrets) > _MAX_SECRETS:
        return True
    return bool(secrets) and any(any(_find_secrets(piece, secrets)) for piece in _overlapping_pieces(text))


def masked_text(text: str, secrets: Collection[str]) -> str:
    """Mask each secret in a message, as it is or escaped for JSON, Python, a URL, HTML or SQL. A long one is cut."""
    if not secrets:
        return text
    if len(secrets) > _MAX_SECRETS:
        return f"The message is withheld, since it could hold any of over {_MAX_SECRETS:,} secrets"
    searched = text[: min(_MAX_CHARACTERS, _MAX_COMPARISONS // len(secrets))]
    shown = len(searched)
    if len(searched) < len(text):
        # The last characters before a cut may begin a secret.
        shown -= len(searched) // 8
    return _with_masks(searched, secrets, shown) + "…" * (shown < len(text))


def masked_whole(text: str, secrets: Collection[str]) -> str:
    """Do as `masked_text`, and cut nothing. A long text that holds very many secrets is masked as one."""
    return _with_masks(text, secrets, len(text)) if len(text) * len(secrets) < 40 * _MAX_COMPARISONS else MASK


class SecretFinder:
    """Tells which of many secrets a text holds, in a time that does not grow with their number."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._by_head: dict[str, set[str]] = defaultdict(set)
        for secret in secrets:
            for form in _forms_of(secret, secret):
                self._by_head[form[:_HEAD_CHARACTERS].replace("+", " ")].add(secret)
        # The lengths of the heads that begin with each few characters.
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for head in self._by_head:
            self._lengths[head[:_MIN_CHARACTERS]].add(len(head))

    def secrets_in(self, text: str) -> set[str]:
        heads: set[str] = set()
        for piece in _overlapping_pieces(text) if self._by_head else ():
            for _ in range(_MAX_ESCAPINGS + 1):
                checkpoint()
                heads.update(self._heads_in(piece.replace("+", " ")))
                piece, escaped = _ESCAPE.sub(_character_of, piece), piece
                if piece == escaped:
                    break
        return {secret for head in heads for secret in self._by_head[head]}

    def _heads_in(self, text: str) -> Iterator[str]:
        if len(self._by_head) <= _FEW_SECRETS:
            return (head for head in self._by_head if head in text)
        lengths = self._lengths
        parts = (
            text[at : at + size] for at in range(len(text)) for size in lengths.get(text[at : at + _MIN_CHARACTERS], ())
        )
        return (part for part in parts if part in self._by_head)


def _overlapping_pieces(text: str) -> Iterator[str]:
    """Cut a text into pieces that overlap by more than a secret's start takes when it is escaped."""
    return (text[start : start + _MAX_CHARACTERS] for start in range(0, len(text), _MAX_CHARACTERS - 1024))


def _with_masks(text: str, secrets: Collection[str], shown: int) -> str:
    """Give a text's first `shown` characters, with a mask in place of each secret."""
    ends: dict[int, int] = {}
    for start, end in _find_secrets(text, secrets):
        ends[start] = max(end, ends.get(start, 0))
    parts: list[str] = []
    at = 0
    for start, end in sorted(ends.items()):
        if at <= start < shown:
            parts += text[at:start], MASK
        at = max(at, end)
    return "".join([*parts, text[at:shown]])


def _find_secrets(text: str, secrets: Collection[str]) -> Iterator[tuple[int, int]]:
    """Give the start and end of each secret in the text, after undoing each level of escaping in turn."""
    # A secret may itself look escaped, and is then undone along with the text. A URL's query has + for a space.
    forms = {form.replace("+", " ") for secret in secrets for form in _forms_of(secret[: len(text)], secret)}
    offsets: Sequence[int] = range(len(text) + 1)
    for _ in range(_MAX_ESCAPINGS + 1):
        spaced = text.replace("+", " ")
        for form in forms:
            checkpoint()
            end = 0
            while (start := spaced.find(form[:_HEAD_CHARACTERS], end)) >= 0:
                checkpoint()
                end = _end_of(form, spaced, start)
                yield offsets[start], offsets[end]
        if not _ESCAPE.search(text):
            return
        text, offsets = _unescaped(text, offsets)


def _forms_of(start: str, secret: str) -> Iterator[str]:
    """Give the start of a secret, and what each unescaping makes of it."""
    yield start if len(start) >= _HEAD_CHARACTERS else secret[:_HEAD_CHARACTERS]
    for _ in range(_MAX_ESCAPINGS):
        checkpoint()
        plainer = _ESCAPE.sub(_character_of, start)
        if plainer == start or len(plainer) < _MIN_CHARACTERS:
            return
        yield plainer
        start = plainer


def _end_of(secret: str, text: str, start: int) -> int:
    """Find how far the text goes on as the secret does."""
    return start + bisect_left(range(len(secret)), True, key=lambda at: not text.startswith(secret[: at + 1], start))


def _unescaped(text: str, offsets: Sequence[int]) -> tuple[str, list[int]]:
    """Undo one level of escaping. `offsets` gives the place of each character in the original text."""
    parts: list[str] = []
    kept: list[int] = []
    at = 0
    for escape in _ESCAPE.finditer(text):
        if len(character := _character_of(escape)) == 1:
            parts += text[at : escape.start()], character
            kept += offsets[at : escape.start() + 1]
            at = escape.end()
    return "".join([*parts, text[at:]]), [*kept, *offsets[at:]]


def _character_of(escape: re.Match[str]) -> str:
    """Give what an escape stands for, or the escape itself if it stands for nothing."""
    with suppress(ValueError):
        match escape.lastgroup:
            case "utf8" | "utf16" as encoding:
                digits = re.sub(r"%|\\[xu]", "", escape[0].lower())
                return bytes.fromhex(digits).decode("utf-8" if encoding == "utf8" else "utf-16-be")
            case "byte" | "long" | "unit" as group:
                return chr(int(escape[group], 16))
            case "character":
                return _CONTROLS.get(escape["character"], escape["character"])
            case "entity":
                return html.unescape(escape[0])
            case "quote":
                return escape["quote"]
    return escape[0]
