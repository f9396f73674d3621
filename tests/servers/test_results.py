"""What a script and its model get of a server's result: its data, its failure, and what they cannot see in it."""

import base64
import json
import math
import random
from functools import partial

import pytest

from servers.starting import config, plain
from toolweave import Decision, Engine, Limits, Policy, UsageError
from toolweave._core.spec import RunSpec
from toolweave._journal import lines

JSON_OF_EACH = """
    const read = async result => { try { return (await tools.mcp__s__act({result})).json() } catch { return "threw" } };
    return Promise.all(inputs.results.map(read));
"""
IMAGE = {"type": "image", "data": "AA==", "mimeType": "image/png"}
SECRET = "sk-0123456789abcdef0123456789"


def texts(*given, **members):
    return {"content": [{"type": "text", "text": text} for text in given], **members}


def one(member, **schema):
    return {"type": "object", "properties": {"a": member}, **schema}


FAILURE = {"result": texts("The disk is full", isError=True)}


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    typed = {"name": "typed", "outputSchema": one({"type": "integer"})}
    entry = {"readOnly": ["*"], "env": {"API_TOKEN": SECRET}}
    async with Engine(mcp=config(s=plain(tmp_path_factory.mktemp("results"), ["act", typed], entry))) as engine:
        yield engine


async def json_of(engine, results):
    result = await engine.run(JSON_OF_EACH, inputs={"results": results})
    assert result.ok, result.text
    return result.value


async def test_json_takes_what_has_one_reading(engine):
    readings = [
        (texts('{\n"id": 1}', '{"id": 2}'), [{"id": 1}, {"id": 2}]),
        (texts("1", "{'a': None}"), [1, {"a": None}]),
        (texts("[1,", "2]"), [1, 2]),
        (texts(), []),
        (texts('Found:\r\n```JSON\r\n{"a": "```"}\r\n```\r\nDone'), {"a": "```"}),
        (texts("```js\nrun()\n```\n", "~~~\n[True]\n~~~"), [True]),
        (texts('### Result\n{"a": 1}\n### Code\n```js\n# no heading\n2\n```'), {"a": 1}),
        (texts("[{'a': (1,), 2: \"it's\", '__proto__': ()}]"), [{"a": [1], "2": "it's", "__proto__": []}]),
        (texts("[1]", structuredContent={"result": "[1]"}), [1]),
        (texts("a", structuredContent=["a"]), ["a"]),
    ]
    assert await json_of(engine, [result for result, _ in readings]) == [value for _, value in readings]


async def test_json_guesses_nothing(engine):
    doubtful = [
        texts("```json\n1\n```\n```json\n2\n```"),
        texts("```json\n[1, \n```\n```json\n2\n```"),
        texts("# A\n1\n# B\n2"),
        texts("# Rows\n[1]\n# Count\n```json\n1\n```"),
        texts("Cut off:\n```json\n12345"),
        texts("The port:\n```\n8080\n```"),
        texts("A title", '{"a": 1}'),
        texts(""),
        {"content": [IMAGE]},
        *map(texts, ["{1, 2}", "(1)", "[1 2]", "[,]", "[Decimal('1')]", "{1: 1, '1': 2}", "[a]", "'a' 'b'"]),
        *map(texts, ["[1] and more", "['cut", "[{'a': 1}, ...]", r"'\N{DASH}'", "[01]", "[1_000]", "[b'\u0100']"]),
    ]
    assert await json_of(engine, doubtful) == ["threw"] * len(doubtful)


async def test_json_says_when_it_passes_over_prose(engine):
    for text, is_told in {"Only 1 of 5000 rows:\n```json\n[1]\n```": True, "```json\n[1]\n```\n": False}.items():
        result = await engine.run(JSON_OF_EACH, inputs={"results": [texts(text)] * 2})
        assert (result.value, result.text.count("The text around it")) == ([[1], [1]], is_told)


async def test_json_takes_numbers_that_are_not_finite(engine):
    code, text = "return String((await tools.mcp__s__act(inputs)).json())", json.dumps([math.nan, -math.inf, True])
    assert (await engine.run(code, inputs={"result": texts(text)})).value == "NaN,-Infinity,true"


def some_value(chance, depth):
    """A Python value, and what it is as JSON."""
    kind = chance.choice(["text", "bytes", "number", "word", *["list", "tuple", "dict"] * depth])
    if kind in ("list", "tuple", "dict"):
        pairs = [some_value(chance, depth - 1) for _ in range(chance.randrange(4))]
        values, expected = [value for value, _ in pairs], [value for _, value in pairs]
        if kind != "dict":
            return tuple(values) if kind == "tuple" else values, expected
        return dict(enumerate(values)), {str(key): value for key, value in enumerate(expected)}
    if kind == "bytes":
        return (data := chance.randbytes(chance.randrange(6))), base64.b64encode(data).decode()
    value = {
        "text": "".join(chance.choices("a'\"\\\n\t\0\x7f\xa0é\u2028😀\U000e0001,:]None", k=chance.randrange(8))),
        "number": chance.choice([chance.randint(-9, 9), chance.getrandbits(80), chance.random() * 1e-9, -1e22]),
        "word": chance.choice([True, False, None]),
    }[kind]
    return value, value


async def test_json_reads_whatever_python_writes_of_plain_data(engine):
    chance = random.Random(16)
    pairs = [some_value(chance, 3) for _ in range(500)]
    assert await json_of(engine, [texts(repr([value for value, _ in pairs]))]) == [[value for _, value in pairs]]


async def test_a_run_of_an_earlier_release_replays_as_it_ran(engine, monkeypatch):
    session, inputs = await engine.session(), {"results": [texts("1", "2"), texts("a", structuredContent=["a"])]}
    with monkeypatch.context() as earlier:
        earlier.setattr(lines, "LEVEL", 1)
        earlier.setattr("toolweave._core.manager.RunSpec", partial(RunSpec, older_level=1))
        ran = await engine.run(JSON_OF_EACH, inputs=inputs, session=session)
    replayed = await engine.replay(ran.run_id, session=session)
    assert (ran.value, replayed.value) == (["threw"] * 2,) * 2


async def test_content_in_another_form_is_not_lost(engine):
    results = [{"content": "a"}, {"content": ["a", {"b": 1}]}, {"toolResult": {"a": 1}}, {"rows": [1]}]
    code = "return Promise.all(inputs.results.map(async result => (await tools.mcp__s__act({result})).data))"
    assert (await engine.run(code, inputs={"results": results})).value == ["a", 'a\n{"b":1}', {"a": 1}, {"rows": [1]}]


async def test_a_hint_promises_only_a_json_that_works(engine):
    async def hint(result):
        return (await engine.run("(await tools.mcp__s__act(inputs)).a.b", inputs={"result": result})).text

    assert ".json() is {id: number}[]" in await hint(texts('{"id": 1}', '{"id": 2}'))
    assert ".json() is {id: number}[]" in await hint(texts(json.dumps([{"id": 1}] * 100_000)))
    assert ".json()" not in await hint(texts('{"id": 1} and so on'))


LONG = [{"id": number, "name": f"row {number}"} for number in range(2000)]


@pytest.mark.parametrize(
    ("result", "left_out"),
    [
        (texts("The body", structuredContent={"name": "a.txt"}), "text"),
        (texts('{"a": 1, "b": 2}', structuredContent={"a": 1}), "text"),
        (texts(json.dumps(LONG), structuredContent={"count": 2000}), "text"),
        (texts("The body", structuredContent={}), "text"),
        ({"content": [{"type": "resource_link", "uri": "file:///a"}]}, "a resource link"),
        ({"content": [IMAGE, {"type": "resource", "resource": {"blob": "AA=="}}]}, "a binary resource and an image"),
        (texts("Plain"), None),
        (texts("Same", structuredContent={"result": "Same"}), None),
        (texts('{"b": 2,\n "a": 1}', structuredContent={"a": 1, "b": 2}), None),
        (texts('{"id": 1}', '{"id": 2}', structuredContent={"result": [{"id": 1}, {"id": 2}]}), None),
        (texts(json.dumps(LONG, indent=2), structuredContent={"rows": LONG}), None),
    ],
)
async def test_the_model_is_told_what_data_leaves_out(engine, result, left_out):
    code = "for (const _ of [1, 2]) (await tools.mcp__s__act(inputs)).data; return 1"
    told = (await engine.run(code, inputs={"result": result})).text.splitlines()[2:]
    note = f"`.data` of mcp__s__act leaves out {left_out}, which its result has in `.content`."
    assert told == ([note] if left_out else [])


async def test_a_direct_call_shows_structured_content_that_its_text_does_not_repeat(engine):
    for text, shown in {"Found one": 'Found one\n{"id":7}', '{"id": 7}': '{"id": 7}'}.items():
        assert (await engine.call("mcp__s__act", {"result": texts(text, structuredContent={"id": 7})})).text == shown


async def test_a_script_that_reads_no_data_is_told_nothing_of_it(engine):
    result = await engine.run(
        "return (await tools.mcp__s__act(inputs)).content", inputs={"result": {"content": [IMAGE]}}
    )
    assert "leaves out" not in result.text


@pytest.mark.parametrize(
    ("code", "is_told"),
    [
        ("const data = await CALL; return data.content", False),
        ("return [{data: 'a.json', b: 1}, await CALL] // .data", False),
        ("const data = [1]; await CALL; return {data, n: [...data]}", False),
        ("const r = await CALL; return [r.data, r.content.find(block => block.type == 'image').type]", False),
        ("const {content, data: shown} = await CALL; return shown", True),
        ("return CALL.then(({data}) => data)", True),
        ("for (const {data} of [await CALL]) text(data)", True),
        ("return `${(await CALL)?.data}`", True),
        ("return (await CALL)['data']", True),
    ],
)
async def test_only_reading_the_member_counts_as_reading_data(engine, code, is_told):
    result = await engine.run(
        code.replace("CALL", "tools.mcp__s__act(inputs)"), inputs={"result": {"content": [IMAGE]}}
    )
    assert (result.ok, "leaves out" in result.text) == (True, is_told)


async def test_the_model_is_told_when_data_is_not_as_declared(engine):
    result = await engine.run("return (await tools.mcp__s__typed(inputs)).data.a", inputs={"result": texts('{"a":1}')})
    assert "mcp__s__typed sent no structured content" in result.text


@pytest.mark.parametrize(
    ("schema", "may_be_text"),
    [
        (one({"type": "string"}), True),
        (one({"anyOf": [{"type": "string"}, {"type": "null"}]}, required=["a"]), True),
        (one({"$ref": "#/$defs/A"}, **{"$defs": {"A": {"type": ["string", "null"]}}}), True),
        ({"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}, "required": ["a"]}, True),
        ({"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}, "required": ["b"]}, False),
        (one({"$ref": "#"}), False),
    ],
)
async def test_the_declared_type_has_text_where_data_may_be_text(tmp_path, schema, may_be_text):
    async with Engine(mcp=config(s=plain(tmp_path, [{"name": "t", "outputSchema": schema}]))) as engine:
        assert (", string>>;" in (await engine.run('return api("mcp__s__t")')).value) == may_be_text


async def test_the_model_is_told_of_masking(engine):
    arguments = {"result": texts(f"TOKEN={SECRET}")}
    in_script = await engine.run("return (await tools.mcp__s__act(inputs)).content.length", inputs=arguments)
    for result in in_script, await engine.call("mcp__s__act", arguments):
        assert "which was replaced with [secret]" in result.text


async def test_a_note_outlasts_a_pause(tmp_path):
    code = "const {data} = await tools.mcp__s__act(inputs); await tools.mcp__s__other(); return data"
    async with Engine(mcp=config(s=plain(tmp_path, ["act", "other"], {"ask": ["other"]}))) as engine:
        session = await engine.session()
        paused = await engine.run(code, inputs={"result": {"content": [IMAGE]}}, session=session)
        ended = await engine.resume(
            paused.run_id, session=session, decisions={paused.pending[0].id: Decision("approve")}
        )
    assert (ended.ok, "leaves out an image" in ended.text) == (True, True)


# Failures.

BACKUP_THEN_DELETE = "await tools.mcp__s__backup(inputs); await tools.mcp__s__delete(); return 'done'"


async def test_a_failure_that_resolves_is_in_the_first_line_and_in_the_description(tmp_path):
    async with Engine(mcp=config(s=plain(tmp_path, ["backup", "delete"]))) as engine:
        result = await engine.run(BACKUP_THEN_DELETE, inputs=FAILURE)
        assert result.text.startswith("Script completed, but 1 call failed: mcp__s__backup\n")
        assert "it resolves with `isError`" in (await engine.definitions())[0]["description"]


async def test_the_first_line_hides_no_failure(tmp_path):
    async with Engine(mcp=config(s=plain(tmp_path, ["backup", "delete"]))) as engine:
        same_words = "await tools.mcp__s__backup(inputs); (await tools.mcp__s__delete(inputs)).data"
        failed = await engine.run(same_words, inputs=FAILURE)
        lost = await engine.run("await Promise.allSettled([tools.mcp__s__backup({die: ''})])")
    assert failed.text.startswith("Script failed, and 1 call failed: mcp__s__backup\n")
    assert lost.text.startswith("Script completed, but 1 call may or may not have happened: mcp__s__backup\n")


async def test_with_mcp_errors_throw_a_failure_stops_the_script(tmp_path):
    async with Engine(mcp=config(s=plain(tmp_path, ["backup", "delete"])), mcp_errors="throw") as engine:
        session = await engine.session()
        result = await engine.run(BACKUP_THEN_DELETE, inputs=FAILURE, session=session)
        assert (result.error.message, [call.status for call in result.calls]) == ("Error: The disk is full", ["error"])
        assert (await engine.replay(result.run_id, session=session)).text == result.text
        assert "isError" not in (await engine.definitions())[0]["description"]
    with pytest.raises(UsageError, match="`mcp_errors` is"):
        Engine(mcp_errors="raise")


async def test_a_run_keeps_the_way_of_failing_that_its_script_was_written_for(tmp_path):
    servers = config(s=plain(tmp_path, ["backup", "delete"], {"ask": ["backup"]}))
    async with Engine(mcp=servers, mcp_errors="throw") as first, Engine(mcp=servers) as second:
        session = await first.session()
        paused = await first.run(BACKUP_THEN_DELETE, inputs=FAILURE, session=session)
        decisions = {paused.pending[0].id: Decision("approve")}
        assert (await second.resume(paused.run_id, session=session, decisions=decisions)).status == "failed"


# Tools that ask.


@pytest.mark.parametrize("default", [None, "allow", "deny"])
async def test_a_tool_that_asks_never_runs_unasked(tmp_path, default):
    mark, policy = tmp_path / "mark", default and Policy(default=default)
    async with Engine(mcp=config(s=plain(tmp_path, entry={"ask": ["a*"]})), policy=policy) as engine:
        result = await engine.call("mcp__s__act", {"mark": str(mark)})
    assert (result.calls[0].status, "`ask` of the server s" in result.text) == ("denied", default != "deny")
    assert not mark.exists()


# Read-only hints.

HINTED = [{"name": "get", "annotations": {"readOnlyHint": True}}, "put"]


async def test_reuse_reads_again_what_the_server_says_is_a_read_and_names_what_it_reused(tmp_path):
    code, mark = "await tools.mcp__s__get(inputs); await tools.mcp__s__put(inputs);", tmp_path / "mark"
    async with Engine(mcp=config(s=plain(tmp_path, HINTED))) as engine:
        options = {"session": await engine.session(), "inputs": {"mark": str(mark)}}
        failed = await engine.run(f"{code} oops()", **options)
        again = await engine.run(code, reuse=failed.run_id, **options)
    assert ("- mcp__s__put {" in failed.text, "- mcp__s__get {" in failed.text) == (True, False)
    assert mark.read_text().split() == ["get", "put", "get"]
    assert "not made again, and gave their earlier results:\n- mcp__s__put" in again.text
    assert "did not make again" not in again.text


async def test_a_hinted_read_is_not_called_uncertain_yet_is_not_repeated_unasked(tmp_path):
    mark = tmp_path / "mark"
    async with Engine(mcp=config(s=plain(tmp_path, HINTED))) as engine:
        await engine.servers()
        session, inputs = await engine.session(), {"mark": str(mark), "sleep": 2}
        cut = await engine.run(
            "await tools.mcp__s__get(inputs)", inputs=inputs, session=session, limits=Limits(timeout=1)
        )
        assert (cut.calls[0].status, "may or may not" in cut.text) == ("cancelled", False)
        resumed = await engine.resume(cut.run_id, session=session, limits=Limits(timeout=30))
    assert ([call.reason for call in resumed.pending], mark.read_text()) == (["uncertain"], "get\n")


async def test_a_hint_counts_for_neither_a_dry_run_nor_the_policy(tmp_path):
    servers, code = config(s=plain(tmp_path, HINTED)), "await tools.mcp__s__get()"
    async with Engine(mcp=servers) as engine:
        assert (await engine.run(code, dry_run=True)).calls[0].status == "planned"
    async with Engine(mcp=servers, policy=Policy(rules=[{"writes": True, "action": "deny"}])) as engine:
        assert (await engine.run(code)).calls[0].status == "denied"
