"""A condition reads only what it needs, makes nothing huge, and lets the event loop go on."""

import asyncio
import tracemalloc
from datetime import date
from enum import Enum
from random import Random

import pytest
from pydantic import SecretStr

from toolweave import Policy, Tool
from toolweave_bridge.policy.cel import text
from toolweave_bridge.policy.judging import Case, judge
from toolweave_bridge.policy.policy import rules_of
from toolweave_bridge.slicing import sliced

ANY = Tool(name="any", handler=print)


def judging(when, **arguments):
    policy = Policy(default="deny", rules=[{"when": when, "action": "allow"}])
    return lambda: judge([rules_of(policy)], Case((ANY.name,), True, ANY, arguments, None))


class Unwalkable(list):
    def __iter__(self):
        raise AssertionError("the whole list was read")


def test_only_what_a_condition_names_is_read():
    when = "size(args.ids) == 3 && (args.ids + args.ids)[4] == 2 && has(args.other)"
    assert judging(when, ids=Unwalkable([1, 2, 3]), other=object())().action == "allow"


def test_python_values_are_seen_in_their_json_form():
    colour = Enum("Colour", {"RED": "red"})
    when = "args.day == '2024-02-29' && args.pin == '1' && args.data == 'YQ==' && args.stock == {'red': [1]}"
    arguments = {"day": date(2024, 2, 29), "pin": SecretStr("1"), "data": b"a", "stock": {colour.RED: (1,)}}
    assert judging(when, **arguments)().action == "allow"


@pytest.mark.parametrize(
    "when", ["args.a != '' || true", "!('x' in args.b)", "args.c.all(key, true)", "args.b == args.b"]
)
def test_text_with_a_nul_denies_wherever_it_is_read(when):
    verdict = judging(when, a="ann\0bo", b=["ann\0bo"], c={"ann\0bo": 1})()
    assert (verdict.action, "NUL" in verdict.reason, "ann\0" in verdict.reason) == ("deny", True, False)


@pytest.mark.parametrize(
    "made",
    [
        "args.text.replace('a', args.text)",
        "args.text.replace('', args.text)",
        "args.words.join(args.text)",
        "args.words.map(word, args.text + word)",
        "args.words.map(word, {word: [args.text + word]})",
        "args.text.replace('a', 'aaaaaa').split('')",
        "'%s'.format([args.words.map(word, args.rows)])",
        "[args.text]" + ".map(x, x + x)" * 20,
    ],
)
def test_two_arguments_cannot_multiply(made):
    long = "a" * 200_000
    work = judging(f"size({made}) > 0", text=long, words=["w"] * 5000, rows=[long])
    tracemalloc.start()
    try:
        reason, (_, peak) = work().reason, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reason.endswith("it makes a value that is too large")
    assert peak < 100 << 20


@pytest.mark.parametrize(
    ("pattern", "cause"), [("a" * 3000, "2048 characters"), ("[ab]{900}c", "too large for its text")]
)
def test_a_pattern_from_a_script_is_bounded(pattern, cause):
    assert cause in judging("args.text.matches(args.pattern)", text="a" * 10**6, pattern=pattern)().reason


@pytest.mark.parametrize(
    "when",
    [
        "!(0 in args.ids)",
        "args.ids == args.ids",
        "args.table == args.table",
        "!has(args.table.absent)",
        "args.words.join() != ''",
        "'%s'.format([args.words]) != ''",
        "args.text.replace('a', 'b') != ''",
        "!args.text.matches('b')",
        "[1, 2, 3].all(x, [1, 2, 3].all(y, args.text.upperAscii() != ''))",
    ],
)
async def test_long_work_lets_the_loop_turn(when):
    large = {"ids": [1] * 200_000, "words": ["a"] * 100_000, "table": dict.fromkeys(map(str, range(100_000)))}
    task = asyncio.ensure_future(sliced(judging(when, text="a" * 5_000_000, **large)))
    await asyncio.sleep(0)
    assert not task.done()
    assert (await task).action == "allow"


def test_text_in_chunks_gives_what_python_gives_whole(monkeypatch):
    monkeypatch.setattr(text, "_CHUNK", 3)
    random = Random(1)
    for _ in range(3000):
        whole, old = ("".join(random.choices("aa b", k=random.randint(1, most))) for most in (60, 3))
        limit = random.choice([-1, 5, 9])
        assert text.replace(whole, old, "<a>", limit) == whole.replace(old, "<a>", limit)
        assert text.trim(padded := " " * limit + old + " " * limit) == padded.strip()
