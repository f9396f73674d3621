"""A gateway whose engine has an `identity`. Two tokens stand for one user before and after a change of role."""

import httpx2
import pytest
from mcp import types
from mcp.server.auth.provider import AccessToken

from gateway.serving import User, collect, connected, run_id, script, status, text, until
from toolweave import Context, Engine, Policy, UsageError, tool
from toolweave.gateway import Gateway

ADMIN, VIEWER, BOB = "a" * 20, "v" * 20, "b" * 20
TOKENS = {
    ADMIN: {"user": "ann", "role": "admin"},
    VIEWER: {"user": "ann", "role": "viewer"},
    BOB: {"user": "bob", "role": "admin"},
}
ROLE = "return tools.role({})"


@tool(read_only=True)
async def role(ctx: Context) -> str:
    return ctx.principal["role"]


@tool
async def confirm() -> None: ...


def serving(shop, identity=("user",), http=None, **options):
    policy = Policy(rules=[{"tools": "confirm", "action": "ask"}])
    engine = Engine(tools=[role, confirm], policy=policy, identity=identity)
    return shop.serving(engine, http=http or {"tokens": TOKENS}, **options)


async def as_user(url, token, code, era="2026-07-28"):
    async with connected(url, era, token) as client:
        return await script(client, code, session="chat")


async def test_a_conversation_goes_on_with_the_role_of_each_request(shop, era):
    code = 'store("roles", [...load("roles") ?? [], await tools.role({})]); return load("roles").join()'
    async with serving(shop, identity=None) as url:
        await as_user(url, ADMIN, code, era)
    async with serving(shop) as url:
        await as_user(url, ADMIN, code, era)
        assert "admin,admin,viewer" in text(await as_user(url, VIEWER, code, era))
        assert "," not in text(await as_user(url, BOB, code, era))


async def test_a_paused_run_and_a_file_are_the_users_in_any_role(shop):
    async with serving(shop) as url:
        paused = await as_user(url, ADMIN, f'file("a.txt", "text"); await tools.confirm({{}}); {ROLE}')
        async with connected(url, token=BOB) as bob:
            assert "There is no run" in text(await collect(bob, paused))
        async with connected(url, token=VIEWER, elicitation_callback=User()) as ann:
            result = await collect(ann, paused)
            assert (status(paused), status(result), "viewer" in text(result)) == ("paused", "completed", True)
            [link] = [block for block in result.content if block.type == "resource_link"]
            assert (await ann.read_resource(link.uri)).contents


async def test_an_open_form_cannot_let_a_run_go_on_in_its_old_role(shop):
    shown = []

    async def never_answer(context, params):
        shown.append(params)
        await until(lambda: False)
        return types.ElicitResult(action="cancel")

    async with serving(shop, wait=1) as url:
        async with connected(url, "legacy", ADMIN, elicitation_callback=never_answer) as before:
            waiting = await script(before, f"await tools.confirm({{}}); {ROLE}")
        assert (status(waiting), len(shown)) == ("running", 1)
        async with connected(url, token=VIEWER, elicitation_callback=User()) as after:
            while status(result := await collect(after, waiting)) == "running":
                pass
    assert (run_id(result), "viewer" in text(result)) == (run_id(waiting), True)


async def test_roles_share_one_rate(shop):
    async with serving(shop, http={"tokens": TOKENS, "rate": 0.001}) as url, httpx2.AsyncClient() as http:
        answers = [await http.post(url, headers={"Authorization": f"Bearer {token}"}) for token in TOKENS]
    assert [answer.status_code == 429 for answer in answers] == [False, True, False]


async def test_a_principal_that_does_not_say_who_it_is_gets_nothing(shop, caplog):
    class Anyone:
        async def verify_token(self, token):
            return AccessToken(token=token, client_id="app", scopes=[])

    with pytest.raises(UsageError, match="no 'user'"):
        Gateway(Engine(identity=["user"]), principal={"role": "admin"})
    with pytest.raises(UsageError, match=r"token 1.*no 'user'"):
        async with serving(shop, http={"tokens": {ADMIN: {"role": "admin"}}}):
            pass
    async with serving(shop, http={"verifier": Anyone()}) as url, httpx2.AsyncClient() as http:
        assert (await http.post(url, headers={"Authorization": f"Bearer {ADMIN}"})).status_code == 403
    assert "no 'user'" in caplog.text
