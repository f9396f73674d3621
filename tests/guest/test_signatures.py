"""Each built-in that Node also has has Node's `name` and `length`, and only classes are constructors."""

import json
import subprocess

import pytest

from guest.levels import run_at_level_1
from npm.programs import node
from toolweave import Engine

# Gives [name, length, whether it is a constructor] for each path. Node is asked for the same paths, since it keeps
# some members elsewhere, as `crypto.subtle` behind a getter of a prototype.
DESCRIBE = """
const roots = {globalThis, TypedArray: Object.getPrototypeOf(Uint8Array)};
const keyOf = name => name.startsWith("Symbol.") ? Symbol[name.slice(7)] : name;
function describe(path) {
  const step = (owner, name) => name.startsWith("get ") || name.startsWith("set ")
    ? owner && Object.getOwnPropertyDescriptor(owner, keyOf(name.slice(4)))?.[name.slice(0, 3)] : owner?.[keyOf(name)];
  const found = path.reduce(step, roots);
  if (typeof found !== "function") return null;
  try { Reflect.construct(Object, [], found) } catch { return [found.name, found.length, false] }
  return [found.name, found.length, true];
}
"""
WALK = """
const paths = [];
function walk(value, path, above) {
  if (Object(value) !== value || above.includes(value)) return;
  if (typeof value === "function") paths.push(path);
  for (const key of Reflect.ownKeys(value)) {
    const member = Object.getOwnPropertyDescriptor(value, key), name = key.description ?? key;
    if (name === "constructor" || name === "tools") continue;
    walk(member.value, [...path, name], [...above, value]);
    if (value === globalThis) continue;
    for (const kind of ["get", "set"]) if (member[kind]) paths.push([...path, `${kind} ${name}`]);
  }
}
for (const name in roots) walk(roots[name], [name], []);
return paths.map(path => [path, describe(path)]);
"""


@pytest.fixture(scope="module")
async def engine():
    async with Engine(timers=True) as opened:
        yield opened


@pytest.mark.slow
async def test_every_function_looks_as_it_does_in_node(engine):
    ours = (await engine.run(DESCRIBE + WALK)).value
    program = f"{DESCRIBE} console.log(JSON.stringify({json.dumps([path for path, _ in ours])}.map(describe)))"
    # In any other program that is not a file, `crypto` is Node's own module.
    theirs = json.loads(subprocess.check_output([node(), "--input-type=module"], input=program, text=True))
    shared = {".".join(path): (our, their) for (path, our), their in zip(ours, theirs, strict=True) if their}
    assert {"globalThis.crypto.subtle.digest", "globalThis.setTimeout", "TypedArray.prototype.sort"} < shared.keys()
    # Node writes a few of its own as plain functions, which makes them constructors. No browser does.
    wanted = {
        path: [name, length, builds and name[0].isupper()] for path, (_, (name, length, builds)) in shared.items()
    }
    assert {path: our for path, (our, _) in shared.items()} == wanted


async def test_a_run_of_level_1_sees_them_as_they_were(engine):
    code = f"""{DESCRIBE}
        const names = ["URL", "URL.parse", "JSON.stringify", "console.info", "console.table", "structuredClone",
          "setTimeout", "clearInterval", "Number.prototype.toLocaleString"];
        return names.map(name => describe(["globalThis", ...name.split(".")]))"""
    assert await run_at_level_1(engine, code) == [
        ["URL", 2, True],
        ["parse", 2, False],
        ["stringify", 3, True],
        ["log", 0, True],
        ["table", 2, True],
        ["structuredClone", 1, True],
        ["", 2, False],
        ["clear", 1, True],
        ["toLocaleString", 2, False],
    ]
