"""Evidence, reviewers and known values in a gateway's forms, and a policy and tokens that change under it."""

import asyncio
import json
import signal

import httpx2
import pytest

from gateway.serving import ANN, BOB, TOKENS, User, collect, command_over_http, connected, run_id, script, status
from toolweave import Engine, Policy, tool

PAY = "await tools.pay({amount: 500, note: await tools.hold({})})"


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def sessions(request, shop):
    """In a database, a stateless client's form is built from the journal."""
    shop.gate.set()
    return shop.sessions if request.param == "files" else request.getfixturevalue("shared_database")


def write_rule(shop, more):
    (shop.folder / "policy.toml").write_text(f'[[rule]]\ntools = "pay"\naction = "ask"\n{more}')


async def test_a_form_shows_evidence_and_can_make_a_value_known(shop, era, sessions):
    write_rule(shop, 'when = \'!known(args.note, "user")\'\nreason = "A strange note"')
    async with (
        shop.serving(sessions=sessions) as url,
        connected(url, era, elicitation_callback=(user := User())) as client,
    ):
        results = [await script(client, PAY, session=name) for name in (era, era, f"not {era}")]
    assert (shop.paid, len(user.questions)) == ([500] * 3, 2)
    origin = f'note "released" is not known: in the result of hold ({run_id(results[0])}/1)'
    for expected in (origin, "Reason: A strange note", PAY, f"Session {run_id(results[0]).partition('-')[0]}"):
        assert expected in user.questions[0]


async def test_the_requester_is_never_asked_about_a_call_for_reviewers(shop, era, sessions):
    write_rule(shop, 'reviewers = "true"')
    async with (
        shop.serving(sessions=sessions) as url,
        connected(url, era, elicitation_callback=(user := User())) as client,
    ):
        assert status(await collect(client, await script(client, PAY))) == "paused"
    assert (shop.paid, user.questions) == ([], [])


async def test_a_search_is_under_the_principals_caps_too(shop):
    policy = Policy(rules=[{"max_calls": 1, "per": "principal", "action": "allow"}])
    engine = Engine(tools=[tool(lambda: 1, name="ping")], policy=policy)
    async with shop.serving(engine, {"tokens": TOKENS}) as url, connected(url, token=ANN) as client:
        assert [(await client.call_tool("tool_search", {"query": "ping"})).is_error for _ in range(2)] == [False, True]


@pytest.mark.slow
async def test_serve_takes_changed_files_and_keeps_the_last_good_ones(tmp_path):
    (tmp_path / "tools.py").write_text("from toolweave import tool\n@tool\ndef pay(): return 1")
    (policy := tmp_path / "policy.toml").write_text('default = "allow"')
    (tokens := tmp_path / "tokens.json").write_text(json.dumps({ANN: TOKENS[ANN]}))
    options = ("--tools", "tools.py", "--policy", policy, "--tokens", tokens, "--sessions", "kept", "--no-mcp")
    with command_over_http(tmp_path, *options) as gateway:

        async def change(file, text, *, signals=False):
            file.write_text(text)
            if signals:
                gateway.send_signal(signal.SIGHUP)
            return await asyncio.to_thread(gateway.stderr.readline)

        async def pay(token):
            async with httpx2.AsyncClient(trust_env=False) as http:
                if (await http.post(gateway.url, headers={"Authorization": f"Bearer {token}"})).status_code == 401:
                    return "refused"
            async with connected(gateway.url, token=token) as client:
                return status(await script(client, "await tools.pay({})"))

        assert await pay(ANN) == "completed"
        assert await change(policy, 'default = "deny"') == f"Reloaded {policy}\n"
        assert "line 1: `default` must be" in await change(policy, 'default = "alow"')
        assert "The last good one stays" in await change(tokens, "{")
        assert (await pay(ANN), await pay(BOB)) == ("failed", "refused")
        assert "Reloaded" in await change(tokens, json.dumps({BOB: TOKENS[BOB]}))
        assert "Reloaded" in await change(policy, 'default = "allow"', signals=True)
        assert (await pay(ANN), await pay(BOB)) == ("refused", "completed")
        assert "Reloaded" in await change(tokens, "{}")
        assert await pay(BOB) == "refused"
        # With nobody to read its log, it still takes each change.
        gateway.stderr.close()
        for token in (ANN, BOB):
            tokens.write_text(json.dumps({token: TOKENS[token]}))
            async with asyncio.timeout(30):
                while await pay(token) == "refused":
                    await asyncio.sleep(0.2)
