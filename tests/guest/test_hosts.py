"""An international name gives the host that it gives in Node, or none."""

import json
import random
import subprocess
import unicodedata

import pytest

from guest.levels import run_at_level_1
from npm.programs import node
from toolweave import Limits

HOST = "const host = name => URL.parse(`http://${name}/`)?.hostname ?? null;"
COMMON = [
    *("bücher.example", "ÉCOLE.fr", "faß.de", "STRAẞE.de", "ñandú.ar", "łódź.pl", "İstanbul.tr", "tiếngviệt.vn"),
    *("Пример.РФ", "україна.укр", "παράδειγμα.ελ", "ΟΔΟΣ.gr", "οδός.gr", "օրինակ.հայ", "მაგალითი.გე", "ምሳሌ.et"),
    *("例え.テスト", "中文\u3002中国", "ｶﾞｲﾄﾞ.jp", "\uff25x\uff0eorg", "한국.kr", "ตัวอย่าง.ไทย", "ᏣᎳᎩ.com"),
    *(
        "مثال.إختبار",
        "موقع-1.مصر",
        "موقع٣.com",
        "نامه\u200c\u0647\u0627.ir",
        "ایران۱۴.ir",
        "پاکستان.pk",
        "דוגמה.ישראל",
        "שָׁלוֹם.com",
    ),
    *("उदाहरण.भारत", "উদাহরণ.বাংলা", "உதாரணம்.இந்தியா", "ఉదాహరణ.భారత్", "ශ්\u200dරී.lk", "ഉദാഹരണം.in"),
    *("😀.ws", "i❤\ufe0f.ws", "👍🏽.to", "xn--bcher-kva.example", "XN--LS8H.la", "look\u034fout.net", "a\xadb.c"),
]


async def hosts(engine, names):
    """Give our host and Node's for each name."""
    code = f"{HOST} return JSON.stringify(JSON.parse(inputs.names).map(host))"
    result = await engine.run(code, inputs={"names": json.dumps(names)}, limits=Limits(fuel=10**12))
    assert result.ok, result.text
    program = f"{HOST} console.log(JSON.stringify(JSON.parse(fs.readFileSync(0)).map(host)))"
    theirs = subprocess.check_output([node(), "-e", program], input=json.dumps(names), text=True)
    return list(zip(names, json.loads(result.value), json.loads(theirs), strict=True))


def is_sensitive(point):
    """Tell whether a character's place in a label may matter. One that Python does not know yet may be a mark."""
    character = chr(point)
    is_plain = unicodedata.bidirectional(character) == "L" and not unicodedata.category(character).startswith("M")
    return point < 0x20000 and not is_plain


def runs_leftward(character):
    return "\u0590" <= character < "\u0900" or unicodedata.bidirectional(character) in ("R", "AL")


def wrong(found):
    return [(ascii(name), ours, theirs) for name, ours, theirs in found if ours not in (None, theirs)]


@pytest.mark.slow
async def test_common_names_work(engine):
    assert [name for name, ours, theirs in await hosts(engine, COMMON) if not ours or ours != theirs] == []


@pytest.mark.slow
@pytest.mark.parametrize("plane", [0, 1, 2, 3, 14])
async def test_no_code_point_gives_another_host(engine, plane):
    # The other planes are unassigned or private, and only the first two have marks and right-to-left letters.
    points = range(plane << 16, (plane << 16) + (0x1000 if plane == 14 else 0x10000))
    names = [f"a{chr(point)}b" for point in points]
    names += [form.format(chr(point)) for point in points if is_sensitive(point) for form in ["{}", "\u05d0{}"]]
    assert wrong(await hosts(engine, names)) == []


@pytest.mark.slow
async def test_no_sequence_gives_another_host(engine):
    rng = random.Random(1)
    code = r"""const all = Array.from({length: 0x20000}, (_, point) => String.fromCodePoint(point)).join(" ");
        return [/\p{M}/gu, /\p{CWKCF}/gu].map(kind => all.match(kind))"""
    marks, mapped = (await engine.run(code)).value
    blocks = [(0xC0, 0x250), (0x370, 0x400), (0x590, 0x900), (0x900, 0xE00), (0x1100, 0x1200), (0xAC00, 0xAC40)]
    kinds = [marks, mapped, "ab1-._ß\u200c\u200d\u094d", *([chr(n) for n in range(*block)] for block in blocks)]
    names = []
    for _ in range(60_000):
        chosen = rng.choices(kinds, k=2)
        names.append("".join(rng.choice(rng.choice(chosen)) for _ in range(rng.randint(2, 5))))
    names += [f"a{rng.choice(marks)}{rng.choice(marks)}" for _ in range(20_000)]
    names += [f"xn--{name.encode('punycode').decode()}" for name in names[:20_000]]
    names += ["xn--" + "".join(rng.choices("abkz019-", k=rng.randint(0, 8))) for _ in range(5000)]
    found = await hosts(engine, names)
    assert wrong(found) == []
    # Node takes many labels that mix directions, which the standard forbids.
    taken = [ours for name, ours, theirs in found[:60_000] if theirs and not any(map(runs_leftward, name))]
    assert sum(map(bool, taken)) > 0.9 * len(taken)


async def test_a_run_of_level_1_gets_the_hosts_that_it_got(engine):
    code = HOST + r'return ["look\u034fout.net", "xn--a.org", "Bücher.example", "0x7f.1."].map(host)'
    assert (await engine.run(code)).value == ["lookout.net", None, "xn--bcher-kva.example", "127.0.0.1"]
    assert await run_at_level_1(engine, code) == [
        "xn--lookout-qye.net",
        "xn--a.org",
        "xn--bcher-kva.example",
        "127.0.0.1",
    ]
