"""What a model is told: the `codemode` tool, the direct tools, and a section for the system prompt."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from toolweave_bridge.catalog import API_PREFIX, CODEMODE, MCP_PREFIX, SKILL_PREFIX, SUBAGENT
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.declarations.text import member_name
from toolweave_bridge.discovery.overview import overview
from toolweave_bridge.discovery.tool_search import TOOL_SEARCH
from toolweave_bridge.limits import Limits
from toolweave_bridge.slicing import sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Tool, backend_of
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.results import McpErrors

_DESCRIPTION = """\
Run a JavaScript script that calls tools, and get back only what it returns or prints. Use it to chain calls, \
run them in parallel, and reduce large results.

The script is the body of an async function, with no file system, network or Node APIs.
- `await tools.name({...})` calls a tool, and throws if the call fails.%s Finished calls are not undone, and \
those that nothing awaits are cancelled.
- `return value`, `text(value)` and `image(block)` show you output. Keep it short.
- `file(name, textOrBytes)` or `file(block)` hands the user a file. Use it for long lists and binary data.
- `store(key, value)` and `load(key)` keep JSON, up to 64 MiB a value, for the session's later scripts, if this one \
succeeds.
- `await api(...)` declares namespaces, tools or the matches of a search, with the shapes that they gave before."""

_BUILT_INS = """\
Built in: `CSV.parse(text)` (objects by header, cells as strings), `CSV.stringify(rows)`, `crypto.subtle.digest`, \
`Uint8Array.fromBase64`, `bytes.toHex()`, and `Intl` with any `timeZone` in en-US, en-GB, en-CA or sv-SE. %s \
An integer beyond 2^53 is a BigInt. Local time is UTC. The clock stands still until you await a tool%s."""

_RESOLVED_ERRORS = (
    " But an error that an MCP tool reports does not throw: it resolves with `isError`, so check that before you go on."
)
# In its place, where the servers' names leave no room for it.
_BRIEF = "Run the body of an async JavaScript function that calls tools, and get what it returns. A failed call throws."
# Claude Code cuts a tool's description at 2 KB.
_SURELY_SHOWN_BYTES = 2000
_NAMED_TOOLS = 20

_ADVICE = """\
When a task takes several tool calls, or a result may be large, write one `codemode` script. \
Start independent calls together with `Promise.all`. A tool may cap what it gives, so look for a sign of that, \
and fetch the rest in pages. Try the whole job at once. Where you must guess a format, have that same script show its \
start with `text`, so that one turn mends a wrong guess."""

_EXAMPLE = """\
For example:
```js
const %s = await tools.%s(%s);
store("data", data); // for a later script
file("data.json", JSON.stringify(data)); // for the user
return JSON.stringify(data).slice(0, 300); // for you
```"""

_MCP_ADVICE = """\
Scripts reach %s as `tools.mcp__server__tool({...})`. First look up what you need, all at once: \
`return api("server", "a need", "another need", "other server", "a need")`. A result's `.data` is its structured \
content or text, `.json()` parses that, even from Python's syntax or Markdown, and `.content` has its blocks."""

_API_ADVICE = """\
Scripts reach %s as `tools.api__name__operation({...parameters, body})`. First look up what you need, all at once: \
`return api("name", "a need", "another need")`. A call gives `{status, headers, data}`, and throws from status 400."""

_SKILL_ADVICE = f"""\
A skill has instructions for one kind of task. When a task fits a skill, read that first: \
`return tools.{SKILL_PREFIX}NAME()`."""

_MODEL_OPERATIONS = {
    "classifier": """\
`await models.classify({provider, id}, {state: {...}, images?, questions: {name: question}})` judges one item. \
A question is `{type, instructions, criteria}`, and `answers[name]` holds its answer:
- "choice" takes `criteria: {label: meaning}`, and gives `{choice, probabilities, confidence}`.
- "score" takes `criteria: [lowest, ..., highest]`, and gives `{score, confidence}`, where `score` counts from 0.
- "bool" takes `criteria: {true: meaning, false: meaning}`, and gives `{probability}`.""",
    "image": """\
`await models.generateImages({provider, id}, {input: [{type: "text", text}, ...imageBlocks]}, {aspectRatio?, size?})` \
gives text and image blocks in `output`. Show images with `image(block)`, and never print their data.""",
}
_MODEL_ADVICE = """\
A model's failure does not throw: check that `stopReason` is "stop", or read `errorMessage`. \
Calls may cost money. Four run at once, so `Promise.all` over many is fine."""
_NAMED_MODELS = 8

_CODE_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "JavaScript source."}},
    "required": ["code"],
    "additionalProperties": False,
}


class ScriptSettings(Protocol):
    """Those of an engine's settings that change what a model is told."""

    @property
    def has_timers(self) -> bool: ...

    @property
    def mcp_errors(self) -> McpErrors: ...

    @property
    def module_names(self) -> Sequence[str]: ...


class GivenSettings(NamedTuple):
    """The `ScriptSettings` of a run."""

    has_timers: bool
    mcp_errors: McpErrors
    module_names: Sequence[str]


async def definitions(toolbox: Toolbox, loaded: Sequence[str], settings: ScriptSettings) -> list[dict[str, Any]]:
    """Give the tools to declare to a model.

    Servers change this only by their direct tools, and by those that were `loaded`, so a provider's cache lasts.
    """
    direct = await direct_definitions(toolbox, loaded)
    description = _paragraphs(
        _on_scripts(toolbox, settings), _on_built_ins(settings), _declarations(toolbox), _on_models(toolbox)
    )
    return [script_definition(description), *direct]


def script_definition(description: str) -> dict[str, Any]:
    """Give the definition of `codemode`, with this description."""
    return _definition(CODEMODE, description, _CODE_SCHEMA)


async def direct_definitions(toolbox: Toolbox, loaded: Sequence[str]) -> list[dict[str, Any]]:
    """Give the definitions of the tools that a model calls itself, once their servers have listed them."""
    await toolbox.wait_for_tools(
        s for s in toolbox.sources if "direct" in s.exposures or any(n.startswith(s.prefix) for n in loaded)
    )
    tools = toolbox.catalog.tools
    direct = {TOOL_SEARCH.name: TOOL_SEARCH} if _defers(toolbox) and TOOL_SEARCH.name not in tools else {}
    direct |= {name: tool for name, tool in tools.items() if tool.exposure == "direct"}
    direct |= {name: tools[name] for name in loaded if name in tools}
    schemas = await sliced(lambda: {name: backend_of(tool).direct_schema() for name, tool in direct.items()})
    return [_definition(name, direct[name].description, schema) for name, schema in schemas.items() if schema]


def _definition(name: str, description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, "description": description, "input_schema": copy.deepcopy(schema)}


async def instructions(toolbox: Toolbox, limits: Limits) -> str:
    """Give the section of the system prompt that tells a model how to use scripts."""
    await toolbox.wait_for_tools(source for source in toolbox.sources if "direct" in source.exposures)
    lines = ["# Scripts", _ADVICE, *_example(toolbox), _on_limits(limits), *_on_other_tools(toolbox)]
    servers, apis = _source_names(toolbox, MCP_PREFIX), _source_names(toolbox, API_PREFIX)
    if servers:
        lines.append(_MCP_ADVICE % "the MCP servers below")
    if apis:
        lines.append(_API_ADVICE % "the HTTP APIs below")
    if servers or apis:
        lines += (f"- {line}" for line in overview(toolbox))
    if skills := _skills(toolbox):
        lines += "\n# Skills", _SKILL_ADVICE
        lines += (f"- {name}: {tool.description}" for name, tool in skills.items())
    return "\n".join(lines)


def whole_description(toolbox: Toolbox, limits: Limits, settings: ScriptSettings) -> str:
    """Give a description of `codemode` that also holds the instructions, for a model whose system prompt lacks them.

    A client may cut it short. So it begins with how to write a script and with the name of each server, and what
    `api()` can give as well comes last.
    """
    on_scripts, on_servers, own = _on_scripts(toolbox, settings), _on_sources(toolbox), list(_own_tools(toolbox))
    start = [on_scripts, on_servers]
    if len(_paragraphs(*start).encode()) > _SURELY_SHOWN_BYTES:
        start = [_BRIEF + _on_errors(toolbox, settings), on_servers, on_scripts]
    on_own = ""
    if own:
        on_own = f"Scripts also have {_first_names(own)}. "
        on_own += "`api(name)` declares each, as is done below."
    details = [_ADVICE, *_example(toolbox), *_on_other_tools(toolbox)]
    details += (f"- {line}" for line in (overview(toolbox) if on_servers else ()))
    return _paragraphs(
        *start,
        on_own,
        _on_finding_skills(toolbox),
        _on_limits(limits),
        _on_built_ins(settings),
        "\n".join(details),
        _declarations(toolbox),
        _on_models(toolbox),
    )


async def only_definition(toolbox: Toolbox, limits: Limits, settings: ScriptSettings) -> dict[str, Any]:
    """Give `codemode` for a model that has no other tool. It declares each tool that scripts have, if they are few."""
    await toolbox.wait_for_tools()
    tools = toolbox.catalog.tools
    if len(tools) > _NAMED_TOOLS:
        tools = {name: tool for name, tool in tools.items() if toolbox.is_own(tool) and tool.exposure != "deferred"}
    on_others = "`api` finds more tools than these." if len(tools) < len(toolbox.catalog.tools) else ""
    declared = f"```ts\n{await sliced(declare_tools, tools)}\n```" if tools else ""
    on_scripts = [_on_scripts(toolbox, settings), _on_sources(toolbox), _on_limits(limits), _on_built_ins(settings)]
    return script_definition(_paragraphs(*on_scripts, _ADVICE, declared, on_others, _on_models(toolbox)))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _on_scripts(toolbox: Toolbox, settings: ScriptSettings) -> str:
    return _DESCRIPTION % _on_errors(toolbox, settings)


def _on_sources(toolbox: Toolbox) -> str:
    """Say how scripts reach the MCP servers and the APIs, and name each."""
    texts = []
    if servers := _source_names(toolbox, MCP_PREFIX):
        texts.append(_MCP_ADVICE % "MCP servers" + f" The servers: {', '.join(servers)}.")
    if apis := _source_names(toolbox, API_PREFIX):
        texts.append(_API_ADVICE % "HTTP APIs" + f" The APIs: {', '.join(apis)}.")
    return _paragraphs(*texts)


def _skills(toolbox: Toolbox) -> dict[str, Tool]:
    named = {name: tool for name, tool in toolbox.catalog.tools.items() if name.startswith(SKILL_PREFIX)}
    return {name: tool for name, tool in named.items() if backend_of(tool).kind == "skill"}


def _on_finding_skills(toolbox: Toolbox) -> str:
    if not (names := list(_skills(toolbox))):
        return ""
    return f"{_SKILL_ADVICE} `tool_search` finds them by task. They are {_first_names(names)}."


def _first_names(names: list[str]) -> str:
    return ", ".join(names[:_NAMED_TOOLS]) + (", …" if names[_NAMED_TOOLS:] else "")


def _on_built_ins(settings: ScriptSettings) -> str:
    modules = ", ".join(settings.module_names)
    return _BUILT_INS % (
        f"`import` or `require` gives these modules and no others: {modules}."
        if modules
        else "Nothing can be imported.",
        " or a `setTimeout`" if settings.has_timers else ", and there are no timers",
    )


def _example(toolbox: Toolbox) -> list[str]:
    """Give an example with the tool that is simplest to call among those that read, or nothing if none does."""
    reading = {name: tool for name, tool in toolbox.catalog.tools.items() if backend_of(tool).seems_to_read}
    reading = {name: tool for name, tool in reading.items() if name != SUBAGENT and not name.startswith(SKILL_PREFIX)}
    if not reading:
        return []

    def effort(name: str) -> tuple[bool, int, bool]:
        tool = reading[name]
        return not toolbox.is_own(tool), len(_required(tool)), bool(tool.input_schema.get("properties"))

    tool = reading[name := min(reading, key=effort)]
    arguments = ", ".join(f"{member_name(parameter[:100])}: …" for parameter in _required(tool)[:_NAMED_TOOLS])
    return [_EXAMPLE % ("{data}" if backend_of(tool).kind in ("mcp", "api") else "data", name, f"{{{arguments}}}")]


def _required(tool: Tool) -> list[str]:
    required = tool.input_schema.get("required")
    return list(map(str, required)) if isinstance(required, list) else []


def _on_errors(toolbox: Toolbox, settings: ScriptSettings) -> str:
    return _RESOLVED_ERRORS if settings.mcp_errors == "resolve" and _source_names(toolbox, MCP_PREFIX) else ""


def _on_limits(limits: Limits) -> str:
    return (
        f"A script has {limits.timeout:g} s, {limits.calls:,} calls and {limits.output_tokens:,} tokens of output, "
        f"and the store keeps {limits.store / (1 << 20):.4g} MiB. `await remaining()` tells what a script has left."
    )


def _on_other_tools(toolbox: Toolbox) -> list[str]:
    lines = []
    if direct := [name for name, tool in toolbox.catalog.tools.items() if tool.exposure == "direct"]:
        lines.append(f"Scripts can also call your other tools, with the same arguments: {', '.join(direct)}.")
    if _defers(toolbox):
        lines.append("More tools exist than are declared. Find them with `tool_search`, or in a script with `api`.")
    return lines


def _source_names(toolbox: Toolbox, prefix: str) -> list[str]:
    """Name the MCP servers or the APIs that are switched on, as their tools' names have them."""
    names = (source.namespace.name for source in toolbox.sources if source.state != "disabled")
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _own_tools(toolbox: Toolbox) -> dict[str, Tool]:
    """Give the host's own tools that only scripts call."""
    tools = toolbox.catalog.tools
    return {name: tool for name, tool in tools.items() if tool.exposure == "codemode" and toolbox.is_own(tool)}


def _declarations(toolbox: Toolbox) -> str:
    return f"```ts\n{declare_tools(own)}\n```" if (own := _own_tools(toolbox)) else ""


def _on_models(toolbox: Toolbox) -> str:
    texts = []
    for kind, wording in _MODEL_OPERATIONS.items():
        if models := toolbox.models_of(kind, available=True):
            named = encode([{"provider": model["provider"], "id": model["id"]} for model in models[:_NAMED_MODELS]])
            more = f', and more from `await models.getAvailableOfType("{kind}")`' if len(models) > _NAMED_MODELS else ""
            texts.append(f"{wording}\nIts models are {named.decode()}{more}.")
    return _paragraphs(*texts, _MODEL_ADVICE) if texts else ""


def _defers(toolbox: Toolbox) -> bool:
    """Say whether some tools are declared only once `tool_search` has found them."""
    own = (tool for tool in toolbox.catalog.tools.values() if toolbox.is_own(tool))
    return any(tool.exposure == "deferred" for tool in own) or any("deferred" in s.exposures for s in toolbox.sources)
