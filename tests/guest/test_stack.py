"""However a script exhausts the stack, that is its own failure."""

import pytest

CHAIN = "let p = function () {}; for (let i = 0; i < 200000; i++) p = new Proxy(p, {});"
NESTED = "let v = []; for (let i = 0; i < 100000; i++) v = [v];"
HELPERS = "let it = [1].values(); for (let i = 0; i < 200000; i++) it = it.map((x) => x);"

PROBES = {
    "recursion": "const f = () => f() + 1; f()",
    "getter": "({get a() { return this.a }}).a",
    "constructor": "class A { constructor() { new A() } }; new A()",
    "async": "const f = async () => await f(); await f()",
    "generator": "function* g() { yield* g() }; g().next()",
    "sort": "const f = () => [1, 2].sort(f); f()",
    "bound": "let f = () => 1; for (let i = 1e5; i--;) Object.defineProperty(f = f.bind(), 'name', {value: ''}); f()",
    "parentheses": "eval('('.repeat(100000) + 1 + ')'.repeat(100000))",
    "blocks": "eval('{'.repeat(100000) + '}'.repeat(100000))",
    "proxy get": f"{CHAIN} p.a",
    "proxy set": f"{CHAIN} p.a = 1",
    "proxy call": f"{CHAIN} p()",
    "proxy keys": f"{CHAIN} Object.keys(p)",
    "iterator next": f"{HELPERS} it.next()",
    "iterator return": f"{HELPERS} it.return()",
    "iterator wrap": "let it = [].values(); for (let i = 2e5; i--;) it = Iterator.from({next: it.next.bind(it)});"
    "it.next()",
    "iterator concat": "let it = [1].values(); for (let i = 0; i < 100000; i++) it = Iterator.concat(it); it.next()",
    "parse arrays": "JSON.parse('['.repeat(1e6) + ']'.repeat(1e6))",
    "parse objects": """JSON.parse('{"é":'.repeat(100000) + 1 + '}'.repeat(100000))""",
    "revive": "JSON.parse('['.repeat(100000) + ']'.repeat(100000), (k, v) => v)",
    "stringify": f"{NESTED} JSON.stringify(v)",
    "replacer": "JSON.stringify(0, () => [0])",
    "toJSON": "JSON.stringify({toJSON() { return JSON.stringify(this) }})",
    "flat": f"{NESTED} v.flat(Infinity)",
    "join": f"{NESTED} String(v)",
    "regex groups": "new RegExp('(?:'.repeat(100000) + ')'.repeat(100000))",
    "regex classes": "new RegExp('['.repeat(100000) + ']'.repeat(100000), 'v')",
}


@pytest.mark.parametrize("name", PROBES)
async def test_overflow_is_catchable(engine, name):
    result = await engine.run(f"try {{ {PROBES[name]} }} catch (error) {{ return error.message }}")
    assert result.ok, result.error
    assert "stack" in result.value
    assert (await engine.run("return 1")).value == 1


@pytest.mark.parametrize("walk", ["Object.getPrototypeOf(p)", "p instanceof Array"])
async def test_overflow_that_quickjs_cannot_see_is_a_script_error(engine, walk):
    result = await engine.run(f"text('before'); {CHAIN} {walk}")
    assert (result.error.kind, result.error.message) == ("script", "RangeError: Maximum call stack size exceeded")
    assert result.output[0].text == "before"
    assert (await engine.run("return 1")).value == 1


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ("() => ", ""), ("`${", "}`")])
async def test_deeply_nested_source_is_a_script_error(engine, opening, closing):
    result = await engine.run(f"return {opening * 100_000} 1 {closing * 100_000}")
    assert result.error.kind == "script"


async def test_ordinary_recursion_fits(engine):
    assert (await engine.run("const f = (n) => n && f(n - 1) + 1; return f(2500)")).value == 2500


async def test_a_long_chain_is_freed_without_recursion(engine):
    assert (await engine.run(f"{NESTED} v = null; return 1")).value == 1
