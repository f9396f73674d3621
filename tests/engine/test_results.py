"""`RunResult`, its text, and progress."""

import json

import pytest

from cases.fixtures import TOOLS as TOOLS
from toolweave import Limits, RunResult


async def test_a_result_survives_json(engine):
    code = 'text("a"); console.log("b", 1); return tools.echo({value: 2n ** 80n})'
    result = await engine.run(code, run_id="r")
    assert RunResult.model_validate_json(result.model_dump_json()) == result
    data = json.loads(result.model_dump_json())
    assert (data["run_id"], data["status"], data["ok"], data["error"]) == ("r", "completed", True, None)
    assert data["value"] == data["calls"][0]["arguments"]["value"] == 2**80
    assert [(item["type"], item["text"]) for item in data["output"]] == [("text", "a"), ("console", "b 1")]
    assert data["text"] == f"Script completed\na\nb 1\n{2**80}"


async def test_usage_counts_what_crossed(engine):
    usage = (await engine.run('await tools.echo({value: "abc"})')).usage
    assert (usage.calls, usage.bytes_out, usage.bytes_in) == (1, len('{"value":"abc"}'), len('"abc"'))
    assert min(usage.fuel, usage.peak_memory, usage.wall_ms) > 0


async def test_long_arguments_are_cut_in_the_record(engine):
    arguments = (await engine.run('await tools.echo({value: "é".repeat(5000)})')).calls[0].arguments
    assert arguments.startswith('{"value":"éé') and len(arguments.encode()) < 2100


async def test_a_failure_keeps_the_output_and_names_finished_writes(engine):
    result = await engine.run('text("so far"); await tools.note({text: "a"});\nthrow new Error("oops")')
    assert (result.ok, result.error.kind) == (False, "script")
    assert "codemode.js:2" in result.error.stack
    assert all(part in result.text for part in ("so far", "oops", 'not undone:\n- note {"text":"a"}'))


async def test_a_failure_that_repeats_is_listed_once(engine):
    code = "for (const a of [...Array(30).fill(0), ...Array(12).keys()]) await tools.add({a}).catch(() => {})"
    listed = [line for line in (await engine.run(code)).text.splitlines() if line.startswith("- ")]
    assert listed[0].startswith('- add {"a":0}, 31 times: ') and listed[1].startswith('- add {"a":1}: ')
    assert (len(listed), listed[-1]) == (11, "- and 2 more of add")


@pytest.mark.parametrize(
    "items", ["['a'.repeat(5000)]", "Array(3000).keys()", "Array(3000).fill('')", "[1, 'b'.repeat(900), 2]"]
)
async def test_long_output_keeps_its_start_and_end(engine, items):
    result = await engine.run(f"for (const item of {items}) text(item)", limits=Limits(output_tokens=150))
    whole = "\n".join(item.text for item in result.output)
    start, end = result.text.removeprefix("Script completed\n").rpartition("\n")[0].split("…[")
    end = end.partition(", cut]…")[2]
    assert whole.startswith(start) and whole.endswith(end)
    assert 590 < len(result.text) <= 600 and len(end) > 100


@pytest.mark.parametrize("tokens", [1, 5, 10, 100])
async def test_text_fits_any_budget(engine, tokens):
    limits = Limits(output_tokens=tokens)
    script = await engine.run('text("x".repeat(999)); throw new Error("y".repeat(999))', limits=limits)
    direct = await engine.call("echo", {"value": "x" * 999}, limits=limits)
    assert 0 < len(script.text) <= 4 * tokens and 0 < len(direct.text) <= 4 * tokens


async def test_an_error_is_not_crowded_out_by_output(engine):
    result = await engine.run('text("x".repeat(9999)); throw new Error("oops")', limits=Limits(output_tokens=100))
    assert "Script error: Error: oops" in result.text


@pytest.mark.parametrize(
    ("name", "arguments", "ok", "text"),
    [
        ("add", {"a": 1, "b": 2}, True, "3"),
        ("echo", {"value": "plain"}, True, "plain"),
        ("fail", {"message": "no"}, False, "Error: ValueError: no"),
        ("add", [1, 2], False, "Error: Invalid arguments for add"),
        ("codemode", {"code": "return 1"}, True, "Script completed\n1"),
        ("codemode", {"script": "return 1"}, False, "Script failed\nScript error: codemode takes the script"),
    ],
)
async def test_any_call_of_a_model_gives_text(engine, name, arguments, ok, text):
    result = await engine.call(name, arguments)
    assert result.ok is ok and result.text.startswith(text)


async def test_progress_reports_each_call_as_it_is_made_and_as_it_ends(engine):
    seen = []
    await engine.run("await tools.echo(); await tools.add()", run_id="r", progress=seen.append)
    assert {progress.run_id for progress in seen} == {"r"}
    steps = [(progress.call.id, progress.call.status) for progress in seen]
    assert steps == [("r/1", "pending"), ("r/1", "ok"), ("r/2", "pending"), ("r/2", "invalid")]


async def test_a_progress_callback_that_raises_is_only_logged(engine, caplog):
    assert (await engine.run("return tools.echo({value: 1})", progress=lambda progress: 1 / 0)).value == 1
    assert "ZeroDivisionError" in caplog.text
