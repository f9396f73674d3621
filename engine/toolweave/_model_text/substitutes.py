"""What to use in place of the globals and modules that models know from Node, browsers and other code modes."""

import re
from collections.abc import Sequence

from toolweave_bridge.catalog import normalize_name

THROUGH_TOOLS = 'Reach the outside through `tools`; `await api("what you need")` finds them.'
_DIGEST = 'For a hash, write `new Uint8Array(await crypto.subtle.digest("SHA-256", bytes)).toHex()`.'
_TO_BYTES = "`new TextEncoder().encode(string)` gives bytes"
_CRYPTO = f"The global `crypto` is the web's, and not Node's. {_DIGEST} {_TO_BYTES}."
_DATES = (
    '`new Date(string)` reads dates, and `date.toLocaleString("sv-SE", {timeZone: "Asia/Tokyo"})` gives '
    "YYYY-MM-DD HH:mm:ss in any zone."
)
_CSV = "`CSV.parse(string)` gives an array of objects by header, and `CSV.stringify(rows)` gives text."
_STORE = "Use `store(key, value)` and `load(key)`."
_OUTPUT = "Use `text(value)` or `return` for output, `image(block)` for an image, and `file(name, data)` for a file."
LOOK_UP = '`await api("what you need")` finds tools, and `await tools.name({...})` calls one.'

# Globals and modules share the table, since a script may name a library either way.
_IN_PLACE_OF = {
    "fetch XMLHttpRequest WebSocket axios http https node-fetch": f"There is no `fetch` or network. {THROUGH_TOOLS}",
    "process Deno Bun os child_process execSync spawn __dirname __filename window document navigator": (
        f"This is neither Node nor a browser. {THROUGH_TOOLS}"
    ),
    "fs readFile readFileSync writeFile writeFileSync open glob state": (
        'Only tools reach files: `await api("read or write a file")` finds them. '
        "`file(name, data)` hands the user a file."
    ),
    "path": 'A path is plain text: `string.split("/").at(-1)` is its last part.',
    "module exports": "A script is the body of a function, so `return` its result.",
    "setImmediate": (
        "Define it first: `globalThis.setImmediate = (run, ...args) => queueMicrotask(() => run(...args))`."
    ),
    "global self": "Use `globalThis`.",
    "Buffer buffer": (
        f"Bytes are a Uint8Array. {_TO_BYTES}, as does `Uint8Array.fromBase64(base64)`. "
        "`bytes.toBase64()`, `bytes.toHex()` and `new TextDecoder().decode(bytes)` give text."
    ),
    "Blob File saveAs download": "`file(name, data)` hands the user text or bytes as a file.",
    "crypto createHash CryptoJS crypto-js hashlib sha256": _CRYPTO,
    "uuid uuidv4": "Use `crypto.randomUUID()`.",
    "url querystring util": "`URL`, `URLSearchParams`, `TextEncoder` and `TextDecoder` are globals.",
    "zlib pako fflate JSZip jszip CompressionStream DecompressionStream": (
        'Compression is not built in. `await api("compress or unzip")` finds any tool for it.'
    ),
    "Papa papaparse csv csv-parse csv-parser csv-stringify parseCSV parseCsv d3 d3-dsv": _CSV,
    "moment moment-timezone dayjs luxon DateTime date-fns dateFns Temporal": _DATES,
    "_ lodash lodash-es underscore": (
        "Use the built-ins, such as `Object.groupBy(rows, row => row.id)`, `rows.toSorted((a, b) => a.id - b.id)` "
        "and `[...new Set(rows)]`."
    ),
    "yaml YAML js-yaml jsyaml toml TOML XLSX xlsx ExcelJS exceljs DOMParser cheerio jsdom xml2js fast-xml-parser": (
        'Only JSON and CSV have a parser built in. Use regular expressions, or seek a tool with `await api("convert")`.'
    ),
    "localStorage sessionStorage": _STORE,
    "print": "`print` is Python's, and a script is JavaScript. Use `text(value)` or `return`.",
    "println printf puts alert display notify emit output final_answer generatedImage audio": _OUTPUT,
    "yield_control": "A script runs to its end, and then you get all of its output. Drop this call.",
    "codemode functions mcp servers default_api callTool call_tool callMCPTool listTools list_tools search_tools "
    "tool_search": LOOK_UP,
}
_ADVICE_BY_NAME = {name: advice for names, advice in _IN_PLACE_OF.items() for name in names.split()}
# A script's own variable is as likely to have one of these names, so they count only when used as in the pattern.
_USES = {
    "path": r"\.(?:join|resolve|basename|dirname|extname|relative)\(",
    "state": r"\.(?:read|write|glob)\w*\(",
    "csv": r"\.(?:parse|stringify)\(",
    "yaml": r"\.(?:load|parse|dump|stringify)\(",
    "url": r"\.parse\(",
    "buffer": r"\.from\(",
    "servers": r"\.\w+\.\w+\(",
    **dict.fromkeys(["output", "open", "download", "display", "audio", "glob", "delay", "uuid", "sha256"], r"\("),
}
_WAITS = {"setTimeout", "setInterval", "clearTimeout", "clearInterval", "sleep", "delay", "timers"}

# What a script seeks in a global that exists, and does not find.
_IN_PLACE_OF_MEMBER = {
    r"crypto\.(?:createHash|hash)\b": _CRYPTO,
    r"crypto\.random(?:Bytes|Int)\b": "Use `crypto.getRandomValues(new Uint8Array(16))`.",
    r"crypto\.(?:create(?!Hash)\w+|subtle\.(?!digest)\w+)": f"`crypto` has no keys or ciphers. {_DIGEST}",
    r"Intl\.(?!DateTimeFormat|NumberFormat|Collator)\w": "`Intl` has only DateTimeFormat, NumberFormat and Collator.",
    r"CSV\.(?!parse|stringify)\w|CSV\.parse\([^()]*\)\.data\b": _CSV,
    r"store\.(?:get|set|put|save|load)\w*\(": _STORE,
    r"file\.(?:write|save|read)\w*\(": "`file(name, data)` hands the user a file. Only tools read files.",
    r"api\.\w+[.(]": LOOK_UP,
    r"ALL_TOOLS\(": "`ALL_TOOLS` is an array of `{name, description}`.",
}


def on_waiting(*, has_timers: bool) -> str:
    """Say how a script waits, or why it cannot."""
    if has_timers:
        return "To wait, write `await new Promise(done => setTimeout(done, 500))`."
    return (
        "There are no timers here, so check once, and again in a later script. "
        "The user can grant timers with `--timers`, or `timers=True` in Python."
    )


def in_place_of_global(name: str, line: str, modules: Sequence[str], *, has_timers: bool) -> str | None:
    """Give advice on a name that is undefined on this line."""
    if name in _USES and not re.search(re.escape(name) + _USES[name], line):
        return None
    if name in _WAITS:
        return on_waiting(has_timers=has_timers)
    if granted := _granted_as(name, modules):
        return f'A module must be loaded first: `require("{granted}")` gives it.'
    return _ADVICE_BY_NAME.get(name)


def in_place_of_module(specifier: str, modules: Sequence[str], *, has_timers: bool) -> str:
    """Give advice on a module that is not granted, such as `node:fs/promises`."""
    name = specifier.removeprefix("node:").partition("/")[0]
    if granted := _granted_as(name, modules):
        return f'Write `require("{granted}")`.'
    if name in _WAITS:
        return on_waiting(has_timers=has_timers)
    return _ADVICE_BY_NAME.get(name, THROUGH_TOOLS)


def in_place_of_member(line: str) -> str | None:
    """Give advice on a line that uses a member which one of our globals lacks."""
    return next(
        (advice for use, advice in _IN_PLACE_OF_MEMBER.items() if re.search(rf"(?<![\w$.])(?:{use})", line)), None
    )


def _granted_as(name: str, modules: Sequence[str]) -> str | None:
    """Find the granted module that is this library, as `yaml` is `js-yaml`."""

    def library(spelling: str) -> str:
        known = {"_": "lodash", "Papa": "papaparse", "DateTime": "luxon"}.get(spelling, spelling)
        return normalize_name(known).removeprefix("js").removesuffix("js")

    return next((module for module in modules if library(module) == library(name)), None)
