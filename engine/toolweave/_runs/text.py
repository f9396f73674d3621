"""What the model reads of a run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from toolweave._runs.result import RunError
from toolweave_bridge.catalog import MCP_PREFIX
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.values.encoding import encode
from toolweave_sandbox.host.messages import OutputItem

CHARACTERS_PER_TOKEN = 4
_LISTED_CALLS, _LISTED_PLANS = 10, 200
_LINE = 300
_PAUSED = "The run is paused until the host resumes it. Do not start it again."
_PLANNED = (
    "This was a dry run, so nothing was written or stored. Each write gave an empty result, "
    "and a real run may differ where the script reads one. It planned:"
)


@dataclass(slots=True)
class Ending:
    """How a run ended. `json` is the value as it was sent, or None if there is none."""

    error: RunError | None = None
    value: Any = None
    json: bytes | bytearray | None = None
    # What the model reads in place of the value.
    wording: str | None = None
    unhandled: list[str] = field(default_factory=list)
    writes: dict[str, str | None] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    is_paused: bool = False
    # Not by a deadline or anything else that a replay could not repeat.
    by_script: bool = False

    @property
    def status(self) -> Literal["completed", "failed", "paused"]:
        return "paused" if self.is_paused else "failed" if self.error else "completed"


def script_text(
    ending: Ending,
    output: Sequence[OutputItem],
    calls: Sequence[CallRecord],
    tokens: int,
    *,
    reuse: str | None = None,
    unreached: int = 0,
) -> str:
    """`reuse` is the run's id, if it can be reused. It never reached so many of the writes that it had inherited."""
    printed = [item.text if item.text is not None else f"[image: {item.mime_type}]" for item in output]
    if ending.json is not None:
        printed.append(_value_text(ending))
    notes = _notes(ending, calls)
    if unreached and not ending.is_paused:
        notes.append(f"Writes of the earlier run that this script did not make again, and which stand: {unreached}")
    if ending.error:
        notes.insert(0, f"Script error: {ending.error.message}\n{ending.error.stack or ''}".rstrip())
        if reuse and (unreached or any(_has_written(call) or call.status == "uncertain" for call in calls)):
            notes.append(
                "To skip the writes whose arguments stay the same, begin the corrected script with\n"
                f'// @options: {{"reuse": "{reuse}"}}'
            )
    elif ending.is_paused:
        notes.insert(0, _PAUSED)
    elif not printed:
        notes.insert(0, "The script gave no output. Use `return` or text() to see a value.")
    return _fit(f"Script {ending.status}", printed, "\n".join(notes), tokens)


def call_text(ending: Ending, calls: Sequence[CallRecord], tokens: int) -> str:
    body = f"Error: {ending.error.message}" if ending.error else _PAUSED if ending.is_paused else _value_text(ending)
    return _fit("", [body], "\n".join(_notes(ending, calls) if _needs_notes(ending, calls) else []), tokens)


def _has_written(call: CallRecord) -> bool:
    return not call.read_only and (call.ran or call.status in ("ok", "reused"))


def _needs_notes(ending: Ending, calls: Sequence[CallRecord]) -> bool:
    if len(calls) > 1 or any(call.status == "planned" for call in calls):
        return True
    return ending.is_paused or (ending.error is not None and ending.error.kind != "script")


def _value_text(ending: Ending) -> str:
    if ending.wording is not None:
        return ending.wording
    return ending.value if isinstance(ending.value, str) else (ending.json or b"").decode()


def _notes(ending: Ending, calls: Sequence[CallRecord]) -> list[str]:
    """Say what the model must know before it tries again, most important first."""
    uncertain = [call for call in calls if call.status == "uncertain" and not call.ran]
    planned = [call for call in calls if call.status == "planned"]
    notes = _list_calls(_PLANNED, planned, with_verdicts=True, most=_LISTED_PLANS)
    if ending.is_paused:
        notes += _list_calls("These calls wait for approval:", [call for call in calls if call.status == "pending"])
    notes += _list_calls("These writes may or may not have happened; check before you repeat them:", uncertain)
    is_complete = ending.status == "completed"
    finished = [call for call in calls if _has_written(call) and not (is_complete and call.status in ("ok", "reused"))]
    notes += _list_calls("These writes finished, and are not undone:", finished)
    failed = [c for c in calls if c.status == "denied" or (c.status == "error" and c.tool.startswith(MCP_PREFIX))]
    shown = ending.error.message if ending.error else ""
    notes += _list_calls("These calls failed:", [c for c in failed if (c.error or "") not in shown], with_errors=True)
    if is_complete:
        cancelled = [call for call in calls if call.status == "cancelled"]
        notes += _list_calls("These calls were cancelled because nothing awaited them:", cancelled)
    return notes + [f"Unhandled rejection: {cut(message, _LINE)}" for message in dict.fromkeys(ending.unhandled)]


def _list_calls(
    heading: str,
    chosen: Sequence[CallRecord],
    *,
    with_errors: bool = False,
    with_verdicts: bool = False,
    most: int = _LISTED_CALLS,
) -> list[str]:
    lines = []
    for call in chosen[:most]:
        line = f"- {call.tool} {cut(encode(call.arguments).decode(), _LINE if with_verdicts else 120)}"
        if with_verdicts and call.verdict:
            line += f": {call.verdict} ({call.rule or 'default'})"
        lines.append(f"{line}: {cut(' '.join((call.error or '').split()), _LINE)}" if with_errors else line)
    if rest := Counter(call.tool for call in chosen[most:]):
        lines.append("- and " + ", ".join(f"{count} more of {tool}" for tool, count in rest.items()))
    return [heading, *lines] if lines else []


def _fit(heading: str, body: Sequence[str], notes: str, tokens: int) -> str:
    """Notes are cut last, since an error matters more than the output before it."""
    room = tokens * CHARACTERS_PER_TOKEN - len(heading) - 2
    notes = cut(notes, max(room - _length(body), room * 3 // 4))
    text = "\n".join(part for part in (heading, _cut_lines(body, room - len(notes)), notes) if part)
    return text[: tokens * CHARACTERS_PER_TOKEN]


def cut(text: str, room: int) -> str:
    """Keep the start and the end."""
    return _cut_lines([text], room)


def _cut_lines(lines: Sequence[str], room: int) -> str:
    """Join only the lines that show, since output may be hundreds of times the room."""
    length = _length(lines)
    if length <= room:
        return "\n".join(lines)
    marker = f"…[{length:,} characters, cut]…"
    kept = room - len(marker)
    if kept <= 0:
        return _start(lines, max(room, 0))
    return _start(lines, kept - kept // 3) + marker + _end(lines, kept // 3)


def _length(lines: Sequence[str]) -> int:
    return sum(map(len, lines)) + max(len(lines) - 1, 0)


def _start(lines: Sequence[str], count: int) -> str:
    return "\n".join(line[:count] for line in _enough(lines, count))[:count]


def _end(lines: Sequence[str], count: int) -> str:
    last = [line[-count:] for line in _enough(reversed(lines), count)]
    return "\n".join(reversed(last))[-count:] if count else ""


def _enough(lines: Iterable[str], count: int) -> Iterator[str]:
    """Give lines until, joined, they hold `count` characters."""
    for line in lines:
        yield line
        count -= len(line) + 1
        if count < 0:
            return
