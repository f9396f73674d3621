"""What a model is told: the `codemode` tool, the direct tools, and a section for the system prompt."""

import copy
from collections.abc import Sequence
from typing import Any

from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.discovery.overview import overview
from toolweave_bridge.discovery.tool_search import TOOL_SEARCH
from toolweave_bridge.limits import Limits
from toolweave_bridge.slicing import sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import backend_of
from toolweave_bridge.values.encoding import encode

_DESCRIPTION = """\
Run a JavaScript script that calls tools, and get back only what it returns or prints. Use it to chain calls, \
run them in parallel, and reduce large results.

The script is the body of an async function, in a sandbox with no files, network or modules, and %s.
- `await tools.name({...})` calls a tool, and throws if the call fails. Finished calls are not undone, and those \
that nothing awaits are cancelled.
- `return value`, `text(value)`, `console.log(...)` and `image(block)` give output.
- `store(key, value)` and `load(key)` keep small JSON values between scripts.
- An integer beyond 2^53 is a BigInt, such as `9007199254740993n`.
- `await api(...)` gives TypeScript declarations for namespaces, tool names or a search, such as "merge a branch"."""

_EXAMPLE = """\
For example, with a tool named `rows`:
```js
const pages = await Promise.all([10, 20].map(n => tools.rows({n})));
return pages.flat().filter(row => row.id > 17).map(row => row.title);
```"""

_MCP_ADVICE = """\
Scripts reach the MCP servers below as `tools.mcp__server__tool({...})`. First look up what you need, all at once: \
`return api("server", "what you need")`. A result's `.data` is its structured content or text, \
and `.json()` parses it."""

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


async def definitions(toolbox: Toolbox, loaded: Sequence[str], has_timers: bool) -> list[dict[str, Any]]:
    """Give the tools to declare to a model.

    Servers change this only by their direct tools, and by those that were `loaded`, so a provider's cache lasts.
    """
    sources = toolbox.sources
    await toolbox.wait_for_tools(
        s for s in sources if "direct" in s.exposures or any(n.startswith(s.prefix) for n in loaded)
    )
    tools = toolbox.catalog.tools
    declared = {name: tool for name, tool in tools.items() if tool.exposure == "codemode" and toolbox.is_own(tool)}
    description = _DESCRIPTION % ("`setTimeout` to wait" if has_timers else "no timers")
    description += f"\n\n```ts\n{declare_tools(declared)}\n```" if declared else ""
    description += _on_models(toolbox)
    direct = {TOOL_SEARCH.name: TOOL_SEARCH} if _defers(toolbox) and TOOL_SEARCH.name not in tools else {}
    direct |= {name: tool for name, tool in tools.items() if tool.exposure == "direct"}
    direct |= {name: tools[name] for name in loaded if name in tools}
    schemas = await sliced(lambda: {name: backend_of(tool).direct_schema() for name, tool in direct.items()})
    listed = [(CODEMODE, description, _CODE_SCHEMA)]
    listed += [(name, direct[name].description, schema) for name, schema in schemas.items() if schema]
    return [
        {"name": name, "description": description, "input_schema": copy.deepcopy(schema)}
        for name, description, schema in listed
    ]


async def instructions(toolbox: Toolbox, limits: Limits) -> str:
    """Give the section of the system prompt that tells a model how to use scripts."""
    await toolbox.wait_for_tools(source for source in toolbox.sources if "direct" in source.exposures)
    tools = toolbox.catalog.tools
    lines = [
        "# Scripts",
        "When a task takes several tool calls, or a result may be large, write one `codemode` script. "
        "Start independent calls together with `Promise.all`, and return only what you need.",
        _EXAMPLE,
        f"A script has {limits.timeout:g} s, {limits.calls:,} calls and {limits.output_tokens:,} tokens of output. "
        "`await remaining()` tells what is left, so a long job can `store` its cursor and stop in time.",
    ]
    if direct := [name for name, tool in tools.items() if tool.exposure == "direct"]:
        lines.append(f"Scripts can also call your other tools, with the same arguments: {', '.join(direct)}.")
    if _defers(toolbox):
        lines.append("More tools exist than are declared. Find them with `tool_search`, or in a script with `api`.")
    if any(source.state != "disabled" for source in toolbox.sources):
        lines += [_MCP_ADVICE, *(f"- {line}" for line in overview(toolbox))]
    return "\n".join(lines)


def _on_models(toolbox: Toolbox) -> str:
    text = ""
    for kind, wording in _MODEL_OPERATIONS.items():
        if models := toolbox.models_of(kind, available=True):
            named = encode([{"provider": model["provider"], "id": model["id"]} for model in models[:_NAMED_MODELS]])
            more = f', and more from `await models.getAvailableOfType("{kind}")`' if len(models) > _NAMED_MODELS else ""
            text += f"\n\n{wording}\nIts models are {named.decode()}{more}."
    return text and f"{text}\n\n{_MODEL_ADVICE}"


def _defers(toolbox: Toolbox) -> bool:
    """Say whether some tools are declared only once `tool_search` has found them."""
    own = (tool for tool in toolbox.catalog.tools.values() if toolbox.is_own(tool))
    return any(tool.exposure == "deferred" for tool in own) or any("deferred" in s.exposures for s in toolbox.sources)
