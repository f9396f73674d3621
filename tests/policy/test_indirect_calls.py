"""Rules, secrets and money where a call is nested, aliased, planned or beside another run."""

import asyncio
import dataclasses

import anyio
import pytest
from pydantic import BaseModel, Field, SecretStr

from servers.starting import config, plain
from toolweave import Context, Engine, Limits, Policy, UsageError, tool


async def test_after_sees_what_a_concurrent_run_received(tmp_path):
    began, received = asyncio.Event(), asyncio.Event()

    @tool(read_only=True)
    async def wait():
        began.set()
        await received.wait()

    tools = [wait, tool(name="crm")(lambda: "private"), tool(name="mail")(lambda: None)]
    async with Engine(
        tools=tools, policy=Policy(rules=[{"tools": "mail", "after": "crm", "action": "deny"}])
    ) as engine:
        first, second = [await engine.session(tmp_path / "s.jsonl") for _ in range(2)]
        mailing = asyncio.create_task(engine.run("await tools.wait(); await tools.mail()", session=first))
        await began.wait()
        await engine.call("crm", session=second)
        received.set()
        assert (await mailing).calls[1].status == "denied"


class Payment(BaseModel):
    amount: int = Field(validation_alias="amt")


async def test_a_condition_sees_the_declared_name():
    @tool
    def pay(p: Payment): ...

    policy = Policy(rules=[{"when": "has(args.p.amt) && args.p.amt > 100", "action": "deny"}])
    async with Engine(tools=[pay], policy=policy) as engine:
        assert (await engine.call("pay", {"p": {"amt": 500}})).calls[0].status == "denied"


async def test_secrets_are_masked_in_containers_and_when_passed_on(tmp_path):
    @tool
    def send(body: str):
        raise ValueError(body)

    @tool
    async def enter(keys: list[SecretStr] | None, named: dict[str, SecretStr], ctx: Context):
        await ctx.call("send", {"body": f"key {keys[0].get_secret_value()}"})

    async with Engine(tools=[send, enter]) as engine:
        session = await engine.session(tmp_path / "s.jsonl")
        result = await engine.run('await tools.enter({keys: ["hunter2"], named: {a: "hunter3"}})', session=session)
    assert len(result.calls) == 2
    assert "hunter" not in result.model_dump_json() + (tmp_path / "s.jsonl").read_text()


async def test_a_dry_run_meets_the_cost_limit_and_spends_nothing(under):
    host = await under(limits=Limits(cost=0.25))
    result = await host.run("for (let i = 0; i < 5; i++) await tools.paid()", dry_run=True)
    assert (result.error.kind, result.usage.cost, host.effects) == ("budget", 0.2, [])
    assert (await host.run("return remaining()")).value["session_cost"] == 50


async def test_a_nested_call_at_the_cost_limit_lets_other_writes_finish():
    @tool
    async def slow():
        await anyio.sleep(0.1)

    @tool
    async def outer(ctx: Context):
        await ctx.call("dear", {})

    async with Engine(tools=[slow, outer, tool(name="dear", cost=9)(lambda: None)]) as engine:
        result = await engine.run("await Promise.all([tools.slow(), tools.outer()])")
    assert (result.error.kind, result.calls[0].status) == ("budget", "ok")


def test_a_file_of_comments_is_refused(tmp_path):
    (tmp_path / "p.toml").write_text('# default = "deny"\n')
    with pytest.raises(UsageError, match="empty"):
        Policy.load(tmp_path / "p.toml")


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError, SystemExit])
async def test_a_tool_that_ran_taints_however_it_ends(error):
    @tool(read_only=True)
    async def crm():
        raise error

    tools, rule = [crm, tool(lambda: "sent", name="mail")], {"tools": "mail", "after": "crm", "action": "deny"}
    async with Engine(tools=tools, policy=Policy(rules=[rule])) as engine:
        result = await engine.run("await tools.crm().catch(() => {}); return tools.mail()")
    assert result.calls[1].status == "denied"


async def test_a_renamed_copy_of_an_mcp_tool_has_only_its_new_name(tmp_path):
    async with Engine(mcp=config(crm=plain(tmp_path, ["find"]))) as owner:
        await owner.call("mcp__crm__find")
        (server,) = await owner.servers()
        renamed = dataclasses.replace(server.tools[0], name="lookup")
        policy = Policy(default="deny", rules=[{"tools": "mcp__crm__*", "action": "allow"}])
        with pytest.warns(UserWarning, match="mcp__crm__"):
            async with Engine(tools=[renamed], policy=policy) as engine:
                results = [await engine.call(name) for name in ("lookup", "mcp__crm__find")]
    assert [result.calls[0].status for result in results] == ["denied", "invalid"]
