"""`toolweave console`, `audit`, `session pending` and `session verify`, over a whole location."""

import csv
import io
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from cli.conftest import cli as cli
from console.desk import BOB, FAY, GUS, REVIEWERS, everywhere, signed_in
from gateway.serving import command_over_http
from ports import wait_until
from toolweave import Decision


@contextmanager
def console(folder, *options):
    command = [sys.executable, "-m", "toolweave", "console", "--no-mcp", "--port", "0", *options]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("The console is at "), line + process.stderr.read()
            yield line.split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0


def status_for(url, token):
    return httpx.get(url, headers={"authorization": f"Bearer {token}"}, trust_env=False).status_code


@everywhere
async def test_audit_says_who_approved_in_each_form(shop, location, cli):
    run = await shop.run(
        "await tools.pay({amount: 150, note: 'ORD-7 \\u001b[2J'}); await tools.log_in({password: 'zebra'})"
    )
    decision = Decision("approve", by="fay", reason="=HYPERLINK(1)", reviewer={"user": "fay"})
    await shop.engine.resume(run.run_id, session=await shop.session(), decisions={run.pending[0].id: decision})
    await shop.run("return 1", BOB)
    table = cli("audit", location).stdout
    assert len(table.splitlines()) == 4 and "approved by fay: =HYPERLINK(1)" in table
    assert "\x1b" not in table and "zebra" not in table
    [row] = csv.DictReader(io.StringIO(cli("audit", location, "--format", "csv", "--text", "ord-7").stdout))
    assert (row["decided_by"], row["reason"], row["tool"]) == ("fay", "'=HYPERLINK(1)", "pay")
    whole = cli("audit", location, "--format", "jsonl", "--principal", "ann", "--reindex").stdout
    assert whole == cli("audit", f"{location}#ann", "--format", "jsonl").stdout
    paid, logged_in = map(json.loads, whole.splitlines())
    assert (paid["arguments"]["note"], paid["cost"]) == ("ORD-7 \x1b[2J", 0.25)
    assert (paid["decisions"][0]["reason"], logged_in["arguments"]) == ("=HYPERLINK(1)", {"password": "[secret]"})
    assert cli("audit", location, "--text", "zebra").stderr == "No call matches.\n"


@everywhere
async def test_pending_prints_a_line_for_each_call(shop, location, cli):
    for amount in range(101, 104):
        await shop.ask(1, amount, amount + 100)
    await shop.run("await Promise.all([tools.mail({to: 'a\\nb'}), tools.pay({amount: 999})])", BOB)
    for options, count in (((), 8), (("--tool", "pay"), 7), (("--principal", "ann"), 6), (("--older-than", "1h"), 0)):
        assert len(cli("session", "pending", location, *options).stdout.splitlines()) == count
    [listed] = json.loads(cli("session", "pending", location, "--tool", "mail", "--json").stdout)
    assert [call["tool"] for call in listed["pending"]] == ["mail"]
    assert cli("session", "pending", location, "--commands").stdout.count("toolweave resume") == 4
    # The command for one run approves only what was listed.
    assert cli("session", "pending", location, "--text", "999").stdout.count("--approve") == 1


@everywhere
async def test_verify_takes_a_whole_location(shop, location, cli):
    await shop.ask(1)
    await shop.ask(2, principal=BOB)
    done = cli("session", "verify", location)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Sessions: 2. Runs: 2. Faults: 0.")
    assert len({found["session"] for found in json.loads(cli("session", "verify", location, "--json").stdout)}) == 2


async def test_verify_reports_each_damaged_session_and_goes_on(shop, folder, cli):
    for name in ("ann", "bob", "cy", "di"):
        await shop.ask(1, principal={"user": name}, run_id="r")
    journal, header = Path(folder, "ann.jsonl.runs/r.jsonl"), Path(folder, "bob.jsonl")
    journal.write_text(journal.read_text().replace("paid", "lost"))
    header.write_text("x" + header.read_text())
    Path(folder, "cy.jsonl").write_text("")
    Path(folder, "notes.jsonl").write_text("not a session\n")
    done = cli("session", "verify", folder)
    faults = [line.split(":")[0] for line in done.stdout.splitlines() if line.startswith("FAULT")]
    assert (done.returncode, faults, "ok    di r" in done.stdout) == (1, ["FAULT ann r", "FAULT bob", "FAULT cy"], True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("console --host 0.0.0.0", "needs reviewers"),
        ("console --reviewers requesters.json", "not a reviewer's"),
        ("console --sessions requesters.json", "Give the folder"),
        ("console --task-queue q", "need --temporal"),
        ("serve --console", "need --http"),
        ("serve --http --notify http://127.0.0.1:9", "need --console"),
        ("serve --http --console --host 0.0.0.0 --tokens requesters.json", "needs reviewers"),
        ("audit nowhere", "There is no session"),
        ("audit . --since monday", "`since` takes a day"),
    ],
)
def test_a_wrong_command_names_the_cause(cli, tmp_path, arguments, message):
    (tmp_path / "requesters.json").write_text(json.dumps({FAY: {"user": "fay"}}))
    done = cli(*arguments.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


async def test_a_reviewer_who_is_taken_off_the_list_is_out_at_once(tmp_path):
    (file := tmp_path / "reviewers.json").write_text(json.dumps(REVIEWERS))
    with console(tmp_path, "--sessions", "sessions", "--reviewers", file) as url:
        async with signed_in(url, GUS) as gus:
            file.write_text(json.dumps({FAY: REVIEWERS[FAY]}))
            await gus.until("Sign in")
        assert status_for(url, FAY) == 200


def test_a_token_that_a_requester_has_too_never_gets_in(tmp_path):
    (tmp_path / "reviewers.json").write_text(json.dumps(REVIEWERS))
    (tokens := tmp_path / "tokens.json").write_text(json.dumps({GUS: {"user": "gus"}}))
    options = "--no-mcp", "--tokens", tokens, "--console", "--reviewers", "reviewers.json"
    with command_over_http(tmp_path, *options) as process:
        url = process.stderr.readline().split()[-1]
        assert (status_for(url, GUS), status_for(url, FAY)) == (401, 200)
        tokens.write_text(json.dumps({FAY: {"user": "fay"}}))
        wait_until(lambda: status_for(url, FAY) == 401)
