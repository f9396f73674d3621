import asyncio
import hashlib
import json
import subprocess

import httpx2
import pytest
from mcp.server.auth.provider import AccessToken

from gateway.serving import ANN, BOB, SERVE, TOKENS, command_over_http, connected, script, status, text, until
from toolweave import Context, Engine, UsageError, tool

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


async def post(url, token=None, method="initialize", params=HELLO, **headers):
    headers |= {"accept": "application/json, text/event-stream"} | (
        {"authorization": f"Bearer {token}"} if token else {}
    )
    async with httpx2.AsyncClient(trust_env=False) as http:
        return await http.post(
            url, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, headers=headers
        )


async def health(url):
    async with httpx2.AsyncClient(trust_env=False) as http:
        return (await http.get(url.replace("/mcp", "/health"))).status_code


async def test_it_stays_on_loopback_without_authentication(shop):
    with pytest.raises(UsageError, match="needs tokens or a verifier"):
        async with shop.serving(http={"host": "0.0.0.0"}):
            pass


async def test_a_request_needs_a_listed_token(shop):
    hashed = {f"sha256:{hashlib.sha256(ANN.encode()).hexdigest()}": {"user": "ann"}}
    async with shop.serving(http={"tokens": hashed}) as url:
        assert [(await post(url, token)).status_code for token in (None, BOB, *hashed, ANN)] == [401, 401, 401, 200]
        assert await health(url) == 200


async def test_a_connection_cannot_be_taken_over(shop):
    async with shop.serving(http={"tokens": TOKENS}) as url:
        connection = {"mcp-session-id": (await post(url, ANN)).headers["mcp-session-id"]}
        assert [(await post(url, who, "ping", {}, **connection)).status_code for who in (BOB, ANN)] == [404, 200]


async def test_a_verifier_gives_the_principal(shop):
    class Verifier:
        async def verify_token(self, token):
            return AccessToken(token=token, client_id="app", subject="ann", scopes=[]) if token == ANN else None

    @tool
    def whoami(ctx: Context) -> str:
        return f"I am {ctx.principal['subject']}"

    async with shop.serving(Engine(tools=[whoami]), http={"verifier": Verifier()}) as url:
        assert (await post(url, BOB)).status_code == 401
        async with connected(url, token=ANN) as client:
            assert "I am ann" in text(await script(client, "tools.whoami()"))


async def test_origins_hosts_and_bodies_are_checked(shop):
    async with shop.serving(http={"origins": ["https://app.example"]}) as url:
        assert (await post(url, origin="https://app.example")).status_code == 200
        assert (await post(url, origin="https://other.example")).status_code == 403
        assert (await post(url, host="other.example")).status_code == 421
        assert (await post(url, params={"padding": "x" * (5 << 20)})).status_code == 413


async def test_one_principal_cannot_use_up_the_rate_of_another(shop):
    async with shop.serving(http={"tokens": TOKENS, "rate": 0.01}) as url:
        assert [(await post(url, who)).status_code for who in (ANN, ANN, BOB)] == [200, 429, 200]


async def test_a_full_queue_refuses_only_its_owner(shop):
    async with (
        shop.serving(http={"tokens": TOKENS}, max_runs=4) as url,
        connected(url, token=ANN) as ann,
        connected(url, token=BOB) as bob,
    ):
        calls = [asyncio.create_task(script(ann, "tools.hold()")) for _ in range(10)]
        assert "Too many runs are waiting" in text(await next(asyncio.as_completed(calls)))
        await until(lambda: shop.held)
        assert status(await script(bob, "1")) == "completed"
        assert len(shop.held) == 1
        shop.gate.set()
        assert sum("released" in text(answer) for answer in await asyncio.gather(*calls)) == 9


async def test_a_drain_finishes_runs_and_starts_none(tmp_path):
    (tmp_path / "tools.py").write_text(
        "import pathlib, time, toolweave\n@toolweave.tool\ndef slow():\n    pathlib.Path('began').touch()\n"
        "    while not pathlib.Path('go').exists(): time.sleep(0.01)\n    return 'finished'"
    )
    with command_over_http(tmp_path, "--tools", "tools.py", "--sessions", "s") as process:
        async with connected(process.url) as client:
            await client.list_tools()
            call = asyncio.create_task(script(client, "tools.slow()"))
            await until((tmp_path / "began").exists)
            process.terminate()
            while await health(process.url) != 503:
                await asyncio.sleep(0.01)
            assert "shutting down" in text(await script(client, "1"))
            (tmp_path / "go").touch()
            assert "finished" in text(await call)
        assert (process.wait(), process.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("{}", "must map each token"),
        ("[1]", "must map each token"),
        ('{"short": {}}', "16 or more"),
        (json.dumps({ANN: "ann"}), "principal of token 1"),
        (f'{{"{ANN}": {{}}, "{ANN}": {{}}}}', "same key twice"),
        ("{", "as JSON"),
    ],
)
@pytest.mark.slow
def test_a_bad_tokens_file_is_refused_without_showing_a_token(tokens, expected, tmp_path):
    (tmp_path / "tokens.json").write_text(tokens)
    command = [*SERVE, "--http", "--port", "0", "--tokens", "tokens.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert expected in done.stderr and ANN not in done.stderr
