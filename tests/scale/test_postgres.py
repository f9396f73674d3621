"""What only a database has: its schema, leases, outages, URLs, and moving sessions in and out."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cli.conftest import cli as cli
from gateway.serving import Shop, User, collect, connected, script, status, text, until
from ports import free_port, wait_until
from scale.fleet import POLICY, TOOLS
from toolweave import Context, Decision, Engine, Policy, StorageError, UsageError, tool
from toolweave._sessions.session import session_state

FORMATS = Path(__file__).parents[1] / "formats"
COMMAND = [sys.executable, "-m", "toolweave"]


@pytest.fixture
def url(postgres):
    return postgres.new_database(lease=2)


async def test_hosts_that_start_at_once_make_one_schema(engine, postgres, url):
    # Each URL has a pool of its own.
    await asyncio.gather(*(engine.session(f"{url}&pool_size={n}", id="s") for n in range(1, 13)))
    assert postgres.query(url, "SELECT version, (SELECT count(*) FROM toolweave.lines) FROM toolweave.version") == "1|1"
    postgres.query(url, "INSERT INTO toolweave.version VALUES (2)")
    with pytest.raises(StorageError, match=r"version 2, not 1\. Upgrade"):
        await engine.session(url, id="s")


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("postgresql://app:hunter2@127.0.0.1:{free}/db#s", "Cannot use the database postgresql://app@127.0.0.1"),
        (
            "postgres://app@127.0.0.1:{port}/postgres?password=hunter2&connect_timeout=5#s",
            "password authentication failed",
        ),
        ("postgresql://app:hunter2@127.0.0.1:{port}/postgres", "needs an id"),
        ("postgresql://app:hunter2#x@127.0.0.1:{port}/postgres", "needs an id"),
        ("postgresql://app:hunter2/x@127.0.0.1:{port}/postgres#s", "password authentication failed"),
        ("postgresql://app:x@hunter2@127.0.0.1:{port}/postgres#s", "password authentication failed"),
        ("postgresql://app:x@hunter2/x@127.0.0.1:{port}/postgres#s", "Percent-encode"),
        ("host=127.0.0.1 password=hunter2 dbname=db#s", "A database is named"),
        ("postgresql://app:hunter2/postgres#s", "bad port"),
        ("jdbc:postgresql://127.0.0.1:{port}/postgres?password=hunter2#s", "A database is named"),
        ("postgresql://app:hunter2@127.0.0.1:{port}/postgres?lease=soon#s", "`lease`"),
    ],
)
def test_an_error_names_its_cause_and_never_the_password(cli, postgres, tmp_path, location, cause):
    done = cli("run", "-e", "1", "--session", location.format(port=postgres.port, free=free_port()))
    assert (done.returncode, cause in done.stderr, "hunter2" in done.stderr) == (2, True, False), done.stderr
    assert list(tmp_path.iterdir()) == []


class Till:
    def __init__(self):
        self.paid, self.is_waiting, self.may_go = [], asyncio.Event(), asyncio.Event()

    async def pay(self, to: str) -> None:
        self.paid.append(to)

    async def wait(self) -> None:
        self.is_waiting.set()
        await self.may_go.wait()

    def engine(self):
        return Engine(tools=[tool(self.pay, cost=0.01), tool(self.wait, read_only=True)])

    async def begin(self, engine, session):
        code = 'await tools.pay({to: "ann"}); await tools.wait(); await tools.pay({to: "bo"}); store("k", 1)'
        running = asyncio.create_task(engine.run(code, session=session, run_id="r"))
        await self.is_waiting.wait()
        # The first write's result is on its way to the database.
        while b'"type":"result"' not in await session_state(session).storage.read_journal("r"):
            await asyncio.sleep(0.01)
        return running


async def test_with_the_database_gone_no_write_executes_and_the_run_resumes_when_it_is_back(postgres, url):
    async with (till := Till()).engine() as engine:
        running = await till.begin(engine, session := await engine.session(url, id="s"))
        with postgres.stopped():
            till.may_go.set()
            result = await running
            assert (result.error.kind, till.paid) == ("aborted", ["ann"])
            assert "Cannot use the database" in result.error.message and "s3cret" not in result.model_dump_json()
            with pytest.raises(StorageError):
                await engine.run('await tools.pay({to: "cy"})', session=session)
        assert [left.run_id for left in await engine.unfinished(session)] == ["r"]
        assert (await engine.resume("r", session=session)).ok
        assert (till.paid, await session.store()) == (["ann", "bo"], {"k": 1})


async def test_a_restart_within_the_lease_only_delays_a_run(postgres):
    async with (till := Till()).engine() as engine:
        running = await till.begin(engine, await engine.session(postgres.new_database(lease=60), id="s"))
        with postgres.stopped():
            till.may_go.set()
            await asyncio.sleep(0.5)
            assert till.paid == ["ann"]
        assert ((await running).ok, till.paid) == (True, ["ann", "bo"])


async def test_a_database_that_goes_silent_does_not_hang_a_run(postgres, url):
    async with (till := Till()).engine() as engine:
        running = await till.begin(engine, await engine.session(url, id="s"))
        with postgres.frozen():
            till.may_go.set()
            assert ((await asyncio.wait_for(running, 30)).error.kind, till.paid) == ("aborted", ["ann"])


def test_a_usage_error_does_not_quote_a_password(cli, url):
    assert "s3cret" not in (complaint := cli("session", "list", url, url).stderr) and "extra argument" in complaint


async def test_a_lease_lasts_as_long_as_its_run(url):
    async with (till := Till()).engine() as engine:
        running = await till.begin(engine, session := await engine.session(url, id="s"))
        await asyncio.sleep(5)
        with pytest.raises(UsageError, match="is running"):
            await engine.resume("r", session=session)
        till.may_go.set()
        assert (await running).ok


async def test_a_stale_token_records_nothing_though_the_hosts_own_clock_has_not_noticed(postgres):
    url = postgres.new_database(lease=600)
    async with (till := Till()).engine() as engine:
        running = await till.begin(engine, await engine.session(url, id="s"))
        postgres.query(url, "UPDATE toolweave.journals SET token = nextval('toolweave.tokens')")
        before = postgres.query(url, sizes := "SELECT lines, size FROM toolweave.sessions, toolweave.journals")
        till.may_go.set()
        assert "lease" in (await running).error.message
        assert (till.paid, postgres.query(url, sizes)) == (["ann"], before)


def test_a_host_that_was_frozen_past_its_lease_does_no_more(cli, url, tmp_path):
    code = 'await tools.pay({to: "ann"}); await tools.wait({ms: 3000}); await tools.pay({to: "bo"})'
    options = ["--session", f"{url}#s", "--tools", TOOLS]
    with subprocess.Popen([*COMMAND, "run", "-e", code, *options], cwd=tmp_path, stdout=subprocess.PIPE) as frozen:
        wait_until(lambda: (tmp_path / "ledger").exists() and (tmp_path / "ledger").read_text())
        frozen.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: json.loads(cli("session", "pending", url, "--json").stdout))
            [left] = json.loads(cli("session", "pending", url, "--json").stdout)
            decisions = [word for call in left["pending"] for word in ("--resolve", f"{call['id']}=1")]
            assert cli("resume", left["run_id"], *options, *decisions).returncode == 0
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert b"lease" in frozen.stdout.read()
    assert (tmp_path / "ledger").read_text().split() == ["ann", "bo"]
    assert cli("session", "verify", f"{url}#s").returncode == 0


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.jsonl")}


@pytest.mark.parametrize("sample", ["journal-1", "journal-1-policy", "pi-history"])
def test_sessions_go_to_the_database_and_back_unchanged(cli, url, tmp_path, sample):
    source = shutil.copytree(FORMATS / sample, tmp_path / "in", ignore=shutil.ignore_patterns("*.expected.jsonl"))
    (tmp_path / "out").mkdir()
    for _ in range(2):
        assert cli("session", "import", source, url).returncode == 0
    assert cli("session", "export", url, "out").returncode == 0
    assert files_in(tmp_path / "out") == files_in(source) != {}


def test_an_imported_run_goes_on_and_nothing_is_overwritten(cli, url, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    grants = ["--tools", TOOLS, "--policy", "policy.toml"]
    run = json.loads(cli("run", "-e", 'tools.pay({to: "big"})', "--session", "a.jsonl", *grants, "--json").stdout)
    cli("run", "-e", "1", "--session", f"{url}#other")
    assert "in one copy only" in cli("session", "import", "a.jsonl", f"{url}#moved").stderr
    assert "has other entries" in cli("session", "import", "a.jsonl", f"{url}#other").stderr

    advice = cli("session", "pending", url).stdout
    assert f"toolweave resume {run['run_id']} --session 'postgresql://app@" in advice and "#other" not in advice
    assert cli("resume", run["run_id"], "--session", f"{url}#moved", *grants, "--approve", "all").returncode == 0
    assert cli("session", "pending", url, "--json").stdout == "[]\n"
    assert [one["file"] for one in json.loads(cli("session", "list", url, "--json").stdout)] == ["moved", "other"]
    assert "s3cret" not in cli("session", "report", f"{url}#moved").stdout
    assert "has other entries" in cli("session", "export", f"{url}#other", "a.jsonl").stderr


async def test_any_gateway_continues_any_conversation(url, tmp_path):
    shop = Shop(tmp_path)
    async with (
        shop.serving(sessions=url, wait=0.5) as one,
        shop.serving(sessions=url) as other,
        connected(one) as first,
        connected(other) as second,
    ):
        for client in (first, second, first):
            counted = await script(client, 'store("n", (load("n") ?? 0) + 1); return load("n")', session="chat")
        assert text(counted).endswith("3")
        slow = await script(first, "return tools.hold({})")
        shop.gate.set()
        assert (status(slow), "released" in text(await collect(second, slow))) == ("running", True)

        paused = await script(second, "return tools.pay({amount: 500})")
        async with shop.engine() as operator:
            session = await operator.session(url, id=(run_id := paused.meta["toolweave/run_id"]).partition("-")[0])
            await operator.resume(run_id, session=session, decisions={f"{run_id}/1": Decision("approve")})
        assert (status(await collect(first, paused)), shop.paid) == ("completed", [500])


@pytest.mark.parametrize(
    ("user", "ending", "paid"),
    [(User(), "completed", [500, 600]), (User(tick=False), "failed", []), (User("cancel"), "paused", [])],
)
async def test_a_form_from_one_gateway_is_answered_at_another(url, tmp_path, user, ending, paid):
    shop, code = Shop(tmp_path), "await tools.pay({amount: 500}); await tools.pay({amount: 600})"
    async with (
        shop.serving(sessions=url) as one,
        shop.serving(sessions=url) as other,
        connected(one, elicitation_callback=user) as first,
        connected(other, elicitation_callback=user) as second,
    ):
        more, clients = {}, [first, second]
        while True:
            result = await clients[0].session.call_tool("codemode", {"code": code}, allow_input_required=True, **more)
            if not (questions := getattr(result, "input_requests", None)):
                break
            answers = {key: await user(None, question.params) for key, question in questions.items()}
            more, clients = {"input_responses": answers, "request_state": result.request_state}, clients[::-1]
    assert (status(result), shop.paid) == (ending, paid)


async def test_a_call_that_a_tool_makes_is_approved_in_place(url, tmp_path):
    @tool
    async def outer(ctx: Context) -> str:
        return await ctx.call("pay", {"amount": 500})

    shop = Shop(tmp_path)
    engine = Engine(
        tools=[outer, tool(lambda amount: "paid", name="pay")], policy=Policy.load(tmp_path / "policy.toml")
    )
    async with shop.serving(engine, sessions=url) as address, connected(address, elicitation_callback=User()) as client:
        assert text(await script(client, "return tools.outer()")).endswith("paid")


async def test_old_journals_are_swept_from_every_session(postgres, url, tmp_path):
    shop = Shop(tmp_path)
    async with shop.serving(shop.engine(retain=1), sessions=url) as address, connected(address) as client:
        await script(client, "return 1")
        paused = await script(client, "await tools.pay({amount: 500})")
        await until(
            lambda: postgres.query(url, "SELECT name FROM toolweave.journals") == paused.meta["toolweave/run_id"]
        )
