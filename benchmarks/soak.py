"""Run many mixed scripts while workers and supervisors are killed at random. Exits with 1 on a fault."""

import asyncio
import logging
import random
import sys
from base64 import b64decode
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil

from acceptance import TOOLS
from reporting import describe_machine, figure, print_table
from toolweave import Engine, Limits, Session

_LANES, _SAMPLES, _RUNS_A_SESSION = 8, 10, 250
_LIMITS = Limits(fuel=100_000_000, memory=8 << 20, calls=50)
# Each with its share of the runs, and what must come of it: its value for the input n, or its kind of error.
_SCRIPTS = {
    "return inputs.n * 2": (30, lambda n: 2 * n),
    "return (await tools.echo({value: inputs})).n": (30, lambda n: n),
    "return (await Promise.all([1, 2, 3].map(a => tools.echo({value: a + inputs.n})))).at(-1)": (15, lambda n: n + 3),
    "return (await tools.rows({n: 50})).length + await tools.add({a: inputs.n, b: 0})": (10, lambda n: n + 50),
    'await tools.note({text: "a"}); store("n", inputs.n); return load("n")': (5, lambda n: n),
    # Too large for a session's lines. Each is new, and the next run of it loads the last one's.
    'const old = load("big"); store("big", "x".repeat(3e5) + inputs.n); return old && old.lastIndexOf("x") != 3e5 - 1'
    " ? -1 : inputs.n": (3, lambda n: n),
    'file("rows.csv", CSV.stringify(await tools.rows({n: 50}))); file("n.txt", `${inputs.n}`); return inputs.n': (
        5,
        lambda n: n,
    ),
    "return tools.outer({n: inputs.n})": (5, lambda n: 2 * n + 1),
    'await tools.fail({message: "no"})': (5, "script"),
    "for (;;);": (1, "budget"),
    "for (;;) await tools.echo({})": (1, "budget"),
    'const held = []; for (;;) held.push("x".repeat(1e5) + held.length)': (1, "script budget"),
    "(function deeper() { deeper() })()": (1, "script"),
    '// @options: {"timeout_ms": 20}\nawait tools.slow({ms: 9999})': (0.5, "timeout"),
    '// @options: {"timeout_ms": 1}\nfor (;;) text("x")': (0.5, "timeout budget"),
}
# One saved script calls the other, which calls a tool and hands over a file.
_SAVED = {
    "outer": '// @tool: {"description": "Outer", "tools": ["inner", "add", "slow"], "inputs": {}}\n'
    "return 1 + await tools.inner(inputs)",
    "inner": '// @tool: {"description": "Inner", "tools": ["add", "slow"], "inputs": {}}\n'
    "if (inputs.ms) return tools.slow(inputs);"
    'file("n.txt", `${inputs.n}`); return tools.add({a: inputs.n, b: inputs.n})',
}


async def check_one(engine: Engine, session: Session | None, n: int) -> str:
    [script] = random.choices(list(_SCRIPTS), [share for share, _ in _SCRIPTS.values()])
    expected = _SCRIPTS[script][1]
    result = await engine.run(script, inputs={"n": n}, session=session, limits=_LIMITS)
    # A saved script whose worker dies fails its call, which its caller then throws.
    if result.error and (result.error.kind == "sandbox" or "The worker process died" in result.error.message):
        return "reported as killed"
    handed = [b64decode(item.data) for item in result.output if item.name == "n.txt"]
    has_its_file = handed == ([b"%d" % n] if "n.txt" in script or "outer" in script else [])
    if callable(expected) and result.ok and result.value == expected(n) and has_its_file:
        return "right"
    if isinstance(expected, str) and result.error and result.error.kind in expected:
        return "failed as it should"
    print(f"WRONG: {script} gave {result.text}")
    return "wrong"


async def kill_at_random(tally: Counter[str]) -> None:
    while True:
        await asyncio.sleep(random.expovariate(4))
        with suppress(psutil.Error, IndexError):
            supervisor = psutil.Process().children()[0]
            is_supervisor = random.random() < 0.02
            (supervisor if is_supervisor else random.choice(supervisor.children())).kill()
            tally["supervisors killed" if is_supervisor else "workers killed"] += 1


def sample(runs: int) -> list[str]:
    host, megabytes = psutil.Process(), 0.0
    for child in (children := host.children(recursive=True)):
        with suppress(psutil.Error):
            megabytes += child.memory_full_info().pss / 1e6
    return [
        f"{runs:,}",
        figure(host.memory_info().rss / 1e6),
        figure(megabytes),
        str(host.num_fds()),
        str(len(children)),
    ]


def _has_grown(samples: tuple[str, ...]) -> bool:
    half = len(samples) // 2
    return max(map(float, samples[half:])) > 1.25 * max(map(float, samples[:half]))


async def main(folder: Path, total: int) -> bool:
    tally, rows, began = Counter[str](), [], perf_counter()

    async def lane(name: int, numbers: range) -> None:
        for start in range(0, len(numbers), _RUNS_A_SESSION):
            session = await engine.session(folder, id=f"s{name}") if name % 2 else None
            for n in numbers[start : start + _RUNS_A_SESSION]:
                tally[await check_one(engine, session, n)] += 1
            if session:
                await session.delete()

    (scripts := folder / "scripts").mkdir()
    for name, code in _SAVED.items():
        (scripts / f"{name}.js").write_text(code)
    async with Engine(tools=TOOLS, scripts=scripts) as engine:
        for start in range(0, total, step := total // _SAMPLES):
            killing = asyncio.create_task(kill_at_random(tally))
            await asyncio.gather(*(lane(n, range(start + n, start + step, _LANES)) for n in range(_LANES)))
            killing.cancel()
            # So that each sample has a full pool, wherever the last kill fell.
            await asyncio.gather(*(engine.run("await tools.outer({ms: 500})") for _ in range(_LANES)))
            rows.append(sample(start + step))
    print(f"{describe_machine()}; {perf_counter() - began:.0f} s\n")
    print_table(["runs", "host MB", "sandbox MB", "host descriptors", "processes"], rows)
    print("", *(f"{name}: {count:,}" for name, count in tally.most_common()), sep="\n")
    faults = {
        "a result is wrong": tally["wrong"],
        # A supervisor takes every lane's worker with it.
        "more runs died than were killed": tally["reported as killed"]
        > tally["workers killed"] + _LANES * tally["supervisors killed"],
        "memory, descriptors or processes grew": any(map(_has_grown, list(zip(*rows, strict=True))[1:])),
        "processes were left": psutil.Process().children(recursive=True),
    }
    print("Faults:", ", ".join(name for name, is_there in faults.items() if is_there) or "none")
    return any(faults.values())


if __name__ == "__main__":
    # A tool fails on purpose, thousands of times.
    logging.getLogger("toolweave.tools").disabled = True
    with TemporaryDirectory() as scratch:
        sys.exit(asyncio.run(main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 100_000)))
