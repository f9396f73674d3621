"""Modules that the host grants."""

import base64
import gzip
import os

import pytest

from npm.programs import MODULES, node
from toolweave import Decision, Engine, Limits, Policy, UsageError, tool

SOURCES = {
    "es": "export const one = 1; export default function main() { return 'main' }",
    "named": "\ufeffconst two = 2;\r\nexport { two };\r\n",
    "umd": "(function (f) { typeof module === 'object' ? module.exports = f() : this.umd = f() })(() => ({three: 3}))",
    "@scope/function": "#!/usr/bin/env node\nmodule.exports = () => 'é→' // no line break",
    "transpiled": "Object.defineProperty(exports, '__esModule', {value: true}); exports.default = 5",
    "dependent": "import {one} from 'es'; export const six = one + 5",
    "native": "globalThis.loads = (globalThis.loads ?? 0) + 1; exports.mine = true",
    "class": "export default class Box { constructor(n) { this.n = n } static of(n) { return new this(n) } }",
    "wide": "".join(f"export const A{number} = 1;" for number in range(50)) + "export function load() {}",
    "needy": "import fs from 'node:fs'; export default fs",
    "broken": "export const a = 1;\n\nconst = 2",
    "throwing": "export const a = 1;\nthrow new Error('no')",
    "waiting": "export const a = await new Promise(() => {})",
    "global": "var library = {}",
    "endless": "for (;;);",
}


@tool
def send() -> str:
    return "sent"


def write(folder, sources):
    paths = {name: folder / f"{number}.js" for number, name in enumerate(sources)}
    for name, path in paths.items():
        path.write_bytes(sources[name].encode())
    return paths


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    async with Engine(modules=write(tmp_path_factory.mktemp("modules"), SOURCES)) as opened:
        yield opened


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ('import main, {one as uno} from "es"; return [main(), uno]', ["main", 1]),
        ("import * as es from 'es'\nimport named from 'named'\nreturn [es.one, named.two]", [1, 2]),
        ('import umd,*as all from"umd";import{three}from"umd";[umd.three, all.three, three]', [3, 3, 3]),
        ('import {\n  one, // the first\n  type Options,\n} from "es";\nconst n: number = one; return n', 1),
        ('import type {T} from "absent"; import five from "transpiled"; return five as T', 5),
        ('const n: number = 1;\nimport {six} from "dependent";\nreturn n + six', 7),
        ('import {one} from "es";\nexport default async function () { return one }', 1),
        ('```js\nimport {one} from "es";\nreturn one\n```', 1),
        ('const s = `\nimport {two} from "named";\n`;\nimport {one} from "es";\nreturn s.length + one', 29),
        ('const s = \'import a from "b"\'; import {one} from "es"; return [s, one]', ['import a from "b"', 1]),
        ('// import what we need\nconst é = "→→→→→→→→→"; import important from "es"; return important()', "main"),
        ('return [require("es").one, require("umd").three, require("@scope/function")()]', [1, 3, "é→"]),
        ('const es = require("es"); return [es(), es.default(), es === require("es")]', ["main", "main", True]),
        ('return [new (require("class"))(2).n, require("class").of(3).n]', [2, 3]),
        ('return [(await import("es")).default(), (await import("umd")).three]', ["main", 3]),
        ('import "native"; require("native"); return [(await import("native")).mine, loads]', [True, 1]),
    ],
)
async def test_each_way_to_import(engine, code, value):
    result = await engine.run(code)
    assert result.value == value, result.text


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ('import fs from "fs"', "Cannot import fs: the only modules here are es, named"),
        ('await import("prelude/store.js")', "Cannot import prelude/store.js"),
        ('await import("es (module)")', "Cannot import es (module)"),
        ('require("constructor")', "Cannot import constructor"),
        ('import {two} from "es"', "The module es has no export two. It has one"),
        ('require("needy")', "The module needy failed to load: ReferenceError: Cannot import node:fs"),
        ('require("needy")', "must be one self-contained bundle"),
        ('import {parse} from "wide"', "It has load, A0"),
        ('import {parse} from "wide"', " and 11 more"),
        ('require("broken")', "The module broken failed to load at its line 3: SyntaxError"),
        ('try { require("throwing") } catch {} await import("throwing")', "at its line 2: Error: no"),
        ('require("waiting")', "awaits at its top level"),
        ('require("global")', "exports nothing"),
    ],
)
async def test_a_failed_import_names_its_cause(engine, code, cause):
    result = await engine.run(code)
    assert (result.error.kind, cause in result.error.message) == ("script", True), result.text


async def test_lines_stay_true_after_an_import(engine):
    result = await engine.run('import {\n  one\n} from "es";\none.a.b')
    assert "4 | one.a.b" in result.text


@pytest.mark.parametrize("fault", ["let x = ;", "null.a", "await tools.absent()"])
@pytest.mark.parametrize(
    "imports",
    ['import a from "es";', 'const é = 1; import {one} from "es"; import "umd";', 'import {\n one } from "es";'],
)
async def test_columns_stay_true_after_an_import(engine, imports, fault):
    blank = "".join(one if one == "\n" else " " * len(one.encode()) for one in imports)
    found, expected = [(await engine.run(f"{start} {fault}")).error.stack for start in (imports, blank)]
    assert found == expected and "codemode.js:" in found


async def test_a_module_is_under_the_runs_limits_and_shares_nothing_with_the_next(engine):
    assert (await engine.run('require("endless")', limits=Limits(fuel=10**8))).error.kind == "budget"
    code = 'const umd = require("umd"); return umd.three++'
    assert [(await engine.run(code)).value for _ in range(2)] == [3, 3]


async def test_with_none_granted_there_is_no_require():
    async with Engine() as engine:
        assert (await engine.run("return typeof require")).value == "undefined"


async def test_a_run_keeps_the_module_that_it_began_with(place, tmp_path):
    options = {"tools": [send], "policy": Policy(rules=[{"tools": "send", "action": "ask"}])}
    async with Engine(modules=write(tmp_path, {"m": "export default 'first'"}), **options) as engine:
        session = await engine.session(place[0], id=place[1])
        paused = await engine.run('await tools.send(); return (await import("m")).default', session=session)
    async with Engine(modules=write(tmp_path, {"m": "export default 'second'"}), **options) as engine:
        session = await engine.session(place[0], id=place[1])
        decisions = {paused.pending[0].id: Decision("approve")}
        assert (await engine.resume(paused.run_id, session=session, decisions=decisions)).value == "first"
        indirect = await engine.run('return globalThis["req" + "uire"]("m").default', session=session)
    async with Engine() as engine:
        session = await engine.session(place[0], id=place[1])
        replays = [await engine.replay(run.run_id, session=session) for run in (paused, indirect)]
    assert [replay.value for replay in replays] == ["first", "second"]


async def test_a_script_that_imports_nothing_keeps_no_module(engine, tmp_path):
    await engine.run("return 1", session=await engine.session(tmp_path, id="s"))
    assert not list(tmp_path.glob("*/module.*"))


async def test_the_workspace_cannot_touch_a_module(tmp_path):
    async with Engine(modules=write(tmp_path, {"m": "export default 1"}), workspace=tmp_path) as engine:
        for call in ('write({path: "0.js", content: "x"})', 'read({path: "0.js"})'):
            assert "protected" in (await engine.run(f"await tools.{call}")).error.message
    assert (tmp_path / "0.js").read_text() == "export default 1"


def test_a_file_that_cannot_be_a_module_is_refused(tmp_path):
    for name, contents in {"empty": b" \n", "wide": "a".encode("utf-16"), "large": b";" * ((8 << 20) + 1)}.items():
        (tmp_path / name).write_bytes(contents)
    os.mkfifo(tmp_path / "pipe")
    causes = {"absent": "No such file", "": "not a file", "pipe": "not a file", "wide": "not UTF-8"}
    for name, cause in (causes | {"empty": "empty", "large": "8 MiB"}).items():
        with pytest.raises(UsageError, match=f"Cannot grant the module m from .*{cause}"):
            Engine(modules={"m": tmp_path / name})
    for modules in (["a.js"], {"m": 1}, {"a b": "a.js"}, {"": "a.js"}):
        with pytest.raises(UsageError, match="yaml"):
            Engine(modules=modules)


async def run_with(bundle, code):
    node()
    async with Engine(modules={"library": MODULES / bundle}) as engine:
        result = await engine.run(code)
    assert result.ok, result.text
    return result.value


@pytest.mark.slow
@pytest.mark.parametrize("build", ["js-yaml.mjs", "js-yaml.cjs.js", "browser/js-yaml.umd.min.js"])
async def test_js_yaml(build):
    code = 'import yaml, {dump} from "library"; const doc = yaml.load("a: &x [1, é]\\nb: *x"); [doc, dump({c: null})]'
    assert await run_with(f"js-yaml/dist/{build}", code) == [{"a": [1, "é"], "b": [1, "é"]}, "c: null\n"]


@pytest.mark.slow
@pytest.mark.parametrize("build", ["es6/luxon.mjs", "node/luxon.js"])
async def test_luxon(build):
    code = """
        import {DateTime} from "library";
        const before = DateTime.fromISO("2026-03-07T12:00", {zone: "America/New_York"}), after = before.plus({days: 1});
        return [after.toISO(), after.diff(before, "hours").hours, after.toFormat("cccc d LLLL, ZZZZ"),
            after.setZone("Asia/Kolkata").toLocaleString(DateTime.DATE_FULL)]
    """
    expected = ["2026-03-08T12:00:00.000-04:00", 23, "Sunday 8 March, EDT", "March 8, 2026"]
    assert await run_with(f"luxon/build/{build}", code) == expected


@pytest.mark.slow
@pytest.mark.parametrize("build", ["esm/browser.js", "umd/index.js"])
async def test_fflate(build):
    code = 'const {gzipSync, strToU8} = require("library"); return gzipSync(strToU8("é".repeat(1000)))'
    assert gzip.decompress(base64.b64decode(await run_with(f"fflate/{build}", code))).decode() == "é" * 1000
