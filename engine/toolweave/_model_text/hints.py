"""What to do about a script's error. A hint is a guess from the text, and changes nothing that runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from toolweave._model_text import call_hints, substitutes
from toolweave._model_text.code_reading import CodeLocation, Script, whole_name
from toolweave._results import RunError
from toolweave_bridge.catalog import API_PREFIX, MCP_PREFIX, Catalog

_SAMPLE = 4096
_UNDEFINED = re.compile(r"ReferenceError: '?([\w$]{1,200})'? is not defined")
_NOT_GRANTED = re.compile(r"\w*Error: Cannot import (\S{1,200}): ")
_POSITIONAL = re.compile(r"Error: Invalid arguments for (.{1,200}?): pass one object")
_UNKNOWN_TOOL = re.compile(r"Error: There is no tool named '([\w$.]{1,200})'(?!\. Did you mean)")
_SPECIFIER = re.compile(r"""\b(?:require\(|from|import)\s*["']([^"']{1,200})["']""")
_OUR_FUNCTIONS = "text|file|image|store|load|api|exit"
_CLOCK = r"(?:Date\.now\(\)|new Date\(\)|performance\.now\(\))"
_COMPARES_CLOCK = rf"{_CLOCK}[^;\n=]{{0,40}}[<>]|[^=][<>]=? ?\+?{_CLOCK}|= ?{_CLOCK};?\s*+\}}?\s*+while\b"

_PYTHON_NAMES = {"True", "False", "None", "len", "range", "sorted", "enumerate", "json", "asyncio", "str", "int"}
_PYTHON = re.compile(
    r"^[ \t]*+(?:(?:async )?def \w+\(|from [\w.]+ import |import [\w.]+(?: as \w+|, ?\w+)*$|print\(|# |```py"
    r"|(?:if|elif|else|for|while|with|try|except)\b[^{};\n]{0,200}:$)|\bf\"|[\w\])] for \w+ in |\blambda \w*:",
    re.MULTILINE,
)
_IS_PYTHON = "This looks like Python, and a script is JavaScript: `const x = await tools.name({a: 1}); return x`."
_COMMANDS = "awk|cat|cd|cp|curl|echo|find|git|grep|ls|make|mkdir|mv|np[mx]|pip|pwd|pytest|python3?|rg|rm|sed|tail|wc"
_SHELL = re.compile(
    rf"^[ \t]*+(?:\$ |#!.*sh$|```(?:ba)?sh|(?:{_COMMANDS})(?:$| +[^\s=(])|export \w+=|.*; (?:do|then)$)",
    re.MULTILINE,
)
_TEMPLATE = (
    "In a template string, `${…}` is JavaScript, a backtick ends it and a backslash escapes. For shell or Python "
    "text write \\${, \\` and \\\\, or join plain quoted lines."
)
_INVALID_DATE = (
    "A date is invalid. Show the text that it came from: if `Date` does not read that form, match its parts and "
    'pass them as "2026-03-01T10:00:00+01:00".'
)
_ONLY_CODE = "Send only the JavaScript, with no Markdown, tags or prose around it."

# Syntax errors that the line shows. A pattern is sought in the line with "\0" at the fault.
_SYNTAX_HINTS = {
    r"\0[\w$]*[“”‘’„«»]": "Curly quotes do not make a string. Write straight ones: \" or '.",  # noqa: RUF001
    r"^\W*code\W*:\W*[\"`]": "Send the script itself as `code`, and not JSON that holds it.",
    r"^[\s\0]*\{[\s\0]*[\"']?\w+[\"']?[\s\0]*:": (
        "A brace at the start of a statement opens a block. Write `return {...}`."
    ),
    r"^[\s\0]*<[\w/]": _ONLY_CODE,
    r"\0\\n": "The script has `\\n` in place of its line breaks. Escape it only once.",
    r"&\0?(?:gt|lt|amp|quot)\0?;": "The script has HTML entities, such as `&gt;`. Write the characters themselves.",
    r"^[\s\0]*(?:export )?(?:namespace |module |@\w)": (
        "TypeScript's types and enums work here, but not namespaces or decorators."
    ),
}


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A script's error, with what the script had at hand."""

    error: RunError
    script: Script
    location: CodeLocation | None
    catalog: Catalog
    has_timers: bool
    module_names: Sequence[str]
    # Those of the latest calls that gave a result.
    answered_tools: Sequence[str]

    @property
    def was_running(self) -> bool:
        """Whether the script compiled. A syntax error's stack has a location, and no function."""
        return "(codemode.js:" in (self.error.stack or "")

    @property
    def before(self) -> str:
        return self.location.before[-_SAMPLE:] if self.location else ""

    @property
    def after(self) -> str:
        return self.location.after[:_SAMPLE] if self.location else ""

    @property
    def is_substituted(self) -> bool:
        """Whether the fault lies in a template string's `${…}`."""
        return self.before.rfind("${") > self.before.rfind("}")


def hint_for(failure: Failure) -> str | None:
    """Give advice on an error that looks like a common mistake."""
    message = failure.error.message
    if failure.error.kind != "script":
        return _on_limit(failure)
    if positional := _POSITIONAL.match(message):
        call = call_hints.with_named_arguments(positional[1], failure.script, failure.location, failure.catalog)
        return f"{_IS_PYTHON} {call}" if call and _PYTHON.search(failure.script.bare) else call
    if unknown := _UNKNOWN_TOOL.match(message):
        return call_hints.as_tool_call(f"tools.{unknown[1]}", failure.script, failure.location, failure.catalog)
    if refused := _NOT_GRANTED.match(message):
        return substitutes.in_place_of_module(refused[1], failure.module_names, has_timers=failure.has_timers)
    if undefined := _UNDEFINED.match(message):
        return _on_undefined(undefined[1], failure)
    if message.startswith(("RangeError: Date value is NaN", "RangeError: Invalid time value")):
        return _INVALID_DATE
    if message.startswith("TypeError"):
        return _on_type_error(failure)
    if not (message.startswith("SyntaxError") and failure.location):
        return None
    return _on_parsing(failure) if failure.was_running else _on_syntax(failure, failure.location)


def _on_limit(failure: Failure) -> str | None:
    script = failure.script
    computed = "`fuel` limit" in failure.error.message or (failure.error.kind == "timeout" and not script.has("await"))
    if not (computed and script.has(r"\b(?:while|for)\b") and script.has(_COMPARES_CLOCK)):
        return None
    waiting = substitutes.on_waiting(has_timers=failure.has_timers)
    return f"The clock stands still while a script computes, so a loop that waits for it never ends. {waiting}"


def _on_undefined(name: str, failure: Failure) -> str | None:
    line = failure.before + failure.after
    if _has_prose_around_fence(failure.script.text):
        return _ONLY_CODE
    if name == "require":
        return _on_import(_SPECIFIER.search(failure.after) or _SPECIFIER.search(line), failure)
    advice = substitutes.in_place_of_global(name, line, failure.module_names, has_timers=failure.has_timers)
    as_call = call_hints.as_tool_call(name, failure.script, failure.location, failure.catalog)
    # `fs.read()` or `print()` is not meant for a tool that happens to have the name.
    if as_call and (advice in (None, substitutes.LOOK_UP) or name in failure.catalog.tools):
        return as_call
    if advice:
        return advice
    if failure.is_substituted:
        return f"If `{name}` is a shell's variable and not yours: {_TEMPLATE}"
    if name in _PYTHON_NAMES and not failure.script.has(r"\b(?:const|let)\b"):
        return _IS_PYTHON
    if name in ("True", "False", "None"):
        return "JavaScript has `true`, `false` and `null`."
    if MCP_PREFIX + name in failure.catalog.namespaces:
        return f'`await api("{name}")` declares the tools of that server, which are members of `tools`.'
    if API_PREFIX + name in failure.catalog.namespaces:
        return f'`await api("{name}")` declares the operations of that API, which are members of `tools`.'
    return _other_language(line) or _on_variable(name, failure)


def _on_variable(name: str, failure: Failure) -> str | None:
    """Give advice on a name that the script never declares, and that does not look like a class."""
    word = whole_name(name)
    if name[0].isupper() or failure.script.has(rf"\b(?:const|let|var|function)\b[^=;\n]{{0,200}}{word}"):
        return None
    if failure.script.has(rf"await {word}[\w.]*\("):
        return substitutes.LOOK_UP
    return "A script has no variables of earlier scripts. `load(key)` gives what one kept with `store(key, value)`."


def _on_import(specifier: re.Match[str] | None, failure: Failure) -> str:
    modules = failure.module_names
    granted = (
        f"The only modules are {', '.join(modules)}." if modules else "There are no modules here, so import nothing."
    )
    advice = substitutes.in_place_of_module(specifier[1] if specifier else "", modules, has_timers=failure.has_timers)
    return f"{granted} {advice}"


def _on_type_error(failure: Failure) -> str | None:
    message, script, line = failure.error.message, failure.script, failure.before + failure.after
    if "bigint" in message.lower():
        return "An integer beyond 2^53 is a BigInt. `Number(value)` rounds it, and `String(value)` keeps its digits."
    if "not a function" in message:
        for name in dict.fromkeys(re.findall(rf"(?<![\w$.])({_OUR_FUNCTIONS})\(", line)):
            if script.has(rf"\b(?:const|let|var) (?:[{{[][^=;]{{0,80}})?\b{name}\b|\b{name}(?:, ?\w+){{0,4}}+\)? ?=>"):
                return f"Your variable `{name}` hides the function. Rename it, or call `globalThis.{name}(…)`."
    return substitutes.in_place_of_member(line) or call_hints.on_unawaited(script)


def _on_parsing(failure: Failure) -> str | None:
    if "JSON.parse" not in failure.before + failure.after:
        return None
    if unawaited := call_hints.on_unawaited(failure.script):
        return unawaited
    if any(tool.startswith(MCP_PREFIX) for tool in failure.answered_tools):
        return (
            "For an MCP result, use its `.json()` in place of JSON.parse. That also reads Python's literals and JSON "
            "within Markdown. Other text is in `.data`."
        )
    if any(tool.startswith(API_PREFIX) for tool in failure.answered_tools):
        return "An API's answer has its body in `.data`, which is already parsed if it is JSON."
    return "A tool's result is already parsed, unless its shape is string." if failure.answered_tools else None


def _on_syntax(failure: Failure, location: CodeLocation) -> str | None:
    code, before, after = failure.script.text, failure.before, failure.after
    line = before + after
    if _has_prose_around_fence(code):
        return _ONLY_CODE
    if re.match(r"\s*import\b.*['\"{]", line):
        specifier = _SPECIFIER.search(code, max(code.find(line), 0))
        return None if specifier and specifier[1] in failure.module_names else _on_import(specifier, failure)
    if hint := next((hint for fault, hint in _SYNTAX_HINTS.items() if re.search(fault, f"{before}\0{after}")), None):
        return hint
    if failure.is_substituted or _is_in_template(failure.error.message, code, location):
        return _TEMPLATE
    if language := _other_language(line) or _other_language(code[:_SAMPLE] if "`" not in code.strip("`\n ") else ""):
        return language
    if re.search(r"\bawait\s*\w*$", before) or after.startswith("await"):
        return (
            "`await` works only in an async function, so mark the function around it `async`. "
            "For a list, write `await Promise.all(items.map(async item => …))`."
        )
    if re.match(r"[A-Z][\w']*[,!]? [a-z']+ [a-z']+\b", line):
        return _ONLY_CODE
    if "unexpected end of string" in failure.error.message:
        return "A quoted string ends with its line. Write `\\n` for a line break, or use backticks."
    return None


def _has_prose_around_fence(code: str) -> bool:
    """Say whether a fence opens after other text, or a second one does. One within a template string does not count."""
    earlier, fence, _ = code.lstrip().removeprefix("```").rstrip().removesuffix("```").partition("```")
    return bool(fence) and earlier.count("`") % 2 == 0 and Script(f"{earlier[-200:]}\0").bare.endswith("\0")


def _is_in_template(message: str, code: str, location: CodeLocation) -> bool:
    """Say whether a stray backtick or escape is the likely fault: the line has a backtick, or lies between two."""
    earlier = "".join(code.split("\n", location.number)[: location.number - 1]).replace("```", "")
    is_inside = (earlier.count("`") - earlier.count("\\`")) % 2 == 1
    has_backtick = "`" in (location.before + location.after).replace("```", "")
    return is_inside or (has_backtick and ("escape" in message or location.before.endswith("`")))


def _other_language(text: str) -> str | None:
    if _PYTHON.search(text):
        return _IS_PYTHON
    if _SHELL.search(text):
        return f"This looks like a shell command, and a script is JavaScript. {substitutes.THROUGH_TOOLS}"
    return None
