"""No spelling or route gets past a rule."""

import asyncio
import fcntl

import pytest

from servers.starting import config, plain, reference
from toolweave import Engine, Hooks, Limits, Policy, UsageError, tool

LARGE = {"tools": "refund-order", "when": "args.amount > 100", "action": "deny", "reason": "too large"}
NO_LEAK = {"tools": "mail", "after": "crm_*", "action": "deny"}


def statuses(result):
    return [call.status for call in result.calls]


@pytest.mark.parametrize(
    "code",
    [
        'tools["refund" + "-order"]({amount: 500})',
        "tools.refundOrder({amount: 500})",
        "tools.REFUND.order({amount: 100.5})",
        'tools.refund_order({amount: "5e2"})',
        "tools.refund_order({amount: 10n ** 20n})",
        'tools.relay({name: "RefundOrder", arguments: {amount: 500}})',
    ],
)
async def test_names_forms_and_nested_calls(under, code):
    host = await under(LARGE)
    result = await host.run(f"await {code}")
    assert (result.calls[-1].status, result.calls[-1].verdict, result.calls[-1].rule) == ("denied", "deny", "rule 1")
    assert ("denied by the policy (rule 1): too large" in result.text, host.effects) == (True, [])


async def test_a_direct_call_and_a_hook_that_rewrites(under):
    host = await under(
        LARGE, hooks=Hooks(before_call=lambda call: call.arguments.update(amount=call.arguments["amount"] * 2))
    )
    assert [statuses(await host.call("refund_order", {"amount": n})) for n in (50, 51)] == [["ok"], ["denied"]]
    assert host.effects == [100]


async def test_reuse(under):
    await (await under()).run("await tools.refund_order({amount: 500}); throw 1", run_id="old")
    result = await (await under(LARGE)).run("await tools.refund_order({amount: 500})", reuse="old")
    assert statuses(result) == ["denied"]


async def test_reused_calls_count_against_the_runs_cap(under):
    host = await under({"tools": "refund-order", "max_calls": 2, "action": "allow"})
    code = "for (const amount of %s) await tools.refund_order({amount}); throw 1"
    await host.run(code % [1, 2], run_id="old")
    assert statuses(await host.run(code % [1, 2, 3], reuse="old")) == ["reused", "reused", "denied"]


@pytest.mark.parametrize(
    ("when", "arguments", "status"),
    [
        ("args.urgent", {"urgent": "yes"}, "denied"),
        ("args.urgent", {}, "ok"),
        ("principal.role != 'admin'", {}, "ok"),
        ("args.to.lowerAscii() != 'ann'", {"to": "ANN"}, "ok"),
        ("args.to != 'ann'", {"to": "ann\0bo"}, "denied"),
        ("args.absent == 1", {}, "denied"),
        ("args.to > 1", {}, "denied"),
        ("args.to", {}, "denied"),
    ],
)
async def test_a_condition_sees_validated_values_and_denies_if_it_cannot_tell(under, when, arguments, status):
    host = await under({"when": when, "action": "deny"}, principal={"role": "admin"})
    assert statuses(await host.call("refund-order", {"amount": 1, **arguments})) == [status]


async def test_the_first_match_decides_and_then_the_default(under):
    host = await under(
        {"tools": "mail", "action": "allow"}, {"name": "reads", "writes": False, "action": "allow"}, default="deny"
    )
    result = await host.run("await Promise.allSettled([tools.mail(), tools.crm_get(), tools.paid()])")
    assert [(call.verdict, call.rule) for call in result.calls] == [
        ("allow", "rule 1"),
        ("allow", "reads"),
        ("deny", None),
    ]
    assert "paid was denied by the policy" in result.text
    assert (await host.engine.replay(result.run_id, session=host.session)).calls == result.calls


@pytest.mark.parametrize(
    "receive",
    [
        lambda host: host.run('store("data", await tools.crm_get())'),
        lambda host: host.run("text(await tools.crm_get()); throw 1"),
        lambda host: host.run("await tools.crm_get({fail: true})"),
        lambda host: host.run("return tools.crm_get()", dry_run=True),
        lambda host: host.call("relay", {"name": "crm_get", "arguments": {}}),
    ],
    ids=["store", "failed run", "error", "dry run", "direct and nested"],
)
async def test_data_taints_its_branch_for_later_runs(under, receive):
    host = await under(NO_LEAK)
    assert (await host.call("mail")).ok
    clean = host.session.leaf
    await receive(host)
    later = await under(NO_LEAK)
    assert statuses(await later.call("mail")) == ["denied"]
    assert statuses(await later.call("mail", session=await later.session.fork())) == ["denied"]
    await later.session.branch(clean)
    assert (await later.call("mail")).ok


async def test_data_taints_its_own_run_with_no_session(under):
    host = await under(NO_LEAK)
    result = await host.run("await tools.mail(); await tools.mail({text: await tools.crm_get()})", session=None)
    assert statuses(result) == ["ok", "ok", "denied"]


@pytest.mark.parametrize("carrier", ["summary", "reuse", "retry"])
async def test_data_that_crosses_to_another_branch_taints_it(under, carrier):
    host, code = await under(NO_LEAK), "text(await tools.crm_update()); throw 1"
    await host.run(code, run_id="old")
    await host.session.branch(None, summary="It said: private data" if carrier == "summary" else None)
    if carrier != "summary":
        await host.run(code, **{"reuse" if carrier == "reuse" else "run_id": "old"})
    assert statuses(await host.call("mail")) == ["denied"]


@pytest.mark.slow
async def test_rules_about_a_server_cover_its_resources_and_suffixed_tools(tmp_path):
    rules = [{"tools": "mcp__my-mail__send_now", "after": "mcp__crm__*", "action": "deny"}]
    servers = config(crm=reference("everything"), **{"my-mail": plain(tmp_path, ["send-now", "send_now"])})
    code = """
        const {name} = ALL_TOOLS.find(tool => tool.name.includes("send"));
        await tools[name]();
        await tools.list_mcp_resources({server: "CRM"});
        await tools[name]();
    """
    async with Engine(mcp=servers, policy=Policy(rules=rules)) as engine:
        assert statuses(await engine.run(code)) == ["ok", "ok", "denied"]


MANY = "await Promise.allSettled(Array.from({length: %d}, () => tools.%s))"


@pytest.mark.parametrize("per", ["run", "session"])
@pytest.mark.parametrize("cap", [{"max_calls": 70}, {"max_sum": {"args.amount": 7}}])
async def test_1000_parallel_calls_never_pass_a_cap(under, cap, per):
    host = await under({"tools": "refund-order", "action": "allow", "per": per, **cap})
    result = await host.run(MANY % (1000, "refund_order({amount: 0.1})"), limits=Limits(concurrent_calls=1000))
    assert (len(host.effects), statuses(result).count("denied")) == (70, 930)
    assert (await host.call("refund-order", {"amount": 0.1})).ok is (per == "run")


async def test_a_negative_amount_makes_no_room(under):
    host = await under({"tools": "refund-order", "action": "allow", "max_sum": {"args.amount": 5}})
    assert "negative" in (await host.call("refund-order", {"amount": -100})).text


async def test_1000_parallel_calls_never_pass_the_cost_and_none_is_left_uncertain(under):
    host = await under()
    result = await host.run(MANY % (1000, "paid()"))
    assert (result.error.kind, "`cost` limit of 5 USD" in result.text, result.usage.cost) == ("budget", True, 5)
    assert (len(host.effects), set(statuses(result))) == (50, {"ok", "cancelled"})
    resumed = await host.resume(result.run_id, limits=Limits(cost=6))
    assert (len(host.effects), resumed.usage.cost) == (60, 6)
    left = (await host.run("return remaining()")).value
    assert (left["cost"], left["session_cost"]) == (5, 44)


@pytest.mark.parametrize("cap", [{"max_calls": 30}, {"max_sum": {"1": 30}}, None])
async def test_concurrent_runs_on_one_session_never_pass_a_cap(under, cap):
    rules = [{"tools": "paid", "action": "allow", "per": "session", **cap}] if cap else []
    hosts = [await under(*rules, limits=Limits(session_cost=50 if cap else 3)) for _ in range(2)]
    await hosts[1].session.branch(None)
    await asyncio.gather(*(host.run(MANY % (20, "paid()")) for host in hosts * 3))
    assert len(hosts[0].effects) == 30


async def test_a_call_that_is_cancelled_while_it_waits_to_be_counted_is_not(tmp_path):
    async def lock() -> None:
        """Stand for another process that writes to the session."""
        fcntl.flock(file, fcntl.LOCK_EX)

    def unlock_once_cancelled(progress):
        if progress.call.status == "cancelled":
            fcntl.flock(file, fcntl.LOCK_UN)

    tools = [tool(lock, read_only=True), tool(lambda: None, name="pay")]
    policy = Policy(rules=[{"tools": "pay", "max_calls": 2, "per": "session", "action": "allow"}])
    code = "await tools.pay(); await tools.lock(); tools.pay(); await new Promise(go => setTimeout(go, 50))"
    async with Engine(tools=tools, policy=policy, timers=True) as engine:
        session = await engine.session(tmp_path, id="s")
        await session.add_message({"role": "user", "content": "Pay twice"})
        with (tmp_path / "s.jsonl").open() as file:
            first = await engine.run(code, session=session, progress=unlock_once_cancelled)
        assert statuses(first) == ["ok", "ok", "cancelled"]
        # The write that waited for the lock outlives the run.
        await asyncio.sleep(0.3)
        assert statuses(await engine.run("for (;;) await tools.pay()", session=session)) == ["ok", "denied"]


async def test_a_run_keeps_its_counts_when_it_is_resumed(under):
    host = await under({"tools": "mail", "max_calls": 3, "action": "allow"})
    await host.run("while (true) await tools.mail()", run_id="r", limits=Limits(calls=2))
    assert statuses(await host.resume("r", limits=Limits(calls=9))) == ["ok"] * 3 + ["denied"]


async def test_an_mcp_tool_has_its_declared_cost(tmp_path):
    async with Engine(mcp=config(s=plain(tmp_path, "ab", {"cost": {"*": 0.25, "b": 1}}))) as engine:
        assert (await engine.run("await tools.mcp__s__a(); await tools.mcp__s__b()")).usage.cost == 1.25


async def test_a_dry_run_changes_nothing(under):
    ask = {"tools": "mail", "action": "ask"}
    host = await under(LARGE, ask, {"writes": True, "max_calls": 2, "per": "session", "action": "allow"})
    code = """
        store("k", await tools.crm_get());
        const attempts = [tools.mail(), tools.paid(), tools.mail({text: 1})];
        attempts.push(...[500, 1, 2].map(amount => tools.refund_order({amount})));
        return (await Promise.allSettled(attempts))[0].value;
    """
    for _ in range(2):
        result = await host.run(code, dry_run=True)
        assert statuses(result) == ["ok", "planned", "planned", "invalid", "denied", "planned", "denied"]
    assert (result.value, host.effects, await host.session.store(), result.usage.cost) == (None, [], {}, 0.1)
    assert ("- mail {}: ask (rule 2)" in result.text, "may differ" in result.text) == (True, True)
    assert (await host.engine.replay(result.run_id, session=host.session)).text == result.text
    with pytest.raises(UsageError, match="in a dry run"):
        await host.run(code, run_id=result.run_id)


async def test_a_dry_run_of_a_reuse_leaves_the_earlier_run_as_it_was(under):
    host, code = await under(), "await tools.mail(); await tools.paid()"
    await host.run(code, run_id="old", limits=Limits(calls=1))
    assert statuses(await host.run(code, reuse="old", dry_run=True)) == ["reused", "planned"]
    assert (await host.resume("old", limits=Limits(calls=2))).ok


@pytest.mark.parametrize("name", ["log_in", "no_such_tool"])
@pytest.mark.parametrize("padding", [0, 5000, 100_000])
async def test_secret_arguments_are_masked(under, tmp_path, name, padding):
    host, seen = await under({"tools": "log_in", "action": "ask"}), []
    arguments = {"user": "ann", "password": "hunter2", "pin": "4711", "padding": "x" * padding}
    results = [await host.call(name, arguments, progress=seen.append), *await host.engine.unfinished(host.session)]
    results.append(await (await under()).call(name, arguments, progress=seen.append))
    shown = f"{[result.model_dump_json() for result in results]} {seen} {(tmp_path / 's.jsonl').read_text()}"
    assert ("hunter2" in shown, '"4711' in shown, " 4711" in shown) == (False, False, False)
    assert "[secret]" in shown or padding == 100_000
