"""`JSON.parse` and `JSON.stringify` do what stock QuickJS does, large integers apart."""

import json

import pytest
import quickjs

from guest.documents import Documents

SEEDS = range(3)

# Cases go in as source and come out as escaped text, so the comparison does not lean on the codec under test.
HARNESS = """
const describe = (value) => {
  if (typeof value === "bigint") value = Number(value);
  if (typeof value === "string") return `"${escape(value)}"`;
  if (Object(value) !== value) return Object.is(value, -0) ? "-0" : String(value);
  const members = Reflect.ownKeys(value).map((key) => `${escape(key)}:${describe(value[key])}`);
  return `${Object.getPrototypeOf(value).constructor.name}{${members}}`;
};
const attempt = (action) => { try { return describe(action()); } catch (error) { return error.name; } };
"""


async def compare(engine, function, cases):
    code = f"{HARNESS} return {json.dumps(cases)}.map((text) => attempt(() => ({function})(text))).join('\\n');"
    stock = quickjs.Context().eval(f"(() => {{ {code} }})()").split("\n")
    result = await engine.run(code)
    assert result.ok, result.error
    outcomes = zip(cases, result.value.split("\n"), stock, strict=True)
    assert [(case, ours, theirs) for case, ours, theirs in outcomes if ours != theirs][:3] == []
    return stock


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "reviver", ["undefined", "(key, value) => key === 'a' ? undefined : typeof value === 'string' ? key : value"]
)
async def test_parse(engine, seed, reviver):
    documents = Documents(seed, half_pairs=True)
    outcomes = await compare(engine, f"(text) => JSON.parse(text, {reviver})", [documents.text() for _ in range(400)])
    assert "SyntaxError" not in outcomes


@pytest.mark.parametrize("seed", SEEDS)
async def test_damaged_text_is_accepted_or_refused_alike(engine, seed):
    documents = Documents(seed, half_pairs=True)
    outcomes = await compare(engine, "JSON.parse", [documents.damaged_text() for _ in range(2000)])
    assert 200 < outcomes.count("SyntaxError") < 1800


async def test_malformed_text_is_refused(engine):
    texts = ["", " ", "-", "+1", "01", "-01", "1.", ".1", "1e", "1e+", "0x1", "1n", "NaN", "Infinity", "tru", "nulll"]
    texts += ["[1,]", "[,]", '{"a":1,}', '{"a"}', "{a:1}", "{1:1}", "'a'", '"\\x41"', '"\\u12"', '"\\', '"a', '"\n"']
    texts += ["1\x00", "\ufeff1", "1 1", "[1]]", "/**/1", '{"é":1,}', '{"é" 1}']
    assert set(await compare(engine, "JSON.parse", texts)) == {"SyntaxError"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "options",
    [
        "",
        "null, 2",
        "['b', 'a', 1, 'a', new String('id'), {}], '→\\t'",
        "function (key, value) { return key === 'a' ? undefined : value === true ? [key, Object.keys(this)] : value }",
    ],
)
async def test_stringify(engine, seed, options):
    documents = Documents(seed, half_pairs=True)
    function = f"(text) => JSON.stringify(eval(`(${{text}})`), {options})"
    # In source, this key would set the prototype.
    texts = [json.dumps(documents.value()).replace('"__proto__":', '["__proto__"]:') for _ in range(300)]
    assert "SyntaxError" not in await compare(engine, function, texts)


async def test_stringify_of_what_json_does_not_hold(engine):
    arguments = [
        *("undefined", "() => 1", "Symbol()", "[undefined, () => 1, Symbol(), , NaN, -Infinity, -0]"),
        "{a: undefined, b() {}, [Symbol()]: 1, c: Symbol()}, null, 1",
        "[new Number(1), new String('s'), new Boolean(false), Object(Symbol()), new Date(0), new Date(NaN)]",
        "[new Map([[1, 2]]), new Set([1]), new Error('e'), /r/, new Uint8Array(2), Promise.resolve()]",
        "[new Proxy([1], {}), new Proxy({a: 1}, {}), new Proxy(() => 1, {}), Object.create({a: 1})]",
        "{get a() { delete this.b; this.c = 3; return 1 }, b: 2}",
        "(o => (o.a.toJSON = () => { delete o.b; o.c = 4; o.d = 5 }, o))({a: {}, b: 2, c: 3})",
        "(a => (a[0].toJSON = () => { a.length = 1 }, a))([{}, 2, 3])",
        "Object.defineProperty({a: 1, b: 2}, 'a', {enumerable: false})",
        "{a: {toJSON: (key) => key}, b: [{toJSON: (key) => typeof key}]}",
        "{get a() { throw new URIError() }}",
        "(o => o.self = o)({})",
        "(o => [o, o])({a: []}), null, 20",
        "{a: JSON.rawJSON('1.0')}",
        "'x'.repeat(600) + 'é'.repeat(600) + '😀'.repeat(600).slice(1)",
        *(f"[[1], {{}}], null, {gap}" for gap in ("-1", "2.9", "NaN", "new Number(3)", "'abcdefghijkl'", "true")),
        "{a: 1}, []",
    ]
    assert "SyntaxError" not in await compare(engine, "(text) => eval(`JSON.stringify(${text})`)", arguments)


async def test_more_keys_than_the_cache_holds(engine):
    wide = json.dumps({f"k{n}": n for n in range(300)})
    varied = json.dumps([{f"k{n}": n, "same": {f"j{n % 7}": n}} for n in range(5000)])
    assert "SyntaxError" not in await compare(engine, "JSON.parse", [wide, varied, wide, varied, '{"k1":1,"k1":2}'])


async def test_records_that_share_a_shape_change_apart(engine):
    function = """(text) => {
      const records = JSON.parse(text);
      delete records[0].a; records[1].c = 3; Object.freeze(records[2]); records[3].a = 9;
      return [records, JSON.parse(text)];
    }"""
    assert "TypeError" not in await compare(engine, function, [json.dumps([{"a": 1, "b": 2, "0": 3}] * 5)])
