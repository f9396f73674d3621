"""Drafting a saved script from a run that worked: its header, its code and its test."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import UNSET

from toolweave._audit.masking import Mask
from toolweave._core.modules import may_import
from toolweave._core.recordings import Recording, record
from toolweave._core.saved_scripts import HEADER_MARK, Header, parse_script
from toolweave._journal.history import History
from toolweave._journal.past import PastCall, was_answered
from toolweave._results import RunStatus
from toolweave._sessions.state import SessionState
from toolweave_bridge.catalog import normalize_name
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.tools.secrecy import MASK
from toolweave_bridge.values.encoding import decode, encode

_FENCED = re.compile(r"\s*(```+|~~~+)[\w ]*\n(.*)\n\s*\1\s*", re.DOTALL)
_OPTIONS = re.compile(r"\s*//[ \t]*@options:(.*)\n")
_FIRST_COMMENT = re.compile(r"\s*//[ \t]*([^@\s].*)")
_NAMED_TOOL = re.compile(r"""\btools(?:\.([\w$]+)|\[["']([^"'\n]+)["']\])""")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


@dataclass(slots=True)
class Draft:
    """The text of a saved script's file, with what its reviewer should know."""

    text: str
    header: Header
    remarks: list[str] = field(default_factory=list)


def require_completed(history: History) -> None:
    if history.status is not RunStatus.COMPLETED:
        state = history.outcome.line.status if history.outcome else "not ended"
        raise UsageError(f"Only a run that completed can be saved, and run {history.start.run_id} has {state}")


def call_of_saved_script(history: History, name: str) -> PastCall | None:
    """Give the call of this saved script, if that is all that a run did."""
    own = [call for call in history.calls.values() if not call.parent]
    return own[0] if len(own) == 1 and own[0].script and own[0].record.tool == name else None


async def draft_script(name: str, history: History, description: str | None, limits: Limits) -> Draft:
    """Make a saved script of a run's own."""
    first, mask = history.start_data, await Mask.of(history)
    if first.code is None:
        raise UsageError(f"Run {history.start.run_id} was one call of {first.tool}, and has no script to save")
    code = _bare_code(first.code)
    # A tool's own calls need a place in the list too.
    used = [call.record for call in history.calls.values() if _was_used(call)]
    tools = sorted({one.tool for one in used})
    if normalize_name(name) in map(normalize_name, tools):
        raise UsageError(f"The run used a tool named {name}, so choose another name")
    # `tools.files.read` names `files`.
    known = {normalize_name(spelling) for tool in tools for spelling in (tool, tool.partition(".")[0])}
    named = {dotted or quoted for dotted, quoted in _NAMED_TOOL.findall(code)}
    unused = sorted(one for one in named if normalize_name(one) not in known)
    comment, inputs = _FIRST_COMMENT.match(code), decode(bytes(first.inputs))
    header = Header(
        description=description or (comment[1].strip() if comment else f"Calls {', '.join(tools) or 'no tool'}."),
        inputs=_schema_of([inputs], mask.with_parts(inputs)) | {"additionalProperties": False},
        tools=tuple(tools),
        read_only=not unused and all(one.read_only for one in used),
        limits=limits.model_dump(exclude_unset=True),
    )
    members = {"description": header.description, "inputs": header.inputs, "tools": tools} | msgspec.to_builtins(header)
    draft = Draft(f"{HEADER_MARK} {_spaced_json(members)}\n{code.strip()}\n", header)
    try:
        parse_script(name, draft.text)
    except ValueError as error:
        raise UsageError(f"Cannot save {name}: {error}") from None
    if unused:
        draft.remarks.append(
            f"It names {', '.join(unused)}, which this run did not use. If it may, add to its `tools`."
        )
    if mask.finds(code):
        draft.remarks.append("Its code holds the value of a secret argument. Make that an input before you commit it.")
    needs = {
        "--module": bool(first.modules) and may_import(code),
        "--timers": first.timers and "setTimeout" in code,
        "--mcp-errors throw": first.mcp_errors == "throw",
    }
    draft.remarks += (f"The run had {option}, so its callers need that too." for option, had in needs.items() if had)
    return draft


def _was_used(call: PastCall) -> bool:
    return was_answered(call.record) or call.record.status == "planned" or bool(call.hold)


def _bare_code(code: str) -> str:
    """Take away a Markdown fence, an earlier header, and the id of a run that the script reused."""
    code = code.removeprefix("\ufeff").replace("\r\n", "\n")
    if fenced := _FENCED.fullmatch(code):
        code = fenced[2]
    try:
        code = parse_script("", code).code
    except ValueError:
        code = re.sub(r"\A#!.*", "", code)
    if options := _OPTIONS.match(code):
        kept = {name: value for name, value in decode(options[1]).items() if name != "reuse"}
        code = (f"// @options: {_spaced_json(kept)}\n" if kept else "") + code[options.end() :]
    return code


def _spaced_json(value: object) -> str:
    # These two end a line of JavaScript, and JSON leaves them as they are.
    return (
        msgspec.json.format(encode(value), indent=0).decode().replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
    )


def _schema_of(values: list[Any], mask: Mask) -> dict[str, Any]:
    """Give a schema that these values fit. A null says nothing of what else may stand in its place."""
    types = {_TYPES.get(type(value)) for value in values}
    if types == {"integer", "number"}:
        types = {"number"}
    if len(types) != 1 or not (kind := types.pop()):
        return {}
    schema: dict[str, Any] = {"type": kind}
    if kind == "array" and (items := _schema_of([item for value in values for item in value], mask)):
        schema["items"] = items
    if kind == "object":
        members: dict[str, list[Any]] = {}
        for name, member in (pair for value in values for pair in value.items()):
            members.setdefault(name, []).append(member)
        schema["properties"] = {name: _member_schema(name, given, mask) for name, given in members.items()}
        if required := [name for name, given in members.items() if len(given) == len(values)]:
            schema["required"] = required
    return schema


def _member_schema(name: str, values: list[Any], mask: Mask) -> dict[str, Any]:
    """Give a member's schema, which marks it as secret if it held one and has no members that could be marked."""
    schema = _schema_of(values, mask)
    has_members = "properties" in schema or "properties" in schema.get("items", {})
    shown = [mask.data({name: value}).get(name) for value in values]
    return schema | {"writeOnly": True} if MASK in shown or (shown != values and not has_members) else schema


async def draft_test(session: SessionState, history: History, code: str, call: PastCall | None) -> Recording:
    """Record a run's own script, or the saved one that `call` ran, with the run's secrets masked."""
    with history.decoding():
        recording = await record(session, history, code, call)
    results = [one.result for one in recording.exchanges if one.result is not UNSET]
    mask = (await Mask.of(history)).with_parts([recording.inputs, recording.store, results])
    recording.inputs, recording.store, recording.value = map(
        mask.data, (recording.inputs, recording.store, recording.value)
    )
    for one in recording.exchanges:
        one.arguments, one.error = mask.data(one.arguments), one.error and mask.text(one.error)
        if one.result is not UNSET:
            one.result = mask.data(one.result)
    return recording
