"""The allocator: its limit, running out, and using freed memory again."""

import pytest

from toolweave import Limits

MIB = 1 << 20
LIMITS = Limits(memory=16 * MIB)

FILLERS = {
    "objects": "kept = {kept}",
    "strings": "kept.push('x'.repeat(1000) + kept.length)",
    "buffers": "kept.push(new ArrayBuffer(1 << 20))",
    "one array": "kept.push(1.5)",
    "closures": "kept = ((inner) => () => inner)(kept)",
    "parsed": """kept.push(JSON.parse(`[{"a":[1,"é"],"k${kept.length}":{"é":12345678901234567890}}]`))""",
    "stringified": "kept.push(JSON.stringify({a: [kept.length, 'é'.repeat(300)]}, ['a'], 2))",
}


@pytest.mark.parametrize("name", FILLERS)
async def test_running_out_is_catchable(engine, name):
    code = f"""
        let kept = [];
        try {{ for (;;) {FILLERS[name]} }} catch (error) {{ kept = null; text(String(error)) }}
        return await tools.echo({{value: 1}});
    """
    result = await engine.run(code, limits=LIMITS)
    assert result.value == 1, result.error
    assert result.output[0].text == "InternalError: out of memory"


@pytest.mark.parametrize("pause", ["", "await null;"])
@pytest.mark.parametrize("name", FILLERS)
async def test_memory_limit(engine, name, pause):
    result = await engine.run(
        f"globalThis.kept = []; for (;;) {{ {pause} {FILLERS[name]} }}", limits=Limits(memory=4 * MIB)
    )
    assert result.error.kind == "budget"
    assert "`memory`" in result.error.message
    # Beyond the limit is only the reserve in which the error is built.
    assert 2 * MIB < result.usage.peak_memory <= 4 * MIB + (64 << 10)


async def test_memory_freed_in_small_pieces_serves_large_ones(engine):
    code = """
        let kept = null;
        try { for (;;) kept = {kept, name: "x".repeat(40)} } catch { kept = null }
        return new ArrayBuffer(13 << 20).byteLength >> 20;
    """
    assert (await engine.run(code, limits=LIMITS)).value == 13


async def test_cycles_are_collected_before_memory_runs_out(engine):
    code = """
        const live = new ArrayBuffer(11 << 20);
        for (let i = 0; i < 100000; i++) { const node = {text: "x".repeat(500)}; node.self = node }
        return live.byteLength >> 20;
    """
    assert (await engine.run(code, limits=LIMITS)).value == 11


async def test_the_codec_frees_what_it_made_when_it_fails(engine):
    code = """
        const big = "x".repeat(20000), cycle = {big};
        cycle.cycle = cycle;
        const names = new Set();
        for (let i = 0; i < 1000; i++) {
            try { JSON.parse(`[{"a":"${big}","é":["${big}",`) } catch (error) { names.add(error.name) }
            try { JSON.stringify(cycle) } catch (error) { names.add(error.name) }
        }
        return names;
    """
    assert (await engine.run(code, limits=Limits(memory=4 * MIB))).value == ["SyntaxError", "TypeError"]


async def test_a_result_that_does_not_fit_rejects_its_call(engine):
    code = "try { await tools.rows({n: 20000}) } catch (error) { return error.message }"
    result = await engine.run(code, limits=Limits(memory=6 * MIB))
    assert result.value == "out of memory"
    assert result.calls[0].status == "error"


async def test_blocks_never_overlap_under_churn(engine):
    code = """
        let state = 1;
        const next = (n) => (state = state * 48271 % 2147483647) % n;
        const blocks = Array.from({length: 64}, () => new Uint8Array(new ArrayBuffer(0, {maxByteLength: 1 << 17})));
        for (let round = 0; round < 4000; round++) {
            const at = next(64), block = blocks[at];
            if (block.length && (block[0] !== at || block.at(-1) !== at)) return round;
            const size = next(1 << (1 + next(17)));
            blocks[at] = new Uint8Array(block.buffer.transfer(size)).fill(at);
        }
        return "intact";
    """
    assert (await engine.run(code, limits=LIMITS)).value == "intact"
