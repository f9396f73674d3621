"""What a reviewer is shown of a call that waits. It comes from the journal itself, and never from the index."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

import msgspec

from toolweave._audit.masking import Mask
from toolweave._audit.searching import Item
from toolweave._audit.summaries import DecisionSummary, decisions_on
from toolweave._core.recorded import request_ids
from toolweave._evidence import spelt
from toolweave._journal.history import History, read_history
from toolweave._journal.past import PastCall
from toolweave._journal.recovery import evidence_of, waiting_calls
from toolweave._storage.interface import RunKey, Survey
from toolweave_bridge.decisions import Origin, Reason, Scalar
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.slicing import Pacer, checkpoint, sliced
from toolweave_bridge.tools.tool import as_identifier
from toolweave_bridge.values.encoding import encode

# A call whose arguments are longer is approved on a page of its own.
INBOX_CHARACTERS = 20_000
_LINES_AROUND, _LINE_CHARACTERS = 2, 400
_ONE_LINE_BYTES, _INDENTED_BYTES = 60, 2000
_CACHED_CARDS = 2000


class Choice(NamedTuple):
    """Names the request that a page showed. A form sends it back with the decision."""

    key: RunKey
    call: str
    request: str

    def __str__(self) -> str:
        return urlencode({"session": self.key.session, "run": self.key.run, "call": self.call, "request": self.request})

    @classmethod
    def read(cls, text: str) -> "Choice":
        try:
            parts = dict(parse_qsl(text))
            return cls(RunKey(parts["session"], parts["run"]), parts["call"], parts["request"])
        except KeyError:
            raise UsageError("The form names no call. Load the page again") from None


class Scripts(NamedTuple):
    """The masked lines of a run's own script, of its saved scripts by name, and of its subagents' open ones by call."""

    own: list[str]
    saved: dict[str, list[str]]
    of_subagents: dict[str, list[str]]

    def of(self, call: PastCall) -> list[str]:
        """Give the script that made a call."""
        if call.parent and call.parent.subagent:
            return self.of_subagents.get(call.parent.record.id, [])
        return self.saved[call.parent.record.tool] if call.parent and call.parent.script else self.own


class Argument(NamedTuple):
    """One argument as it is shown, with where its values were seen before."""

    name: str
    text: str
    is_json: bool
    origins: Sequence[tuple[str, Origin, bool]] = ()


class ScriptLine(NamedTuple):
    number: int
    text: str
    is_calling: bool


@dataclass(slots=True, kw_only=True)
class Card:
    """A call that waits."""

    choice: Choice
    tool: str
    waits: Reason
    principal: Mapping[str, Any] | None
    since: int
    expires: int | None
    rule: str | None
    rule_reason: str | None
    reviewers: Sequence[str]
    identity: tuple[str, ...]
    arguments: list[Argument]
    # Only a call that is shown whole may be approved.
    is_whole: bool
    repeats_secret: bool
    unknown: list[Scalar]
    script: list[ScriptLine]
    decisions: list[DecisionSummary]
    # Its HTML, by all that this depends on besides the card.
    rendered: dict[object, str] = field(default_factory=dict)


class Cards:
    """Gives the cards of the calls that the index has as waiting, and keeps them while their journals stay the same."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        # By request, with the version of the journal that the index had.
        self._kept: dict[str, tuple[str, Card]] = {}

    async def of(self, items: Sequence[Item]) -> list[Card]:
        """Give a card for each item whose request still waits."""
        wanted = {item.call.request: item for item in items if item.call and item.call.request}
        found = {one: kept[1] for one in wanted if (kept := self._kept.get(one)) and kept[0] == wanted[one].version}
        missing: dict[RunKey, set[str]] = {}
        for request, item in wanted.items():
            if request not in found:
                missing.setdefault(item.run.key, set()).add(request)
        for key, requests in missing.items():
            for card in await self._read(key, requests):
                found[request := card.choice.request] = card
                self._kept[request] = wanted[request].version, card
        while len(self._kept) > _CACHED_CARDS:
            del self._kept[next(iter(self._kept))]
        return [found[request] for request in wanted if request in found]

    def forget(self) -> None:
        self._kept.clear()

    async def _read(self, key: RunKey, requests: set[str]) -> list[Card]:
        try:
            if not (history := await read_history(await self._survey.storage_of(key.session), key.run)):
                return []
            waiting = {call: request for call, request in (await request_ids(history)).items() if request in requests}
            if not waiting:
                return []
            mask = await Mask.of(history)
            return await cards_of(key, history, mask, await masked_scripts(history, mask), waiting, INBOX_CHARACTERS)
        except StorageError:
            # One damaged journal must not close the inbox. The index soon has it as damaged, or as out of reach.
            return []


async def masked_scripts(history: History, mask: Mask) -> Scripts:
    saved = {name: await sliced(mask.script, (await history.saved_data(name)).text) for name in history.saved}
    of_subagents = {
        call.record.id: await sliced(mask.script, (await history.subagent_script(call.script)).code)
        for call in history.calls.values()
        if call.subagent and call.script and not call.script.has_left
    }
    return Scripts(await sliced(mask.script, history.start_data.code or ""), saved, of_subagents)


async def cards_of(
    key: RunKey, history: History, mask: Mask, scripts: Scripts, requests: Mapping[str, str], room: int
) -> list[Card]:
    """Make cards for calls, given with their requests' ids. Each shows up to `room` characters of arguments."""
    cards, reasons, pacer = [], waiting_calls(history), Pacer()
    for call_id, request in requests.items():
        if pacer.must_wait:
            await pacer.wait()
        call = history.calls[call_id]
        arguments, is_whole, repeats_secret = await mask.arguments_of(call)
        evidence = await evidence_of(history, call)
        shown = await sliced(_arguments_of, arguments, evidence.origins, evidence.unknown, mask)
        if sum(len(one.name) + len(one.text) for one in shown) > room:
            shown, is_whole = list(_shortened(shown)), False
        cards.append(
            Card(
                choice=Choice(key, call_id, request),
                tool=call.record.tool,
                waits=reasons[call_id],
                principal=history.start_data.principal,
                since=call.time,
                expires=call.expires,
                rule=call.record.rule,
                rule_reason=evidence.rule_reason,
                reviewers=call.hold.reviewers if call.hold else (),
                identity=call.hold.identity if call.hold else (),
                arguments=shown,
                is_whole=is_whole,
                repeats_secret=repeats_secret,
                unknown=offered_as_known(evidence.unknown, mask),
                script=_excerpt(scripts.of(call), call),
                decisions=decisions_on(call),
            )
        )
    return cards


def offered_as_known(unknown: Iterable[Scalar], mask: Mask) -> list[Scalar]:
    """List the values that a reviewer may make known, which are those that can be shown whole."""
    return [value for value in unknown if not mask.finds(str(value)) and spelt(value).endswith(('"', str(value)))]


def as_arguments(arguments: Any) -> list[Argument]:
    """Lay out arguments that are already masked."""
    members = arguments.items() if isinstance(arguments, dict) else [("", arguments)]
    # Text that is empty or padded needs its quotes to be seen as it is.
    return [
        Argument(name, value, False)
        if isinstance(value, str) and value and value == value.strip()
        else Argument(name, _as_json(value), True)
        for name, value in members
    ]


def _as_json(value: Any) -> str:
    """Write a value on one line, or on several if it is long and has members."""
    json = encode(value)
    return (msgspec.json.format(json, indent=2) if _ONE_LINE_BYTES < len(json) < _INDENTED_BYTES else json).decode()


def _arguments_of(
    arguments: Any, origins: Mapping[str, Origin], unknown: Sequence[Scalar], mask: Mask
) -> list[Argument]:
    """Put each origin beside its argument, with a label unless it is about all of that, and whether it is not known."""
    shown = {one.name: one for one in as_arguments(arguments)}
    traced: dict[str, list[tuple[str, Origin, bool]]] = {}
    for path, origin in origins.items():
        checkpoint()
        is_unknown = origin.value in unknown
        starts = (path[: mark.start()] for mark in re.finditer(r"[.\[#]|\Z", path))
        name = max((start for start in starts if start in shown), key=len, default=next(iter(shown), ""))
        label = "" if path == name and not is_unknown else spelt(mask.data(origin.value))
        traced.setdefault(name, []).append((label, origin, is_unknown))
    return [one._replace(origins=traced.get(name, ())) for name, one in shown.items()]


def _shortened(arguments: Sequence[Argument]) -> Iterator[Argument]:
    for one in arguments[:20]:
        text = one.text if len(one.text) <= _LINE_CHARACTERS else f"{one.text[:_LINE_CHARACTERS]}…"
        yield one._replace(name=one.name[:_LINE_CHARACTERS], text=text)


def _excerpt(script: Sequence[str], call: PastCall) -> list[ScriptLine]:
    """Give the line that made a call, with those around it. An older journal lacks it, and then none is marked."""
    name = as_identifier(call.record.tool)
    calling = call.line or next((number for number, line in enumerate(script, 1) if name in line), 0)
    numbers = range(max(1, calling - _LINES_AROUND), min(len(script), max(calling, 1) + _LINES_AROUND) + 1)
    lines = (ScriptLine(number, script[number - 1], number == call.line) for number in numbers)
    return [
        line._replace(text=f"{line.text[:_LINE_CHARACTERS]}…") if len(line.text) > _LINE_CHARACTERS else line
        for line in lines
        if line.text
    ]
