"""A session's branches, a line for each entry."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from toolweave._sessions.entries import (
    CHARGE_TYPE,
    KNOWN_TYPE,
    OUTSIDE_TYPE,
    PRINCIPAL_TYPE,
    RUN_TYPE,
    STORE_TYPE,
    Entry,
)
from toolweave._sessions.projection import text_of
from toolweave._sessions.tree import Tree

_LABEL_CHARACTERS = 80
# Beyond this, deeper branches are no longer indented, which would take space quadratic in their number.
_MAX_INDENT = 90


class OutlineLine(NamedTuple):
    """One entry in an outline. `lead` is the indent and the tree's lines that are drawn before it."""

    lead: str
    entry_id: str
    label: str
    run_id: str | None
    is_leaf: bool


def outline(tree: Tree) -> Iterator[OutlineLine]:
    """Give a line for each entry, depth first. Only a fork indents, so a long conversation stays at the margin."""
    children: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in tree.entries:
        children[entry.parent_id].append(entry)
    waiting = _with_leads(children[None], "")
    while waiting:
        entry, lead, indent = waiting.pop()
        yield OutlineLine(lead, entry.id, _label(entry)[:_LABEL_CHARACTERS], _run_id(entry), entry.id == tree.newest)
        waiting += _with_leads(children[entry.id], indent[-_MAX_INDENT:])


def _run_id(entry: Entry) -> str | None:
    match entry.fields() if entry.is_custom(RUN_TYPE) else None:
        case {"data": {"runId": str(run_id)}}:
            return run_id
    return None


def _with_leads(siblings: list[Entry], indent: str) -> list[tuple[Entry, str, str]]:
    """List siblings last first, each with what leads its own line and what leads the lines beneath it."""
    if len(siblings) < 2:
        return [(entry, indent, indent) for entry in siblings]
    earlier = [(entry, f"{indent}├─ ", f"{indent}│  ") for entry in siblings[-2::-1]]
    return [(siblings[-1], f"{indent}└─ ", f"{indent}   "), *earlier]


def _label(entry: Entry) -> str:
    fields: dict[str, Any] = entry.fields()
    match fields:
        case {"type": "message", "message": {"role": role} as message}:
            return f"{role}: {_gist(text_of(message.get('content')))}".removesuffix(": ")
        case {"data": {"runId": run, "status": status, "callCount": calls}} if entry.is_custom(RUN_TYPE):
            return f"run {run} {status}, calls: {calls}"
        case {"data": {"set": dict(values), "delete": list(keys)}} if entry.is_custom(STORE_TYPE):
            return "store " + " ".join([*(f"+{key}" for key in values), *(f"-{key}" for key in keys)])
        case {"data": {"set": dict(values)}} if entry.is_custom(OUTSIDE_TYPE):
            return "store, moved outside the lines: " + " ".join(f"+{key}" for key in values)
        case {"data": {"amounts": dict(amounts)}} if entry.is_custom(CHARGE_TYPE):
            return "charge " + ", ".join(f"{name} {amount}" for name, amount in amounts.items())
        case {"data": {"values": dict(values)}} if entry.is_custom(KNOWN_TYPE):
            return "known values from " + ", ".join(dict.fromkeys(authority.rpartition(" ")[0] for authority in values))
        case {"data": {"principal": dict(principal)}} if entry.is_custom(PRINCIPAL_TYPE):
            return f"principal {json.dumps(principal, ensure_ascii=False)}"
        case {"summary": str(summary)}:
            return f"{entry.type}: {_gist(summary)}"
    detail = next((fields[name] for name in ("customType", "targetId", "name", "modelId") if name in fields), "")
    return f"{entry.type} {detail}".rstrip()


def _gist(text: str) -> str:
    """Give the start of a text, on one line."""
    return " ".join(text[: 10 * _LABEL_CHARACTERS].split())
