"""Serve real catalogs from real MCP servers, and measure declarations, prompts, start-up and search.

DATA holds catalog.json, catalog_github.json and queries.json. Exits with 1 if a goal that is not a time is missed.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from toolweave_bridge.declarations.render import declare_tools
from toolweave_mcp.naming import namespace_of, tool_names

from contenders.ours import contender
from reporting import describe_machine, print_table
from rounds import measure
from toolweave import Engine
from workloads import load_workloads

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from npm import programs
from servers.starting import config, plain

_WHOLE_FILE = "export {};\n"


def field_names(schema: Any, root: Any, followed: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every property that a value of this schema could have, at any depth."""
    if not isinstance(schema, dict):
        return
    parts = [schema.get("items"), schema.get("additionalProperties"), *schema.get("properties", {}).values()]
    parts += [part for key in ("allOf", "anyOf", "oneOf", "prefixItems") for part in schema.get(key, ())]
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        target = root
        for key in reference.split("/")[1:]:
            target = target[int(key)] if isinstance(target, list) else (target or {}).get(key)
        yield from field_names(target, root, followed | {reference})
    yield from schema.get("properties", {})
    for part in parts:
        yield from field_names(part, root, followed)


async def declaration_faults(engine: Engine, folder: Path) -> tuple[int, list[str]]:
    """Check each tool alone, as a script is told of it, and then all together."""
    tools = {tool.name: tool for server in await engine.servers() for tool in server.tools}
    code = "return Promise.all(inputs.names.map(name => describeTool(name)))"
    texts, faults = (await engine.run(code, inputs={"names": list(tools)})).value, []
    for tool, text in zip(tools.values(), texts, strict=True):
        (folder / f"{tool.name}.ts").write_text(_WHOLE_FILE + text)
        bare = re.sub(r"(?s)/\*\*.*?\*/", "", text)
        names = (name for schema in (tool.input_schema, tool.output_schema) for name in field_names(schema, schema))
        faults += [f"{tool.name} lacks {n}" for n in names if not re.search(rf'[\s{{"]{re.escape(n)}"?\??:', bare)]
    (folder / "all.ts").write_text(_WHOLE_FILE + declare_tools(tools))
    compiler = [programs.node(), programs.MODULES / "typescript" / "bin" / "tsc", "--noEmit", "--strict"]
    checked = subprocess.run([*compiler, *folder.glob("*.ts")], cwd=folder, capture_output=True, text=True)
    return len(tools), faults + ([checked.stdout + checked.stderr] if checked.returncode else [])


async def recall(engine: Engine, catalog: list[Any], tasks: list[Any]) -> float:
    """The share of a task's groups that are in the top 8 of any of its searches, averaged over tasks."""
    labels = {
        name: f"{server['server']}/{own}"
        for server in catalog
        for own, name in tool_names(namespace_of(server["server"]), [tool["name"] for tool in server["tools"]]).items()
    }
    shares = []
    for task in tasks:
        found = {labels.get(tool.name) for query in task["searches"] for tool in await engine.search(query, limit=8)}
        shares.append(sum(bool(found & set(group)) for group in task["groups"]) / len(task["groups"]))
    return sum(shares) / len(shares)


async def main(data: Path, folder: Path) -> int:
    catalog = [server for name in ("catalog", "catalog_github") for server in _read(data / f"{name}.json")]
    tasks, expected = _read(data / "queries.json"), sum(len(server["tools"]) for server in catalog)
    servers = config(**{s["server"]: plain(folder, s["tools"], {"description": s["description"]}) for s in catalog})
    async with Engine(mcp=servers) as engine, Engine() as bare:
        count, faults = await declaration_faults(engine, folder)
        tokens = len(json.dumps(await engine.definitions())) / 4
        lexical = await recall(engine, catalog, tasks)
        pair = {"with": contender(engine, None), "without": contender(bare, None)}
        timings = await measure(load_workloads()["start"], pair, 9)
        slowdown = (timings["with"].median_ms or 0) / (timings["without"].median_ms or 0)
    async with Engine(mcp=servers, semantic=True) as engine:
        await engine.servers()
        fused = await recall(engine, catalog, tasks)
    results = [
        ("tools declared", f"{count}", f"{expected}", count == expected),
        ("faults in declarations", f"{len(faults)}", "0", not faults),
        ("tokens in definitions", f"{tokens:.0f}", "under 500", tokens < 500),
        ("recall@8", f"{lexical:.3f}", "0.66", lexical >= 0.66),
        ("recall@8, semantic", f"{fused:.3f}", "0.70", fused >= 0.70),
        ("start, against no tools", f"{slowdown:.2f}x", "2x", slowdown <= 2),
    ]
    print(describe_machine(), *faults[:20], "", sep="\n")
    rows = [[label, value, f"{goal} {'met' if is_met else 'MISSED'}"] for label, value, goal, is_met in results]
    print_table(["measure", "result", "goal"], rows)
    return 0 if all(is_met for *_, is_met in results[:-1]) else 1


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    with TemporaryDirectory() as scratch:
        sys.exit(asyncio.run(main(parser.parse_args().data, Path(scratch))))
