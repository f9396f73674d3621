"""Mangled scripts, through source preparation and the real VM."""

import tomllib
from pathlib import Path

from fuzz.mutation import mutate_bytes
from toolweave import Limits

_FILES = (Path(__file__).parents[1] / "cases").glob("*.toml")
_TYPED = """```ts
// @options: {"timeout_ms": 5000}
interface A<T extends {a?: 1}> extends B { [k: string]: `a${T}` }
type C = keyof typeof x extends infer U ? (a: U) => void : new () => readonly [a?: 1, ...b: 2[]];
enum E { A = 1, B }
abstract class D<T> extends Array<T> implements A<T> { private x!: T; constructor(public y?: number) { super() } }
export default async function main<T>(a: T, {b}: any = {}): Promise<T> { return (<any>a! as T) satisfies T }
```"""
_MARKS = "( ) { } [ ] < > ` ${ ' / /* */ // => ?. ! : ; ``` #! \\ \\u{ ... @ #x 1n \n \r \0 \ufeff \u2028"
_KEYWORDS = "as type enum class function async await return export default import"
_WORDS = [word.encode() for word in (*_MARKS.split(" "), *(f" {k} " for k in _KEYWORDS.split()), "// @options: {")]
_LIMITS = Limits(fuel=300_000_000, memory=16 << 20, timeout=0.5, calls=20)


def _scripts_in(value):
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [member.encode()] if key == "script" else _scripts_in(member)


_SEEDS = [script for file in sorted(_FILES) for script in _scripts_in(tomllib.loads(file.read_text()))]


async def mangled_script(engine, random, folder):
    """It may fail in any way but one that blames the sandbox, which is how a trap or a dead worker shows."""
    seed = _TYPED.encode() if random.random() < 0.3 else random.choice(_SEEDS)
    source = mutate_bytes(random, seed, [*_SEEDS, _TYPED.encode()], _WORDS).decode(errors="surrogateescape")
    result = await engine.run(source, limits=_LIMITS)
    assert not result.error or result.error.kind in ("script", "budget", "timeout"), (source, result.error)
    result.model_dump_json()
