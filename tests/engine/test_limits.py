"""Each limit, and how limits are layered."""

import asyncio
from collections import Counter

import pytest

from cases.fixtures import echo, note, slow
from toolweave import Context, Engine, Limits, UsageError, tool


@tool
async def export(size: int):
    return "x" * size


@tool
async def crowd(ctx: Context):
    ctx.deps["now"] += 1
    ctx.deps["most"] = max(ctx.deps["most"], ctx.deps["now"])
    await asyncio.sleep(0.02)
    ctx.deps["now"] -= 1


TOOLS = [echo, note, slow, export, crowd]


@pytest.mark.parametrize(
    ("name", "value", "work"),
    [
        ("timeout", 0.3, "for (;;);"),
        ("timeout", 0.3, "await tools.slow({ms: 60000})"),
        ("fuel", 50_000_000, "for (;;);"),
        ("calls", 3, "await tools.echo()"),
        ("calls", 3, "await tools.missing()"),
        ("transfer", 10_000, 'await tools.note({text: "x".repeat(3000)})'),
        ("transfer", 10_000, "await tools.export({size: 3000})"),
    ],
)
async def test_passing_a_limit_ends_the_run_and_cannot_be_caught(engine, name, value, work):
    result = await engine.run(f"for (;;) try {{ {work} }} catch {{}}", limits=Limits(**{name: value}))
    assert result.error.kind == ("timeout" if name == "timeout" else "budget")
    assert f"`{name}` limit" in result.text
    assert "pending" not in {call.status for call in result.calls}


async def test_a_run_may_use_exactly_its_calls(engine):
    result = await engine.run("await tools.echo(); await tools.echo()", limits=Limits(calls=2))
    assert (result.ok, result.usage.calls) == (True, 2)


async def test_running_out_of_memory_can_be_caught(engine):
    code = 'try { return new ArrayBuffer(32 << 20).byteLength } catch { return "refused" }'
    assert (await engine.run(code, limits=Limits(memory=8 << 20))).value == "refused"
    assert (await engine.run(code)).value == 32 << 20


async def test_calls_beyond_concurrent_calls_wait_their_turn(engine):
    crowding, code = Counter(), "await Promise.all(Array.from({length: 7}, () => tools.crowd()))"
    result = await engine.run(code, limits=Limits(concurrent_calls=3), deps=crowding)
    assert (result.ok, len(result.calls), crowding["most"]) == (True, 7, 3)


async def test_a_write_whose_result_passes_transfer_is_known_to_have_finished(engine):
    limits = Limits(transfer=1000)
    for result in (
        await engine.run("await tools.export({size: 2000})", limits=limits),
        await engine.call("export", {"size": 2000}, limits=limits),
    ):
        assert (result.error.kind, result.calls[0].status) == ("budget", "ok")
        assert "finished, and are not undone" in result.text


async def test_source_over_a_mebibyte_is_refused(engine):
    result = await engine.run(" " * (1 << 20) + "1")
    assert result.error.kind == "budget" and "1 MiB" in result.text


async def test_only_the_fields_that_were_set_override():
    async def allowed(**options):
        left = (await engine.run("return remaining()", **options)).value
        return left["calls"], left["transfer"]

    async with Engine(limits=Limits(calls=5, transfer=500)) as engine:
        session = await engine.session(limits=Limits(calls=7))
        assert await allowed() == await allowed(limits=Limits()) == (5, 500)
        assert await allowed(session=session) == (7, 500)
        assert await allowed(session=session, limits=Limits(transfer=900)) == (7, 900)
        assert await allowed(session=session, limits=Limits(calls=1000)) == (1000, 500)


@pytest.mark.parametrize(("host", "script"), [(0.1, 60_000), (60, 100)])
async def test_a_script_may_only_lower_its_timeout(engine, host, script):
    code = f'// @options: {{"timeout_ms": {script}}}\nawait tools.slow({{ms: 60000}})'
    assert "limit of 0.1 s" in (await engine.run(code, limits=Limits(timeout=host))).error.message


@pytest.mark.parametrize(("host", "script"), [(50, 5000), (5000, 50)])
async def test_a_script_may_only_lower_its_output(engine, host, script):
    code = f'// @options: {{"max_output_tokens": {script}}}\nreturn "x".repeat(9000)'
    assert 150 < len((await engine.run(code, limits=Limits(output_tokens=host))).text) <= 200


async def test_an_unknown_option_stops_the_script_before_its_calls(engine):
    result = await engine.run('// @options: {"calls": 9}\nawait tools.note({text: "a"})')
    assert "unknown field `calls`" in result.error.message
    assert not result.calls


@pytest.mark.parametrize(
    "fields", [{"time": 1}, {"timeout": 0}, {"timeout": float("inf")}, {"calls": -1}, {"fuel": None}]
)
def test_a_bad_limit_is_refused_by_name(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        Limits(**fields)
