"""Hints for a call that was written wrongly: on another object, with positional arguments, or with no `await`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from toolweave._model_text.code_reading import CodeLocation, Script, WrittenCall, whole_name
from toolweave_bridge.catalog import API_PREFIX, Catalog, normalize_name, without_prefix
from toolweave_bridge.declarations.text import member_name
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.tool import Tool, backend_of

_MEMBERS = r"""(?:\.[\w$]++|\[["'] *+["']\]){0,4}+"""
_TOOL = rf"tools(?=[.\[]){_MEMBERS}"
_PROMISING = rf"{_TOOL}|api|searchTools|describeTool|describeNamespace|readOutput|remaining|crypto\.subtle\.digest"
_MAPPED_TO_PROMISES = (
    r"\b(?:const|let|var) ([\w$]++) ?=(?:(?!await|Promise)[^;\n]){1,80}"
    rf"\.map\((?:async\b|[^=\n]{{1,40}}=> ?{_TOOL}\()"
)
# The functions of other products that take a tool's name and then its arguments.
_CALLS_BY_NAME = re.compile(r"(?:call|invoke|use|run|execute)(?:mcp)?tool|call|invoke")
_QUOTED_CHARACTERS, _NAMED_PARAMETERS = 80, 12
_TYPES_BY_START = {r"[\"'`]": {"string"}, r"-?\d": {"number", "integer"}, r"\[": {"array"}, r"\{": {"object"}}


def as_tool_call(name: str, script: Script, location: CodeLocation | None, catalog: Catalog) -> str | None:
    """Show how to call the tool that a script sought by an undefined name, as in `add()` or `codemode.add()`."""
    call = script.nearest(list(script.calls(re.escape(name) + _MEMBERS)), location)
    if not call:
        return None
    path, arguments = _path_of(call), call.arguments
    if arguments and arguments[0][0] in "\"'" and _CALLS_BY_NAME.fullmatch(normalize_name(path[-1])):
        path, arguments = [*path[:-1], arguments[0][1:-1]], arguments[1:]
    if not (identifier := _tool_meant(path, catalog)):
        return None
    return f"Tools are members of `tools`: write `{_written(identifier, catalog.tools[identifier], arguments)}`."


def with_named_arguments(name: str, script: Script, location: CodeLocation | None, catalog: Catalog) -> str | None:
    """Show a call of this tool, which was given no object, with the names of its parameters."""
    identifier = catalog.identifiers.get(name, "")
    if not (tool := catalog.tools.get(identifier)):
        return None
    calls = [
        call
        for call in script.calls(_TOOL)
        if normalize_name("".join(_path_of(call)[1:])) == normalize_name(name)
        and call.arguments
        and not call.arguments[0].startswith("{")
    ]
    call = script.nearest(calls, location)
    if call and re.match(r"JSON\.stringify\(|['\"`]\s*\{", call.arguments[0]) and len(call.arguments) == 1:
        return f"Pass the object itself, and not its JSON: `{_written(identifier, tool, ())}`."
    return f"Write `{_written(identifier, tool, call.arguments if call else ())}`."


def on_unawaited(script: Script) -> str | None:
    """Point to a promise that the script uses as if it were its value.

    An open call is no sign of one, since `Promise.all` leaves the others open when one of its promises rejects.
    """
    own = re.findall(r"\basync function ([\w$]++)|(?<![\w$])([\w$]++) ?= ?async\b", script.bare)[:20]
    for call in script.calls("|".join([_PROMISING, *(re.escape(first or second) for first, second in own)])):
        before, after = script.bare[max(call.start - 200, 0) : call.start], script.bare[call.end : call.end + 200]
        shown = f"{call.callee[:100]}(…)"
        if re.match(r"\s*+\.(?:then|catch|finally)\b", after):
            continue
        if member := re.match(r"\s*+\??(\.[\w$]+)", after):
            if re.search(r"\bawait\s*$", before):
                return f"`{member[1]}` was read from the promise. Add brackets: `(await {shown}){member[1]}`."
            return f"Is an `await` missing? Write `(await {shown}){member[1]}`."
        assigned = re.search(r"\b(?:const|let|var) ([\w$]+)\s*=\s*$", before)
        if re.search(r"(?:[]}]\s*=|(?<!await )\(\w+ [^()]+ of|\.\.\.)\s*$", before) or (
            assigned and _is_used_as_value(assigned[1], script) and _is_never_awaited(assigned[1], script)
        ):
            return f"Is an `await` missing? `{shown}` gives a promise."
    # A promise from a list may be awaited under any name.
    if script.has(r"\bawait[\s(]++[\w$]++(?!\s*+[.(])|\bPromise\.\w+\(\s*+[\w$]++\s*+\)"):
        return None
    for name in re.findall(_MAPPED_TO_PROMISES, script.bare)[:20]:
        if _is_never_awaited(name, script):
            return (
                f"Is an `await` missing? `{name}` holds promises, and `await Promise.all({name})` gives their values."
            )
    return None


def _is_used_as_value(variable: str, script: Script) -> bool:
    """Say whether the script reads a member of this variable, or takes it apart."""
    name = whole_name(variable)
    reads_member = rf"(?<!\.){name}\s*+(?:\[|\??\.(?!then\b|catch\b|finally\b))"
    return script.has(rf"{reads_member}|(?:\.\.\.|\bof |[]}}] ?= ?|\b(?:JSON|CSV|Object)\.\w+\(){name}")


def _is_never_awaited(variable: str, script: Script) -> bool:
    name = whole_name(variable)
    return not script.has(
        rf"\bawait[\s(]+{name}|(?:\bPromise\.\w+|\.push|for await ?)\([^;]{{0,200}}{name}|{name}\.then"
    )


def _path_of(call: WrittenCall) -> list[str]:
    return re.findall(r"""[^][."']+""", call.callee)


def _tool_meant(path: Sequence[str], catalog: Catalog) -> str | None:
    """Give the identifier of the one tool that a path such as `git.log` or `codemode.git_log` can mean."""
    last, last_two = normalize_name(path[-1]), normalize_name("".join(path[-2:]))
    within_server, by_name = [], []
    for identifier in catalog.tools:
        checkpoint()
        short = without_prefix(identifier)
        # An operation's own name may hold `__`, as FastAPI's do.
        server, _, own = short.partition("__") if identifier.startswith(API_PREFIX) else short.rpartition("__")
        whole, server, own = normalize_name(identifier), normalize_name(server), normalize_name(own)
        if last == whole or (len(path) > 1 and last_two in (whole, own, server + own)):
            within_server.append(identifier)
        elif last in (own, server + own):
            by_name.append(identifier)
    found = within_server or by_name
    return found[0] if len(found) == 1 else None


def _written(identifier: str, tool: Tool, arguments: Sequence[str]) -> str:
    """Spell a call of the tool with these arguments. Where they are long, secret or do not fit, `…` stands for them."""
    backend = backend_of(tool)
    properties, required = backend.input_schema.get("properties", {}), backend.input_schema.get("required", ())
    names = sorted(properties, key=lambda name: name not in required)[:_NAMED_PARAMETERS]
    may_quote = not backend.secret_names and all(
        len(argument) <= _QUOTED_CHARACTERS and not {"\n", "`"} & set(argument) for argument in arguments
    )
    if may_quote and len(arguments) == 1 and arguments[0].startswith("{"):
        return f"await tools.{identifier}({arguments[0]})"
    values = _values_by_name(arguments, names, properties) if may_quote else {}
    shown = [name for name in names if name in values or name in required] or names[: len(arguments)]
    members = ", ".join(f"{member_name(name[:100])}: {values.get(name, '…')}" for name in shown)
    return f"await tools.{identifier}({{{members}}})"


def _values_by_name(arguments: Sequence[str], names: Sequence[str], properties: Mapping[str, Any]) -> dict[str, str]:
    """Pair arguments with parameters by position, or by Python's `name=value`. Give nothing if one does not fit."""
    values = {}
    for position, argument in enumerate(arguments):
        if (keyword := re.fullmatch(r"(\w+) ?= ?([^=>].*)", argument)) and keyword[1] in names:
            values[keyword[1]] = keyword[2]
        elif position and (options := _members_of(argument)) and options.keys() <= set(names) - values.keys():
            values |= options
        elif position < len(names) and _may_fit(argument, properties[names[position]]):
            values[names[position]] = argument
        else:
            return {}
    return values


def _members_of(argument: str) -> dict[str, str]:
    """Give the members of a plain object of options, such as `{limit: 5}`, or nothing for any other argument."""
    if not (argument.startswith("{") and argument.endswith("}")):
        return {}
    as_call = next(Script(f"f({argument[1:-1]})").calls("f"), None)
    members = [member.partition(":") for member in (as_call.arguments if as_call else ())]
    return {name.strip(): (value or name).strip() for name, _, value in members}


def _may_fit(argument: str, schema: Any) -> bool:
    kind = schema.get("type") if isinstance(schema, dict) else None
    literal = next((types for start, types in _TYPES_BY_START.items() if re.match(start, argument)), None)
    return not argument.startswith("...") and (not literal or not isinstance(kind, str) or kind in literal)
