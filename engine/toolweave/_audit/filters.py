"""What a person asks of the record, and whose runs they may see."""

import re
import time
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, get_args

from toolweave._audit.summaries import Standing
from toolweave_bridge.errors import UsageError
from toolweave_bridge.principals import Principal, is_equal
from toolweave_bridge.records import CallStatus
from toolweave_bridge.values.encoding import NotJson, encode, to_valid_unicode
from toolweave_bridge.values.memory import decode_untrusted

RUN_STATUSES: tuple[str, ...] = get_args(Standing)
CALL_STATUSES = ("approved", *(status for status in get_args(CallStatus) if status not in RUN_STATUSES), "masked")

FILTER_NAMES = ("principal", "tool", "status", "text", "since", "until", "session", "run")

_MAX_TYPED_CHARACTERS = 1000
_AGE = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", re.IGNORECASE | re.ASCII)
# As the record prints an argument.
_JSON_MEMBER = re.compile(r'\A"([^"]+)": ?"?(.*?)"?\Z')
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}

# The principals that someone may see: each that has all the members of one of these. None stands for everyone.
Visible = tuple[Mapping[str, Any], ...] | None


def is_visible(principal: Principal, visible: Visible) -> bool:
    if visible is None:
        return True
    members = principal or {}
    return any(is_equal(wanted, {name: members[name] for name in wanted if name in members}) for wanted in visible)


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """Selects runs and calls. What is empty selects all, and times are milliseconds since 1970."""

    # The principal has each of these members, as a name and a value. An empty name stands for any.
    members: tuple[tuple[str, str], ...] = ()
    tool: str = ""
    status: str = ""
    text: str = ""
    since: int | None = None
    until: int | None = None
    session: str = ""
    run: str = ""
    visible: Visible = None

    @property
    def is_about_calls(self) -> bool:
        return bool(self.tool or self.text or self.status in CALL_STATUSES)


def read_filter(typed: Mapping[str, str | None], visible: Visible = None) -> Filter:
    """Read the filters as a person typed them. Raise `UsageError` if one makes no sense."""

    def given(name: str) -> str:
        if len(text := to_valid_unicode(typed.get(name) or "")) > _MAX_TYPED_CHARACTERS:
            raise UsageError(f"`{name}` may have at most {_MAX_TYPED_CHARACTERS:,} characters")
        return text.replace("\0", " ").strip()

    if (status := given("status").lower()) not in ("", *RUN_STATUSES, *CALL_STATUSES):
        raise UsageError(f"`status` is one of {', '.join((*RUN_STATUSES, *CALL_STATUSES))}, not {status!r}")
    return Filter(
        members=_read_principal(given("principal")),
        tool=given("tool"),
        status=status,
        text=folded(_JSON_MEMBER.sub(r"\1: \2", given("text"))),
        since=_read_time("since", given("since")),
        until=_read_time("until", given("until")),
        session=given("session"),
        run=given("run"),
        visible=visible,
    )


def folded(text: str) -> str:
    """Spell a text so that case, and the ways in which Unicode can write one letter, make no difference."""
    return unicodedata.normalize("NFKC", text).casefold().replace("\0", " ")


def members_of(principal: Principal) -> tuple[tuple[str, str], ...]:
    """Give a principal's members as a filter has them."""
    members = (principal or {}).items()
    return tuple((folded(name), folded(one if isinstance(one, str) else encode(one).decode())) for name, one in members)


def _read_principal(typed: str) -> tuple[tuple[str, str], ...]:
    """Read `ann`, `user=ann`, several of those with commas between them, or a JSON object."""
    if typed.startswith("{"):
        try:
            return members_of(decode_untrusted(typed.encode()))
        except NotJson as error:
            raise UsageError(f"`principal` begins as JSON, but is none: {error}") from None
    parts = re.split(r",(?=\s*[\w.-]+\s*=)", folded(typed)) if typed else []
    pairs = (re.fullmatch(r"(?:\s*([\w.-]+)\s*=(?=[^=]))?\s*(.*?)\s*", part, re.DOTALL) for part in parts)
    return tuple((pair[1] or "", pair[2]) for pair in pairs if pair)


def _read_time(name: str, typed: str) -> int | None:
    """Read an age, a day or a time. With no zone it is in UTC, and `until` a day takes in all of that day."""
    if not typed:
        return None
    if age := _AGE.fullmatch(typed):
        return max(0, round((time.time() - float(age[1]) * _SECONDS[age[2].lower()]) * 1000))
    try:
        moment = datetime.fromisoformat(typed.upper().removesuffix(" UTC"))
        if name == "until" and _is_day(typed):
            moment += timedelta(days=1)
        return max(0, round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))
    except (ValueError, OverflowError):
        forms = "a day such as 2027-01-31, a time such as 2027-01-31 14:00, or an age such as 2h or 7d"
        raise UsageError(f"`{name}` takes {forms}, not {typed!r}") from None


def _is_day(typed: str) -> bool:
    try:
        return bool(date.fromisoformat(typed))
    except ValueError:
        return False
