"""Timestamps and durations, to the nanosecond."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from toolweave_bridge.policy.cel.errors import OutOfRange
from toolweave_bridge.policy.cel.numbers import ASCII_SPACE, checked_int, truncated_quotient
from toolweave_bridge.policy.cel.values import Duration, Timestamp
from toolweave_bridge.slicing import checkpoint

SECOND = 10**9

_UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND}
_EPOCH = datetime(1970, 1, 1)
# The years 1 to 9999, and 10,000 years either way.
_TIMESTAMP_RANGE = range(-62_135_596_800 * SECOND, 253_402_300_800 * SECOND)
_DURATION_RANGE = range(-315_576_000_001 * SECOND + 1, 315_576_000_001 * SECOND)
# The calendar repeats after 400 years, weekdays included.
_CYCLE_YEARS, _CYCLE_SECONDS = 400, 146_097 * 86_400

_TIMESTAMP = re.compile(
    r"0*(\d{1,4})-(\d\d?)-(\d\d?)T(\d\d?):(\d\d?):([0-5]?\d|60)(?:\.(\d{1,9})\d*+)?"
    r"(?:Z|([+-])([01]\d|2[0-3])(?::?([0-5]\d)(?::?([0-5]\d))?)?)",
    re.ASCII | re.IGNORECASE,
)
_DURATION_PART = re.compile(r"(?=\.?\d)0*+(\d{0,19})(?:\.(\d{0,18})\d*+)?(ns|us|ms|s|m|h)", re.ASCII)
_ZONE_NAME = re.compile(r"[\w+/-]{1,64}", re.ASCII)

TIMESTAMP_FIELDS: dict[str, Callable[[datetime], int]] = {
    "getMonth": lambda time: time.month - 1,
    "getDayOfYear": lambda time: time.timetuple().tm_yday - 1,
    "getDayOfMonth": lambda time: time.day - 1,
    "getDate": lambda time: time.day,
    "getDayOfWeek": lambda time: time.isoweekday() % 7,
    "getHours": lambda time: time.hour,
    "getMinutes": lambda time: time.minute,
    "getSeconds": lambda time: time.second,
    "getMilliseconds": lambda time: time.microsecond // 1000,
}
DURATION_FIELDS: dict[str, Callable[[Duration], int]] = {
    "getHours": lambda span: truncated_quotient(span.nanoseconds, _UNITS["h"]),
    "getMinutes": lambda span: truncated_quotient(span.nanoseconds, _UNITS["m"]),
    "getSeconds": lambda span: truncated_quotient(span.nanoseconds, SECOND),
    "getMilliseconds": lambda span: abs(span.nanoseconds) % SECOND // 10**6 * (-1 if span.nanoseconds < 0 else 1),
}


def timestamp(nanoseconds: int) -> Timestamp:
    if nanoseconds not in _TIMESTAMP_RANGE:
        raise OutOfRange
    return Timestamp(nanoseconds)


def duration(nanoseconds: int) -> Duration:
    if nanoseconds not in _DURATION_RANGE:
        raise OutOfRange
    return Duration(nanoseconds)


def difference(left: Timestamp | Duration, right: Timestamp | Duration) -> Duration:
    return Duration(checked_int(left.nanoseconds - right.nanoseconds))


def parse_timestamp(text: str) -> Timestamp:
    """Read RFC 3339."""
    if not (parts := _TIMESTAMP.fullmatch(text.strip(ASCII_SPACE))):
        raise OutOfRange
    year, month, day, hour, minute, second = map(int, parts.groups()[:6])
    fraction, sign, *offset = parts.groups("0")[6:]
    try:
        seconds = (datetime(year, month, day, hour, minute) - _EPOCH) // timedelta(seconds=1) + second
    except ValueError:
        raise OutOfRange from None
    ahead = sum(int(count) * unit for count, unit in zip(offset, (3600, 60, 1), strict=True))
    # A leap second counts as the start of the next minute.
    nanoseconds = 0 if second == 60 else int(fraction.ljust(9, "0"))
    return timestamp((seconds + (ahead if sign == "-" else -ahead)) * SECOND + nanoseconds)


def parse_duration(text: str) -> Duration:
    """Read a text such as "1h30m" or "-1.5s"."""
    if text in ("0", "+0", "-0"):
        return Duration(0)
    position = 1 if text.startswith(("+", "-")) else 0
    quarters = 0
    while part := _DURATION_PART.match(text, position):
        checkpoint()
        whole, fraction, unit = part.groups("")
        # Parts of a nanosecond add up, to a quarter each.
        quarters += int(f"0{whole}{fraction}") * 4 * _UNITS[unit] // 10 ** len(fraction)
        if (position := part.end()) == len(text):
            return duration(-(quarters // 4) if text.startswith("-") else quarters // 4)
    raise OutOfRange


def timestamp_as_text(time: Timestamp) -> str:
    seconds, nanoseconds = divmod(time.nanoseconds, SECOND)
    return f"{(_EPOCH + timedelta(seconds=seconds)).isoformat()}{_fraction(nanoseconds)}Z"


def duration_as_text(span: Duration) -> str:
    seconds, nanoseconds = divmod(abs(span.nanoseconds), SECOND)
    sign = "-" if span.nanoseconds < 0 else ""
    return f"{sign}{seconds}{_fraction(nanoseconds)}s"


def _fraction(nanoseconds: int) -> str:
    """Write a fraction of a second with three, six or nine digits, or nothing for zero."""
    return f".{nanoseconds:09}".removesuffix("000").removesuffix("000") if nanoseconds else ""


def accessor(field: Callable[[datetime], int]) -> Callable[..., int]:
    """Make a method that reads one field of a timestamp, in UTC or in the zone given."""
    return lambda time, zone="": field(_local_time(time, zone)[0])


def full_year(time: Timestamp, zone: str = "") -> int:
    clock, years_off = _local_time(time, zone)
    return clock.year - years_off


def _local_time(time: Timestamp, zone: str) -> tuple[datetime, int]:
    """Give the time in a zone, and the years by which it was moved to stay within what `datetime` holds."""
    year = (_EPOCH + timedelta(seconds=time.nanoseconds // SECOND)).year
    if year < _CYCLE_YEARS:
        cycles = 1
    elif year > 9999 - _CYCLE_YEARS:
        cycles = -1
    else:
        cycles = 0
    clock = _EPOCH + timedelta(seconds=cycles * _CYCLE_SECONDS, microseconds=time.nanoseconds // 1000)
    try:
        return clock + _offset(clock, zone), cycles * _CYCLE_YEARS
    except OverflowError:
        raise OutOfRange from None


def _offset(clock: datetime, zone: str) -> timedelta:
    """Give how far a zone is ahead of UTC at this time. The zone is a name, or an offset such as "+01:00"."""
    if zone in ("", "UTC"):
        return timedelta()
    if ":" in zone:
        return timedelta(microseconds=parse_duration(f"{zone.replace(':', 'h')}m").nanoseconds // 1000)
    if not _ZONE_NAME.fullmatch(zone):
        raise OutOfRange
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        return clock.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)).utcoffset() or timedelta()
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise OutOfRange from None
