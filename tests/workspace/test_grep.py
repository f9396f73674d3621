import pytest

from toolweave._workspace import patterns, searching
from toolweave_bridge.errors import ToolError


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"pattern": "a.b"}, "src/x.py:1: a.b\nsrc/x.py:2: a-b\ntop.md:1: a.b"),
        ({"pattern": "a.b", "literal": True}, "src/x.py:1: a.b\ntop.md:1: a.b"),
        ({"pattern": "é", "ignoreCase": True}, "top.md:2: É"),
        ({"pattern": "é"}, "No matches found"),
        ({"pattern": "-", "path": "src"}, "x.py:2: a-b"),
        ({"pattern": "-", "path": "src/x.py"}, "x.py:2: a-b"),
        ({"pattern": "a", "glob": "*.{md,txt}"}, "top.md:1: a.b"),
        ({"pattern": "a", "glob": "!src"}, "top.md:1: a.b"),
        ({"pattern": r"b\sa"}, "No matches found"),
        ({"pattern": "^$"}, "No matches found"),
    ],
)
async def test_arguments(call, save, arguments, expected):
    save({"src/x.py": "a.b\na-b\n", "top.md": "a.b\nÉ"})
    assert await call("grep", **arguments) == expected


@pytest.mark.parametrize("block_length", [1, 7, 1000])
@pytest.mark.parametrize("context", [0, 1, 3])
async def test_context_lines_come_once_and_in_order(call, save, monkeypatch, block_length, context):
    monkeypatch.setattr(searching, "_BLOCK_LENGTH", block_length)
    hits = {1, 9, 11, 12, 30}
    lines = {n: "hit" if n in hits else "x" * (n % 3) for n in range(1, 32)}
    save({"a": "".join(f"{line}\n" for line in lines.values())})
    near = [n for n in lines if any(abs(n - hit) <= context for hit in hits)]
    expected = [f"a:{n}: hit" if n in hits else f"a-{n}- {lines[n]}" for n in near]
    assert await call("grep", pattern="hit", context=context) == "\n".join(expected)


async def test_the_limit_is_reported_only_when_it_cuts(call, save):
    save({"a": "x\nx\n"})
    assert await call("grep", pattern="x", limit=2) == "a:1: x\na:2: x"
    assert (await call("grep", pattern="x", limit=1)).startswith("a:1: x\n\n[1 matches limit reached")


async def test_a_long_line_is_searched_whole_and_shown_cut(call, save):
    save({"a": "x" * 200_000 + "end"})
    assert (await call("grep", pattern="end")).startswith(f"a:1: {'x' * 500}... [truncated]\n\n[Long lines")


async def test_a_line_too_long_to_search_is_reported(call, save, monkeypatch):
    monkeypatch.setattr(patterns, "_MAX_LINE_LENGTH", 10)
    save({"a": "x" * 50 + "end\nend\n"})
    expected = "a:2: end\n\n[Lines over 10 characters were searched only in part: a]"
    assert await call("grep", pattern="end") == expected


async def test_a_pattern_that_would_backtrack_finishes(call, save):
    save({"a": "a" * 100_000 + "!"})
    assert await call("grep", pattern="^(a+)+$") == "No matches found"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"pattern": "f("}, r"missing \).*literal: true"),
        ({"pattern": "a(?=b)"}, "no lookahead"),
        ({"pattern": r"a\nb"}, "one line at a time"),
        ({"pattern": "a" * 9000}, "at most 8192 characters"),
        ({"pattern": "a", "glob": "{a"}, "Invalid glob"),
        ({"pattern": "a", "path": "missing"}, "Cannot search missing: no such file"),
    ],
)
async def test_bad_arguments_name_the_cause(call, arguments, cause):
    with pytest.raises(ToolError, match=cause):
        await call("grep", **arguments)
