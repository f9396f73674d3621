"""A corrected script takes the writes that its failed forerunner finished."""

import re

import pytest

from durable import bank
from toolweave import Decision, Limits, UsageError


def paying(*names):
    return f"for (const to of {list(names)}) await tools.pay({{to}});"


def statuses(result):
    return [call.status for call in result.calls]


async def test_the_model_is_told_how_to_reuse(engine, session, tmp_path):
    code = "for (let n = 1; n <= 50; n++) await tools.pay({to: %s})"
    failed = await engine.call("codemode", {"code": code % "n == 40 ? n : `${n}`"}, session=session, deps=tmp_path)
    assert "These writes finished" in failed.text
    assert "29 more of pay" in failed.text
    line = re.search("// @options: .*", failed.text)[0]
    fixed = await engine.call("codemode", {"code": f"{line}\n{code % '`${n}`'}"}, session=session, deps=tmp_path)
    assert statuses(fixed) == ["reused"] * 39 + ["ok"] * 11
    assert bank.marks(tmp_path) == [str(n) for n in range(1, 51)]
    assert statuses(await engine.replay(fixed.run_id, session=session)) == statuses(fixed)


async def test_each_write_is_taken_once_and_is_free(engine, session, tmp_path):
    options = {"session": session, "deps": tmp_path}
    await engine.run(paying("a", "a", "b") + "await tools.rate(); throw 1", run_id="old", **options)
    code = "await tools.rate();" + paying("b", "a", "a", "a")
    result = await engine.run(code, reuse="old", limits=Limits(calls=2), **options)
    assert statuses(result) == ["ok", "reused", "reused", "reused", "ok"]
    assert bank.marks(tmp_path) == list("aaba")


@pytest.mark.parametrize("by_line", [False, True])
async def test_random_arguments_match_again(engine, session, tmp_path, by_line):
    code, options = "await tools.pay({to: `${Math.random()}`});", {"session": session, "deps": tmp_path}
    await engine.run(code + "throw 1", run_id="old", **options)
    line = '// @options: {"reuse": "old"}\n' * by_line
    assert statuses(await engine.run(line + code, reuse=None if by_line else "old", **options)) == ["reused"]


async def test_a_chain_of_corrections_loses_no_write(engine, session, tmp_path):
    options = {"session": session, "deps": tmp_path}
    await engine.run(paying("a", "b") + "throw 1", run_id="one", **options)
    await engine.run("syntax error", run_id="two", reuse="one", **options)
    third = await engine.run(paying("a", "c") + "throw 1", run_id="three", reuse="two", **options)
    assert "did not make again, and which stand: 1" in third.text
    assert (await engine.run(paying("a", "b", "c", "d"), reuse="three", **options)).ok
    assert bank.marks(tmp_path) == list("abcd")


async def test_a_syntax_error_beneath_the_options_line_still_points_to_the_writes(engine, session, tmp_path):
    options = {"session": session, "deps": tmp_path}
    await engine.run(paying("a") + "throw 1", run_id="one", **options)
    second = await engine.run('// @options: {"reuse": "one"}\nsyntax error', **options)
    line = re.search('// @options: {"reuse.*', second.text)[0]
    assert statuses(await engine.run(f"{line}\n{paying('a')}", **options)) == ["reused"]


async def test_reusing_a_run_twice_does_not_repeat_its_heirs_writes(engine, session, tmp_path):
    options = {"session": session, "deps": tmp_path}
    await engine.run(paying("a") + "throw 1", run_id="one", **options)
    await engine.run(paying("a", "b") + "throw 1", run_id="two", reuse="one", **options)
    assert (await engine.run(paying("a", "b", "c"), reuse="one", **options)).ok
    assert bank.marks(tmp_path) == list("abc")


async def test_it_pauses_at_an_uncertain_write(engine, tmp_path):
    code = paying("a") + "await tools.crash();" + paying("b")
    assert await bank.was_killed(tmp_path, code=code)
    options = {"session": await engine.session(tmp_path, id="s"), "deps": tmp_path}
    paused = await engine.run(code, run_id="new", reuse="run", **options)
    assert [run.run_id for run in await engine.unfinished(options["session"])] == ["new"]
    denied = await engine.resume("new", decisions={paused.pending[0].id: Decision("deny")}, **options)
    assert statuses(denied) == ["reused", "uncertain"]
    again = await engine.run(code, reuse="new", **options)
    done = await engine.resume(again.run_id, decisions={again.pending[0].id: Decision("resolve")}, **options)
    assert (done.ok, bank.marks(tmp_path)) == (True, ["a", "crash", "b"])


async def test_an_unknown_run_cannot_be_reused(engine, session, tmp_path):
    with pytest.raises(UsageError, match="no run absent"):
        await engine.run("1", session=session, reuse="absent")
    for options in ({"session": session}, {}):
        result = await engine.run('// @options: {"reuse": "../x"}\n' + paying("a"), deps=tmp_path, **options)
        assert "Cannot reuse" in result.error.message
    assert bank.marks(tmp_path) == []
