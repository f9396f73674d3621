"""OAuth from the command line, and credentials that the host supplies."""

import json
import subprocess
import sys

import httpx2
import pytest

from servers.starting import config, over_http
from toolweave import Engine
from toolweave_mcp.config.places import credentials_folder


def log_in(file, name, *, pastes):
    command = [sys.executable, "-m", "toolweave", "mcp", "login", name, "--mcp", file, "--no-browser"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as login:
        assert login.stderr.readline() == "Sign in at:\n"
        ended_at = httpx2.get(url := login.stderr.readline().strip()).headers["location"]
        if not pastes:
            httpx2.get(ended_at)
        assert login.communicate(f"{ended_at}\n" * pastes)[0] == f"Signed in to {name}\n"
    return httpx2.URL(url).params["scope"]


@pytest.mark.slow
async def test_sign_in_refresh_step_up_and_sign_out(tmp_path):
    with over_http("oauth") as server:
        (file := tmp_path / "mcp.json").write_text(json.dumps(config(a={"url": server.url}, b={"url": server.url})))
        async with Engine(mcp=file) as engine:
            session = await engine.session(tmp_path / "s.jsonl")

            async def call(name):
                return await engine.call(f"mcp__{name}", {"size": 1}, session=session)

            assert "toolweave mcp login a" in (await call("a__big")).text
            assert log_in(file, "a", pastes=True) == "read"
            assert (await call("a__big")).ok
            assert [status.state for status in await engine.servers()] == ["connected", "needs sign-in"]

            httpx2.get(server.url.replace("/mcp", "/expire"))
            assert (await call("a__big")).ok

            refused = await call("a__echo")
            assert (refused.calls[0].status, "needs more permissions" in refused.text) == ("error", True)
            assert log_in(file, "a", pastes=False) == "read write"
            assert (await call("a__echo")).ok

            subprocess.run([sys.executable, "-m", "toolweave", "mcp", "logout", "a", "--mcp", file], check=True)
            assert "needs a sign-in" in (await call("a__big")).text
    assert {path.stat().st_mode & 0o077 for path in (credentials_folder(), *credentials_folder().iterdir())} == {0}
    assert not any("secret-" in path.read_text() for path in tmp_path.rglob("*.jsonl"))


@pytest.fixture(scope="module")
def url():
    with over_http("http") as server:
        yield server.url


async def who(engine, principal):
    result = await engine.call("mcp__s__whoami", session=await engine.session(principal=principal))
    return result.text[::-1]


async def test_each_principal_has_their_own_credentials(url):
    tokens = {"ann": "for-ann", "bo": "for-bo"}
    async with Engine(
        mcp=config(s={"url": url}), credentials=lambda asked: tokens.get(asked.principal["user"])
    ) as engine:
        said = [await who(engine, {"user": user}) for user in ("ann", "bo", "cy", "ann")]
        assert said == ["Bearer for-ann", "Bearer for-bo", "nobody", "Bearer for-ann"]
        tokens["ann"] = "renewed"
        assert await who(engine, {"user": "ann"}) == "Bearer renewed"


async def test_the_hosts_token_does_not_replace_a_helpers_header(url):
    entry = {"url": url, "headersHelper": """echo '{"Authorization": "Bearer helper"}'"""}
    async with Engine(mcp=config(s=entry), credentials=lambda asked: "host") as engine:
        assert await who(engine, {"user": "ann"}) == "Bearer helper"


async def test_a_providers_token_comes_from_the_environment(url, monkeypatch):
    monkeypatch.setenv("MY_FIRM_API_KEY", "key")
    async with Engine(mcp=config(s={"url": url, "auth": {"provider": "my-firm"}})) as engine:
        assert await who(engine, None) == "Bearer key"
