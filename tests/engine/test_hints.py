"""A hint is true of the script that got it, and its advice runs."""

import re

import pytest

from cases import fixtures
from servers.starting import config, plain
from toolweave import Engine, Limits, tool


@tool(read_only=True)
def lines(path: str, limit: int = 9) -> list[object]:
    """Read a file."""
    return [path, limit]


@tool(secret=["pin"])
def enter(pin: str) -> None:
    """Open the door."""


TOOLS = [*fixtures.TOOLS, lines, enter, tool(name="unseen", exposure="hidden")(lambda: 1)]

# What advice calls the script's own values.
VARIABLES = """
    const string = "a,b\\n1,2", base64 = "AAEC", bytes = new Uint8Array(3), rows = [{id: 1}], date = new Date(0);
    const key = "k", value = 1, name = "a.txt", data = "a";
    const block = {type: "image", data: btoa("GIF89a")};
"""


def advice_in(result):
    """Give the code that a failed run's hint quotes."""
    assert not result.ok
    told = result.text.split(result.error.message)[1].split(result.error.stack or "\n", 1)[1]
    return re.findall(r"`([^`\n]+\([^`\n]*)`", told)


@pytest.mark.parametrize(
    ("code", "mentions"),
    [
        ('Buffer.from("a")', "fromBase64"),
        ('const {createHash} = require("crypto")', "subtle.digest"),
        ('import {\n  createHash\n} from "node:crypto"', "subtle.digest"),
        ('crypto.createHash("sha256").update("a")', "subtle.digest"),
        ("crypto.randomBytes(8)", "getRandomValues"),
        ('fs.readFileSync("a")', "file(name, data)"),
        ('await import("node:fs/promises")', "file(name, data)"),
        ('require("zlib")', "compress"),
        ('path.basename("a/b")', "split"),
        ('new Blob(["a"])', "file(name, data)"),
        ('Papa.parse("a")', "CSV.parse"),
        ('import {parse} from "csv-parse/sync"', "CSV.parse"),
        ('CSV.parse("a\\n1").data.length', "array of objects"),
        ("moment().format()", "timeZone"),
        ('require("dayjs")', "timeZone"),
        ("_.uniq([])", "groupBy"),
        ('yaml.load("a: 1")', "api("),
        ("setImmediate(() => {})", "queueMicrotask"),
        ("uuidv4()", "randomUUID"),
        ('store.set("a", 1)', "load(key)"),
        ("commits.length", "load(key)"),
        ("const a = 1; print(a)", "text(value)"),
        ('notify("a")', "text(value)"),
        ('await codemode.search("a")', "api("),
        ("await github.list_issues({})", "api("),
    ],
)
async def test_what_is_offered_in_place_of_an_absent_name_runs(engine, code, mentions):
    result = await engine.run(code)
    advice = [one for one in advice_in(result) if "{...}" not in one]
    assert advice and mentions in result.text
    for expression in advice:
        followed = await engine.run(f"{VARIABLES}; {expression}; return 1")
        assert followed.ok, followed.text


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("tools.add(1, 2)", 3),
        ("await tools.add({a: 5, b: 5});\nawait tools.add(\n  1, // one\n  2,\n)", None),
        ('tools.lines("a, (b).txt")', ["a, (b).txt", 9]),
        ('tools["lines"]("a", {limit: 2})', ["a", 2]),
        ('x = await tools.lines(limit=2, path="a")', ["a", 2]),
        ("await add(1, 2)", 3),
        ("shipOrder()", "shipped"),
        ("async () => { return codemode.add({a: 1, b: 2}) }", 3),
        ('functions.lines("a")', ["a", 9]),
        ('callTool("add", {a: 1, b: 2})', 3),
        ('tools.call("add", {a: 1, b: 2})', 3),
    ],
)
async def test_a_call_is_shown_as_it_should_be_written(engine, code, value):
    [call] = advice_in(await engine.run(code))
    if value is None:
        assert call == "await tools.add({a: …, b: …})"
    else:
        assert (await engine.run(f"return {call}")).value == value


@pytest.mark.parametrize("arguments", ["[1, 2]", "1, 2, 3", "...[1, 2]", "JSON.stringify({a: 1})", "'1', '2'"])
async def test_arguments_that_do_not_fit_are_not_put_in(engine, arguments):
    assert advice_in(await engine.run(f"tools.add({arguments})")) == ["await tools.add({a: …, b: …})"]


async def test_a_hint_shows_no_secret_and_no_hidden_tool(engine):
    assert advice_in(await engine.run('tools.enter("4711")')) == ["await tools.enter({pin: …})"]
    assert "tools.unseen" not in (await engine.run("await unseen()")).text


@pytest.mark.parametrize(
    "code",
    [
        "tools.rows({n: 1}).map(row => row.id)",
        "const all = tools.rows({n: 1}); all.map(row => row.id)",
        "for (const row of tools.rows({n: 1})) text(row)",
        "const [row] = tools.rows({n: 1})",
        "const all = [1].map(async n => tools.rows({n})); all[0][0].id",
        "async function get() { return tools.rows({n: 1}) }\nconst all = get(); all.filter(Boolean)",
        "JSON.parse(tools.show({value: 1}).text)",
        "const found = tools.find(); return found.hits",
    ],
)
async def test_a_missing_await_is_named(engine, code):
    assert "Is an `await` missing?" in (await engine.run(code)).text


@pytest.mark.parametrize(
    "code",
    [
        "await Promise.all([0, 9000].map(async ms => (await tools.slow({ms})).a.b))",
        "const all = [0, 9000].map(async ms => (await tools.slow({ms})).a.b); await Promise.all(all)",
        "const late = tools.slow({ms: 9000}); (await tools.find()).a.b; await late",
        "const a = tools.slow({ms: 9000}), b = tools.find().then(found => found.a.b); await Promise.all([a, b])",
        "const hint = 'tools.find().hits'; await Promise.all([tools.slow({ms: 9000}), hint.a.b])",
        "await tools.rows({n: 1}).map(row => row.id)",
    ],
)
async def test_an_await_that_is_there_is_not_blamed(engine, code):
    result = await engine.run(code)
    assert "cancelled" in [call.status for call in result.calls]
    assert "TypeError" in result.text and "missing" not in result.text


@pytest.mark.parametrize(
    "code",
    [
        "const jobs = [1, 2].map(n => tools.rows({n})); for (const job of jobs) text((await job).a.b)",
        "const p = tools.find(); const q = tools.find(); const all = [p, q]; (await Promise.all(all))[0].a.b",
        "const retry = async one => one; const pending = tools.find(); (await retry(pending)).a.b",
        "const p = tools.find(); (await (p)).a.b",
    ],
)
async def test_a_promise_that_is_awaited_under_another_name_is_not_blamed(engine, code):
    result = await engine.run(code)
    assert "TypeError" in result.text and "missing" not in result.text


async def test_an_invalid_date_gets_advice(engine):
    assert "match its parts" in (await engine.run('new Date("01.03.2026").toISOString()')).text


@pytest.mark.parametrize(("encoding", "written"), [("undefined", b"aGk="), ('"utf-8"', b"aGk="), ('"base64"', b"hi")])
async def test_bytes_that_are_written_as_text_get_a_note(tmp_path, encoding, written):
    async with Engine(workspace=tmp_path) as engine:
        result = await engine.run(f'tools.write({{path: "a", content: Uint8Array.of(104, 105), encoding: {encoding}}})')
    assert (tmp_path / "a").read_bytes() == written
    assert ("as base64 text" in result.text) == (written != b"hi")


async def test_a_member_of_the_promise_gets_brackets(engine):
    assert advice_in(await engine.run("await tools.rows({n: 1}).map(row => row.id)")) == ["(await tools.rows(…)).map"]


@pytest.mark.parametrize("code", ['const text = "a"; text(text)', '["a"].map(text => text(text))'])
async def test_a_variable_that_hides_a_global_is_named(engine, code):
    assert advice_in(await engine.run(code)) == ["globalThis.text(…)"]
    assert (await engine.run(code.replace("text(", "globalThis.text("))).output[0].text == "a"


@pytest.mark.parametrize(
    "code",
    ["await sleep(5)", "const end = Date.now() + 5; while (Date.now() < end);", "await import('timers/promises')"],
)
async def test_a_script_that_waits_is_told_how(engine, code):
    limits = Limits(fuel=50_000_000)
    without = (await engine.run(code, limits=limits)).text
    assert "`--timers`" in without and "`timers=True`" in without and ("stands still" in without) == ("Date" in code)
    async with Engine(timers=True) as timed:
        [waiting] = advice_in(await timed.run(code, limits=limits))
        assert (await timed.run(f"const began = Date.now(); {waiting}; return Date.now() > began")).value is True


async def test_a_library_that_is_granted_is_offered_first(tmp_path):
    (tmp_path / "yaml.js").write_text("export const load = () => 7")
    async with Engine(modules={"yaml": tmp_path / "yaml.js"}) as engine:
        for code in ('jsyaml.load("")', 'import yaml from "js-yaml"'):
            [loading] = advice_in(await engine.run(code))
            assert (await engine.run(f"return {loading}.load()")).value == 7


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    read = {"name": "git_log", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
    contents = {"git_log": [{"type": "text", "text": "[{'id': 1}]"}]}
    async with Engine(mcp=config(git=plain(tmp_path_factory.mktemp("hints"), [read], contents=contents))) as engine:
        await engine.servers()
        yield engine


@pytest.mark.parametrize("callee", ["git.log", "git.git_log", "git_log", "servers.git.gitLog", "mcp__git__git_log"])
async def test_a_servers_tool_is_found_by_its_own_name(served, callee):
    assert advice_in(await served.run(f"await {callee}({{}})")) == ["await tools.mcp__git__git_log({})"]


async def test_json_parse_of_a_servers_text_is_pointed_to_json(served):
    assert advice_in(await served.run("JSON.parse((await tools.mcp__git__git_log()).data)")) == [".json()"]
    assert (await served.run("(await tools.mcp__git__git_log()).json()")).value == [{"id": 1}]


async def test_reads_that_a_failure_cuts_short_are_neither_uncertain_nor_unawaited(served):
    code = (
        "await Promise.all([...Array(83).keys()].map(async () => (await tools.mcp__git__git_log({sleep: 0.01})).a.b))"
    )
    result = await served.run(code, session=await served.session())
    assert {call.status for call in result.calls} == {"ok", "cancelled"}
    assert [word for word in ("missing", "may or may not", "writes", "reuse") if word in result.text] == []


async def test_a_script_that_only_stores_or_hands_over_is_not_told_that_it_did_nothing(engine):
    session = await engine.session()
    code = 'store("a", [1].map(n => { return n }))'
    assert (await engine.run(code, session=session)).text == 'Script completed\nChanged in the store: "a"'
    assert (await engine.run('file("a.txt", "")')).text == "Script completed\n[file: a.txt, 0 bytes]"


async def test_a_store_that_is_not_kept_is_told(engine):
    assert "no session" in (await engine.run('store("a", 1); return 1')).text
    session = await engine.session()
    assert "stores nothing" in (await engine.run('store("a", await tools.find()); null.a', session=session)).text
    assert (await engine.run('return load("a") ?? "absent"', session=session)).value == "absent"
