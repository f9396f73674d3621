"""Servers that are slow, broken, malformed or stubborn."""

import asyncio
import json
import sys
import time

import psutil
import pytest

from servers.starting import config, plain
from toolweave import Decision, Engine, Limits, UsageError, tool


def statuses(result):
    return [call.status for call in result.calls]


async def test_a_call_waits_only_for_its_own_server(tmp_path):
    servers = config(
        stuck=plain(tmp_path, delay=300),
        late=plain(tmp_path, delay=0.5, stateless=True, entry={"readOnly": ["*"]}),
        absent={"command": "no-such-program --flag"},
        crashing={"command": sys.executable, "args": ["-c", "import sys; sys.exit('no licence')"]},
        slow=plain(tmp_path, delay=300, entry={"startupTimeout": 0.2}),
        off={"command": "x", "enabled": False},
    )
    code = """
        for (let n = 0; n < 40; n++) tools.mcp__stuck__act();
        const failures = ["absent", "crashing", "slow", "off"].map(name => tools[`mcp__${name}__act`]().catch(String));
        return [(await tools.MCP.Late.Act()).json().tool, ...await Promise.all(failures)];
    """
    async with Engine(mcp=servers) as engine:
        session = await engine.session(tmp_path / "s.jsonl")
        result = await engine.run(code, session=session)
        assert (await engine.replay(result.run_id, session=session)).calls == result.calls
    causes = [
        "act",
        "arguments go in `args`",
        "(exit status 1). Its standard error ends:\nno licence",
        "in time",
        "disabled",
    ]
    assert all(cause in said for cause, said in zip(causes, result.value, strict=True)), result.value
    assert statuses(result) == ["cancelled"] * 40 + ["error"] * 4 + ["ok"]
    assert (result.calls[-1].tool, result.calls[-1].read_only) == ("mcp__late__act", True)


async def test_malformed_tools_and_results_spoil_nothing_else(tmp_path):
    tools = [
        7,
        {"description": "no name"},
        {"name": "bare", "description": 5, "annotations": "x"},
        {"name": "dangling", "inputSchema": {"properties": {"a": {"$ref": "#/$defs/absent"}}}},
        {
            "name": "odd",
            "maximum": float("inf"),
            "title": "\ud83d",
            "inputSchema": {"type": "object", "properties": [], "required": "x"},
            "outputSchema": 1,
        },
        "act",
    ]
    code = """
        const results = [{}, {content: [{type: "hologram"}, null, {type: "text", text: "a"}]}, {content: "text"}];
        const data = await Promise.all(results.map(async result => (await tools.mcp__s__bare({result})).data));
        await tools.mcp__s__dangling({a: 1});
        return [data, (await tools.mcp__s__act({cut: 1})).data, ALL_TOOLS.length, await api("s")];
    """
    async with Engine(
        mcp=config(s=plain(tmp_path, tools, page=2), loop=plain(tmp_path, "abc", page=1, cursor="1"))
    ) as e:
        data, cut, count, declared = (result := await e.run(code)).value
    assert (data, cut, count) == (["", "a", "text"], "cut \ufffd", 6)
    assert (result.calls[3].tool, result.calls[3].status) == ("mcp__s__dangling", "ok")
    assert "mcp__s__dangling(" in declared


async def test_a_flood_of_objects_fails_only_its_call(tmp_path):
    async with Engine(mcp=config(s=plain(tmp_path, entry={"readOnly": ["*"]}))) as engine:
        result = await engine.call("mcp__s__act", {"item": {}, "repeat": 4_000_000})
        assert (statuses(result), "3 million objects" in result.text) == (["error"], True)
        assert (await engine.call("mcp__s__act")).ok


async def test_names_that_collide_never_bind_the_wrong_tool(tmp_path):
    servers = config(a=plain(tmp_path, ["x-y", "x_y", "b__c", "bc", "xY", "查询", "删除"]), a__b=plain(tmp_path, ["c"]))
    servers["mcpServers"] |= {"a-b": plain(tmp_path), "ab": {"command": "no-such-program"}}
    with pytest.warns(UserWarning, match="'a-b' cannot be used: its tools would have the same names"):
        async with Engine(mcp=servers) as engine:
            code = "return Promise.all(ALL_TOOLS.map(async ({name}) => (await tools[name]()).json().tool))"
            assert (await engine.run(code)).value == ["x-y", "x_y", "b__c", "bc", "xY", "查询", "删除", "c"]
            for name in ("mcp__a__x_y", "mcp__a__x-y", "mcp__ab__c", "mcp_a_b_c"):
                assert not (await engine.call(name)).ok
    with pytest.raises(UsageError, match="belongs to an MCP server"):
        Engine(mcp=servers, tools=[tool(lambda: 1, name="mcp__a__mine")])


async def test_a_withdrawn_tool_is_out_of_reach_in_the_same_run(tmp_path):
    code = """
        await tools.mcp__s__act({tools: [{name: "other"}]});
        while (await describeTool("mcp__s__act"));
        await tools.mcp__s__other();
        await tools.mcp__s__act();
    """
    async with Engine(mcp=config(s=plain(tmp_path))) as engine:
        assert statuses(await engine.run(code)) == ["ok", "ok", "invalid"]


async def test_of_queued_writes_only_the_one_that_started_is_uncertain(tmp_path):
    code, mark = "await Promise.all([1, 2, 3].map(() => tools.mcp__s__act({...inputs, sleep: 60})))", tmp_path / "mark"
    async with Engine(mcp=config(s=plain(tmp_path))) as engine:
        await engine.servers()
        result = await engine.run(code, inputs={"mark": str(mark)}, limits=Limits(timeout=1))
    assert (statuses(result), mark.read_text()) == (["uncertain", "cancelled", "cancelled"], "act\n")


async def test_a_write_whose_server_died_is_not_repeated_without_a_decision(tmp_path):
    code, inputs = "return (await tools.mcp__s__act(inputs)).data", {"mark": f"{tmp_path}/mark", "die": "out of luck"}
    async with Engine(mcp=config(s=plain(tmp_path))) as engine:
        options = {"session": await engine.session()}
        died = await engine.run(code, inputs=inputs, **options)
        assert (statuses(died), "(signal 9)" in died.text, "out of luck" in died.text) == (["uncertain"], True, True)
        paused = await engine.run(code, inputs=inputs, reuse=died.run_id, **options)
        seen = Decision("resolve", value={"content": [{"type": "text", "text": "seen"}]})
        assert (await engine.resume(paused.run_id, decisions={paused.pending[0].id: seen}, **options)).value == "seen"
    assert (tmp_path / "mark").read_text() == "act\n"


@pytest.mark.parametrize(("entry", "expected"), [({}, [False, False]), ({"trustHints": True}, [True, True])])
async def test_hints_count_only_when_trusted(tmp_path, entry, expected):
    tools = [{"name": "act", "annotations": {"readOnlyHint": True, "idempotentHint": True}}]
    async with Engine(mcp=config(s=plain(tmp_path, tools, entry))) as engine:
        (found,) = (await engine.servers())[0].tools
    assert [found.read_only, found.idempotent] == expected


@pytest.mark.parametrize("reconnection", [0, 1])
@pytest.mark.slow
async def test_the_rate_spaces_calls_once_the_server_is_up(tmp_path, reconnection):
    code = "return Promise.all(Array.from({length: 7}, async () => (await tools.mcp__s__act()).json().time))"
    server = plain(tmp_path, delay=reconnection, entry={"rate": "3/s", "readOnly": ["*"]})
    async with Engine(mcp=config(s=server)) as engine:
        await engine.servers()
        if reconnection:
            assert not (await engine.run("await tools.mcp__s__act({die: ''})")).ok
        # A busy machine can only make calls later than this.
        earliest = time.time() + reconnection
        times = sorted((await engine.run(code)).value)
    assert times[3] >= earliest + 1 and times[6] >= earliest + 2


async def test_a_servers_secrets_reach_no_script_journal_message_or_log(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SOURCE", secret := 'hunter2-"quoted"')
    monkeypatch.setenv("UNRELATED", "kept from the server")
    caplog.set_level("INFO", "toolweave.mcp")
    entry = {
        "env": {"API_TOKEN": "${SOURCE}", "REGION": "${ABSENT:-north}", "DB_PASSWORD": "!echo out-of-a-long-command"}
    }
    echoing = {"command": "sh", "args": ["-c", 'echo "bad token $API_TOKEN" >&2'], **entry}
    async with Engine(mcp=config(s=plain(tmp_path, entry=entry), echoing=echoing)) as engine:
        session = await engine.session(tmp_path / "sessions" / "s.jsonl")
        result = await engine.run(
            "text((await tools.mcp__s__act()).json().env); await tools.mcp__echoing__x()", session=session
        )
    env = json.loads(result.output[0].text)
    assert (env["API_TOKEN"], env["DB_PASSWORD"], env["REGION"]) == ("[secret]", "[secret]", "north")
    assert "UNRELATED" not in env
    assert "bad token [secret]" in result.text and "bad token [secret]" in caplog.text
    assert not any(secret[:8] in path.read_text() for path in (tmp_path / "sessions").rglob("*.jsonl"))


HOST = """
import asyncio, json, sys
from toolweave import Engine

async def main():
    async with Engine(mcp=json.loads(sys.stdin.readline())) as engine:
        print((await engine.call("mcp__s__act")).ok, flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.slow
async def test_no_process_is_left_behind(tmp_path, is_killed):
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", HOST, stdin=-1, stdout=-1)
    host.stdin.write(json.dumps(config(s=plain(tmp_path, stubborn=True))).encode() + b"\n")
    assert await host.stdout.readline() == b"True\n"
    family = psutil.Process(host.pid).children(recursive=True)
    assert sum(str(tmp_path) in " ".join(member.cmdline()) for member in family) == 2
    host.kill() if is_killed else host.stdin.close()
    await host.wait()
    async with asyncio.timeout(20):
        while any(map(is_alive, family)):
            await asyncio.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_masking_spoils_no_name_or_data(tmp_path):
    entry = {"env": {"DB_PASSWORD": "postgres", "HEADERS": '{"Authorization": "Bearer a-token-of-20-letters"}'}}
    code = "const {env} = (await tools.mcp__s__postgres()).json(); text(env); await tools.mcp__s__postgres(env)"
    async with Engine(mcp=config(s=plain(tmp_path, ["postgres"], entry))) as engine:
        result = await engine.run(code)
    assert ('"postgres"' in result.output[0].text, "Bearer [secret]" in result.output[0].text) == (True, True)
    assert "must not be written in its place" in result.error.message
