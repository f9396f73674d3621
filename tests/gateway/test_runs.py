import asyncio
import json
import subprocess
import sys

import pytest
from mcp import MCPError, types

from gateway.serving import ANN, BOB, TOKENS, User, collect, connected, run_id, script, status, text, until
from servers.starting import config, over_stdio
from toolweave import Engine, Tool, tool

PAY = "await tools.pay({amount: 1}); return await tools.pay({amount: 500})"


def operator(*arguments):
    return subprocess.run([sys.executable, "-m", "toolweave", *map(str, arguments)], capture_output=True, text=True)


async def test_each_conversation_has_its_own_store(shop, era):
    async with shop.serving() as url, connected(url, era) as one, connected(url, era) as other:
        await script(one, "store('k', 'named')", session="a")
        await script(one, "store('k', 'unnamed')")
        read = "return 'is ' + load('k')"
        assert "is named" in text(await script(other, read, session="a"))
        assert "is undefined" in text(await script(one, read, session="b"))
        assert "is undefined" in text(await script(other, read))
        assert ("is unnamed" if era == "legacy" else "is undefined") in text(await script(one, read))


@pytest.mark.parametrize(
    ("user", "paid", "ending"),
    [
        ({}, [1, 500], "completed"),
        ({"tick": False}, [1], "failed"),
        ({"action": "decline"}, [1], "failed"),
        ({"action": "cancel"}, [1], "paused"),
    ],
)
async def test_only_a_ticked_box_approves(shop, era, user, paid, ending):
    async with shop.serving() as url, connected(url, era, elicitation_callback=User(**user)) as client:
        assert status(await script(client, PAY)) == ending
    assert shop.paid == paid


async def test_arguments_cannot_disguise_themselves_in_a_form(shop):
    async with shop.serving() as url, connected(url, elicitation_callback=(user := User())) as client:
        await script(client, r"await tools.pay({amount: 500, note: '\n2. harmless \u202e\x1b[2K'})")
    assert [line[:6] for line in user.questions[0].splitlines() if line[:1].isdigit()] == ["1. pay"]
    assert user.questions[0].isascii() and "\x1b" not in user.questions[0]


async def test_an_operator_decides_and_the_model_collects(shop, era):
    tools = shop.folder / "tools.py"
    tools.write_text("from toolweave import tool\n@tool\ndef pay(amount: int): return f'operator paid {amount}'")
    async with shop.serving() as url, connected(url, era) as client:
        paused = await script(client, PAY)
        assert (status(paused), paused.is_error) == ("paused", False)
        assert f'collect({{"run_id": "{run_id(paused)}"}})' in text(paused)
        assert status(await collect(client, paused)) == "paused"
        [listed] = json.loads(operator("session", "pending", shop.sessions, "--json").stdout)
        options = ["--session", listed["session"], "--tools", tools, "--policy", shop.folder / "policy.toml"]
        done = operator("resume", listed["run_id"], *options, "--approve", listed["pending"][0]["id"])
        assert done.returncode == 0, done.stderr
        assert "operator paid 500" in text(await collect(client, paused))
    assert shop.paid == [1]


async def test_a_model_cannot_approve_its_own_call(shop, era):
    async with shop.serving() as url, connected(url, era) as client:
        paused = await script(client, PAY, session="s", approve=True)
        claims = {"approve": True, "decisions": {f"{run_id(paused)}/2": "approve"}, "call_1": True}
        again = await client.call_tool("collect", {"run_id": run_id(paused), **claims})
        reused = await script(client, f'// @options: {{"reuse": "{run_id(paused)}"}}\n{PAY}', session="s")
        assert status(again) == "paused" and status(reused) != "completed"
        with pytest.raises(MCPError, match="Unknown tool"):
            await client.call_tool("pay", {"amount": 500})
    assert 500 not in shop.paid


async def test_an_answer_counts_only_for_its_question_and_principal(shop):
    yes = types.ElicitResult(action="accept", content={"call_1": True})
    async with (
        shop.serving(http={"tokens": TOKENS}) as url,
        connected(url, token=ANN, elicitation_callback=User()) as ann,
        connected(url, token=BOB, elicitation_callback=User()) as bob,
    ):

        def send(client, **more):
            return client.session.call_tool("codemode", {"code": PAY}, allow_input_required=True, **more)

        asked = await send(ann)
        [key], state = asked.input_requests, asked.request_state
        with pytest.raises(MCPError, match="There is no run"):
            await send(bob, request_state=state, input_responses={key: yes})
        assert (await send(ann, request_state=state, input_responses={"guess": yes})).input_requests.keys() == {key}
        assert shop.paid == [1]
        assert status(await send(ann, request_state=state, input_responses={key: yes})) == "completed"
        assert status(await send(ann, request_state=state, input_responses={key: yes})) == "completed"
    assert shop.paid == [1, 500]


async def test_one_principal_has_no_way_to_the_runs_of_another(shop, era):
    async with (
        shop.serving(http={"tokens": TOKENS}, wait=1) as url,
        connected(url, era, ANN) as ann,
        connected(url, era, BOB, elicitation_callback=(user := User())) as bob,
    ):
        codes = ["store('k', 'secret'); return 'secret'", PAY, "return await tools.hold()"]
        runs = [await script(ann, code, session="same") for code in codes]
        assert list(map(status, runs)) == ["completed", "paused", "running"]
        for run in runs:
            assert text(await collect(bob, run)) == f"There is no run {run_id(run)!r}"
            for code in (f'// @options: {{"reuse": "{run_id(run)}"}}\n1', f"await readOutput('{run_id(run)}')"):
                answer = await script(bob, code, session="same")
                assert answer.is_error and "secret" not in text(answer)
        assert "secret" not in text(await script(bob, "return load('k') ?? 0", session="same"))
    assert (shop.paid, user.questions) == ([1], [])


async def test_a_long_run_carries_on_and_is_collected(shop, era):
    async with shop.serving(wait=0.5) as url, connected(url, era) as client:
        running = await script(client, "return await tools.hold()")
        assert status(running) == status(await collect(client, running)) == "running"
        await until(lambda: shop.held)
        shop.gate.set()
        assert "released" in text(await collect(client, running))
        assert "released" in text(await collect(client, running))


async def test_a_run_that_a_shutdown_cut_is_collected_from_the_next_gateway(shop):
    async with shop.serving(wait=1) as url, connected(url) as client:
        running = await script(client, "await tools.pay({amount: 1}); return await tools.hold()")
        await until(lambda: shop.held)
    shop.gate.set()
    async with shop.serving() as url, connected(url) as client:
        assert "released" in text(await collect(client, running))
    assert shop.paid == [1]


async def test_runs_that_only_read_or_still_waited_at_shutdown_are_collected_too(shop):
    async with shop.serving(wait=0.5, max_runs=4) as url, connected(url) as client:
        runs = [await script(client, f"await tools.hold(); tools.pay({{amount: {n}}})") for n in (1, 2, 3)]
    shop.gate.set()
    async with shop.serving() as url, connected(url) as client:
        assert [status(await collect(client, run)) for run in runs] == ["completed"] * 3
    assert shop.paid == [1, 2, 3]


async def test_a_slow_approver_is_asked_again_on_collecting(shop):
    is_present = asyncio.Event()

    async def user(context, params):
        await is_present.wait()
        return await User()(context, params)

    async with shop.serving(wait=1) as url, connected(url, "legacy", elicitation_callback=user) as client:
        assert status(running := await script(client, PAY)) == "running"
        is_present.set()
        assert status(await collect(client, running)) == "completed"
    assert shop.paid == [1, 500]


async def test_open_forms_leave_room_for_other_runs(shop):
    async with shop.serving(max_runs=8) as url, connected(url, elicitation_callback=User()) as client:
        asked = await client.session.call_tool("codemode", {"code": PAY}, allow_input_required=True)
        assert asked.input_requests
        assert [status(await script(client, code)) for code in (PAY, "1")] == ["paused", "completed"]


async def test_old_journals_go_though_their_session_is_never_used_again(shop):
    async with shop.serving(shop.engine(retain=1)) as url, connected(url) as client:
        paused, _ = await script(client, PAY), await script(client, "1")
        await until(lambda: [file.stem for file in shop.sessions.glob("*.runs/*")] == [run_id(paused)])


@pytest.mark.slow
async def test_progress_and_questions_pass_through(shop, era):
    reports = []

    async def note(*report):
        reports.append(report)

    code = "await tools.mcp__s__count({}); return (await tools.mcp__s__ask({})).json().content.name"
    async with (
        shop.serving(shop.engine(mcp=config(s=over_stdio()))) as url,
        connected(url, era, elicitation_callback=(user := User())) as client,
    ):
        assert "Ann" in text(await client.call_tool("codemode", {"code": code}, progress_callback=note))
    assert user.questions == ["The server s asks: Who?"]
    amounts, _, messages = zip(*reports, strict=True)
    assert "mcp__s__count: 3 of 6 counting" in messages
    assert any(message.startswith("Running") for message in messages)
    assert list(amounts) == sorted(set(amounts))


@pytest.mark.slow
async def test_cancellation_reaches_the_server(shop, era):
    mark = shop.folder / "mark"
    async with shop.serving(shop.engine(mcp=config(s=over_stdio()))) as url, connected(url, era) as client:
        call = asyncio.create_task(script(client, f"await tools.mcp__s__hang({{mark: '{mark}'}})"))
        await until(mark.exists)
        call.cancel()
        await until(lambda: mark.read_text() == "cancelled")


async def test_direct_tools_stand_beside_the_three(shop, era):
    @tool(exposure="direct", read_only=True)
    def double(n: int) -> int:
        return 2 * n

    async with shop.serving(Engine(tools=[double])) as url, connected(url, era) as client:
        *_, listed = (await client.list_tools()).tools
        assert (listed.name, listed.annotations.read_only_hint) == ("double", True)
        assert "42" in text(await client.call_tool("double", {"n": 21}))
        assert (await client.call_tool("double", {"n": "x"})).is_error


async def test_a_listed_tool_asks_for_no_headers(shop):
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    where = Tool(name="where", description="", input_schema=schema, handler=dict, exposure="direct")
    async with shop.serving(Engine(tools=[where])) as url, connected(url) as client:
        assert (await client.list_tools()).tools[-1].input_schema["properties"] == {"region": {"type": "string"}}


async def test_bad_arguments_are_told_to_the_model(shop):
    calls = [
        ("codemode", {}, "code"),
        ("codemode", {"code": "1", "session": 5}, "`session` is text"),
        ("collect", {}, "run_id"),
        ("collect", {"run_id": "../../x"}, "There is no run"),
        ("tool_search", {}, "query"),
    ]
    async with shop.serving() as url, connected(url) as client:
        for name, arguments, expected in calls:
            answer = await client.call_tool(name, arguments)
            assert answer.is_error and expected in text(answer)
