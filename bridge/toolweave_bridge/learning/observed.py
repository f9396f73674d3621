"""What one tool has been seen to give, and how that is declared."""

import re
from collections.abc import Collection
from typing import Annotated, NamedTuple

import msgspec

from toolweave_bridge.declarations.text import comment
from toolweave_bridge.learning.names import CallInputs
from toolweave_bridge.learning.shapes import (
    MAX_DEPTH,
    STRING,
    Shape,
    merged,
    merged_all,
    merged_if_any,
    pruned,
    shape_of,
    type_text,
)
from toolweave_bridge.learning.texts import Kind, kind_of
from toolweave_bridge.tools.schema_graph import map_at
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import decode, decode_start

MAX_SOURCES = 64
# A longer shape loses its deepest members.
_MAX_CHARACTERS = 1500
# The names of arguments by which a caller says what to read or compute, and so chooses the shape.
_CHOOSES_SHAPE = re.compile(
    r"(file_?)?paths?|file_?name|files?|ur[il]|sql|query|statement|code|function|script|expression|command",
    re.IGNORECASE,
)
_KIND_NAMES: dict[Kind, str] = {
    "json": "JSON text",
    "python": "text in Python's literal syntax",
    "markdown": "JSON inside Markdown",
    "lines": "a line of JSON for each item",
    "csv": "CSV",
    "rows": "CSV, perhaps with no header",
    "prose": "prose",
}


class Sample(NamedTuple):
    """A result's JSON or the start of it, which waits to be learned from."""

    json: bytes
    given: CallInputs
    # The names, other than its own, of the tools whose data it may hold.
    sources: Collection[str]


class Observed(msgspec.Struct, frozen=True, omit_defaults=True):
    """The shapes of a tool's results."""

    # Of those that were not text.
    value: Shape | None = None
    # Of the data in those that were, for each kind of text.
    texts: dict[Kind, Shape] = {}
    sources: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_SOURCES)] = ()


def observe(backend: ToolBackend, sample: Sample) -> Observed | None:
    """Give what one result shows, if anything."""
    try:
        result, is_cut = decode(sample.json), False
    except msgspec.DecodeError:
        result, is_cut = decode_start(sample.json), True
    if not (payload := backend.payload_of(result, is_cut=is_cut)):
        return None
    sources = tuple(sorted(sample.sources))
    if payload.texts is None:
        return Observed(shape_of(payload.value, sample.given, is_cut=is_cut), sources=sources)
    if not any(text.strip() for text in payload.texts):
        return None
    kind, shape = kind_of(payload.texts, sample.given, is_cut=is_cut)
    return Observed(texts={kind: shape}, sources=sources)


def combined(known: Observed, new: Observed, *, may_vary: bool = False) -> Observed:
    """Give what two observations show together, at a bounded size."""
    sources = tuple(sorted({*known.sources, *new.sources}))
    if len(sources) > MAX_SOURCES:
        return known
    value, texts = merged_if_any(known.value, new.value, may_vary=may_vary), dict(known.texts)
    for kind, shape in new.texts.items():
        texts[kind] = merged(texts.get(kind, shape), shape, may_vary=may_vary)
    for depth in range(MAX_DEPTH, 0, -1):
        value, texts = value and pruned(value, depth), {kind: pruned(shape, depth) for kind, shape in texts.items()}
        # With less depth than 2, a list of records would lose its names.
        room = _MAX_CHARACTERS if depth > 2 else 2 * _MAX_CHARACTERS
        if sum(len(type_text(one)) for one in (value, *texts.values()) if one) <= room:
            break
    return Observed(value, texts, sources)


def choosing_argument(backend: ToolBackend) -> str | None:
    """Name an argument on which the shape of the tool's results may well depend, such as a path or a query."""
    return next(filter(_CHOOSES_SHAPE.fullmatch, map_at(backend.tool.input_schema, "properties")), None)


def declared_result(backend: ToolBackend, observed: Observed) -> str | None:
    """Give the type that a tool's calls resolve to, marked as observed. Give None if its schema says as much."""
    texts, argument = observed.texts, choosing_argument(backend)
    has_data = bool(observed.value or texts.keys() - {"prose"})
    # After a file of CSV and one of JSON, neither says anything of the next.
    is_erratic = bool(argument) and len(texts.keys() - {"prose"}) > 1
    parsed = {} if is_erratic else {kind: texts[kind] for kind in backend.parsed_kinds if kind in texts}
    kinds = [
        _KIND_NAMES[kind] + ("" if is_erratic or kind in parsed else _contents(kind, texts[kind]))
        for kind in _KIND_NAMES
        if kind in texts
    ]
    remark = "observed" + (f", may vary with `{argument}`" if argument and has_data else "")
    data = merged_if_any(observed.value, STRING if texts else None)
    declared = backend.observed_type(
        type_text(data or STRING), type_text(merged_all(parsed.values())) if parsed else None
    )
    if not has_data and backend.tool.output_schema and declared == "string":
        return None
    return f"{comment(': '.join(filter(None, [remark, ', or '.join(kinds)])))} {declared}"


def _contents(kind: Kind, shape: Shape) -> str:
    if kind in ("rows", "prose"):
        return ""
    if kind != "csv":
        return f", holding {type_text(shape)}"
    columns = [name + "?" * column.optional for name, column in (shape.members or {}).items()]
    return f" with the columns {', '.join(columns)}{' and others' if shape.others else ''}" if columns else ""
