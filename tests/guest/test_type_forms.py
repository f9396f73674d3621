"""Types in brackets, `using` and their like come out of our type remover as they come out of TypeScript's compiler."""

import re
import subprocess

import pytest

from guest.levels import run_at_level_1
from npm.programs import MODULES, node

TYPES = """
    (string | null)  ·  ((b: number) => number)  ·  (A | B)[]  ·  (typeof x)[number]  ·  (() => void)  ·  () => void
    (a) => void  ·  (a: A) => (B | C)  ·  (A & B) | (C | D)  ·  keyof (A | B)  ·  readonly (A | B)[]  ·  ({a: 1})
    ({a: 1} | null)  ·  ([a, , b]) => void  ·  ({a}) => void  ·  ({a}: T) => void  ·  ({a, b: [c], ...d}) => void
    ({a: string; b: number})  ·  ({a?: string})  ·  ({[key: string]: T})  ·  ([1, 2])  ·  ([A, B?])  ·  ([a: A, b: B])
    (a, b) => void  ·  (a?) => void  ·  (...a) => void  ·  (this: X) => void  ·  new () => (A | B)  ·  (new () => A)
    <T>(a: T) => (T | null)  ·  (A extends B ? C : D)  ·  A extends (infer U)[] ? U : (C | D)  ·  (A<B>)  ·  (A.B)
    Promise<(A)>  ·  ("a" | "b")  ·  (1)  ·  (-1)  ·  ((A))  ·  (void)  ·  (null)  ·  (`a${B}`)  ·  (A[])  ·  (keyof A)
    (typeof x)  ·  (| A | B)  ·  ({a: A}[])  ·  ({f(): void})  ·  (readonly A[])
"""
PLACES = [
    "const f = (x): TYPE => x;",
    "const f = async <T,>(x: T): TYPE => { return x };",
    "const f = c ? (x): TYPE => x : y;",
    "function f(x): TYPE { return x }",
    "let v: TYPE = 1;",
    "const v = x as TYPE;",
    "class K { m(x): TYPE { } p: TYPE }",
]
STATEMENTS = [
    "const f = (x): x is (A | B) => true;",
    "await using r: R = open();",
    "await using a: A = f(), b: (B | null) = g<B>();",
    "await using r = open() as R;",
    "using r: R = open();",
    "for (await using r of all as R[]) {}",
    "for await (await using r of all as R[]) {}",
    "for (using r of all as R[]) {}",
    "await using\nr as T;",
    "await using in (x as T);",
    "let using: T = 1; await using; await using(x); await using[0];",
    "const v = c ? (a) : (b) => (c as T);",
    "switch (x as T) { case (a): (b) => c }",
    "const g = f<T> ?? h, i = f<T> || h, j = c ? f<T> : h;",
]


def essence(code):
    return re.sub(r'[\s;()]|"use strict"', "", code)


@pytest.mark.slow
async def test_types_are_removed_as_the_compiler_removes_them(engine, tmp_path):
    types = re.split(r"\s*[·\n]\s*", TYPES.strip())
    forms = [*STATEMENTS, *(place.replace("TYPE", written) for written in types for place in PLACES)]
    functions = [f"async function form() {{ {form} }}" for form in forms]
    for number, function in enumerate(functions):
        (tmp_path / f"{number}.ts").write_text(function)
    compiler = [node(), MODULES / "typescript" / "bin" / "tsc", "--noCheck", "--target", "esnext"]
    subprocess.run([*compiler, *tmp_path.iterdir()], cwd=tmp_path, check=True)
    different = []
    for number, function in enumerate(functions):
        result = await engine.run(f"{function}\nreturn `${{form}}`")
        if not result.ok or essence(result.value) != essence((tmp_path / f"{number}.js").read_text()):
            different.append(function)
    assert different == []


BRACKETS = "const add = (a: number): ((b: number) => number) => (b) => a + b; return add(1)(2)"
USING = """const log: string[] = [];
    { await using held: AsyncDisposable = {async [Symbol.asyncDispose]() { log.push("closed") }}; log.push("used") }
    return log"""


@pytest.mark.parametrize(("code", "value"), [(BRACKETS, 3), (USING, ["used", "closed"])])
async def test_they_run_but_not_in_a_run_of_level_1(engine, code, value):
    assert (await engine.run(code)).value == value
    assert "SyntaxError" in await run_at_level_1(engine, code)
