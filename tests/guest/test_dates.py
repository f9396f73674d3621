"""`Date` reads text as Node does or not at all."""

import email.utils
import logging
import random
import re
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

import pytest

from guest.test_against_node import differences
from toolweave._core.spec import RunSpec
from toolweave._journal import lines

PARSE = "text => Date.parse(text)"
YEAR_0 = -62_167_219_200_000
FORMS = [
    *("%Y-%m-%d %H:%M:%S.%f%z", "%Y-%m-%d %H:%M:%S %z", "%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%SZ"),
    # PostgreSQL
    *("%Y-%m-%d %H:%M:%S.%f-08", "%Y-%m-%d %H:%M:%S+05:30", "%m/%d/%Y %H:%M:%S.25 PST", "%a %b %d %H:%M:%S.%f %Y EDT"),
    *("%m-%d-%Y", "%a %d %b %H:%M:%S %Y PST"),
    # Mail and HTTP
    *("%a, %-d %b %Y %H:%M:%S %z (CET)", "%-d %b %y %H:%M EST", "%a,\r\n %d %b %Y %H:%M:%S (a (b) 1) UT"),
    *("%A, %d-%b-%y %H:%M:%S GMT", "%a, %d-%b-%Y %H:%M:%S GMT"),
    # Logs, and the command `date`
    *("%Y/%m/%d %H:%M:%S", "%d/%b/%Y %H:%M:%S", "%d-%b-%Y %H:%M:%S.%f", "%Y-%m-%d %H:%M:%S.%f +0000 UTC"),
    *("%Y-%m-%d %H:%M:%S -0500 EST", "%Y-%m-%d %H:%M:%S UTC", "%Y.%m.%d %H:%M:%S", "%b %-d, %Y %-I:%M:%S %p"),
    *("%a %b %e %H:%M:%S UTC %Y", "%a %b %e %I:%M:%S %p PDT %Y", "%a %b %d %H:%M:%S %z %Y", "%Y-%b-%d %H:%M:%S"),
    # JavaScript, and people
    *("%a %b %d %Y %H:%M:%S GMT%z (Some Time)", "%-m/%-d/%Y, %-I:%M:%S\u202f%p", "%-m/%-d/%y", "%Y-%-m-%-d"),
    *("%B %-d, %Y", "%-d %B %Y", "%B %Y", "%b. %-d, %Y", "%Y-%m", "%Y", " %Y-%m-%d\n", "%-I:%M %p %B %-d, %Y"),
]
PIECES = [
    *"0011223456789--//::..,,  ++TZz()\0\u2212é",
    "00",
    "24",
    "60",
    "0000",
    "1234567",
    " PM",
    " GMT",
    " EST",
    "May",
]


def some_moment(rng):
    zone = timezone(timedelta(minutes=15 * rng.randint(-48, 56)))
    return datetime.fromtimestamp(rng.uniform(-2e9, 4e9), zone)


def written_by_programs(rng, count):
    with closing(sqlite3.connect(":memory:")) as database:
        for moment in (some_moment(rng) for _ in range(count)):
            plain, utc = moment.replace(tzinfo=None), moment.astimezone(UTC)
            yield from (
                str(moment),
                str(plain),
                str(moment.date()),
                moment.ctime(),
                email.utils.format_datetime(moment),
            )
            yield from (moment.isoformat(), plain.isoformat(timespec="minutes"), moment.isoformat(" ", "seconds"))
            yield email.utils.format_datetime(utc, usegmt=True)
            yield from database.execute("SELECT datetime(?1), strftime('%Y-%m-%d %H:%M:%f', ?1)", [str(utc)]).fetchone()
            yield from (moment.strftime(form) for form in FORMS)


def mutated(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", rng.choice(PIECES)]) + text[at + rng.choice([0, 0, 1, 1, 2, 5]) :]
    return text


async def unread(engine, texts):
    result = await engine.run("inputs.texts.filter(text => isNaN(new Date(text)))", inputs={"texts": texts})
    return result.value


@pytest.mark.slow
async def test_what_programs_write_is_read_as_node_reads_it(engine):
    texts = list(written_by_programs(random.Random(1), 200))
    assert await differences(engine, PARSE, [[text] for text in texts]) == []
    assert await unread(engine, texts) == []


@pytest.mark.slow
async def test_the_dates_of_git(engine, tmp_path):
    git = partial(subprocess.check_output, cwd=tmp_path, text=True)
    git(["git", "init", "--quiet"])
    rng = random.Random(2)
    moments = [moment.replace(microsecond=0) for _ in range(30) if (moment := some_moment(rng)).year > 1974]
    for moment in moments:
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
        git(["git", *identity, "commit", "--quiet", "--allow-empty", "-m", "a", f"--date={moment}"])
    for form in ("default", "iso", "iso-strict", "rfc"):
        texts = git(["git", "log", "--reverse", "--format=%ad", f"--date={form}"]).splitlines()
        result = await engine.run("inputs.texts.map(text => new Date(text) / 1000)", inputs={"texts": texts})
        assert result.value == [moment.timestamp() for moment in moments]
    for form in ("local", "short", "raw", "unix", "iso-local"):
        texts = git(["git", "log", "--format=%ad", f"--date={form}"]).splitlines()
        assert await differences(engine, PARSE, [[text] for text in texts]) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_damaged_text_gives_the_date_of_node_or_none(engine, seed):
    rng = random.Random(seed)
    texts = [mutated(rng, text) for text in written_by_programs(rng, 600)]
    # The two forms in which we go beyond Node have their own tests.
    texts = [text for text in texts if not re.search(r"\d\d:\d\d:\d\d,\d{3}| 00\d\d \d\d:\d\d:\d\d GMT", text)]
    different = await differences(engine, PARSE, [[text] for text in texts])
    assert [found for found in different if found[1] != "null"] == []
    assert len(texts) / 2 < len(await unread(engine, texts)) < len(texts) * 0.9


async def test_no_date_is_made_up(engine):
    texts = [
        *(
            "foo 1",
            "Item 12",
            "1",
            "1.2.3",
            "",
            "Mar  1 10:00:00",
            "Thu 10:00",
            "Marble 1 2026",
            "01-02-03",
            "3 May.-05",
        ),
        *("2026-02-30", "29 Feb 2025", "13/01/2026", "01.03.2026", "0001-01-01 00:00:00", "2026-03-01 25:00"),
        *("2026-03-01 10:00 CET", "2026-03-01 10:00 +0100 UTC", "2026-03-01 10:00:00 BC", "2026-03-01 (open"),
        "2026-03-01" + " " * 200 + "x",
    ]
    assert await unread(engine, texts) == texts


async def test_the_comma_in_the_logs_of_python(engine):
    formatter = logging.Formatter()
    formatter.converter = time.gmtime
    text = formatter.formatTime(logging.makeLogRecord({"created": 1772359200, "msecs": 45}))
    assert (await engine.run("Date.parse(inputs.text)", inputs={"text": text})).value == 1772359200045


async def test_what_a_date_writes_reads_back(engine):
    rng = random.Random(3)
    spans = [(0, 4e9), (-63e9, -58e9), (-864e10, 864e10)]
    times = [1000 * int(rng.uniform(*span)) for span in spans for _ in range(200)]
    code = """const methods = ["toString", "toUTCString", "toISOString", "toLocaleString"];
        return inputs.times.map(time => methods.map(method => Date.parse(new Date(time)[method]())))"""
    # A negative year after a slash has never read back.
    expected = [[at, at, at, at if at >= YEAR_0 else None] for at in times]
    assert (await engine.run(code, inputs={"times": times})).value == expected


async def test_a_run_of_an_earlier_release_keeps_its_dates_and_locales(engine, monkeypatch):
    code = """const attempt = (work) => { try { return work() } catch (error) { return error.name } };
        return [
            new Date("2026-02-30").toJSON(),
            new Date("2026-03-01 10:00:00-05:00").toJSON(),
            typeof Intl,
            attempt(() => new Date(0).toLocaleDateString("en-GB")),
            attempt(() => (1).toLocaleString("en", {style: "currency", currency: "JPY"})),
            attempt(() => "ø".localeCompare("p", "en")),
            (1234.5).toLocaleString("en-US"),
        ]"""
    session = await engine.session()
    with monkeypatch.context() as earlier:
        earlier.setattr(lines, "LEVEL", 1)
        earlier.setattr("toolweave._core.manager.RunSpec", partial(RunSpec, older_level=1))
        ran = await engine.run(code, session=session)
    assert ran.value == [
        "2026-03-02T00:00:00.000Z",
        "2026-03-01T05:00:00.000Z",
        "undefined",
        *["RangeError"] * 3,
        "1,234.5",
    ]
    assert (await engine.replay(ran.run_id, session=session)).value == ran.value
    now = await engine.run(code)
    assert now.value == [None, "2026-03-01T15:00:00.000Z", "object", "01/01/1970", "¥1", -1, "1,234.5"]
