"""A tool's input schema in the form that model providers take. They refuse a whole request over one that they do not.

- Anthropic wants valid draft 2020-12, with no `anyOf`, `oneOf` or `allOf` at the root.
- OpenAI also wants no `enum` or `not` there, `properties` at the root, `items` for each array, and patterns that
  Python compiles.
- Several clients take only objects as the schemas of members.

This form only guides a model. Its arguments are checked against the tool's own schema.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.schema_graph import Schema, SchemaGraph, list_at, map_at, with_parts
from toolweave_bridge.tools.schema_repair import repaired
from toolweave_bridge.tools.schema_shapes import CLOSING_KEYWORDS, UNIONS, kinds_in, values_in

_MERGED_AT_ROOT = ("$ref", "allOf", *UNIONS)
_REFUSED_AT_ROOT = (*_MERGED_AT_ROOT, "enum", "const", "not")
# References let a small schema combine its parts in very many ways.
_MOST_MERGED, _DEEPEST = 50_000, 16
# A part that is merged once more counts as one for each so many of its characters.
_CHARACTERS_PER_MERGE = 100
_LONGEST_NOTE = 1000

# What Python alone compiles, or warns about. The clients of the gateway may read a pattern as JavaScript.
_NOT_PORTABLE = re.compile(r"\(\?(?![:=!]|<[=!])|\\[AZzNU]|\{,|\[\^?\[|--|&&|~~|\|\|")
# Python takes milliseconds for each wide range of characters.
_WIDE_CHARACTER = re.compile(r"\\u|[^\x00-\xff]")
_LONGEST_PATTERN, _MOST_WIDE_CHARACTERS = 2000, 20


def for_providers(schema: object) -> dict[str, Any]:
    """Give a schema that providers take, and that says as much of this one as they allow."""
    whole = repaired(schema)
    if any(keyword in whole for keyword in _MERGED_AT_ROOT):
        whole = _with_merged_root(whole)
    if "not" in whole:
        _add_note(whole, f"The arguments must not fit {_as_json(whole['not'])}.")
    whole = {keyword: value for keyword, value in whole.items() if keyword not in _REFUSED_AT_ROOT}
    plain: dict[str, Any] = _plain(whole | {"type": "object", "properties": whole.get("properties", {})}, "")
    return plain


def _plain(part: Any, keyword: str) -> Any:
    """Copy a part, with what providers refuse at any depth said in another way."""
    checkpoint()
    if isinstance(part, bool):
        return part if keyword in (*CLOSING_KEYWORDS, "unevaluatedItems") else {} if part else {"not": {}}
    copy = with_parts(part, _plain)
    # It is between us and the tool's server, and is not valid on a member that was moved.
    copy.pop("x-mcp-header", None)
    if part.get("items") is False:
        length = len(list_at(part, "prefixItems"))
        copy |= {"items": {}, "maxItems": min(length, part.get("maxItems", length))}
    if "array" in kinds_in(copy):
        copy.setdefault("items", {})
    if "pattern" in copy and not _is_portable(copy["pattern"]):
        _add_note(copy, f"Must match the pattern {copy.pop('pattern')}")
    if not all(map(_is_portable, map_at(copy, "patternProperties"))):
        members = copy.pop("patternProperties")
        _add_note(copy, f"Other keys match {' or '.join(members)}")
        if (others := copy.get("additionalProperties", True)) is not True:
            copy["additionalProperties"] = _either([*members.values(), *([] if others is False else [others])])
        copy.pop("unevaluatedProperties", None)
    return copy


def _is_portable(pattern: str) -> bool:
    checkpoint()
    if len(pattern) > _LONGEST_PATTERN or len(_WIDE_CHARACTER.findall(pattern)) > _MOST_WIDE_CHARACTERS:
        return False
    try:
        return not _NOT_PORTABLE.search(pattern) and bool(re.compile(pattern))
    except (re.error, OverflowError, RecursionError):
        return False


def _add_note(schema: dict[str, Any], note: str) -> None:
    """Say in the description what a keyword no longer does."""
    note = note if len(note) <= _LONGEST_NOTE else note[:_LONGEST_NOTE] + "…"
    schema["description"] = f"{schema.get('description', '')}\n{note}".lstrip()


@dataclass
class _Members:
    """The members that a schema declares for an object, in all of its parts together."""

    properties: dict[str, Any] = field(default_factory=dict)
    required: dict[str, None] = field(default_factory=dict)
    # The only names that it takes, if it refuses others.
    allowed: set[str] | None = None
    notes: list[str] = field(default_factory=list)

    def add(self, other: "_Members", *, only_narrows: bool = False) -> None:
        """Add what must hold as well. With `only_narrows`, a member that has a schema already keeps it."""
        for name, member in other.properties.items():
            checkpoint()
            known = self.properties.get(name, True)
            if known in (True, {}):
                self.properties[name] = member
            elif not only_narrows and member not in (True, {}, known):
                is_list = isinstance(known, dict) and known.keys() == {"allOf"}
                self.properties[name] = {"allOf": [*(known["allOf"] if is_list else [known]), member]}
        self.required |= other.required
        self.notes += other.notes
        if other.allowed is not None:
            self.allowed = other.allowed if self.allowed is None else self.allowed & other.allowed


def _with_merged_root(whole: dict[str, Any]) -> dict[str, Any]:
    """Give one object with the members of everything that the root combines."""
    members = _Merger(SchemaGraph(whole)).members(whole, 0)
    merged = {keyword: value for keyword, value in whole.items() if keyword not in (*_MERGED_AT_ROOT, "discriminator")}
    allowed = members.properties if members.allowed is None else members.allowed
    merged["properties"] = {name: member for name, member in members.properties.items() if name in allowed}
    merged.pop("unevaluatedProperties", None)
    if members.required:
        merged["required"] = list(members.required)
    if members.allowed is not None:
        merged["additionalProperties"] = False
    if members.notes:
        _add_note(merged, " ".join(dict.fromkeys(members.notes)))
    # What was merged may have been the only use of a definition, and it may be a part of others.
    return repaired(merged)


class _Merger:
    """Gathers the members of the parts of one document."""

    def __init__(self, document: SchemaGraph) -> None:
        self._document, self._work_left = document, _MOST_MERGED
        self._merged: set[int] = set()

    def members(self, part: object, depth: int) -> _Members:
        checkpoint()
        if not isinstance(part, Mapping) or depth > _DEEPEST or self._work_left < 0:
            return _Members()
        if id(part) in self._merged:
            # It is compared, quoted and perhaps copied each time, however much it holds.
            self._work_left -= len(_as_json(part)) // _CHARACTERS_PER_MERGE
        self._merged.add(id(part))
        found = _Members(dict(map_at(part, "properties")), dict.fromkeys(list_at(part, "required")))
        self._work_left -= 1 + len(found.properties) + len(found.required)
        if part.get("additionalProperties") is False and "patternProperties" not in part:
            found.allowed = set(found.properties)
        for other in (*(target for _, target in self._document.references(part)), *list_at(part, "allOf")):
            found.add(self.members(other, depth + 1))
        for keyword in UNIONS:
            if objects := [one for one in list_at(part, keyword) if _may_be_object(one)]:
                alternatives = [self.members(one, depth + 1) for one in objects]
                found.add(_any_of(alternatives, is_exclusive=keyword == "oneOf"), only_narrows=True)
        for conditional in (part.get("then"), part.get("else"), *map_at(part, "dependentSchemas").values()):
            found.add(_Members(self.members(conditional, depth + 1).properties), only_narrows=True)
        if depth and "if" in part and (needed := list_at(map_at(part, "then"), "required")):
            found.notes.append(f"If the arguments fit {_as_json(part['if'])}, give {', '.join(needed)}.")
        return found


def _may_be_object(part: object) -> bool:
    return part is True or (isinstance(part, Mapping) and "object" in (kinds_in(part) or ["object"]))


def _any_of(alternatives: Sequence[_Members], *, is_exclusive: bool) -> _Members:
    """Give the members of all alternatives, with a note on which go together."""
    if len(alternatives) == 1:
        return alternatives[0]
    choices: dict[str, list[Any]] = {}
    for alternative in alternatives:
        for name, member in alternative.properties.items():
            choices.setdefault(name, []).append(member)
    first, *others = alternatives
    found = _Members({name: _either(members) for name, members in choices.items()})
    found.required = {name: None for name in first.required if all(name in other.required for other in others)}
    if all(alternative.allowed is not None for alternative in alternatives):
        found.allowed = set(choices)
    forms = list(dict.fromkeys(map(_form, alternatives)))
    if len(forms) > 1:
        found.notes.append(f"Give {'exactly' if is_exclusive else 'at least'} one of: {' | '.join(forms)}.")
    return found


def _either(members: Sequence[Any]) -> Any:
    """Give a schema for what fits any of these. The values of a tag become one `enum`."""
    checkpoint()
    distinct = list({repr(member): member for member in members if member is not False}.values())
    if len(distinct) < 2:
        return distinct[0] if distinct else False
    if all(_is_tag(member) for member in distinct):
        return {"type": "string", "enum": list(dict.fromkeys(value for one in distinct for value in values_in(one)))}
    return {"anyOf": distinct}


def _is_tag(member: Schema | bool) -> bool:
    if isinstance(member, bool) or not member.keys() <= {"type", "const", "enum", "title"}:
        return False
    return bool(values_in(member)) and all(isinstance(value, str) for value in values_in(member))


def _form(alternative: _Members) -> str:
    """Spell an alternative's members, as in `{kind: "file", path, mode?}`."""
    spelled = []
    for name in alternative.properties | alternative.required:
        member = alternative.properties.get(name)
        values = values_in(member) if isinstance(member, Mapping) else ()
        if member is not False:
            tag = f": {_as_json(values[0])}" if len(values) == 1 else ""
            spelled.append(f"{name}{'' if name in alternative.required else '?'}{tag}")
    return f"{{{', '.join(spelled)}}}"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
