"""Time the MCP workloads with their server over Streamable HTTP. Print the median milliseconds of each, as JSON."""

import asyncio
import json
import subprocess
from statistics import median

from acceptance import BARE_SERVER
from toolweave import Engine
from workloads import load_workloads

_RUNS = 3


async def main(port: int) -> None:
    servers = {"mcpServers": {"bare": {"url": f"http://127.0.0.1:{port}/mcp", "trustHints": True}}}
    figures = {}
    async with Engine(mcp=servers) as engine:
        for workload in load_workloads().values():
            if workload.calls_servers:
                results = [await engine.run(workload.script) for _ in range(_RUNS + 1)]
                if wrong := [result for result in results if result.value != workload.expected]:
                    raise RuntimeError(wrong[0].text)
                figures[f"{workload.name} over HTTP: ms"] = median(result.usage.wall_ms for result in results[1:])
    print(json.dumps(figures))


if __name__ == "__main__":
    with subprocess.Popen(["node", BARE_SERVER, "--http"], stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            asyncio.run(main(int(server.stdout.readline())))
        finally:
            server.kill()
