"""Measure loading GitHub's OpenAPI document against `json.loads`, as a ratio in one run. A miss is only marked."""

import asyncio
import gc
import json
import sys
import time
from pathlib import Path
from statistics import median

from reporting import describe_machine, figure, print_table
from toolweave import Engine

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from npm import programs

_ROUNDS, _GOAL, _TOKEN_GOAL = 9, 5, 100
_DOCUMENT = programs.MODULES / "@octokit" / "openapi" / "generated" / "api.github.com.json"
# Loading sends nothing to it.
_CONFIG = {"mcpServers": {"github": {"openapi": str(_DOCUMENT), "url": "http://127.0.0.1:9"}}}


def _parse() -> float:
    content = _DOCUMENT.read_bytes()
    gc.collect()
    began = time.perf_counter()
    _ = json.loads(content)
    return time.perf_counter() - began


async def _load() -> tuple[float, int]:
    """Give the seconds from a new engine until it has a catalog of the tools, and their number."""
    gc.collect()
    began = time.perf_counter()
    async with Engine(mcp=_CONFIG) as engine:
        [status] = await engine.servers()
        await engine.definitions()
        return time.perf_counter() - began, len(status.tools)


async def _longest_stall() -> float:
    """Give the longest time for which a load kept the event loop from another task."""
    async with Engine(mcp=_CONFIG) as engine:
        loading, longest = asyncio.ensure_future(engine.servers()), 0.0
        while not loading.done():
            began = time.perf_counter()
            await asyncio.sleep(0)
            longest = max(longest, time.perf_counter() - began)
        return longest


async def _tokens(config: object) -> float:
    """Estimate the tokens of `definitions` at four characters each."""
    async with Engine(mcp=config) as engine:
        await engine.servers()
        return len(json.dumps(await engine.definitions())) / 4


async def main() -> None:
    programs.node()
    # This also imports the modules.
    added = await _tokens(_CONFIG) - await _tokens(None)
    rounds = [(_parse(), *await _load()) for _ in range(_ROUNDS)]
    parsing, loading, counts = zip(*rounds, strict=True)
    ratio = median(load / parse for parse, load in zip(parsing, loading, strict=True))
    stall = median([await _longest_stall() for _ in range(_ROUNDS)])
    print(f"{describe_machine()}. Medians of {_ROUNDS} rounds, for {counts[0]:,} tools.\n")
    rows = [
        ["json.loads, ms", figure(median(parsing) * 1000), ""],
        ["opening an engine and loading, ms", figure(median(loading) * 1000), ""],
        ["ratio", figure(ratio), f"at most {_GOAL}{'' if ratio <= _GOAL else ' (missed)'}"],
        ["longest stall of the event loop, ms", figure(stall * 1000), ""],
        ["tokens added to definitions", f"{added:.0f}", f"under {_TOKEN_GOAL}{' (missed)' * (added >= _TOKEN_GOAL)}"],
    ]
    print_table(["", "measured", "goal"], rows)


if __name__ == "__main__":
    asyncio.run(main())
