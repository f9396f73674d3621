"""The record as text: rows for JSON lines and for CSV, and how its times, amounts and decisions are written."""

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from toolweave._audit import searching
from toolweave._audit.filters import Filter
from toolweave._audit.index import Index
from toolweave._audit.searching import Item, Kind
from toolweave._audit.summaries import CallSummary
from toolweave._evidence import visible
from toolweave_bridge.values.encoding import decode, encode

PAST_TENSE = {"approve": "approved", "deny": "denied", "retry": "run again", "resolve": "marked as done"}

_PAGE_ITEMS = 500
_OF_CALL = (
    "call",
    "tool",
    "arguments",
    "arguments_cut",
    "repeats_secret",
    "status",
    "verdict",
    "rule",
    "cost",
    "error",
)
_OF_DECISION = {
    "decision": "action",
    "decided_by": "by",
    "reviewer": "reviewer",
    "decided_at": "time",
    "reason": "reason",
}
_OF_RUN = ("time", "session", "run", "run_status", "run_error", "dry_run", "principal")

_SIGNS = "-+=@\uff0d\uff0b\uff1d\uff20"
_MONTH = r"(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NUMERIC = r"[\d\s.,:/%$()-]"
# What a spreadsheet would take for a formula, a number, a date or a truth value, and text that begins as ours does.
_NOT_TEXT = re.compile(
    rf"\s*[{_SIGNS}']|(?:{_NUMERIC}++(?:e[-+]?\d+|[ap]m|{_MONTH}{_NUMERIC}*)?|{_MONTH}{_NUMERIC}+|true|false)\Z",
    re.IGNORECASE,
)
# Where semicolons part cells, a spreadsheet begins a new cell after each, whatever the quotes say.
_AFTER_SEMICOLON = re.compile(rf';(?=[\s"]*[{_SIGNS}])')


async def pages_of(index: Index, kind: Kind, wanted: Filter) -> AsyncIterator[list[Item]]:
    """Give all the matching items, oldest run first, some hundreds at a time."""
    after = -1
    while page := await index.run(searching.items, kind, wanted, after, _PAGE_ITEMS):
        after = page[-1].id
        yield page


def as_row(item: Item) -> dict[str, Any]:
    """Give an item as a JSON object. For a run that made no call, a call's members are null."""
    run, call = item.run, item.call
    of_run = (
        iso_time(call.time if call else run.began),
        *run.key,
        run.standing,
        run.error,
        run.is_dry_run,
        run.principal,
    )
    row = dict(zip(_OF_RUN, of_run, strict=True))
    return row | (_call_members(call) if call else dict.fromkeys(_OF_CALL) | {"decisions": []})


def iso_time(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def amount(value: float, is_money: bool = False) -> str:
    """Write an amount, with cents if it is money, and with more digits only where it has them."""
    whole, _, fraction = f"{value:,.6f}".rstrip("0").partition(".")
    return f"${whole}.{fraction:0<2}" if is_money else f"{whole}.{fraction}".rstrip(".")


def csv_header() -> str:
    """Give the first line, after the byte order mark by which Excel knows UTF-8."""
    return "\ufeff" + _csv_lines([[*_OF_RUN, *_OF_CALL, *_OF_DECISION]])


def csv_rows(items: Iterable[Item]) -> str:
    return _csv_lines(_cells_of(as_row(item)) for item in items)


def _call_members(call: CallSummary) -> dict[str, Any]:
    arguments = call.arguments if call.is_cut else decode(call.arguments)
    marks = call.is_cut, call.repeats_secret
    values = call.id, call.tool, arguments, *marks, call.status, call.verdict, call.rule, call.cost, call.error
    decisions = [
        {"action": one.action, "by": one.by, "reviewer": one.reviewer, "time": iso_time(one.time), "reason": one.reason}
        for one in call.decisions
    ]
    return dict(zip(_OF_CALL, values, strict=True)) | {"decisions": decisions}


def _cells_of(row: dict[str, Any]) -> list[str]:
    """Lay out a row. Where a call had several decisions, each of those cells has them all, in order."""
    decisions = row.pop("decisions")
    own = [
        _text_of(value) if isinstance(value, bool | float) else _kept_as_text(_text_of(value)) for value in row.values()
    ]
    joined = (" | ".join(_text_of(one[member]) for one in decisions) for member in _OF_DECISION.values())
    return [*own, *map(_kept_as_text, joined)]


def _text_of(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else encode(value).decode()


def _kept_as_text(text: str) -> str:
    text = _AFTER_SEMICOLON.sub(";'", visible(text).replace("\t", "\\u0009"))
    return f"'{text}" if _NOT_TEXT.match(text) else text


def _csv_lines(rows: Iterable[Sequence[str]]) -> str:
    csv.writer(written := io.StringIO()).writerows(rows)
    return written.getvalue()
