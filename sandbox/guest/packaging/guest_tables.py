"""Pack the guest's tables: the offsets of every time zone from tzdata, and the facts of our locales."""

import json
import re
import struct
from collections.abc import Iterator
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

_FACTS = Path(__file__).with_name("locales") / "facts.json"
# RFC 9636 describes TZif files. Each has its data twice, and the second copy has 64-bit times.
_HEADER = struct.Struct(">20x6I")
_TIME_TYPE = struct.Struct(">i2x")
_NAME, _CLOCK = r"(?:<[^>]+>|[A-Za-z]+)", r"([-+]?[\d:]+)"
_CHANGE = rf",M(\d+)\.(\d)\.(\d)(?:/{_CLOCK})?"
_FOOTER = re.compile(rf"{_NAME}{_CLOCK}(?:{_NAME}{_CLOCK}?{_CHANGE}{_CHANGE})?")


def pack_tables() -> bytes:
    """Return the tables in the form that c/tables.c reads."""
    facts = json.loads(_FACTS.read_bytes())
    links = facts.pop("zoneLinks")
    entries = sorted((key.encode(), _compact_json(value)) for key, value in [*facts.items(), *_zone_entries(links)])
    index, text = bytearray(struct.pack("<I", len(entries))), bytearray()
    places: dict[bytes, int] = {}
    for piece in (piece for entry in entries for piece in entry):
        if piece not in places:
            places[piece] = 4 + 8 * len(entries) + len(text)
            text += piece + b"\0"
        index += struct.pack("<I", places[piece])
    return bytes(index + text)


def _compact_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _zone_entries(links: dict[str, str]) -> Iterator[tuple[str, object]]:
    package = files("tzdata")
    names = set(package.joinpath("zones").read_text("ascii").split()) - {"Factory"}
    for name in names:
        yield f"zone/{name.lower()}", links.get(name, name)
    for name in {links.get(name, name) for name in names}:
        yield f"zoneOffsets/{name}", _read_zone(package.joinpath(f"zoneinfo/{name}").read_bytes())


def _read_zone(tzif: bytes) -> dict[str, Any]:
    """Give a zone's offsets, the seconds from each change to the next, the offset that each brings, and its rule."""
    universal, standard, leaps, changes, types, letters = _HEADER.unpack_from(tzif)
    at = _HEADER.size + 5 * changes + 6 * types + letters + 8 * leaps + standard + universal
    _, _, _, changes, types, _ = _HEADER.unpack_from(tzif, at)
    at += _HEADER.size
    times = struct.unpack_from(f">{changes}q", tzif, at)
    at += 9 * changes
    return {
        "offsets": [offset for (offset,) in _TIME_TYPE.iter_unpack(tzif[at : at + 6 * types])],
        "gaps": [later - earlier for earlier, later in pairwise((0, *times))],
        "choices": "".join(chr(ord("#") + choice) for choice in tzif[at - changes : at]),
        "rule": _read_rule(tzif.split(b"\n")[-2].decode()),
    }


def _read_rule(footer: str) -> list[list[int]] | None:
    """Give the two changes of each later year, as [month, week, weekday, second in UTC, new offset]."""
    if not (found := _FOOTER.fullmatch(footer)):
        raise ValueError(f"tzdata has a rule of an unknown form: {footer}")
    standard, summer, *changes = found.groups()
    if changes[0] is None:
        return None
    # POSIX counts offsets westward.
    usual = -_seconds(standard)
    other = -_seconds(summer) if summer else usual + 3600
    return [
        [int(month), int(week), int(weekday), _seconds(clock or "2") - before, after]
        for (month, week, weekday, clock), before, after in ((changes[:4], usual, other), (changes[4:], other, usual))
    ]


def _seconds(clock: str) -> int:
    parts = clock.lstrip("+-").split(":")
    total = sum(int(part) * unit for part, unit in zip(parts, (3600, 60, 1), strict=False))
    return -total if clock.startswith("-") else total
