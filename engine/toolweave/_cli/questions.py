"""A server's question, as prompts in the terminal."""

from collections.abc import Mapping
from typing import Any

from toolweave._cli.prompting import floor, read_line
from toolweave._cli.terminal import one_line, warn
from toolweave_bridge.tools.schema_validation import SchemaValidator
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_mcp.callbacks import Question

_WORDS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


async def ask_in_terminal(question: Question) -> dict[str, Any] | None:
    async with floor.taken():
        warn(one_line(f"The MCP server {question.server!r} asks: {question.message}"))
        if question.url:
            warn(one_line(question.url))
        if not _WORDS.get((await read_line("Go ahead? [y/N]") or "").lower()):
            return None
        schema, answers = question.schema or {}, dict[str, Any]()
        for name, field in schema.get("properties", {}).items():
            try:
                answers |= await _fill_in(name, field, name in schema.get("required", ()) and "default" not in field)
            except EOFError:
                return None
        return answers


async def _fill_in(name: str, field: Mapping[str, Any], is_required: bool) -> dict[str, Any]:
    listed = field.get("items", field)
    choices = listed.get("enum") or [one.get("const") for one in listed.get("oneOf", listed.get("anyOf", ()))]
    hint = field.get("description") or field.get("type")
    prompt = f"{field.get('title', name)} ({hint}){f' of {choices}' if choices else ''}"
    prompt += f" [{field['default']}]:" if "default" in field else ":"
    while (typed := await read_line(prompt)) is not None:
        if not (typed or is_required):
            return {}
        try:
            if typed:
                answer = {name: _as_type(typed, field.get("type"))}
                SchemaValidator({"properties": {name: field}}).check(answer)
                return answer
        except (InvalidArguments, ValueError) as error:
            warn(one_line(str(error)))
    raise EOFError


def _as_type(typed: str, kind: object) -> object:
    match kind:
        case "boolean":
            return _WORDS.get(typed.lower(), typed)
        case "integer" | "number":
            return int(typed) if typed.lstrip("-").isdigit() else float(typed)
        case "array":
            return [item.strip() for item in typed.split(",")]
    return typed
