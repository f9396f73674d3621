"""What a run asks the person at the terminal: approvals, and the questions of MCP servers."""

import json
from collections.abc import Mapping
from typing import Any

from toolweave._cli.prompting import operator_name, read_line, terminal_lock
from toolweave._cli.terminal import one_line, warn
from toolweave_bridge.decisions import ApprovalRequest, Decision
from toolweave_bridge.tools.schema_validation import SchemaValidator
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_mcp.callbacks import Question

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


async def approve_in_terminal(request: ApprovalRequest, *, can_pause: bool) -> dict[str, Decision]:
    """Show the calls and ask about them.

    A call that is left for later gets no decision, or is denied if the run cannot pause.
    """
    yes = Decision("approve", by=operator_name())
    no = Decision("deny", by=operator_name())
    answers = {"y": yes, "n": no, "l": None if can_pause else no}
    async with terminal_lock.acquired():
        for number, call in enumerate(request.calls, 1):
            warn(one_line(f"{number}. {call.tool} needs approval ({call.rule or 'default'})"))
            warn("\n".join(map(one_line, json.dumps(call.arguments, indent=2, ensure_ascii=False).split("\n"))))
        later = ", [l]ater" if can_pause else ""
        if len(request.calls) > 1:
            choice = await _choose(f"Approve all? [y]es, [n]o, [e]ach in turn{later}:", "ynle")
        else:
            choice = await _choose(f"Approve? [y]es, [n]o{later}:", "ynl")
        if choice == "e":
            letters = "y/n/l" if can_pause else "y/n"
            chosen = {}
            for number, call in enumerate(request.calls, 1):
                chosen[call.id] = answers[await _choose(f"Approve {number}. {call.tool}? [{letters}]:", "ynl")]
        else:
            chosen = {call.id: answers[choice] for call in request.calls}
    return {call_id: decision for call_id, decision in chosen.items() if decision}


def deny_without_session(request: ApprovalRequest) -> Decision:
    """Deny the calls of a run that has no terminal to ask in and no session to pause in."""
    return Decision("deny", reason="it needs approval. Run it in a terminal, or with --session so that it can pause")


async def _choose(prompt: str, letters: str) -> str:
    """Ask until one of the letters, or its word, is typed. The end of the input means "later"."""
    words = {"yes": "y", "no": "n", "each": "e", "later": "l"}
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
