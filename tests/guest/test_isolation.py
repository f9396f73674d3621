"""Each script starts in a fresh VM that can reach nothing by itself."""

import time

import pytest

from toolweave import Limits
from toolweave_sandbox.paths import GUEST


def test_the_module_imports_nothing():
    # The sections are read directly, since compiling takes seconds. Imports are section 2, after types alone.
    module = GUEST.read_bytes()
    assert module[8] == 1
    types_size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(module[9:14]))
    assert module[14 + types_size] == 3


@pytest.mark.parametrize("ending", ["return 1", "throw 1", "exit()", "for (;;);", "await tools.slow({ms: 60000})"])
async def test_nothing_leaks_to_the_next_run(engine, ending):
    vandal = """
        globalThis.left = 1; Object.prototype.left = 1; JSON.parse = null; ALL_TOOLS.length = 0; inputs.left = 1;
        store("left", 1); text("left"); Promise.reject(1);
    """
    first = await engine.run(vandal + ending, inputs={"secret": 1}, limits=Limits(fuel=10**8, timeout=0.2))
    assert first.output[0].text == "left"
    result = await engine.run(
        "return [typeof left, JSON.parse('1'), ALL_TOOLS.length > 0, inputs, typeof load('left')]"
    )
    assert result.value == ["undefined", 1, True, {}, "undefined"]
    assert result.output == []


async def test_each_run_has_its_own_random_numbers(engine):
    numbers = [n for _ in range(10) for n in (await engine.run("return [Math.random(), Math.random()]")).value]
    assert len(set(numbers)) == 20
    assert all(0 <= n < 1 for n in numbers)


async def test_the_clock_is_the_hosts_and_moves_between_steps(engine):
    before = time.time_ns() // 10**6
    result = await engine.run("""
        const began = Date.now();
        for (let i = 0; i < 300000; i++);
        const computed = Date.now();
        await tools.slow({ms: 5});
        return [began, computed, Date.now(), performance.now(), new Date(0).getTimezoneOffset()];
    """)
    began, computed, answered, elapsed, offset = result.value
    assert before <= began == computed < answered <= time.time() * 1000
    assert elapsed == pytest.approx(answered - began, abs=0.01)
    assert offset == 0


async def test_there_is_no_way_out_but_tools(engine):
    names = ["process", "require", "fetch", "std", "os", "setTimeout", "WebAssembly", "WeakRef", "request"]
    assert (await engine.run(f"return {names}.filter((name) => name in globalThis)")).value == []
    for module in ("native", "prelude/host.js", "qjs:os"):
        assert "no modules" in (await engine.run(f"await import('{module}')")).error.message


@pytest.mark.parametrize("work", ["for (;;);", "/(a+)+b/.test('a'.repeat(60))", "for (;;) await null"])
async def test_fuel_limit(engine, work):
    result = await engine.run(
        f"text('before'); try {{ {work} }} finally {{ text('after') }}", limits=Limits(fuel=10**8)
    )
    assert result.error.kind == "budget"
    assert "`fuel`" in result.error.message
    assert [item.text for item in result.output] == ["before"]


async def test_the_same_script_spends_the_same_fuel(engine):
    code = "return Array.from({length: 1000}, (_, i) => ({i})).map(JSON.stringify).sort().length"
    assert len({(await engine.run(code)).usage.fuel for _ in range(3)}) == 1
