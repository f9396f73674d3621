"""The fuel of common work, which is the same on every machine. A change that costs more must be meant."""

import pytest

ROWS = "const rows = await tools.rows({n: 2000});"
WORK = {
    "start": ("return 1", 94),
    "decoding": (f"{ROWS} return rows.length", 15_442),
    "encoding": (f"{ROWS} return JSON.stringify(rows).length", 25_653),
    "escapes": ('return JSON.parse(JSON.stringify("é\\n😀\\"a".repeat(20000))).length', 61_661),
    "calls": ("for (let i = 0; i < 200; i++) await tools.echo({value: i})", 3_118),
    "sorting": ("return Array.from({length: 5000}, (_, i) => i * 7919 % 5003).sort((a, b) => a - b)[0]", 39_313),
    "matching": ('return /ERROR (\\d+)/.exec("all is well ".repeat(20000) + "ERROR 1")[1]', 3_105),
    "strings": ('return Array.from({length: 5000}, (_, i) => `${i} of ${i % 7}`).join().split(",").length', 17_541),
}


@pytest.mark.parametrize("name", WORK)
async def test_it_takes_the_fuel_that_it_did(engine, name):
    """Much less is a fault too, since the figure would then no longer catch anything."""
    script, thousands = WORK[name]
    result = await engine.run(script)
    assert result.ok and 0.8 * thousands < result.usage.fuel / 1000 < 1.05 * thousands
