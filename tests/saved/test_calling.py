"""A saved script as a tool: its file, its reach, its limits, and what it adds to its caller's run."""

import asyncio
import base64
import contextvars

import pytest

import toolweave
from saved.shop import ASKS_ABOUT_LARGE
from toolweave import Context, Decision, Engine, Hooks, Limits, UsageError, tool

REFUND_ALL = "const all = await tools.orders(); for (const amount of all) await tools.refund({amount}); return all"


async def test_it_is_declared_found_and_called_like_any_tool(shop):
    inputs = {"properties": {"extra": {"type": "integer"}, "tip": {"default": 2}}, "required": ["extra"]}
    code = "return (await tools.orders())[0] + inputs.extra + inputs.tip"
    shop.save("first-order", code, ["orders"], description="Add to the oldest purchase", inputs=inputs)
    async with shop.engine() as engine:
        assert "first_order(args: {" in (await engine.definitions())[0]["description"]
        assert (await engine.search("oldest purchase"))[0].name == "first-order"
        result = await engine.run("return tools.first_order({extra: 1})")
        assert result.value == 23
        outer, inner = result.calls
        assert (outer.tool, inner.tool, inner.parent_id, inner.id) == (
            "first-order",
            "orders",
            outer.id,
            f"{outer.id}/1",
        )
        assert (await engine.call("first-order", {"extra": 5, "tip": 0})).value == 25
        assert (await engine.call("first-order", {"extra": "x"})).calls[0].status == "invalid"
    assert toolweave.run("return tools.first_order({extra: 0})", tools=[shop.orders], scripts=shop.folder).value == 22


async def test_it_reaches_only_its_tools_within_its_callers(shop):
    shop.save("reader", "await tools.refund({amount: 1})", ["orders"])
    shop.save("payer", "await tools.refund({amount: 1})", ["refund"])
    shop.save("outer", "await tools.payer()", ["payer"])
    shop.save("through", "await tools.relay({name: 'orders'})", ["relay"])
    shop.save("marked", "await tools.refund({amount: 1})", readOnly=True)
    shop.save("lister", "return ALL_TOOLS.map(one => one.name)", ["orders", "wait"])
    async with shop.engine() as engine:
        for name, allowed in [("reader", None), ("payer", ["payer"]), ("outer", None), ("through", None)]:
            assert "There is no tool named" in (await engine.call(name, tools=allowed)).error.message
        assert "`tools` of its @tool line do not have refund" in (await engine.call("reader")).error.message
        assert "nothing beneath a read-only tool" in (await engine.call("marked")).error.message
        assert (await engine.call("lister")).value == ["orders", "wait"]
    assert not shop.paid


async def test_a_policy_names_it_and_judges_each_of_its_calls(shop):
    shop.save("banned", "return 1")
    shop.save("allowed", REFUND_ALL)
    async with shop.engine(ASKS_ABOUT_LARGE + '[[rule]]\ntools = "banned"\naction = "deny"') as engine:
        assert (await engine.call("banned")).calls[0].status == "denied"
        assert "needs approval" in (await engine.call("allowed")).error.message
    assert shop.paid == [20]


async def test_only_the_hosts_inputs_are_known(shop):
    shop.save("pay", "return tools.refund({amount: 1, note: inputs.note})")
    policy = (
        """default = "allow"\n[[rule]]\ntools = "refund"\nwhen = '!known(args.note, ["inputs"])'\naction = "deny" """
    )
    async with shop.engine(policy) as engine:
        assert not (await engine.call("pay", {"note": "by a model"})).ok
        assert not (await engine.run("return tools.pay({note: 'by a model'})")).ok
        assert (await engine.run("return tools.pay(inputs)", inputs={"note": "by the host"})).ok


async def test_its_failure_names_its_line_and_can_be_caught(shop):
    shop.save("broken", "const a = 1;\nnull.x")
    shop.save("unparsed", "return (")
    async with shop.engine() as engine:
        result = await engine.run("try { await tools.broken() } catch (error) { return error.message }")
        assert result.value.startswith("broken failed at its line 3: TypeError")
        assert "SyntaxError" in (await engine.call("unparsed")).error.message


@pytest.mark.parametrize(
    ("limits", "code", "paid"),
    [
        ({"cost": 2}, REFUND_ALL, [20, 150]),
        ({"calls": 2}, REFUND_ALL, [20]),
        ({"transfer": 40}, REFUND_ALL, [20]),
        ({"timeout": 0.2}, "text('begun'); for (;;);", []),
        ({"fuel": 1e7}, "for (;;);", []),
        ({"memory": 8 << 20}, "const all = []; for (;;) all.push('x'.repeat(1e5) + all.length)", []),
    ],
)
async def test_its_own_limit_ends_it_and_not_its_caller(shop, limits, code, paid):
    shop.save(
        "job",
        f"for (;;) try {{ {code} }} catch (error) {{ if (!/memory/.test(error)) continue; throw error }}",
        limits=limits,
    )
    async with shop.engine() as engine:
        result = await engine.run(
            "const failure = await tools.job().catch(String); await tools.orders(); return failure"
        )
    assert f"`{next(iter(limits))}` limit" in result.value
    assert shop.paid == paid


@pytest.mark.parametrize("limits", [{"cost": 2}, {"calls": 3}, {"fuel": 2e7}, {"timeout": 0.5}])
async def test_its_callers_limit_ends_the_run_which_goes_on_with_a_higher_one(shop, limits):
    slow = "await tools.refund({amount: 1}); for (let i = 0; i < 1e6; i++); await tools.wait({ms: 700});"
    shop.save("job", slow + REFUND_ALL, limits={"cost": 100, "calls": 100, "fuel": 1e12, "timeout": 100})
    async with shop.engine() as engine:
        session = await engine.session()
        result = await engine.run("return tools.job().catch(() => 'caught')", session=session, limits=Limits(**limits))
        assert f"run passed its `{next(iter(limits))}` limit" in result.error.message
        higher = Limits(cost=50, calls=1000, fuel=1e11, timeout=60)
        result = await engine.resume(result.run_id, session=session, limits=higher)
        assert (result.value, shop.paid) == ([20, 150, 300], [1, 20, 150, 300])
        assert result.usage.fuel > 2e7
        assert (await engine.replay(result.run_id, session=session)).value == result.value


async def test_scripts_share_the_runs_fuel_and_see_what_is_left(shop):
    shop.save("burn", "for (let i = 0; i < 1e5; i++);")
    shop.save("left", "await tools.refund({amount: 1}); return remaining()", limits={"cost": 3, "calls": 10})
    async with shop.engine() as engine:
        once = (await engine.call("burn")).usage.fuel
        result = await engine.run("for (;;) await tools.burn().catch(() => {})", limits=Limits(fuel=5 * once))
        assert "`fuel` limit" in result.error.message and len(result.calls) <= 6
        left = (await engine.call("left")).value
        assert (left["cost"], left["calls"]) == (2, 9)


async def test_a_full_pool_cannot_deadlock_and_recursion_ends(shop):
    shop.save("inner", "await tools.wait({ms: 5}); return 1")
    shop.save("middle", "return (await Promise.all([tools.inner(), tools.inner()])).length")
    shop.save("endless", "return tools.endless()")
    async with shop.engine(max_workers=1) as engine:
        code = "return Promise.all(Array.from({length: 9}, () => tools.middle()))"
        results = await asyncio.gather(engine.run(code), engine.run(code), engine.call("middle"))
        assert [result.value for result in results] == [[2] * 9, [2] * 9, 2]
        assert "more than 4 levels deep" in (await engine.call("endless")).error.message
        assert (await engine.run("return 1")).ok


async def test_its_output_and_files_join_the_runs_in_order(shop):
    shop.save("report", "text(`for ${inputs.of}`); file('report.csv', inputs.of)")
    code = "text('first'); await tools.report({of: 'a'}); text('between'); await tools.report({of: 'b'}); text('last')"
    async with shop.engine() as engine:
        session, seen = await engine.session(), []
        result = await engine.run(code, session=session, on_output=seen.append)
        shown = ["first", "for a", "report.csv", "between", "for b", "report (2).csv", "last"]
        assert [item.text or item.name for item in result.output] == shown and seen == result.output
        assert base64.b64decode(result.output[-2].data) == b"b"
        replayed = await engine.replay(result.run_id, session=session)
        assert replayed.ok and replayed.output == result.output
        assert "for c" in (await engine.call("report", {"of": "c"})).text


async def test_the_output_of_many_is_bounded(shop):
    shop.save("loud", "text('x'.repeat(6 << 20))")
    async with shop.engine() as engine:
        result = await engine.run("for (;;) await tools.loud()")
    assert result.error.kind == "budget" and len(result.output) == 2


@pytest.mark.parametrize("size", [1, 400_000])
async def test_what_it_stores_is_kept_with_the_run(shop, place, size):
    shop.save("append", f"store('log', (load('log') ?? '') + 'x'.repeat({size})); if (inputs.fails) throw 1")
    async with shop.engine() as engine:
        session = await engine.session(place[0], id=place[1])
        code = "for (const fails of [0, 1, 0]) await tools.append({fails}).catch(() => {}); store('own', 1)"
        result = await engine.run(code, session=session)
        assert (await engine.replay(result.run_id, session=session)).ok
        assert (await engine.call("append", session=session)).ok
        assert not (await engine.run("await tools.append(); throw 1", session=session)).ok
        assert (await engine.run("await tools.append()", session=session, dry_run=True)).ok
        assert await session.store() == {"log": "x" * 3 * size, "own": 1}
        await engine.run("await tools.append(); store('log', 'mine')", session=session)
        assert (await session.store())["log"] == "mine"


async def test_a_dry_run_plans_its_writes_and_the_plan_covers_them(shop):
    shop.save("lucky", "return tools.refund({amount: 200, note: String(Math.random())})")
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        session = await engine.session()
        dry = await engine.run("await tools.lucky(); await tools.lucky()", session=session, dry_run=True)
        notes = {call.arguments["note"] for call in dry.calls if call.tool == "refund"}
        assert len(notes) == 2 and not shop.paid
        assert (await engine.apply(dry.run_id, session=session)).ok
    assert shop.paid == [200, 200]


async def test_a_corrected_script_repeats_none_of_its_writes(shop):
    shop.save("job", "await tools.refund({amount: 1, note: String(Math.random())}); store('done', true)")
    async with shop.engine() as engine:
        session = await engine.session()
        failed = await engine.run("await tools.job(); oops", session=session)
        assert (await engine.run("await tools.job()", session=session, reuse=failed.run_id)).ok
        assert (shop.paid, await session.store()) == ([1], {"done": True})


async def test_hooks_an_approver_and_the_callers_context_reach_into_it(shop):
    user, seen = contextvars.ContextVar("user"), []

    async def approver(request):
        await asyncio.sleep(0.6)
        return Decision("approve")

    shop.save("job", "return tools.refund({amount: 200})", limits={"timeout": 0.5})
    hooks = Hooks(before_call=lambda call: seen.append((call.tool.name, user.get())))
    async with shop.engine(ASKS_ABOUT_LARGE, approver=approver, hooks=hooks) as engine:
        user.set("ann")
        # Waiting for a person stops its clock too.
        assert (await engine.run("return tools.relay({name: 'job'})")).value == "paid 200"
    assert seen == [("relay", "ann"), ("job", "ann"), ("refund", "ann")]


async def test_a_secret_input_stays_hidden_in_its_calls(shop):
    inputs = {"properties": {"card": {"type": "string", "writeOnly": True}}}
    shop.save("job", "await tools.refund({amount: 200, note: `to ${inputs.card}`})", inputs=inputs)
    async with shop.engine(ASKS_ABOUT_LARGE) as engine:
        session = await engine.session()
        result = await engine.call("job", {"card": "4111-2222"}, session=session)
        assert result.pending and "4111" not in result.model_dump_json()
    asked = []
    async with shop.engine(ASKS_ABOUT_LARGE, approver=asked.append) as engine:
        await engine.resume(result.run_id, session=session)
    assert asked and "4111" not in repr(asked)


async def test_the_workspace_tools_cannot_touch_the_folder(shop, tmp_path):
    shop.save("job", "return 1")
    (linked := tmp_path / "elsewhere.js").write_text("// @tool: {}\nreturn 2")
    (shop.folder / "linked.js").symlink_to(linked)
    async with shop.engine(workspace=tmp_path) as engine:
        for path in ["scripts/job.js", "scripts/new.js", "elsewhere.js"]:
            assert not (await engine.call("write", {"path": path, "content": "x"})).ok
        assert (await engine.call("write", {"path": "other.js", "content": "x"})).ok


async def test_it_imports_the_granted_modules(shop, tmp_path):
    (module := tmp_path / "twice.mjs").write_text("export default n => 2 * n")
    shop.save("job", "import twice from 'twice'; return twice(4)")
    async with shop.engine(modules={"twice": module}) as engine:
        assert (await engine.call("job", session=await engine.session())).value == 8


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbf// @tool: {"tools": ["orders"]}\r\nreturn tools.orders()\r\n',
        b'#!/bin/toolweave\n// Licence\n\n  //@tool:{"tools":["orders"]}  \n// A comment\nreturn tools.orders()',
        b'// @tool: {\n//   "tools": [\n//     "ord*"]\n// }\n// @options: {"timeout_ms": 9000}\nreturn tools.orders()',
    ],
)
async def test_a_file_as_people_save_it(shop, content):
    (shop.folder / "job.js").write_bytes(content)
    (shop.folder / "._job.js").write_bytes(b"\0\5")
    async with shop.engine() as engine:
        assert (await engine.call("job")).value == [20, 150, 300]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bad", b"return 1", "does not begin with a line such as // @tool:"),
        ("bad", b"return 1\n// @tool: {}", "does not begin"),
        ("bad", b'// @tool: {"tools": ["a",]}', "cannot be read"),
        ("bad", b'// @tool: {"tool": ["a"]}', "unknown field `tool`"),
        ("bad", b'// @tool: {"tools": "a"}', "Expected `array`"),
        ("bad", b'// @tool: {"tools": [], "tools": ["*"]}', "same key twice"),
        ("bad", b'// @tool: {} {"tools": ["*"]}', "something follows"),
        ("bad", b'// @tool: {"limits": {"costs": 1}}', "no limit 'costs'"),
        ("bad", b'// @tool: {"limits": {"cost": -1}}', "greater than or equal to 0"),
        ("bad", b'// @tool: {"inputs": {"type": "string"}}', "JSON Schema of an object"),
        ("bad", "// @tool: {}".encode("utf-16"), "not UTF-8"),
        ("bad", b"// @tool: {}\n" + b" " * (1 << 20), "more than 1 MiB"),
        ("job copy", b"// @tool: {}", "name is a letter"),
        ("mcp__a__b", b"// @tool: {}", "name is a letter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_file_that_cannot_be_used_spoils_no_other(shop, name, content, cause):
    shop.save("good", "return 1")
    (shop.folder / f"{name}.js").write_bytes(content)
    with pytest.warns(UserWarning, match=f"{name}.js cannot be used: .*{cause}"):
        engine = shop.engine()
    async with engine:
        assert (await engine.run("return ALL_TOOLS.slice(4).map(one => one.name)")).value == ["good"]


def test_a_folder_that_cannot_be_granted(shop, tmp_path):
    shop.save("refund", "return 1")
    with pytest.warns(UserWarning, match="refund cannot be used: another tool has its name"):
        shop.engine()
    with pytest.raises(UsageError, match=r"Cannot read the saved scripts in .*missing"):
        Engine(scripts=tmp_path / "missing")
    (made := tmp_path / "0123.run-files").mkdir()
    with pytest.raises(UsageError, match="A script made what is in"):
        Engine(scripts=made)


async def test_being_shown_its_shape_is_receiving_from_its_tools(shop):
    @tool(read_only=True)
    def mail() -> dict:
        return {"subject": "hello"}

    shop.save("inbox", "return tools.mail()", readOnly=True)
    policy = 'default = "allow"\n[[rule]]\ntools = "refund"\nafter = "mail"\naction = "deny"'
    async with shop.engine(policy, tools=[mail]) as engine:
        await engine.call("inbox")
        result = await engine.run("text(await api('inbox')); await tools.refund({amount: 1})")
    assert "subject" in result.output[0].text and result.calls[0].status == "denied"


async def test_fuel_adds_up_over_callers_and_scripts_that_work_at_once(shop):
    shop.save("burn", "for (let n = 0; n < 10; n++) { for (let i = 0; i < 3e4; i++); await tools.orders() }")
    async with shop.engine() as engine:
        once = (await engine.call("burn")).usage.fuel
    shop.save("bounded", "await tools.burn(); await tools.burn()", limits={"fuel": once * 3 // 2})
    async with shop.engine(limits=Limits(fuel=2 * once)) as engine:
        result = await engine.run("await Promise.allSettled([1, 2, 3, 4].map(() => tools.burn()))")
        assert "run passed its `fuel` limit" in result.error.message and 2 * once < result.usage.fuel < 3 * once
        result = await engine.run("await tools.burn(); for (let i = 0; i < 4e5; i++);")
        assert "run passed its `fuel` limit" in result.error.message
        assert "saved script passed its `fuel`" in (await engine.run("return tools.bounded().catch(String)")).value


async def test_the_policy_sees_a_default(shop):
    shop.save("job", "return tools.refund(inputs)", inputs={"properties": {"amount": {"default": 5000}}})
    policy = (
        'default = "allow"\n[[rule]]\ntools = "job"\nwhen = "has(args.amount) && args.amount > 100"\naction = "deny"'
    )
    async with shop.engine(policy) as engine:
        assert (await engine.call("job")).calls[0].status == "denied"


@pytest.mark.parametrize("action", ["allow", "ask"])
async def test_a_dry_run_does_not_use_up_its_cap_and_reuse_does_not_get_round_it(shop, action):
    shop.save("job", "await tools.refund({amount: 1, note: String(Date.now())})")
    policy = f'default = "allow"\n[[rule]]\ntools = "job"\nmax_calls = 1\nper = "session"\naction = "{action}"'
    async with shop.engine(policy) as engine:
        session = await engine.session()
        dry = await engine.run("await tools.job()", session=session, dry_run=True)
        assert [call.status for call in dry.calls] == ["planned", "planned"]
        applied = await engine.apply(dry.run_id, session=session)
        again = await engine.run("await tools.job()", session=session, reuse=applied.run_id)
    assert (applied.ok, again.calls[0].status, shop.paid) == (True, "denied", [1])


async def test_a_plan_does_not_cover_it_once_it_is_edited(shop):
    shop.save("job", "await tools.refund({amount: 1})")
    policy = 'default = "allow"\n[[rule]]\ntools = "job"\naction = "ask"'
    async with shop.engine(policy) as engine:
        dry = await engine.run("await tools.job()", session=(session := await engine.session()), dry_run=True)
    shop.save("job", "await tools.refund({amount: 9999})")
    async with shop.engine(policy) as engine:
        assert [call.tool for call in (await engine.apply(dry.run_id, session=session)).pending] == ["job"]
    assert not shop.paid


async def test_its_random_numbers_go_by_its_inputs_and_not_by_its_place(shop):
    shop.save("job", "await tools.refund({amount: inputs.amount, note: String(Math.random())})")
    async with shop.engine() as engine:
        session, code = await engine.session(), "await tools.job({amount: 2}); await tools.job({amount: 3, n: 0}); oops"
        failed = await engine.run(code, session=session)
        assert (await engine.run("await tools.job({n: 0, amount: 3})", session=session, reuse=failed.run_id)).ok
    assert shop.paid == [2, 3]


async def test_a_default_that_does_not_fit_is_refused(shop):
    shop.save("job", "return inputs.n", inputs={"properties": {"n": {"type": "integer", "default": "99"}}})
    async with shop.engine() as engine:
        assert "a `default` in its @tool line does not fit" in (await engine.call("job")).error.message
        assert (await engine.call("job", {"n": 1})).value == 1


async def test_a_tool_that_scripts_wait_for_can_call_one(shop):
    @tool(concurrency=1)
    async def single(ctx: Context) -> int:
        await asyncio.sleep(0.05)
        return await ctx.call("inner")

    shop.save("inner", "return 1")
    shop.save("outer", "return tools.single()")
    async with shop.engine(tools=[single], limits=Limits(timeout=20)) as engine:
        result = await engine.run("return Promise.all([tools.single(), ...[1, 2, 3, 4].map(() => tools.outer())])")
    assert result.value == [1] * 5


async def test_the_model_is_told_why_its_calls_were_cancelled(shop):
    shop.save("job", "await tools.wait({ms: 60000})", limits={"timeout": 0.2})
    async with shop.engine() as engine:
        result = await engine.run("return tools.job().catch(String)")
    assert "cancelled because the tool that made them failed:\n- wait" in result.text
