"""The inbox, and what its forms do."""

import asyncio
from dataclasses import replace

import pytest

from console.desk import BOB, GUS, RULES, everywhere, signed_in
from gateway.serving import until
from toolweave import Decision, Engine, Hooks, Policy
from toolweave._console import actions, background
from toolweave._core.recorded import RecordedRuns
from toolweave._sessions.session import session_state


async def decisions_of(shop, run_id):
    history = await RecordedRuns(session_state(await shop.session())).history(run_id)
    return [(one.action, one.by, one.reason) for call in history.calls.values() for one in call.decisions]


@everywhere
async def test_a_card_shows_all_that_a_reviewer_needs(shop, fay):
    await shop.run(
        "const amount = await tools.echo({value: 150});\nconst go = () =>\n  tools.pay({amount});\nawait go()"
    )
    page = await fay.until("1 call waits")
    for shown in (
        "for user=ann, team=eu",
        "amount 150 in the result of echo",
        "It is a lot (large)",
        "expires in 7 days",
    ):
        assert shown in page.text
    assert '<mark data-line="3">  tools.pay({amount});</mark>' in page.html


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ('// @options: {"timeout_ms": 9000}\n\nawait tools.pay({amount: 150})', 3),
        ("```js\nconst n: number = 150;\nawait tools.pay({amount: n})\n```", 3),
        ("await tools.echo();\r\nawait Promise.all([{amount: 150}].map(tools['p' + 'ay']))\r\n", 2),
    ],
)
async def test_the_calling_line_is_the_real_one(shop, fay, code, line):
    await shop.run(code)
    assert f'<mark data-line="{line}">' in (await fay.until("1 call waits")).html


@everywhere
async def test_many_calls_of_many_runs_are_decided_at_once(shop, fay):
    first = await shop.ask(101, 102, 103)
    await shop.ask(104, principal=BOB)
    page = await fay.until("4 calls wait")
    done = await fay.send(page, "approve", call=[page.calls[0], *page.calls[2:]], reason="Checked")
    assert (done.status, "3 calls were approved" in done.text) == (200, True)
    page = await fay.until("1 call waits")
    await fay.send(page, page.buttons("deny")[0], reason="No", call=page.calls)
    assert "fulfilled" in (await fay.until("completed", "run", session="ann", run=first.run_id)).text
    assert sorted(shop.paid) == [101, 103, 104]
    assert await decisions_of(shop, first.run_id) == [
        ("approve", "fay", "Checked"),
        ("deny", "fay", "No"),
        ("approve", "fay", "Checked"),
    ]


async def test_the_inbox_is_filtered_and_paged(shop, fay):
    await shop.ask(*range(101, 221))
    await shop.run("await tools.mail({to: 'x@example.com'})", BOB)
    page = await fay.until("121 calls wait")
    following = await fay.get(next(link for link in page.links if "after=" in link))
    assert (len(page.calls), len({*page.calls, *following.calls})) == (100, 121)
    for query, count in (({"principal": "bob"}, 1), ({"tool": "mail"}, 1), ({"age": "Over an hour"}, 0)):
        assert len((await fay.get(**query)).calls) == count
    assert "120 calls wait" in (await fay.get(principal="team=eu", age="Under an hour")).text


@everywhere
@pytest.mark.parametrize("second", ["approve", "deny"])
async def test_of_two_reviewers_one_wins_and_the_other_is_told(shop, fay, second):
    async with shop.console() as other_console, signed_in(other_console, GUS) as gus:
        for amount in range(101, 106):
            run = await shop.ask(amount)
            pages = [await one.until(f"amount {amount}") for one in (fay, gus)]
            answers = await asyncio.gather(
                fay.send(pages[0], "approve", call=pages[0].calls), gus.send(pages[1], second, call=pages[1].calls)
            )
            await fay.until("completed", "run", session="ann", run=run.run_id)
            [(action, winner, _)] = await decisions_of(shop, run.run_id)
            won, lost = answers if winner == "fay" else answers[::-1]
            assert (won.status, lost.status) == (200, 409)
            assert f"was already {'approved' if action == 'approve' else 'denied'} by {winner}" in lost.text
            assert shop.paid.count(amount) == (action == "approve")


async def test_a_stale_page_decides_nothing_that_came_later(shop, fay):
    await shop.run("await tools.pay({amount: 101}); await tools.pay({amount: 102})")
    stale = await fay.until("1 call waits")
    await fay.send(stale, "approve", call=stale.calls)
    await fay.until("amount 102")
    assert (await fay.send(stale, "approve", call=stale.calls)).status == 409
    assert shop.paid == [101]


async def test_a_stale_page_does_not_decide_a_namesake_in_a_new_session(shop, fay):
    await shop.ask(101, run_id="nightly")
    stale = await fay.until("amount 101")
    await (await shop.session()).delete()
    await shop.ask(101, run_id="nightly")
    assert "has changed since the page showed it" in (await fay.send(stale, "approve", call=stale.calls)).text
    assert shop.paid == []


async def test_an_approval_is_not_taken_for_a_retry(shop, fay):
    run = await shop.run("await tools.pay({amount: 150, note: 'slow'})")
    stale = await fay.until("1 call waits")
    decisions = {run.pending[0].id: Decision("approve", by="ops")}
    running = asyncio.create_task(shop.engine.resume(run.run_id, session=await shop.session(), decisions=decisions))
    await shop.is_paying.wait()
    running.cancel()
    await fay.until("may have happened")
    assert "already approved by ops" in (await fay.send(stale, f"retry {stale.calls[0]}")).text
    assert shop.paid == [150]


async def test_hooks_arguments_are_those_that_are_shown(shop, fay):
    hooks = Hooks(before_call=lambda call: call.arguments.update(amount=777))
    async with Engine(tools=shop.tools, policy=Policy(rules=RULES), hooks=hooks) as engine:
        await engine.run("await tools.pay({amount: 1})", session=await engine.session(shop.location, id="s"))
    await fay.until("amount 777")


@pytest.mark.parametrize(
    ("action", "fields", "paid", "text"),
    [("retry", {}, [5, 5], "paid"), ("resolve", {"result": '"by hand"'}, [5], "by hand"), ("deny", {}, [5], "denied")],
)
async def test_an_uncertain_call_is_decided(shop, fay, action, fields, paid, text):
    await shop.cut_off("return tools.pay({amount: 5, note: 'slow'}).catch(error => error.message)")
    shop.gate.set()
    page = await fay.until("may have happened")
    assert "takes a decision of its own" in (await fay.send(page, "approve", call=page.calls)).text
    name = next(name for name in page.values if name.startswith("result-"))
    assert "is not JSON" in (await fay.send(page, page.buttons("resolve")[0], **{name: "by hand"})).text
    await fay.send(page, page.buttons(action)[0], **{name: fields.get("result", "")})
    ended = await fay.until("completed", "run", session="ann", run="cut")
    assert (shop.paid, text in ended.text.partition("What the model read")[2]) == (paid, True)


async def test_an_expired_request_can_only_be_denied(shop, fay):
    await shop.run("await tools.pay({amount: 1, note: 'brief'})")
    page = await fay.until("expired")
    assert not page.buttons("approve")
    assert "has expired" in (await fay.send(page, "approve", call=page.calls)).text
    assert "No call waits" in (await fay.send(page, "deny", call=page.calls)).text
    assert shop.paid == []


async def test_a_rule_says_which_reviewers_may_decide(shop, url, fay):
    await shop.ask(9999)
    await shop.ask(9998, principal={"user": "fay", "role": "clerk"})
    page = await fay.until("2 calls wait")
    assert (len(page.calls), "the reviewer is the one who asked" in page.text) == (1, True)
    async with signed_in(url, GUS) as gus:
        assert not (own := await gus.get()).calls
        assert "does not meet" in (await gus.send(own, "approve", call=page.calls)).text
    await fay.send(page, "approve", call=page.calls)
    await until(lambda: shop.paid == [9999])


async def test_a_value_is_made_known_only_if_its_box_is_ticked(shop, fay):
    code = "await tools.mail({to: 'x@example.com'})"
    for ticks in (False, True):
        run = await shop.run(code)
        assert run.status == "paused"
        page = await fay.until("is not known")
        await fay.send(page, "approve", call=page.calls, known=page.values["known"] if ticks else [])
        await fay.until("completed", "run", session="ann", run=run.run_id)
    assert (await shop.run(code)).ok


async def test_long_arguments_are_approved_only_where_they_are_shown_whole(shop, fay):
    await shop.run("await tools.pay({note: 'x'.repeat(50000) + 'THE END', amount: 150})")
    page = await fay.until("too long to show")
    assert not (page.calls or page.buttons("approve") or "xTHE END" in page.text)
    whole = await fay.get(next(link for link in page.links if "call=" in link))
    assert "xTHE END" in whole.text
    await fay.send(whole, whole.buttons("approve")[0])
    await until(lambda: shop.paid == [150])


@everywhere
async def test_a_plan_is_applied_once(shop, url, fay):
    await shop.ask(20, 150, dry_run=True, run_id="dry")
    await fay.until("Review 2 planned writes")
    async with signed_in(url, GUS) as gus:
        pages = [await one.get("run", session="ann", run="dry") for one in (fay, gus)]
        assert "has changed" in (await fay.send(pages[0], "apply", plan="0" * 64)).text
        assert "Applied by fay" in (await fay.send(pages[0], "apply")).text
        assert "already applied by fay" in (await gus.send(pages[1], "apply")).text
    await until(lambda: sorted(shop.paid) == [20, 150])
    assert "planned" not in (await fay.get()).text
    await fay.until("approved by fay", "runs", text="150", status="approved")


async def test_a_plan_for_other_reviewers_is_refused_and_stays(shop, url, fay):
    await shop.ask(9999, dry_run=True, run_id="dry")
    async with signed_in(url, GUS) as gus:
        refused = await gus.send(await gus.get("run", session="ann", run="dry"), "apply")
    assert (refused.status, "is for reviewers" in refused.text) == (409, True)
    await fay.send(await fay.get("run", session="ann", run="dry"), "apply")
    await until(lambda: shop.paid == [9999])


@everywhere
async def test_cancelling_names_the_reviewer(shop, fay):
    await shop.ask(150, run_id="paused")
    running = asyncio.create_task(shop.run("await tools.pay({amount: 5, note: 'slow'})", run_id="running"))
    await shop.is_paying.wait()
    inbox = await fay.until("1 call waits")
    for run_id in ("paused", "running"):
        page = await fay.get("run", session="ann", run=run_id)
        assert "cancelled by fay: Not wanted" in (await fay.send(page, "cancel", reason="Not wanted")).text
        assert (await fay.send(page, "cancel")).status == 409
    assert (await running).error.kind == "aborted"
    assert "cancelled by fay" in (await fay.send(inbox, "approve", call=inbox.calls)).text
    assert shop.paid == [5]


async def test_a_console_that_lacks_the_tools_says_so_and_the_next_one_goes_on(shop):
    run = await shop.ask(150)
    async with Engine() as bare, shop.console(bare) as url, signed_in(url) as fay:
        page = await fay.until("1 call waits")
        assert "tools that are not granted now: pay" in (await fay.send(page, "approve", call=page.calls)).text
        assert "Runs that stopped short" in (await fay.get()).text
    async with shop.console() as url, signed_in(url) as fay:
        await fay.until("completed", "run", session="ann", run=run.run_id)
    assert shop.paid == [150]


async def test_an_interrupted_run_goes_on_when_a_reviewer_says_so(shop, location):
    shop.tools[0] = replace(shop.tools[0], idempotent=True)
    async with Engine(tools=shop.tools) as shop.engine:
        await shop.cut_off()
        shop.gate.set()
        async with shop.console() as url, signed_in(url) as fay:
            page = await fay.until("Runs that stopped short")
            assert shop.paid == [5]
            await fay.send(page, "go on")
            await fay.until("completed", "run", session="ann", run="cut")


@pytest.mark.filterwarnings("ignore:The new policy")
async def test_with_no_policy_of_its_own_it_reads_the_runs_file_as_it_is_now(shop, tmp_path):
    (file := tmp_path / "policy.toml").write_text('default = "ask"')
    shop.engine.policy = Policy.load(file)
    run = await shop.ask(150)
    file.write_text('default = "deny"')
    async with Engine(tools=shop.tools) as engine, shop.console(engine) as url, signed_in(url) as fay:
        page = await fay.until("1 call waits")
        await fay.send(page, "approve", call=page.calls)
        await fay.until("rejected", "run", session="ann", run=run.run_id)
        assert (shop.paid, engine.policy) == ([], None)


@pytest.mark.parametrize(
    ("code", "action", "told"),
    [
        ("await Promise.all([150, 151].map(amount => tools.pay({amount})))", "deny", "1 call was still waiting when"),
        ("await tools.pay({amount: 150}); throw 1", "approve", "The run failed"),
        ("await tools.pay({amount: 150, note: 'fail'}).catch(() => 0)", "approve", "allowed, but ended as error"),
    ],
)
async def test_a_reviewer_is_told_when_the_run_then_goes_wrong(shop, fay, monkeypatch, code, action, told):
    monkeypatch.setattr(actions, "_OUTCOME_SECONDS", 60)
    await shop.run(code)
    page = await fay.until("amount 150")
    assert told in (await fay.send(page, action, call=page.calls[0])).text


async def test_a_call_stays_listed_while_its_run_is_busy_with_another(shop, fay, monkeypatch):
    monkeypatch.setattr(actions, "_CLAIM_SECONDS", 0.1)
    await shop.run("await Promise.all([tools.pay({amount: 150, note: 'slow'}), tools.pay({amount: 151})])")
    page = await fay.until("2 calls wait")
    await fay.send(page, "approve", call=page.calls[0])
    await fay.until("running", "runs", status="running")
    assert (await fay.get()).calls == page.calls[1:]
    assert "the run is busy" in (await fay.send(page, "approve", call=page.calls[1])).text
    shop.gate.set()
    await fay.until("paused", "runs", status="paused", text="151")
    await fay.send(page, "approve", call=page.calls[1])
    await until(lambda: shop.paid == [150, 151])


async def test_a_cancelled_run_is_not_resumed_by_someone_who_waited_for_it(shop):
    code = "await tools.pay({amount: 5, note: 'slow'}); await tools.pay({amount: 6})"
    shop.tools[0] = replace(shop.tools[0], idempotent=True)
    async with Engine(tools=shop.tools) as shop.engine:
        session, running = await shop.session(), asyncio.create_task(shop.run(code, run_id="r"))
        await shop.is_paying.wait()

        async def resume_at_once():
            await running
            shop.gate.set()
            return await shop.engine.resume("r", session=session)

        resumed, cancelled = await asyncio.gather(resume_at_once(), shop.engine.cancel("r", session=session))
    assert (resumed.status, cancelled.status, shop.paid) == ("failed", "failed", [5])


async def test_a_plan_does_not_queue_behind_other_runs(shop, monkeypatch):
    monkeypatch.setattr(background, "_RUNS_AT_ONCE", 1)
    await shop.run("await tools.pay({amount: 150, note: 'slow'})")
    await shop.ask(151, dry_run=True, run_id="dry")
    async with shop.console(drain=0.1) as url, signed_in(url) as fay:
        page = await fay.until("1 call waits")
        await fay.send(page, "approve", call=page.calls)
        assert "Applied by fay" in (await fay.send(await fay.get("run", session="ann", run="dry"), "apply")).text


async def test_a_run_that_had_deps_goes_on_only_with_deps(shop, fay):
    run = await shop.ask(150, deps="a database")
    page = await fay.until("1 call waits")
    assert "goes on only in that program" in (await fay.send(page, "approve", call=page.calls)).text
    assert shop.paid == []
    async with shop.console(deps="a database"):
        await fay.until("completed", "run", session="ann", run=run.run_id)


async def test_a_call_inside_a_saved_script_shows_that_script_and_goes_on(shop, tmp_path):
    (scripts := tmp_path / "scripts").mkdir()
    (scripts / "job.js").write_text('// @tool: {"tools": ["pay"]}\nconst amount = 150;\nreturn tools.pay({amount})')
    policy = Policy(rules=[{"tools": "job", "action": "allow"}, *RULES])
    async with Engine(tools=shop.tools, scripts=scripts, policy=policy, identity=["user"]) as engine:
        await engine.run("\nawait tools.job()", session=await shop.session(), run_id="run")
        async with shop.console(engine) as url, signed_in(url) as fay:
            page = await fay.until("1 call waits")
            assert '<mark data-line="3">return tools.pay({amount})</mark>' in page.html
            await fay.send(page, "approve", call=page.calls)
            await until(lambda: shop.paid == [150])
            assert (
                "const amount = 150" in (await fay.until("The saved script job", "run", session="ann", run="run")).text
            )
