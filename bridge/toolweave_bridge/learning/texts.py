"""What kind of text a tool gave, and the shape of the data in it.

JSON, Python's literals and Markdown are recognised as `json()` reads them, in guest/prelude/mcp.js.
"""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, NamedTuple

from toolweave_bridge.learning.names import CallInputs, is_column, is_common
from toolweave_bridge.learning.shapes import MAX_MEMBERS, STRING, UNKNOWN, Shape, shape_of
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.values.encoding import decode, decode_start, encode

Kind = Literal["json", "python", "markdown", "lines", "csv", "rows", "prose"]

# So much is read of a text that no native parser reads.
_READ_CHARACTERS, _READ_LINES = 1 << 15, 20

_PYTHON_TOKEN = re.compile(
    r"""b?(?:'(?P<single>(?:[^'\\]|\\.)*+)(?:'|\\?\Z)|"(?P<double>(?:[^"\\]|\\.)*+)(?:"|\\?\Z))"""
    r"|(?P<key>[\w.+-]++)(?=:)|[\w.+-]++|,?[()]",
    re.DOTALL,
)
_PYTHON_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", ",)": "]"}
_PYTHON_AS_JSON |= dict.fromkeys(["nan", "inf", "-inf", "NaN", "Infinity", "-Infinity"], "0.5")
_FENCE = re.compile(
    r"^ {0,3}(`{3,16}|~{3,16})[ \t]{0,16}(\w{0,32})[^`\n]{0,200}\n(.*?)(?:(^ {0,3}\1[`~]*[ \t\r]*$)|\Z)", re.M | re.S
)
_HEADING = re.compile(r"^#{1,6} .*", re.M)
_DATA_LANGUAGES = ("", "json", "python", "py", "text")
_NUMBER_OR_DATE = re.compile(r"[-+$]?\d[\d.,:/ TZ+%-]*")


class _Data(NamedTuple):
    """A value that a text holds."""

    kind: Kind
    value: Any
    is_cut: bool = False


def kind_of(blocks: Sequence[str], given: CallInputs, *, is_cut: bool) -> tuple[Kind, Shape]:
    """Give the kind of the text that these blocks make up, and the shape of its data. For CSV that is of a row."""
    text = "\n".join(blocks)
    data = _literal(text, is_cut) if text.lstrip().startswith(("{", "[", "(")) else None
    if data := data or _items(blocks, is_cut) or _json_lines(text) or _within_markdown(text, is_cut):
        return data.kind, shape_of(data.value, given, is_cut=data.is_cut)
    rows = _table(text, is_cut)
    if rows and _has_header(rows):
        names = [name for name in rows[0] if is_column(name) and not given.is_secret(name)][:MAX_MEMBERS]
        return "csv", Shape(members=dict.fromkeys(names, STRING), others=STRING if len(names) < len(rows[0]) else None)
    return "rows" if rows else "prose", UNKNOWN


def _literal(text: str, is_cut: bool) -> _Data | None:
    if data := _decoded("json", text, is_cut):
        return data
    as_json = _PYTHON_TOKEN.sub(_token_as_json, text[:_READ_CHARACTERS])
    if is_cut := is_cut or len(text) > _READ_CHARACTERS:
        # It may end within a word.
        as_json = as_json.rpartition(",")[0] or as_json
    return _decoded("python", as_json, is_cut)


def _decoded(kind: Kind, json: str, is_cut: bool) -> _Data | None:
    checkpoint()
    try:
        return _Data(kind, decode(json))
    except (ValueError, RecursionError) as error:
        start = decode_start(json.encode(errors="replace")) if is_cut and "truncated" in str(error) else None
        return None if start is None else _Data(kind, start, True)


def _token_as_json(token: re.Match[str]) -> str:
    """Write a token of a Python literal as JSON. Escapes are left as they are, since no name has one."""
    checkpoint()
    return encode(token[token.lastgroup]).decode() if token.lastgroup else _PYTHON_AS_JSON.get(token[0], token[0])


def _items(blocks: Sequence[str], is_cut: bool) -> _Data | None:
    """Read a list that was sent as one block for each item."""
    whole = blocks[: -1 if is_cut else None][:_READ_LINES]
    items = [data for block in whole if (data := _literal(block, False))] if len(blocks) > 1 else []
    return _Data(items[0].kind, [data.value for data in items]) if items and len(items) == len(whole) else None


def _json_lines(text: str) -> _Data | None:
    lines = [line for line in text.split("\n", _READ_LINES)[:_READ_LINES] if line.strip()]
    if len(lines) < 2 or not all(line.startswith("{") for line in lines):
        return None
    data = _decoded("lines", f"[{','.join(lines)}]", False)
    return data or (_decoded("lines", f"[{','.join(lines[:-1])}]", False) if len(lines) > 2 else None)


def _within_markdown(text: str, is_cut: bool) -> _Data | None:
    """Read the one fenced block of data in a text, or all that stands under one of its headings."""
    found = []
    for _, language, body, closing in _FENCE.findall(text):
        if language.lower() in _DATA_LANGUAGES:
            data = _literal(body, not closing) if closing or is_cut else None
            is_data = data and (language.lower() == "json" or isinstance(data.value, dict | list))
            found.append(data if is_data else None)
    sections = _HEADING.split(_FENCE.sub("```", text))[1:]
    found += filter(None, (_decoded("json", one, is_cut and one is sections[-1]) for one in sections))
    return found[0]._replace(kind="markdown") if len(found) == 1 and found[0] else None


def _table(text: str, is_cut: bool) -> list[list[str]]:
    """Give the first rows of a text that is CSV, or none."""
    start, tables = text[:_READ_CHARACTERS].removeprefix("\ufeff"), []
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            rows = list(islice(filter(None, csv.reader(io.StringIO(start, ""), delimiter=delimiter)), _READ_LINES + 1))
            if len(rows) > _READ_LINES or is_cut or len(text) > _READ_CHARACTERS:
                rows = rows[:-1]
            # In a sentence, and in a table of Markdown, a space follows the mark.
            is_spaced = all(cell.startswith(" ") for row in rows for cell in row[1:2])
            if len(rows) > 1 and len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and not is_spaced:
                tables.append(rows)
    return max(tables, key=lambda rows: len(rows[0]), default=[])


def _has_header(rows: Sequence[Sequence[str]]) -> bool:
    """Say whether the first row is surely a header. A row of data that is taken for one would be kept."""
    header, *body = rows
    names = [cell for cell in header if is_column(cell)]
    if len(set(names)) < len(names) or 2 * len(names) <= len(header):
        return False
    if any(_NUMBER_OR_DATE.fullmatch(cell) or "@" in cell for cell in header):
        return False
    columns = ((name, [row[at] for row in body if row[at]]) for at, name in enumerate(header) if is_column(name))
    heads_numbers = any(len(cells) > 1 and all(map(_NUMBER_OR_DATE.fullmatch, cells)) for _, cells in columns)
    is_repeated = any(cell == name for row in body for cell, name in zip(row, header, strict=True) if cell)
    return not is_repeated and (heads_numbers or 2 * sum(map(is_common, names)) >= len(header))
