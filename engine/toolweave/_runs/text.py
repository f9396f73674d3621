"""What the model reads of a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from toolweave._runs.result import RunError
from toolweave._wording.cutting import cut
from toolweave._wording.diagnosis import Diagnosis
from toolweave._wording.fitting import Item, fit
from toolweave_bridge.pipeline.records import MAX_ERROR_CHARACTERS, CallRecord
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.encoding import encode
from toolweave_sandbox.host.messages import OutputItem

_LISTED_CALLS, _LISTED_PLANS, _COUNTED_TOOLS = 10, 200, 50
_LINE = 300
# What reading a member that is not there tends to leave.
_EMPTY = ("", "undefined", "{}", "[]")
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
    notes: list[str] = field(default_factory=list)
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
    diagnosis: Diagnosis,
    tokens: int,
    *,
    run_id: str | None,
    can_be_reused: bool = False,
    unreached: int = 0,
) -> str:
    """`run_id` is given if a session keeps the run. It never reached so many of the writes that it had inherited."""
    calls = diagnosis.calls
    notes: list[str] = []
    items = [Item(item.text if item.text is not None else f"[image: {item.mime_type}]") for item in output]
    if ending.json is not None:
        items.append(_value_item(ending))
    if error := ending.error:
        notes += f"Script error: {error.message}", *diagnosis.of_error(error.message, error.stack)
    elif ending.is_paused:
        notes.append(_PAUSED)
    elif not items:
        notes += diagnosis.of_silence()
    elif len(items) == 1 and items[0].text.strip() in _EMPTY:
        notes += diagnosis.results.describe(diagnosis.toolbox)
    notes += _notes(ending, calls, diagnosis.toolbox)
    if unreached and not ending.is_paused:
        notes.append(f"Writes of the earlier run that this script did not make again, and which stand: {unreached}")
    if error and can_be_reused and (unreached or any(_has_written(c) or c.status == "uncertain" for c in calls)):
        notes.append(
            "To skip the writes whose arguments stay the same, begin the corrected script with\n"
            f'// @options: {{"reuse": "{run_id}"}}'
        )
    latest = [*(item.text for item in items[-_LISTED_CALLS:]), *(str(call.arguments) for call in calls[-3:])]
    if any("[object Promise]" in text for text in latest):
        notes.append("[object Promise] in output or arguments means that an `await` is missing.")
    notes += diagnosis.of_invalid_calls()
    return fit(f"Script {ending.status}", items, "\n".join(notes), tokens, run_id)


def call_text(
    ending: Ending, calls: Sequence[CallRecord], tokens: int, run_id: str | None, toolbox: Toolbox | None = None
) -> str:
    item = Item(f"Error: {ending.error.message}") if ending.error else Item(_PAUSED) if ending.is_paused else None
    notes = _notes(ending, calls, toolbox) if _needs_notes(ending, calls) else []
    return fit("", [item or _value_item(ending)], "\n".join(notes), tokens, None if item else run_id)


def _has_written(call: CallRecord) -> bool:
    return not call.read_only and (call.ran or call.status in ("ok", "reused"))


def _failed_calls(calls: Sequence[CallRecord], toolbox: Toolbox | None) -> list[CallRecord]:
    """List the failures that a script may have missed. A Python tool's error is thrown; the others' are results."""
    erring = {call.tool for call in calls if call.status == "error"}
    throwing = {name for name in erring if toolbox and toolbox.kind_of(name) == "python"}
    return [c for c in calls if c.status in ("denied", "invalid") or (c.status == "error" and c.tool not in throwing)]


def _needs_notes(ending: Ending, calls: Sequence[CallRecord]) -> bool:
    if len(calls) > 1 or any(call.status == "planned" for call in calls):
        return True
    return ending.is_paused or (ending.error is not None and ending.error.kind != "script")


def _value_item(ending: Ending) -> Item:
    if ending.wording is not None:
        return Item(ending.wording)
    return Item(ending.value) if isinstance(ending.value, str) else Item((ending.json or b"").decode(), ending.value)


def _notes(ending: Ending, calls: Sequence[CallRecord], toolbox: Toolbox | None) -> list[str]:
    """Say what the model must know before it tries again, most important first."""
    uncertain = [call for call in calls if call.status == "uncertain" and not call.ran]
    planned = [call for call in calls if call.status == "planned"]
    notes = _list_calls(_PLANNED, planned, with_verdicts=True, most=_LISTED_PLANS)
    if ending.is_paused:
        notes += _list_calls("These calls wait for approval:", [call for call in calls if call.status == "pending"])
    notes += _list_calls("These writes may or may not have happened; check before you repeat them:", uncertain)
    is_complete = ending.status == "completed"
    checkpoint()
    finished = [call for call in calls if _has_written(call) and not (is_complete and call.status in ("ok", "reused"))]
    notes += _list_calls("These writes finished, and are not undone:", finished)
    checkpoint()
    failed = _failed_calls(calls, toolbox)
    checkpoint()
    # Each call's error is sought in it, so a long one is cut.
    shown = ending.error.message[: 2 * MAX_ERROR_CHARACTERS] if ending.error else ""
    notes += _list_calls("These calls failed:", [c for c in failed if (c.error or "") not in shown], with_errors=True)
    if is_complete:
        cancelled = [call for call in calls if call.status == "cancelled"]
        notes += _list_calls("These calls were cancelled because nothing awaited them:", cancelled)
    notes += [cut(note, _LINE) for note in ending.notes]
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
        counts = [f"{count} more of {tool}" for tool, count in islice(rest.items(), _COUNTED_TOOLS)]
        others = sum(islice(rest.values(), _COUNTED_TOOLS, None))
        lines.append("- and " + ", ".join(counts + [f"{others} more of others"] * bool(others)))
    return [heading, *lines] if lines else []
