"""Evidence for whoever approves a call: in which earlier results its arguments stood."""

import asyncio
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from toolweave_bridge.decisions import Origin, Scalar
from toolweave_bridge.pipeline.interfaces import SEARCHED_BYTES, Received, ResultLoader
from toolweave_bridge.policy.knowledge import BranchKnowledge
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.tools.secrecy import MASK

# For all of a run's searches together, since each value of each call goes through all the results.
_SCANNED_BYTES = 2 << 30
# The digit 1 may stand inside a million other numbers.
_MAX_NEAR_MISSES = 20_000
_MAX_VALUES, _MAX_CALLS, _MAX_CHARACTERS = 50, 3, 256

# What makes a value part of a longer word, number, date or address. In JSON, a line break ends in a letter too.
_INSIDE_BEFORE = re.compile(rb"(?<!\\)[a-z0-9][._+-]?\Z")
_ESCAPE_BEFORE = re.compile(rb"\\u00[0-9a-f]{2}\Z")
# A colon follows a member's name, which is not data.
_END = rb'(?![._@-]?[a-z0-9]|\\?":)'
_AFTER_TEXT, _AFTER_WHOLE, _AFTER_FRACTION = (
    re.compile(_END),
    re.compile(rb"(?:\.0+)?" + _END),
    re.compile(b"0*" + _END),
)


class _Haystack:
    """Results end to end and in lower case, so that one search covers them all."""

    def __init__(self, results: Iterable[Received] = ()) -> None:
        self.data = bytearray()
        self._starts: list[int] = []
        self._calls: list[tuple[str, str]] = []
        for result in results:
            self.add(result)

    def add(self, result: Received) -> None:
        self._starts.append(len(self.data))
        self._calls.append((result.call_id, result.tool))
        self.data += result.data.lower()
        self.data += b"\n"

    def calls_holding(self, value: Scalar) -> tuple[list[tuple[str, str]], bool]:
        """Give the id and tool of the first calls that hold a value, and say whether the search was complete."""
        found: set[int] = set()
        near_misses = 0
        for spelling, after in _spellings(value):
            position, hits = 0, 0
            while hits < _MAX_CALLS and near_misses < _MAX_NEAR_MISSES:
                checkpoint()
                if (start := self.data.find(spelling, position)) < 0:
                    break
                before, position = bytes(self.data[max(start - 6, 0) : start]), start + len(spelling)
                is_inside = _INSIDE_BEFORE.search(before) and not _ESCAPE_BEFORE.search(before)
                if is_inside or not after.match(bytes(self.data[position : position + 32])):
                    near_misses += 1
                    continue
                following, hits = bisect_right(self._starts, start), hits + 1
                found.add(following - 1)
                position = self._starts[following] if following < len(self._starts) else len(self.data)
        return [self._calls[number] for number in sorted(found)], near_misses < _MAX_NEAR_MISSES


class OriginFinder:
    """Searches the results that a run's branch has received."""

    def __init__(self, load: ResultLoader | None) -> None:
        """`load` gives the results so far. Later ones are handed to `keep`."""
        self._load, self._loading = load, asyncio.Lock()
        self._earlier, self._older, self._newer = _Haystack(), _Haystack(), _Haystack()
        self._is_partial = False
        self._scanned = 0

    def keep(self, result: Received) -> None:
        """Add a result. The oldest give way."""
        if len(self._newer.data) + len(result.data) > SEARCHED_BYTES:
            self._is_partial |= bool(self._older.data) or len(result.data) > SEARCHED_BYTES
            self._older, self._newer = self._newer, _Haystack()
            result = result._replace(data=result.data[:SEARCHED_BYTES])
        self._newer.add(result)

    async def origins_of(self, arguments: Any, unknown: Sequence[Scalar], branch: BranchKnowledge) -> dict[str, Origin]:
        """Give the origin of each short argument, and of each unknown value that is only a part of one."""
        async with self._loading:
            if self._load:
                results, are_all = await self._load()
                self._earlier, self._load = _Haystack(results), None
                self._is_partial |= not are_all
            haystacks = self._earlier, self._older, self._newer
            values = await sliced(_values_to_trace, arguments, unknown)
            self._scanned += len(values) * sum(len(one.data) for one in haystacks)
            searched = haystacks if self._scanned <= _SCANNED_BYTES else ()
            is_partial = self._is_partial or not searched
            return {path: await sliced(_origin_of, one, searched, is_partial, branch) for path, one in values.items()}


def _origin_of(value: Scalar, haystacks: Sequence[_Haystack], is_partial: bool, branch: BranchKnowledge) -> Origin:
    calls: dict[str, str] = {}
    for haystack in haystacks:
        if len(calls) < _MAX_CALLS:
            found, is_complete = haystack.calls_holding(value)
            calls.update(found)
            is_partial |= not is_complete
    first = dict(islice(calls.items(), _MAX_CALLS))
    return Origin(value=value, calls=first, said_by_user=branch.user_said(value), is_partial=is_partial)


def _values_to_trace(arguments: Any, unknown: Sequence[Scalar]) -> dict[str, Scalar]:
    """Give values by their path. One inside an argument's text, such as a link, has a path like `body#1`."""
    values: dict[str, Scalar] = {}
    missing, parts = list(unknown), 0
    for path, value in _leaves(arguments, ""):
        is_short = not isinstance(value, str) or (0 < len(value) <= _MAX_CHARACTERS and value != MASK)
        if value in missing:
            missing.remove(value)
            values[path] = value
            continue
        if is_short and len(values) < _MAX_VALUES:
            values[path] = value
        for part in [one for one in missing if isinstance(one, str) and isinstance(value, str) and one in value]:
            missing.remove(part)
            values[f"{path}#{(parts := parts + 1)}"] = part
        if len(values) >= _MAX_VALUES and not missing:
            break
    return values | {f"#{parts + number}": value for number, value in enumerate(missing, 1)}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Scalar]]:
    checkpoint()
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _leaves(member, f"{path}.{name[:_MAX_CHARACTERS]}" if path else name[:_MAX_CHARACTERS])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}[{index}]")
    elif type(value) in (str, int, float):
        yield path, value


def _spellings(value: Scalar) -> list[tuple[bytes, re.Pattern[bytes]]]:
    """Give the ways in which a result may write a value, each with what must follow it."""
    if isinstance(value, str):
        escaped = {json.dumps(value, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
        # An MCP result may hold JSON inside a text.
        escaped |= {json.dumps(text, ensure_ascii=False)[1:-1] for text in escaped}
        return [(text.encode(errors="replace").lower(), _AFTER_TEXT) for text in escaped if text]
    if isinstance(value, float) and not value.is_integer():
        return [(repr(value).encode(), _AFTER_FRACTION)]
    return [(str(int(value)).encode(), _AFTER_WHOLE)]
