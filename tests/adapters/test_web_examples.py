"""The two web applications run in their real servers, on real databases."""

import json
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from ports import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
CLERK, MANAGER = ({"Authorization": f"Bearer {role}-token"} for role in ("clerk", "manager"))


@contextmanager
def serving(folder, *arguments):
    """Start a server, with its port as the last argument, and give a client for it."""
    port = free_port()
    with (
        (folder / "server.log").open("a") as log,
        subprocess.Popen([sys.executable, *arguments, str(port)], cwd=folder, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("/")
                    break
                time.sleep(0.1)
            assert server.poll() is None, (folder / "server.log").read_text()
            yield client
        finally:
            server.terminate()


def shop(folder):
    return serving(folder, "-m", "uvicorn", "--app-dir", EXAMPLES, "fastapi_app:app", "--port")


def lines_of(client, code, user=CLERK):
    return [json.loads(line) for line in client.post("/chats/1/runs", json={"code": code}, headers=user).iter_lines()]


def column(file, query):
    with closing(sqlite3.connect(file)) as database:
        return [value for (value,) in database.execute(query)]


def test_fastapi_streams_and_an_approval_outlasts_a_restart(tmp_path):
    code = """text("begun");
        const all = await tools.orders();
        const done = await Promise.all(all.map(({id}) => tools.refund({id, dollars: id == 3 ? 500 : 10})));
        return done.map(order => Number(order.refunded))"""
    with shop(tmp_path) as client, closing(sqlite3.connect(tmp_path / "shop.db")) as other:
        # No tool can return while this lock is held, so the first line comes before the script's end.
        other.execute("BEGIN EXCLUSIVE")
        with client.stream("POST", "/chats/1/runs", json={"code": code}, headers=CLERK) as response:
            lines = map(json.loads, response.iter_lines())
            assert next(lines)["output"]["text"] == "begun"
            other.rollback()
            assert [line["status"] for line in lines] == ["paused"]
    assert column(tmp_path / "shop.db", "SELECT refunded FROM orders") == [10, 10, 0]

    with shop(tmp_path) as client:
        [waiting] = client.get("/approvals", headers=MANAGER).json()
        assert (waiting["principal"]["role"], waiting["call"]["arguments"]) == ("clerk", {"id": 3, "dollars": 500})
        answer = {"call_id": waiting["call"]["id"], "action": "approve"}
        assert client.post("/approvals", json=answer, headers=CLERK).status_code == 403
        assert client.post("/approvals", json=answer, headers=MANAGER).json()["value"] == [10, 10, 500]
        assert client.post("/approvals", json=answer, headers=MANAGER).status_code == 404
    assert column(tmp_path / "shop.db", "SELECT refunded FROM orders") == [10, 10, 500]


def test_fastapi_keeps_sql_from_the_model_and_approvals_from_their_requester(tmp_path):
    code = """const calls = [{id: 1, dollars: 99}, {id: 9, dollars: 1}, {id: 2, dollars: 5}].map(tools.refund);
        return (await Promise.allSettled(calls)).map(one => one.reason?.message ?? one.value.id)"""
    with shop(tmp_path) as client:
        assert lines_of(client, code)[-1]["value"] == ["refund failed", "There is no order 9", 2]
        assert lines_of(client, "await tools.refund({id: 3, dollars: 101})", MANAGER)[-1]["status"] == "paused"
        [waiting] = client.get("/approvals", headers=MANAGER).json()
        answer = {"call_id": waiting["call"]["id"], "action": "approve"}
        assert client.post("/approvals", json=answer, headers=MANAGER).status_code == 403
    assert "CHECK constraint failed" in (tmp_path / "server.log").read_text()
    assert column(tmp_path / "shop.db", "SELECT refunded FROM orders") == [0, 5, 0]


PAY = "await tools.transfer({source: 1, target: 2, cents: 100});"
OVERDRAW = "await tools.transfer({source: 1, target: 2, cents: 5000})"


@pytest.fixture
def bank(tmp_path):
    with serving(tmp_path, EXAMPLES / "django_app.py", "runserver", "--noreload") as client:
        yield lambda code: client.post("/runs", data={"code": code})


def balances(folder):
    return column(folder / "bank.db", "SELECT cents FROM bank_account")


def test_django_rolls_a_scripts_writes_back_with_the_view(bank, tmp_path):
    seen = bank(PAY + "throw new Error(JSON.stringify(await tools.accounts()))")
    assert seen.status_code == 422 and '{"id":2,"cents":100}' in seen.json()["text"]
    assert balances(tmp_path) == [1000, 0]

    failed = bank(PAY + OVERDRAW).json()["text"]
    assert "transfer failed" in failed and "CHECK" not in failed
    assert balances(tmp_path) == [1000, 0]

    assert bank(f"{PAY} try {{ {OVERDRAW} }} catch {{}} {PAY}").status_code == 200
    assert balances(tmp_path) == [800, 200]


def test_django_requests_at_once_each_keep_to_their_own_transaction(bank, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(bank, [PAY, PAY + "throw 1"] * 4))
    assert [answer.status_code for answer in answers] == [200, 422] * 4
    assert balances(tmp_path) == [600, 400]
