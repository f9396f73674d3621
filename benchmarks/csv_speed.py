"""Measure `CSV.parse` against papaparse in the same VM, as a ratio in one run. A missed goal is only marked."""

import asyncio
import csv
import io
import random
from pathlib import Path

from contenders.base import Contender, timed
from contenders.pi import install
from reporting import describe_machine, figure, print_table
from rounds import measure
from toolweave import Engine
from workloads import Workload

_ROUNDS, _GOAL, _SIZE = 5, 5, 10_000_000
_BUNDLE = Path(__file__).with_name("node_modules") / "papaparse" / "papaparse.min.js"
_NOTES = {
    "no quotes": ["paid", "sent by post", "awaits the customer's answer", ""],
    "some quotes": ["paid", "late, again", 'marked "urgent"', "two\nlines", ""],
    "beyond Latin-1": ["paid", "late, again", "оплачено", "発送済み", ""],
}


def _orders(notes: list[str]) -> tuple[str, object]:
    """Make the text of a table, and give with it the count of its rows and the last of them."""
    rng, out, count = random.Random(1), io.StringIO(), 0
    writer = csv.DictWriter(out, ["id", "date", "customer", "email", "city", "total", "note"])
    writer.writeheader()
    while out.tell() < _SIZE:
        count += 1
        customer = rng.randrange(10**5)
        row = {
            "id": str(count),
            "date": f"2025-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
            "customer": f"Customer {customer}",
            "email": f"user{customer}@example.com",
            "city": rng.choice(["Oslo", "New York", "Lima", "Johannesburg"]),
            "total": f"{rng.uniform(1, 5000):.2f}",
            "note": rng.choice(notes),
        }
        writer.writerow(row)
    return out.getvalue(), [count, row]


def _parser(engine: Engine, text: str, rows: str, bundle: str = "") -> Contender:
    """Time a whole run, so both parsers also pay for bringing the text into the VM."""
    code = f"{bundle}\nconst rows = {rows};\nreturn [rows.length, rows.at(-1)]"

    async def evaluate(_: Workload) -> object:
        result = await engine.run(code, inputs={"text": text})
        if result.error:
            raise RuntimeError(result.error.message)
        return result.value

    return Contender("", timed(evaluate))


async def main() -> None:
    install("papaparse")
    bundle = f"const module = {{}}, exports = {{}};\n{_BUNDLE.read_text('utf-8')};"
    papaparse = "module.exports.parse(inputs.text, {header: true, skipEmptyLines: true}).data"
    table, ratios = [], []
    async with Engine() as engine:
        for name, notes in _NOTES.items():
            text, expected = _orders(notes)
            parsers = {
                "ours": _parser(engine, text, "CSV.parse(inputs.text)"),
                "papaparse": _parser(engine, text, papaparse, bundle),
            }
            timings = await measure(Workload(name, "", expected, None, None), parsers, _ROUNDS)
            if errors := [timing.error for timing in timings.values() if timing.error]:
                raise RuntimeError(errors[0])
            ours, theirs = (timing.median_ms or 0 for timing in timings.values())
            ratios.append(theirs / ours)
            table.append([name, figure(ours), figure(theirs), f"{ratios[-1]:.1f}x"])
    print(f"{describe_machine()}; {_SIZE:,} characters\n")
    print_table(["text", "CSV.parse ms", "papaparse ms", "ratio"], table)
    print(f"\nGoal: {_GOAL}x, {'met' if min(ratios) >= _GOAL else 'MISSED'}")


if __name__ == "__main__":
    asyncio.run(main())
