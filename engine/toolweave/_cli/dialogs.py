"""What a run asks the person at the terminal: approvals, and the questions of MCP servers."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from toolweave._cli.prompting import read_line, terminal_lock
from toolweave._cli.terminal import one_line, warn
from toolweave._evidence import evidence_lines, script_lines
from toolweave_bridge.decisions import ApprovalRequest, Decision, PendingCall, for_requester
from toolweave_bridge.tools.schema_validation import SchemaValidator
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_mcp.callbacks import Question
from toolweave_system.files import user_name

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


async def approve_in_terminal(request: ApprovalRequest, *, can_pause: bool) -> dict[str, Decision]:
    """Show the calls and ask about them.

    A call that is left for later gets no decision, or is denied if the run cannot pause. One that is for reviewers is
    left out, since whoever sits here made the request.
    """
    if not (calls := for_requester(request.calls)):
        return {}
    may_know = any(call.unknown for call in calls)
    letters = "yn" + ("k" if may_know else "") + ("l" if can_pause else "")
    more = (", yes and [k]now these values from now on" if may_know else "") + (", [l]ater" if can_pause else "")
    async with terminal_lock.acquired():
        _show(request, calls)
        if len(calls) > 1:
            choice = await _choose(f"Approve all? [y]es, [n]o, [e]ach in turn{more}:", f"{letters}le")
        else:
            choice = await _choose(f"Approve? [y]es, [n]o{more}:", f"{letters}l")
        chosen = [choice] * len(calls)
        for number, call in enumerate(calls if choice == "e" else ()):
            prompt = f"Approve {number + 1}. {call.tool}? [{'/'.join(letters)}]:"
            chosen[number] = await _choose(prompt, f"{letters}l")
    return {
        call.id: Decision(
            "approve" if letter in "yk" else "deny", by=user_name(), known=call.unknown if letter == "k" else ()
        )
        for call, letter in zip(calls, chosen, strict=True)
        if not (letter == "l" and can_pause)
    }


def _show(request: ApprovalRequest, calls: Sequence[PendingCall]) -> None:
    lines = [f"Run {request.run_id}" + (f" of session {request.session_id}" if request.session_id else "")]
    lines += script_lines(request.script) if request.script else ()
    for number, call in enumerate(calls, 1):
        lines.append(f"{number}. {call.tool} needs approval ({call.rule or 'default'})")
        lines += json.dumps(call.arguments, indent=2, ensure_ascii=False).split("\n")
        lines += (f"   {line}" for line in evidence_lines(call))
    if any(call.unknown for call in calls):
        lines.append("A value that you make known counts as your own words, for every tool, in this conversation.")
    warn("\n".join(map(one_line, lines)))


def deny_without_session(request: ApprovalRequest) -> dict[str, Decision]:
    """Deny the calls of a run that has no terminal to ask in and no session to pause in."""
    denial = Decision("deny", reason="it needs approval. Run it in a terminal, or with --session so that it can pause")
    return {call.id: denial for call in for_requester(request.calls)}


async def _choose(prompt: str, letters: str) -> str:
    """Ask until one of the letters, or its word, is typed. The end of the input means "later"."""
    words = {"yes": "y", "no": "n", "know": "k", "each": "e", "later": "l"}
    while (typed := await read_line(prompt)) is not None:
        letter = words.get(typed.lower(), typed.lower())
        if letter in set(letters):
            return letter
    return "l"


async def ask_in_terminal(question: Question) -> dict[str, Any] | None:
    """Put an MCP server's question to the user, one field at a time. Give None if they decline."""
    async with terminal_lock.acquired():
        warn(one_line(f"The MCP server {question.server!r} asks: {question.message}"))
        if question.url:
            warn(one_line(question.url))
        typed = await read_line("Open that page. Done? [y/N]" if question.url else "Go ahead? [y/N]") or ""
        if not _BOOLEANS.get(typed.lower()):
            return None
        schema = question.schema or {}
        answers: dict[str, Any] = {}
        for name, field in schema.get("properties", {}).items():
            is_required = name in schema.get("required", ()) and "default" not in field
            try:
                answers |= await _fill_in(name, field, is_required)
            except EOFError:
                return None
        return answers


async def _fill_in(name: str, field: Mapping[str, Any], is_required: bool) -> dict[str, Any]:
    """Ask for one field until its value is valid. Raise `EOFError` at the end of the input."""
    listed = field.get("items", field)
    choices = listed.get("enum") or [one.get("const") for one in listed.get("oneOf", listed.get("anyOf", ()))]
    hint = field.get("description") or field.get("type")
    prompt = f"{field.get('title', name)} ({hint})"
    if choices:
        prompt += f" of {choices}"
    prompt += f" [{field['default']}]:" if "default" in field else ":"
    while (typed := await read_line(prompt)) is not None:
        if not (typed or is_required):
            return {}
        try:
            if typed:
                answer = {name: _as_type(typed, field.get("type"))}
                SchemaValidator({"properties": {name: field}}, is_foreign=True).check(answer)
                return answer
        except (InvalidArguments, ValueError) as error:
            warn(one_line(str(error)))
    raise EOFError


def _as_type(typed: str, kind: object) -> object:
    """Convert typed text to the field's JSON Schema type."""
    match kind:
        case "boolean":
            return _BOOLEANS.get(typed.lower(), typed)
        case "integer" | "number":
            return int(typed) if typed.lstrip("-").isdigit() else float(typed)
        case "array":
            return [item.strip() for item in typed.split(",")]
    return typed
