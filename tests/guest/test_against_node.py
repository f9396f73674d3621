"""The same seeded script runs here and in Node, and must give the same."""

import json
import random
import subprocess

import pytest

from npm.programs import FOLDER, node

pytestmark = pytest.mark.slow

COUNT = 4000
SCHEMES = [
    "http://",
    "https://",
    "HTTP:",
    "ws:/",
    "ftp:\\\\",
    "file://",
    "file:",
    "git+ssh://",
    "mailto:",
    "x:/",
    "//",
    "",
]
HOSTS = [
    "a.example",
    "A.Example.",
    "bücher.example",
    "例え.テスト",
    "\uff25x\u3002org",
    "faß.de",
    "127.1",
    "0x7f.0.0.01",
    "1.2.3.256",
]
HOSTS += [
    "[::1]",
    "[1:0:0:2:0:0:0:3]",
    "[::ffff:1.2.3.4]",
    "[1::2::3]",
    "localhost",
    "%41.b",
    "a b",
    "u:p@h",
    "u@@h",
    "",
]
PIECES = [
    *"/////\\..?#&=:@ +%'\"<>`{}[]~;,\t",
    "..",
    "%2e",
    "%41",
    "%C3%A9",
    "a",
    "B",
    "é",
    "😀",
    "\ud83d",
    ":80",
    ":8080",
]
PARTS = ["protocol", "username", "password", "host", "hostname", "port", "pathname", "search", "hash"]


def text(rng, pieces=PIECES, most=6):
    return "".join(rng.choices(pieces, k=rng.randint(0, most)))


def address(rng):
    return rng.choice(SCHEMES) + rng.choice(HOSTS) + rng.choice(["", "/", "/", ":443/"]) + text(rng)


async def differences(engine, function, cases):
    code = f"""return JSON.parse(inputs.cases).map(given => {{
        try {{ return JSON.stringify(({function})(...given)) }} catch (error) {{ return error.name }}
    }})"""
    inputs = {"cases": json.dumps(cases)}
    program = f"const inputs = {json.dumps(inputs)}; console.log(JSON.stringify((() => {{{code}}})()))"
    theirs = subprocess.run([node()], input=program, capture_output=True, text=True, check=True, env={"TZ": "UTC"})
    result = await engine.run(code, inputs=inputs)
    assert result.ok, result.text
    expected = json.loads(theirs.stdout)
    assert sum(not value.endswith("Error") for value in expected) > len(cases) / 4
    return [
        (case, ours, wanted) for case, ours, wanted in zip(cases, result.value, expected, strict=True) if ours != wanted
    ]


async def test_parsing_urls(engine):
    rng = random.Random(1)
    bases = ["https://u@b.example:8/c/d?e#f", "file:///C:/a/b", "x://h/a/b"]
    cases = [[rng.choice([address(rng), text(rng)]), rng.choice(bases)] for _ in range(COUNT)]
    cases += [[address(rng)] for _ in range(COUNT)]
    function = (
        f"(...given) => {{ const url = new URL(...given); return {[*PARTS, 'href', 'origin']}.map(p => url[p]) }}"
    )
    assert await differences(engine, function, cases) == []


async def test_changing_urls(engine):
    rng = random.Random(2)
    starts = ["https://u@b.example:8/c/d?e#f", "http://a.example:443", "x://h/a/b", "mailto:a@b"]
    values = [*HOSTS, "http", "wss:", "y", "443", "80x", "99999", "h:81"]
    cases = [[rng.choice(starts), rng.choice(PARTS), rng.choice([text(rng), rng.choice(values)])] for _ in range(COUNT)]
    function = (
        "(start, part, value) => { const url = new URL(start); url[part] = value; return [url, [...url.searchParams]] }"
    )
    assert await differences(engine, function, cases) == []


async def test_search_parameters(engine):
    rng = random.Random(3)
    methods = ["append", "set", "delete", "get", "getAll", "has", "sort"]
    cases = [[text(rng, most=12), rng.choice(methods), text(rng, most=1), text(rng, most=2)] for _ in range(COUNT)]
    function = """(query, method, name, value) => {
        const url = new URL("https://a.example/?a=1&" + query), parameters = url.searchParams;
        const given = parameters[method](name, value);
        return [given, parameters.size, `${parameters}`, url, [...new URLSearchParams(url.search)]];
    }"""
    assert await differences(engine, function, cases) == []


async def test_encoders(engine):
    rng = random.Random(4)
    cases = [[text(rng, [*PIECES, "\0", "ÿ", "\ufeff", "QQ", "=="]), rng.randint(0, 9)] for _ in range(COUNT)]
    function = """(text, room) => {
        const attempt = (convert) => { try { return convert(text) } catch (error) { return error.name } };
        const target = new Uint8Array(room), { read, written } = new TextEncoder().encodeInto(text, target);
        return [[...new TextEncoder().encode(text)], read, written, [...target], attempt(btoa), attempt(atob)];
    }"""
    assert await differences(engine, function, cases) == []


@pytest.mark.parametrize("label", ["utf-8", "utf-16le"])
async def test_decoders(engine, label):
    rng = random.Random(5)
    pieces = [
        b"a",
        b"\0",
        b"\xff\xfe",
        *(bytes([n]) for n in b"\x80\x90\xa0\xbf\xc0\xc3\xd8\xdc\xe0\xed\xf0\xf4"),
    ]
    # Node also drops a byte order mark that follows a cut character.
    mark = b"\xef\xbb\xbf"
    samples = [rng.choice([mark, b""]) + b"".join(rng.choices(pieces, k=6)) for _ in range(COUNT)]
    cases = [[list(sample), rng.randint(0, 6), rng.random() < 0.1] for sample in samples]
    function = f"""(bytes, split, fatal) => {{
        const decoder = new TextDecoder("{label}", {{fatal}}), all = new Uint8Array(bytes);
        return decoder.decode(all.subarray(0, split), {{stream: true}}) + decoder.decode(all.subarray(split));
    }}"""
    assert await differences(engine, function, cases) == []


def some_of(rng, **choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}


async def test_what_is_honoured_of_a_locale(engine):
    rng = random.Random(6)
    digits, styles = {"minimumFractionDigits": range(4), "maximumFractionDigits": range(5)}, ["percent", "currency"]
    numbers = [round(rng.uniform(-1, 1) * 10 ** rng.randint(-3, 22), rng.randint(0, 5)) for _ in range(1000)]
    cases = [[n, some_of(rng, style=styles, currency=["USD", "EUR"], useGrouping=[False], **digits)] for n in numbers]
    assert await differences(engine, '(n, options) => n.toLocaleString("en-US", options)', cases) == []

    letters, levels = [*"aAbBéÉèñçü019 _-./\u2013\u2014", "10"], ["base", "accent", "case"]
    cases = [
        [text(rng, letters, 4), text(rng, letters, 4), some_of(rng, numeric=[True], sensitivity=levels)]
        for _ in range(COUNT)
    ]
    assert await differences(engine, '(a, b, options) => a.localeCompare(b, "en", options)', cases) == []

    parts = {
        "weekday": ["long", "short"],
        "year": ["numeric"],
        "month": ["long", "short", "2-digit"],
        "day": ["numeric"],
    }
    cases = [[rng.randint(0, 2**41), rng.choice(["", "Date", "Time"]), some_of(rng, **parts)] for _ in range(1000)]
    function = '(at, kind, options) => new Date(at)[`toLocale${kind}String`]("en-US", options).replace("\\u202f", " ")'
    refused = await differences(engine, function, cases)
    assert {ours for _, ours, _ in refused} == {"RangeError"}
    assert len(refused) < len(cases) * 0.6


def test_types_are_removed_as_node_removes_them():
    done = subprocess.run(
        [node(), "--no-warnings", FOLDER / "strip_types.js"], capture_output=True, text=True, check=True
    )
    report = json.loads(done.stdout)
    assert report["different"] == []
    assert min(report["typescript"], report["javascript"]) > 100
