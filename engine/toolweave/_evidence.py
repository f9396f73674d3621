"""Wording the evidence on a waiting call for a person. The caller escapes each line for where it is shown."""

import json
import re

from toolweave_bridge.decisions import Origin, PendingCall, Scalar
from toolweave_bridge.values.encoding import encode

_SCRIPT_CHARACTERS, _SCRIPT_LINES = 4000, 60
# Further origins are in the JSON of the call.
_ORIGINS = 12
_VALUE_CHARACTERS = 300
# These could make the arguments look other than they are.
_INVISIBLE_CHARACTERS = re.compile(
    r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\xad\u061c\u180e\u2060-\u206f\ufeff\U000e0000-\U000e007f]"
)


def evidence_lines(call: PendingCall) -> list[str]:
    """Say why a call waits, for whom, and where its values came from. Those that are not known come first."""
    lines = [f"Reason: {call.rule_reason}"] if call.rule_reason else []
    if call.reviewers:
        lines.append(f"It is for a reviewer: {' and '.join(call.reviewers)}")
    origins = sorted(call.origins.items(), key=lambda item: item[1].value not in call.unknown)
    shown = max(_ORIGINS, len(call.unknown))
    for path, origin in origins[:shown]:
        mark = " is not known" if origin.value in call.unknown else ""
        lines.append(
            f"{path} {spelt(origin.value) if mark else encode(origin.value).decode()}{mark}: {_sightings(origin)}"
        )
    if len(origins) > shown:
        lines.append(f"and {len(origins) - shown} more values")
    return lines


def spelt(value: Scalar) -> str:
    """Write a value that is not known as JSON, cut short. Among ASCII letters, any other may be a look-alike."""
    if not isinstance(value, str):
        return str(value)
    text = json.dumps(value[:_VALUE_CHARACTERS], ensure_ascii=bool(re.search("[A-Za-z]", value)))
    return text + (f"… ({len(value):,} characters)" if len(value) > _VALUE_CHARACTERS else "")


def visible(line: str) -> str:
    """Write each character that hides, breaks the line or changes its direction as an escape."""
    return _INVISIBLE_CHARACTERS.sub(lambda found: f"\\u{ord(found[0]):04x}", line)


def script_lines(script: str) -> list[str]:
    """Give the start of a script with numbered lines, so that none can pass for a line of ours."""
    shown = script[:_SCRIPT_CHARACTERS].split("\n")[:_SCRIPT_LINES]
    lines = [f"{number:>4}  {line}" for number, line in enumerate(shown, 1)]
    if rest := len(script) - len("\n".join(shown)):
        lines.append(f"      and {rest:,} more characters")
    return lines


def _sightings(origin: Origin) -> str:
    parts = ["the user said it"] if origin.said_by_user else []
    if origin.calls:
        parts.append("in the result of " + ", ".join(f"{tool} ({call})" for call, tool in origin.calls.items()))
    if origin.is_partial:
        parts.append("not every earlier result could be searched")
    return "; ".join(parts) or "in no earlier result"
