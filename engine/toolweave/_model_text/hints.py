"""Where a script failed, and what to do about it. A hint is a guess from the text, and changes nothing that runs."""

import re
from collections.abc import Callable
from typing import NamedTuple

_FRAME = re.compile(r"codemode\.js:(\d{1,7}):(\d{1,7})")
_BEFORE, _AFTER = 100, 60

_UNDEFINED = re.compile(r"ReferenceError: '?([\w$]+)'? is not defined")
_THROUGH_TOOLS = 'Reach the outside through `tools`; `await api("what you need")` finds them.'
_NO_MODULES = f"Scripts have no modules, so drop `import`, `require` and `module`. {_THROUGH_TOOLS}"
_IN_PLACE_OF = {
    "fetch XMLHttpRequest WebSocket axios": f"There is no `fetch` or network. {_THROUGH_TOOLS}",
    "require module exports": _NO_MODULES,
    "process Deno Bun fs __dirname window document": f"This is neither Node nor a browser. {_THROUGH_TOOLS}",
    "setTimeout setInterval setImmediate clearTimeout clearInterval sleep": "There are no timers here. Do not wait.",
    "Buffer": "Use Uint8Array.fromBase64(text), bytes.toBase64(), TextEncoder and TextDecoder.",
    "Intl": 'Use toLocaleString("en-US"), toFixed(), toISOString() or localeCompare().',
    "localStorage": "Use store(key, value) and load(key).",
}
_ADVICE_BY_NAME = {name: advice for names, advice in _IN_PLACE_OF.items() for name in names.split()}

_PYTHON_NAMES = {"print", "True", "False", "None", "len", "range", "sorted", "enumerate"}
_PYTHON = re.compile(
    r"^[ \t]*(?:(?:async )?def \w+\(|from [\w.]+ import |import [\w.]+(?: as \w+|, ?\w+)*$|print\(|# |```py"
    r"|(?:if|elif|else|for|while|with|try|except)\b[^{};\n]{0,200}:$)|\bf\"|\w for \w+ in |\blambda \w*:",
    re.MULTILINE,
)
_COMMANDS = "awk|cat|cd|cp|curl|echo|find|git|grep|ls|make|mkdir|mv|np[mx]|pip|pwd|pytest|python3?|rg|rm|sed|tail|wc"
_SHELL = re.compile(
    rf"^[ \t]*(?:\$ |#!.*sh$|```(?:ba)?sh|(?:{_COMMANDS})(?:$| +[^\s=(])|export \w+=|.*; (?:do|then)$)",
    re.MULTILINE,
)
_SAMPLE = 4096
_TEMPLATE = (
    "In a template string, `${…}` is JavaScript, a backtick ends it and a backslash escapes. For shell or Python "
    "text write \\${, \\` and \\\\, or join plain quoted lines."
)


class CodeLocation(NamedTuple):
    """A place in a script, with the number of its line."""

    number: int
    # The line, on either side of the fault.
    before: str
    after: str

    @property
    def excerpt(self) -> str:
        before = self.before.lstrip()
        before = f"…{before[-_BEFORE:]}" if len(before) > _BEFORE else before
        after = f"{self.after[:_AFTER]}…" if len(self.after) > _AFTER else self.after
        start = f"{self.number} | {before}"
        return f"{start}{after}".replace("\t", " ").rstrip() + f"\n{' ' * len(start)}^"


def location_in(stack: str | None, code: str) -> CodeLocation | None:
    """Give the location of a stack's innermost frame. QuickJS counts columns in bytes."""
    if not (frame := _FRAME.search(stack or "")):
        return None
    number, column = max(int(frame[1]), 1), max(int(frame[2]) - 1, 0)
    lines = code.removeprefix("\ufeff").rstrip().split("\n", number)
    if number > len(lines):
        return CodeLocation(len(lines), lines[-1], "") if code else None
    line = lines[number - 1].rstrip().encode()
    if not line:
        return None
    return CodeLocation(number, line[:column].decode(errors="ignore"), line[column:].decode(errors="ignore"))


def hint_for(
    message: str, code: str, location: CodeLocation | None, is_tool: Callable[[str], bool], *, was_running: bool
) -> str | None:
    """Give advice on an error that looks like a common mistake. `was_running` is False for a syntax error."""
    before, after = (location.before[-_SAMPLE:], location.after[:_SAMPLE]) if location else ("", "")
    is_substituted = before.rfind("${") > before.rfind("}")
    if undefined := _UNDEFINED.match(message):
        name = undefined[1]
        if is_tool(name) and re.match(r"[\w$]*\(", after):
            return f"Tools are members of `tools`: write `await tools.{name}({{...}})`."
        if name in _ADVICE_BY_NAME:
            return _ADVICE_BY_NAME[name]
        if is_substituted:
            return f"If `{name}` is a shell's variable and not yours: {_TEMPLATE}"
        return _other_language("print(" if name in _PYTHON_NAMES else before + after)
    if not (message.startswith("SyntaxError") and location):
        return None
    line = before + after
    if was_running:
        return "A tool's result is already parsed, unless its shape is string." if "JSON.parse" in line else None
    if re.match(r"\s*\{\s*[\"']?\w+[\"']?\s*:", line):
        return "A brace at the start of a statement opens a block. Write `return {...}`."
    if re.match(r"\s*import\b.*['\"{]", line):
        return _NO_MODULES
    if is_substituted or _is_in_template(message, code, location):
        return _TEMPLATE
    if re.search(r"\bawait\s*\w*$", before) or after.startswith("await"):
        return "`await` works only in an async function. In a callback, use `await Promise.all(items.map(async …))`."
    if "\n```" in code.lstrip()[3:].rstrip()[:-3]:
        return "Send only the JavaScript, with no Markdown or prose around it."
    if re.match(r"\s*(?:export )?(?:namespace |module |@\w)", line):
        return "TypeScript's types and enums work here, but not namespaces or decorators."
    return _other_language(line) or _other_language(code[:_SAMPLE] if "`" not in code.strip("`\n ") else "")


def _is_in_template(message: str, code: str, location: CodeLocation) -> bool:
    """Say whether a stray backtick or escape is the likely fault: the line has a backtick, or lies between two."""
    earlier = "".join(code.split("\n", location.number)[: location.number - 1]).replace("```", "")
    is_inside = (earlier.count("`") - earlier.count("\\`")) % 2 == 1
    has_backtick = "`" in (location.before + location.after).replace("```", "")
    return is_inside or (has_backtick and ("escape" in message or location.before.endswith("`")))


def _other_language(text: str) -> str | None:
    if _PYTHON.search(text):
        return "This looks like Python, and a script is JavaScript: `const x = await tools.name({a: 1}); return x`."
    if _SHELL.search(text):
        return f"This looks like a shell command, and a script is JavaScript. {_THROUGH_TOOLS}"
    return None
