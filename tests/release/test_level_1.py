"""Runs that 0de46b7 paused still see what they saw then: its dates, its store's limits, and what it lacked.

Each script looks, pauses, and looks again. `python -m release.test_level_1`, under that commit, recorded them.
"""

import asyncio
import os
import shutil
from pathlib import Path

import pytest

from toolweave import Decision, Engine, Policy, tool

FOLDER = Path(__file__).with_name("level_1")
LOOKS = {
    "dates": """
        ["2026-03-01 10:00:00-05:00", "2026-03-01 10:00:00 +0530", "2026-03-01 10:00:00,123", "2026-03-01t10:00:00z",
         "Sun Mar 1 10:00:00 2026 -0500", "foo 1", "2026-02-30"].map(text => [new Date(text), Date.parse(text)])""",
    "store": """[
        attempt(() => store("one", "é".repeat(300000))), attempt(() => store("one", "x".repeat(1e6))),
        ...[..."abcde"].map(key => attempt(() => store(key, "x".repeat(250000))))]""",
    "globals": """[
        Reflect.ownKeys(globalThis).map(String), Object.keys(crypto), typeof crypto.subtle,
        attempt(() => CSV), attempt(() => Intl), attempt(() => file("a", "b")), attempt(() => require("a")),
        await import("a").catch(String)]""",
    "locales": """[
        attempt(() => new Date(0).toLocaleString("en-GB")), attempt(() => (1234.5).toLocaleString("sv-SE")),
        attempt(() => new Date(0).toLocaleTimeString("en-US", {timeZone: "Asia/Tokyo"})),
        attempt(() => new Date(0).toLocaleString("en-US")), attempt(() => "ß".localeCompare("я", "en-US"))]""",
    "builtins": """[
        attempt(() => new URL("http://look\\u034fout.net").host), attempt(() => typeof new JSON.parse("1")),
        [JSON.parse, JSON.stringify, structuredClone, URL, "".localeCompare, (1).toLocaleString].map(f => f.length)]""",
}
SCRIPT = """
const attempt = f => { try { return f() ?? "no error" } catch (error) { return `${error}` } };
const look = async () => JSON.stringify(%s);
await tools.show({seen: await look()});
return look();
"""


@tool
def show(seen: str) -> None:
    """Wait for approval."""


def new_engine():
    return Engine(tools=[show], policy=Policy(rules=[{"tools": "show", "action": "ask"}]))


@pytest.fixture(scope="module")
async def engine():
    async with new_engine() as opened:
        yield opened


@pytest.mark.parametrize("name", LOOKS)
async def test_a_paused_run_resumes_and_sees_the_same_again(engine, tmp_path, name):
    session = await engine.session(shutil.copytree(FOLDER, tmp_path / "sessions"), id="paused")
    # It goes on only if the script makes the recorded call again, with all that it saw.
    result = await engine.resume(name, session=session, decisions={f"{name}/1": Decision("approve")})
    assert result.ok, result.text
    assert result.value == result.calls[0].arguments["seen"]
    assert (await engine.replay(name, session=session)).value == result.value
    new = await engine.run(SCRIPT.replace("await tools.show", "void ") % LOOKS[name])
    assert new.ok
    assert new.value != result.value


async def record():
    async with new_engine() as engine:
        session = await engine.session(FOLDER, id="paused")
        for name, look in LOOKS.items():
            assert (await engine.run(SCRIPT % look, session=session, run_id=name)).status == "paused"


if __name__ == "__main__":
    # A session's header has the working folder.
    os.chdir("/")
    asyncio.run(record())
