"""Our sort, our short copies and our shortcut for regular expressions, against Node."""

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
  found.push([match && [match.index, ...match], expression.lastIndex, text.replace(new RegExp(pattern, "g"), "-")]);
}
for (let n = 0; n < 300; n++) {
  const rows = some(n, id => ({id, key: [below(9), id, -id][n % 3]}));
  found.push(rows.toSorted((a, b) => a.key - b.key).map(row => row.id));
  found.push([undefined, ...rows.map(row => row.key)].sort());
  const text = some(n, () => pick([..."abcdefgh"])).join("");
  found.push([text.slice(below(n + 1)), text].join("") + text, [...new Uint8Array(some(n, i => i)).slice(1)]);
}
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
