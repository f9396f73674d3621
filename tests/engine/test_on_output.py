"""`on_output` gets each item of a run's output once, as its step ends."""

import pytest

from toolweave import Context, Decision, Engine, Limits, Policy, UsageError, tool


@tool(read_only=True)
async def seen(ctx: Context) -> int:
    return len(ctx.deps)


@tool
async def write() -> None: ...


@pytest.fixture(scope="module")
async def engine():
    async with Engine(
        tools=[seen, write], policy=Policy(rules=[{"tools": "write", "action": "ask"}], default="allow")
    ) as opened:
        yield opened


async def test_items_come_before_the_steps_calls_execute(engine):
    items = []
    code = "text('a'); console.log('b'); text(await tools.seen()); file('x.txt', 'x'); return tools.seen()"
    result = await engine.run(code, on_output=items.append, deps=items)
    assert [item.text or item.name for item in items] == ["a", "b", "2", "x.txt"]
    assert (result.value, items) == (4, result.output)


@pytest.mark.parametrize("ending", ["throw 1", "for (;;);"])
async def test_a_run_that_fails_gives_what_it_printed(engine, ending):
    items = []
    result = await engine.call(
        "codemode", {"code": f"text('a'); {ending}"}, on_output=items.append, limits=Limits(fuel=10**8)
    )
    assert (result.ok, [item.text for item in items]) == (False, ["a"])


async def test_a_resumed_run_gives_only_what_is_new(engine):
    items, session = [], await engine.session()
    code = "text('a'); await tools.write(); text('b'); await tools.write(); text('c')"
    result = await engine.run(code, session=session, run_id="one", on_output=items.append)
    while result.pending:
        decisions = {result.pending[0].id: Decision("approve")}
        result = await engine.resume("one", session=session, decisions=decisions, on_output=items.append)
    await engine.run(code, session=session, run_id="one", on_output=items.append)
    assert [item.text for item in items] == [item.text for item in result.output] == ["a", "b", "c"]


async def test_the_callback_can_harm_nothing(engine, caplog):
    def spoil(item):
        item.text = "changed"
        raise RuntimeError("the client went away")

    result = await engine.run("text('a'); text('b'); return 1", on_output=spoil)
    assert (result.value, [item.text for item in result.output]) == (1, ["a", "b"])
    assert "The on_output callback raised" in caplog.text


async def test_an_async_callback_is_refused(engine):
    async def send(item): ...

    with pytest.raises(UsageError, match="`on_output` takes a plain function"):
        await engine.run("", on_output=send)
