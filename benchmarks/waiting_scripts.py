"""Start 1,000 scripts that each wait in a tool. Print the seconds that took, and the megabytes that each holds."""

import asyncio
import resource
import time

import psutil

from toolweave import Engine, tool

SCRIPTS = 1000


async def main() -> None:
    all_waiting, may_end = asyncio.Barrier(SCRIPTS + 1), asyncio.Event()

    @tool(read_only=True)
    async def wait() -> None:
        await all_waiting.wait()
        await may_end.wait()

    async with Engine(tools=[wait], max_workers=SCRIPTS) as engine:
        began = time.perf_counter()
        runs = asyncio.gather(*(engine.run("await tools.wait()") for _ in range(SCRIPTS)))
        await all_waiting.wait()
        seconds = time.perf_counter() - began
        held = sum(child.memory_full_info().uss for child in psutil.Process().children(recursive=True))
        may_end.set()
        if failed := [result for result in await runs if not result.ok]:
            raise RuntimeError(failed[0].text)
    print(seconds, held / SCRIPTS / 1e6)


if __name__ == "__main__":
    # Each worker has a socket.
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * SCRIPTS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    asyncio.run(main())
