"""The functions of ours that take the place of QuickJS's, against Node."""

import json
import subprocess

import pytest

from npm.programs import node

SCRIPT = r"""
let seed = 1;
const below = n => (seed = seed * 48271 % 2147483647) % n;
const pick = list => list[below(list.length)];
const some = (n, make) => Array.from({length: n}, (_, i) => make(i));
const found = [];
const atoms = ["a", "b", "é", "Ā", "(a)", "(?:ab|c)", "(?<=b)a", ".", "[ab]", "\\1"];
const marks = ["(?=a)", "(?!b)", "\\b", "^", "$", "|"];
const part = () => below(4) ? pick(atoms) + pick(["", "", "?", "*", "+", "{0}", "{2}", "{0,2}"]) : pick(marks);
for (let n = 0; n < 4000; n++) {
  const pattern = some(1 + below(3), part).join("") + "(x)?";
  const text = some(below(70), () => pick([..."     xxcbaAé\n", n % 9 ? " " : "Ā"])).join("");
  const expression = new RegExp(pattern, pick(["", "g", "y", "i", "m", "gu", "s"]));
  expression.lastIndex = below(75);
  const match = expression.exec(text);
  found.push([expression.test(text), new RegExp(pattern).test(text.padEnd(2000).slice(1))]);
  found.push([match && [match.index, ...match], expression.lastIndex, text.replace(new RegExp(pattern, "g"), "-")]);
}
for (let n = 0; n < 300; n++) {
  const rows = some(n, id => ({id, key: [below(9), id, -id][n % 3]}));
  found.push(rows.toSorted((a, b) => a.key - b.key).map(row => row.id));
  found.push([undefined, ...rows.map(row => row.key)].sort());
  const text = some(n, () => pick([..."abcdefgh"])).join("");
  found.push([text.slice(below(n + 1)), text].join("") + text, [...new Uint8Array(some(n, i => i)).slice(1)]);
}
for (let n = 0; n < 20000; n++) {
  const x = pick([1, -1]) * (below(1e9) + pick([0, 0.5, 0.125, below(1e9) / 1e9])) * Number(`1e${below(24) - 16}`);
  found.push([`${x}`, x.toFixed(below(21)), (below(2000) / 8).toFixed(below(3))]);
  found.push((1 - 1 / 2 ** below(50)).toFixed(below(9)));
}
const parts = [0, -7, -(2 ** 31), 2 ** 31, -0, 1.5, NaN, "", "a", "é", "Ā", "x".repeat(250), null, [1], 5n];
for (let n = 0; n < 3000; n++) {
  const [a, b, c] = some(3, () => pick(parts));
  const letters = [..."ab,,é\0", n % 3 ? "b" : pick(["Ā", "Ĭ", "😀"])];
  const text = some(below(60), () => pick(letters)).join("").repeat(pick([1, 1, 40])).slice(below(3));
  const sought = pick([...letters, "Ĭ", "a,", ""]);
  found.push([`${a}-${b}${c}`, "".concat(a, b), text.indexOf(sought, below(70))]);
  found.push(text.split(sought || ",").slice(0, 9));
}
for (let n = 0; n < 2000; n++) {
  const entries = some(below(12), () => [pick([..."abcdefghijk", "1", "length"]), n]);
  const made = Object.fromEntries(entries);
  if (!below(3)) delete made[pick([..."abc"])];
  if (!below(5)) Object.freeze(made);
  found.push([made, {...made, a: 1, z: 2}, Reflect.defineProperty(made, "z", {value: 1, enumerable: true}), made]);
}
class Closed extends Array { constructor() { super(); Object.preventExtensions(this) } }
try { Closed.from([1]) } catch (error) { found.push(error.name) }
const counting = /a/, seen = [];
counting.lastIndex = {valueOf: () => seen.push("lastIndex")};
counting.test("a");
const {exec} = RegExp.prototype;
RegExp.prototype.exec = () => (seen.push("exec"), null);
const fooled = /a/.test("a");
RegExp.prototype.exec = exec;
found.push([seen, fooled]);
return JSON.stringify(found);
"""


@pytest.mark.slow
async def test_they_give_what_node_gives(engine):
    theirs = subprocess.check_output([node(), "-e", f"console.log((() => {{{SCRIPT}}})())"])
    assert json.loads((await engine.run(SCRIPT)).value) == json.loads(theirs)


async def test_a_comparison_that_lies_or_throws_loses_no_item(engine):
    code = """
        const items = Array.from({length: 500}, (_, n) => n);
        items.sort(() => Math.random() - 0.5);
        let left = 700;
        try { items.sort((a, b) => { if (!left--) throw 1; return a - b }) } catch {}
        return items"""
    assert sorted((await engine.run(code)).value) == list(range(500))


async def test_careless_comparisons_sort_as_they_do_on_pi(engine):
    code = """return [
        [3, 1, 2].sort((a, b) => a > b),
        ["b", "c", "a"].sort((a, b) => a > b ? 1 : 0),
        [{k: 1, id: "x"}, {k: 1, id: "y"}].sort((a, b) => a.k > b.k ? 1 : -1).map(row => row.id)]"""
    assert (await engine.run(code)).value == [[1, 2, 3], ["a", "b", "c"], ["x", "y"]]


async def test_a_result_is_resolved_as_any_value_is(engine):
    code = """
        const plain = await tools.echo({value: {then: 1}});
        Array.prototype.then = (resolve) => resolve("adopted");
        const adopted = await tools.echo({value: []});
        return {plain, adopted}"""
    assert (await engine.run(code)).value == {"plain": {"then": 1}, "adopted": "adopted"}
