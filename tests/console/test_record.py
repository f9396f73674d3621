"""Searching runs, adding up spending, and the index behind both."""

import asyncio
import csv
import io
import os
import random
import re
import shutil
import time
from pathlib import Path

import pytest

from console.desk import ANN, BOB, everywhere, signed_in
from toolweave import Decision, Limits, UsageError
from toolweave._audit import export, index, indexer
from toolweave._audit.filters import read_filter
from toolweave._audit.index import Index
from toolweave._audit.indexer import indexing
from toolweave._journal import writer
from toolweave._storage import survey


async def record(location, *, anew=False, **typed):
    async with indexing(location, anew=anew) as opened:
        await opened.sweep()
        pages = export.pages_of(opened.index, "record", read_filter(typed))
        return [export.as_row(item) async for page in pages for item in page]


def runs_on(page):
    return [found[1] for link in page.links if (found := re.search(r"^\./run\?.*&run=(.*)", link))]


async def test_an_empty_console_says_how_to_get_a_first_run(shop, folder):
    async with shop.console(reviewers=None) as link, signed_in(*link.split("?token=")) as operator:
        for path in ("", "runs", "spending"):
            assert f"toolweave run --session '{folder}#first'" in (await operator.get(path)).text
        await shop.run("return 1")
        assert "No run is here" not in (await operator.until("completed", "runs")).text


@everywhere
async def test_runs_are_found_by_each_filter(shop, fay):
    await shop.run("await tools.pay({amount: 7, note: 'Café \"Zürich\" 100%'})", run_id="small")
    await shop.run("await tools.echo({value: {rows: ['東京', 'ORD-1']}}); throw 1", BOB, run_id="thrown")
    await shop.ask(150, run_id="waits")
    await fay.until("paused", "runs")
    today = time.strftime("%F", time.gmtime())
    for query, expected in (
        ({}, ["waits", "thrown", "small"]),
        ({"principal": "BOB"}, ["thrown"]),
        ({"principal": "user=ann, team=eu", "status": "completed"}, ["small"]),
        ({"principal": '{"team": "us"}'}, ["thrown"]),
        ({"principal": "team=ann"}, []),
        ({"tool": "pay"}, ["waits", "small"]),
        ({"tool": "ec*"}, ["thrown"]),
        ({"status": "pending"}, ["waits"]),
        ({"text": 'cafe\u0301 "zÜr'}, ["small"]),
        ({"text": "東京"}, ["thrown"]),
        ({"text": " ord-1 ", "tool": "echo"}, ["thrown"]),
        ({"text": "ord-1", "tool": "pay"}, []),
        ({"text": "amount: 150"}, ["waits"]),
        ({"text": '"amount":150'}, ["waits"]),
        ({"text": "京"}, ["thrown"]),
        ({"text": "qq"}, []),
        ({"tool": "nothing*"}, []),
        ({"text": "0%"}, ["small"]),
        ({"text": "a OR b*"}, []),
        ({"text": "thrown"}, ["thrown"]),
        ({"since": today, "until": today, "status": "failed"}, ["thrown"]),
        ({"until": "1h"}, []),
        ({"since": "9999-01-01"}, []),
    ):
        assert runs_on(await fay.get("runs", **query)) == expected, query
    for query in ({"since": "01/02/2027"}, {"status": "fine"}, {"principal": "{"}, {"text": "x" * 2000}):
        assert ((page := await fay.get("runs", **query)).status, runs_on(page)) == (400, [])


async def test_pages_of_runs_miss_and_repeat_none(shop, fay):
    for number in range(60):
        await shop.run("for (const value of 'abcde') await tools.echo({value: 'text' + value})", run_id=f"r{number}")
    await fay.until("echo", "runs", text="r59")
    for query in ({}, {"text": "text"}):
        first = await fay.get("runs", **query)
        second = await fay.get(next(link for link in first.links if "before=" in link))
        assert runs_on(first) + runs_on(second) == [f"r{number}" for number in range(59, -1, -1)]


async def test_a_call_is_found_by_its_own_time_however_long_its_run_had_paused(shop, location, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(writer.time, "time_ns", lambda real=time.time_ns: real() - 3 * 86400 * 10**9)
        run = await shop.ask(7, 150)
    await shop.engine.resume(
        run.run_id, session=await shop.session(), decisions={run.pending[0].id: Decision("approve")}
    )
    for typed, amount in (({"since": "1h"}, 150), ({"until": "2d"}, 7)):
        assert [row["arguments"] for row in await record(location, **typed)] == [{"amount": amount}]


@everywhere
async def test_spending_adds_up_by_principal_tool_and_day(shop, fay, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(writer.time, "time_ns", lambda real=time.time_ns: real() - 2 * 86400 * 10**9)
        await shop.ask(100, principal=BOB)
    await shop.ask(10, 20, 150)
    await shop.ask(30, dry_run=True)
    await shop.run("await tools.log_in({password: 'abc'}); await tools.pay({amount: 40})", ANN | {"team": "us"})
    page = await fay.until("Cost $1.00 Calls 5 daily: args.amount 170 logins: calls 1", "spending")
    days = [time.strftime("%F", time.gmtime(time.time() - ago * 86400)) for ago in (0, 2)]
    for row in (
        "user=ann $0.75 4 70 1 user=bob $0.25 1 100 0",
        "pay $1.00 4 170 0 log_in $0.00 1 0 1",
        f"{days[0]} $0.75 4 70 1 {days[1]} $0.25 1 100 0",
        "user=ann 70 of 500 used now",
        "user=ann 1 of 9 in the fullest",
    ):
        assert row in page.text
    assert "Cost $0.25 Calls 1" in (await fay.get("spending", until=days[1], tool="pay")).text
    for query in ({"until": "0001-01-05"}, {"until": "999999w"}, {"since": "0001-01-01"}, {"since": "9999-01-01"}):
        assert (await fay.get("spending", **query)).status == 200
    assert "0 of 9" in (await fay.get("spending", tool="pay")).text
    # A principal's totals outlast its sessions, and so does what the page says of them.
    await (await shop.session()).delete()
    await shop.engine.run("await tools.pay({amount: 1})", session=await shop.session())
    await fay.until("user=ann 71 of 500 used now", "spending")


@everywhere
async def test_an_index_that_was_kept_current_equals_one_that_is_built_anew(shop, location, monkeypatch, tmp_path):
    # Otherwise every session counts as just changed, and its stamp is never relied on.
    monkeypatch.setattr(survey, "_RECENT_NANOSECONDS", 20_000_000)
    chooser, runs, seen = random.Random(21), [], set()
    principals = [{"user": f"user{number}"} for number in range(4)]
    for _ in range(60):
        principal, step = chooser.choice(principals), chooser.randrange(7)
        session = await shop.session(principal)
        if step == 0:
            await session.delete()
            runs = [run for run in runs if run[0] != principal]
        elif step < 4 or not runs:
            limits = Limits(calls=chooser.choice([1, 9]))
            runs.append((principal, await shop.ask(1, chooser.choice([2, 150]), principal=principal, limits=limits)))
        else:
            principal, run = runs.pop(chooser.randrange(len(runs)))
            session, decisions = await shop.session(principal), {call.id: Decision("deny") for call in run.pending}
            if step == 4:
                await shop.engine.cancel(run.run_id, session=session)
            else:
                await shop.engine.resume(run.run_id, session=session, decisions=decisions, limits=Limits(calls=9))
        await asyncio.sleep(0.03)
        kept = await record(location)
        seen |= {row["run_status"] for row in kept}
        with monkeypatch.context() as patch:
            patch.setattr(indexer, "user_cache", lambda: tmp_path / "other")
            assert kept == await record(location, anew=True)
    assert seen == {"completed", "failed", "paused", "cancelled"}


async def test_a_run_whose_host_dies_is_noticed_though_its_journal_stays_the_same(shop, location, monkeypatch):
    monkeypatch.setattr(survey, "_RECENT_NANOSECONDS", 0)
    running = asyncio.create_task(shop.run("await tools.pay({amount: 5, note: 'slow'})"))
    await shop.is_paying.wait()
    journal = next(Path(location).glob("*.runs/*.jsonl"))
    written = journal.read_bytes()
    for _ in range(2):
        assert [(row["run_status"], row["status"]) for row in await record(location)] == [("running", "pending")]
    running.cancel()
    await asyncio.wait([running])
    journal.write_bytes(written)
    assert [(row["run_status"], row["status"]) for row in await record(location)] == [("interrupted", "uncertain")]


async def test_damage_hides_no_other_run(shop, location, fay, tmp_path):
    await shop.ask(150, run_id="bad")
    await shop.ask(151, run_id="good")
    await fay.until("2 calls wait")
    journal = Path(location, "ann.jsonl.runs/bad.jsonl")
    journal.write_bytes(journal.read_bytes().replace(b'{"amount":150}', b'{"amount":999}'))
    Path(location, "notes.jsonl").write_text("not a session")
    assert "999" not in (await fay.until("1 call waits")).text
    assert runs_on(await fay.get("runs", status="damaged")) == ["bad"]
    assert (await fay.get("run", session="ann", run="bad")).status == 503


async def test_an_index_that_is_damaged_or_cannot_be_kept_is_built_again(shop, location, tmp_path):
    await shop.ask(1)
    rows = await record(location)
    [file] = (tmp_path / "cache").rglob("*.sqlite")
    assert file.stat().st_mode & 0o777 == 0o600
    file.write_bytes(b"x" * 9000)
    assert await record(location) == rows
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(UserWarning, match="built anew at each start"):
        assert await record(location) == rows


@pytest.mark.slow
async def test_a_database_is_only_read(shop, postgres):
    shop.location = postgres.new_database()
    await shop.ask(1, 150)
    assert len(await record(f"{shop.location}?default_transaction_read_only=on")) == 2


async def test_cells_stay_text_in_a_spreadsheet(shop, fay):
    reasons = [
        "=1+1",
        " @SUM(A1)",
        "+1",
        "-2+3",
        "\uff1d1",
        "0012",
        "1/2",
        "12e3",
        "TRUE",
        "Mar 1",
        "'quoted",
        'a;"=1',
        "a\n=1",
        "fine",
    ]
    await shop.ask(*range(101, 101 + len(reasons)), run_id="1234567890123456")
    for reason in reasons:
        page = await fay.until("wait")
        while not page.calls:
            page = await fay.get()
        await fay.send(page, "deny", call=page.calls[0], reason=reason)
    await fay.until("completed", "runs")
    rows = list(csv.DictReader(io.StringIO((await fay.client.get("record.csv")).content.decode("utf-8-sig"))))
    assert [row["reason"] for row in rows] == [
        *(f"'{reason.strip()}" for reason in reasons[:11]),
        "a;'\"=1",
        "a\\u000a=1",
        "fine",
    ]
    assert {(row["run"], row["decided_by"], row["cost"]) for row in rows} == {("'1234567890123456", "fay", "0.0")}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("2027-01-31", 86400),
        ("2027-01-31 14:00", 50400),
        ("2027-01-31t14:00z", 50400),
        ("2027-01-31 14:00 UTC", 50400),
        ("2027-01-31T14:00+01:00", 46800),
    ],
)
def test_a_time_is_in_utc_and_a_day_is_taken_whole(typed, expected):
    assert read_filter({"until": typed}).until - read_filter({"since": "2027-01-31"}).since == 1000 * expected


@pytest.mark.parametrize("typed", ["yesterday", "1/2/27", "7", "-1d", "2027-02-30"])
def test_a_time_that_leaves_doubt_is_refused(typed):
    with pytest.raises(UsageError, match="`since` takes a day"):
        read_filter({"since": typed})


async def test_the_record_follows_a_run_that_is_running(shop, fay):
    running = asyncio.create_task(shop.run("for (const amount of [5, 6]) await tools.pay({amount, note: 'slow'})"))
    await shop.is_paying.wait()
    await fay.until("running", "runs", status="running")
    opened, shop.gate = shop.gate, asyncio.Event()
    opened.set()
    await fay.until('"amount":6', "runs", status="pending")
    shop.gate.set()
    await running


async def test_a_journal_that_cannot_be_summarised_stops_no_other(shop, location, monkeypatch):
    async def summarise(key, history, real=indexer.summarise, **options):
        return {"good": await real(key, history, **options)}[key.run]

    monkeypatch.setattr(indexer, "summarise", summarise)
    for run_id in ("bad", "good"):
        await shop.ask(1, run_id=run_id)
    assert {row["run"]: row["run_status"] for row in await record(location)} == {"bad": "damaged", "good": "completed"}


async def test_an_index_that_nobody_has_used_for_a_month_is_removed(shop, location, tmp_path):
    await record(tmp_path / "gone")
    [old] = (tmp_path / "cache").rglob("*.sqlite")
    await record(location)
    assert old.exists()
    os.utime(old, (0, 0))
    await record(location)
    assert not old.exists()


async def test_several_readers_may_make_one_index_at_once(tmp_path):
    for number in range(40):
        indexes = [Index(tmp_path / f"{number}.sqlite") for _ in range(4)]
        await asyncio.gather(*(one.open() for one in indexes))
        assert await asyncio.gather(*(one.run(index.stamps) for one in indexes)) == [{}] * 4
        for one in indexes:
            one.close()
