"""`check` reports the calls whose written arguments can never be valid, and no others."""

import json
from random import Random
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, model_validator

from checked_tools import EXAMPLES, PREAMBLE, mutated, schema_tool, spelled
from toolweave import Engine, tool

TOOLS = [one for one, _ in EXAMPLES]
WRONG = 'tools.refund({order: 1, amount: "ten"})'


@pytest.fixture(scope="module")
async def engine():
    async with Engine(tools=TOOLS) as opened:
        yield opened


async def compare(engine, calls):
    """Give for each call what `check` says of it, and the message with which it is invalid in a run, or None."""
    lines = [f"try {{ await {call}; ends.push(null) }} catch (error) {{ ends.push(error.message) }}" for call in calls]
    code = "\n".join([f"{PREAMBLE} const id = 1, ends = [];", *lines, "return ends"])
    found, result = await engine.check(code), await engine.run(code)
    assert (found.error, result.error) == (None, None)
    reported = {call["line"] - 2: call["message"] for call in found.invalid}
    assert all(message.startswith("Invalid arguments for") for message in result.value if message), result.value
    return [(reported.get(index), message) for index, message in enumerate(result.value)]


@pytest.mark.parametrize(
    "call",
    [
        'tools.refund({amount: "ten", order: id})',
        "tools.refund({amount: -1.5, order: id})",
        "tools.refund({order: no ? 1 : 2, amount: 501})",
        'tools.refund({amount: same(1), color: "green", order: none?.id ?? 1})',
        "tools.refund({order: id})",
        "tools.refund({order: id, amount: undefined})",
        "tools.refund({order: id, amount: 1, note: [id]})",
        "tools.refund({order: id, amount: {dollars: id}})",
        "tools.refund({order: id, amount: 1, amount: 0})",
        "tools.refund({...same({order: 1}), amount: `ten`})",
        'tools.refund({[same("order")]: 1, amount: 0})',
        "tools.refund({order: 9007199254740993, amount: 1})",
        "tools.refund({order: 1, amount: -5n})",
        "tools.refund()",
        "tools.refund(null)",
        "tools.refund(5)",
        "tools.refund([id])",
        'tools["Refund"]("text", {order: 1, amount: 1})',
        'tools.adopt({pet: {kind: "cat", lives: 10, name: id}})',
        'tools.adopt({pet: {kind: "cow", lives: id}})',
        "tools.adopt({pet: {lives: id}})",
        'tools.adopt({pet: {kind: "dog"}, other: {kind: "dog", name: `${id}`, age: 1}})',
        'tools.adopt({pet: {kind: "dog"}, other: [id, "a"]})',
        f'tools.adopt({{pet: {{kind: "dog"}}, other: [id, {"1, " * 40} "a"]}})',
        "tools.rename({who: {name: `${id}`}})",
        'tools.rename({who: {user_id: id}, exact: {count: "1", day: "2020-01-02", pair: [id, "a"]}})',
        'tools.rename({who: {user_id: id}, exact: {count: 1, day: "2020-01-02", pair: [id]}})',
        *(
            f"tools.{name}({arguments})"
            for name in ("shop", "foreign")
            for arguments in (
                '{order: id, color: "green"}',
                "{order: id, colour: 1}",
                '{order: id, pet: {kind: "cat", lives: -1}}',
                '{order: 1, pet: {kind: "cow", lives: id}}',
                '{order: 1, pet: {kind: "dog", name: 5, lives: same()}}',
                "{order: 1, tree: {size: id, children: [{size: id}, {children: [same({size: 1})]}]}}",
                "{order: 1, pair: [id, 2]}",
                "{order: 1, tags: {first: id}}",
            )
        ),
        "tools.shop({color: same('red')})",
        "tools.older({pair: [id, 2]})",
    ],
)
async def test_a_call_that_cannot_be_valid_is_reported_in_the_words_of_a_run(engine, call):
    [(reported, real)] = await compare(engine, [call])
    assert real and reported == real


@pytest.mark.parametrize(
    "code",
    [
        'tools.refund({order: "1", amount: "2.5"})',
        "tools.refund({order: 1, amount: 1, note: same()})",
        "tools.refund({order: 1, amount: 1, get color() { delete this.note }, note: 1})",
        "tools.refund({toJSON: () => ({order: 1, amount: 1}), note: 1})",
        "tools.refund({...{toJSON: () => ({order: 1, amount: 1})}, note: 1})",
        "tools.refund({__proto__: {toJSON: () => ({order: 1, amount: 1})}})",
        "tools.refund(...[{order: 1, amount: 1}])",
        "tools.refund.call(5, {order: 1, amount: 1})",
        "tools.refund.bind(5)({order: 1, amount: 1})",
        "(yes ? same : tools.refund)(5)",
        "((tools) => tools.refund(5))({refund: same})",
        "((undefined) => tools.refund({order: 1, amount: undefined}))(1)",
        "(() => { with ({tools: {refund: same}}) tools.refund(5) })()",
        "(tools = {refund: same}, tools.refund(5))",
        "(globalThis['tools'] = {refund: same}, tools.refund(5))",
        "(eval('tools = {refund: same}'), tools.refund(5))",
        "tools.foreign({color: same(null)})",
        "tools.shop({order: id, color: null})",
        "tools.conditional({kind: same('cat'), lives: 1})",
        "tools.older({at: {x: id}, tags: ['a', id]})",
        "tools.inner({at: {x: id}})",
    ],
)
async def test_a_call_that_succeeds_is_not_reported(engine, code):
    assert await compare(engine, [code]) == [(None, None)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("called", "example"), EXAMPLES, ids=[one.name for one in TOOLS])
async def test_check_agrees_with_a_run_on_generated_calls(engine, called, example, seed):
    random = Random(seed)
    values = [mutated(example, random) for _ in range(300)]
    literal = await compare(engine, [f"tools.{called.name}({json.dumps(value)})" for value in values])
    calls = [f"tools.{called.name}({spelled(value, random)})" for value in values]
    mixed = await compare(engine, calls)

    assert [bool(real) for _, real in mixed] == [bool(real) for _, real in literal]
    assert [call for call, (reported, real) in zip(calls, mixed, strict=True) if reported and not real] == []
    assert any(reported for reported, _ in mixed) and not all(real for _, real in mixed)
    for value, (reported, real) in zip(values, literal, strict=True):
        # Only its own code can tell all that this tool refuses.
        assert (real or not reported) if called.name == "lenient" else reported == real, value


@pytest.mark.parametrize(
    "code",
    [
        f"const a: number = 1\nawait {WRONG} as void",
        'type Order = {id: number}\ntools.refund<Order>({order: 1 as number, amount: "ten" satisfies string}!)',
        f"```js\n{WRONG}\n```",
        f'// @options: {{"timeout_ms": 1000}}\n{WRONG}',
        f"export default async function () {{\n  return {WRONG}\n}}",
        f"async () => {{ for (const [a = 1] of []) try {{\n  {WRONG} }} finally {{}} }}",
        f"class A {{\n  field = {WRONG} }}",
        f"await Promise.all([tools.refund({{order: 1, amount: 1}}),\n  {WRONG}])",
        f"function* all() {{ yield* [];\n  yield {WRONG} }}",
        'const all = async (id) =>\n  tools.refund({\n    order: await id,\n    amount: "ten",\n  })',
    ],
)
async def test_every_form_of_script_is_checked(engine, code):
    found = await engine.check(code)
    assert (found.ok, [(call["tool"], call["line"]) for call in found.invalid]) == (False, [("refund", 2)])


async def test_a_script_that_imports_is_checked(tmp_path):
    (tmp_path / "one.js").write_text("export default 1")
    async with Engine(tools=TOOLS, modules={"one": tmp_path / "one.js"}) as engine:
        found = await engine.check('import one from "one"\ntools.refund({order: one, amount: "ten"})')
    assert [call["line"] for call in found.invalid] == [2]


async def test_a_call_within_the_arguments_of_another_is_reported_too(engine):
    found = await engine.check(f"tools.shop({{order: await\n{WRONG}, color: 1}})\n" + "\n" * 300 + WRONG)
    assert [(call["tool"], call["line"]) for call in found.invalid] == [("shop", 1), ("refund", 2), ("refund", 303)]


async def test_none_of_a_tools_own_code_runs():
    ran = []

    class Note(BaseModel):
        size: Annotated[int, AfterValidator(ran.append)]
        tags: list[str] = Field(default_factory=lambda: ran.append("default"))

        def model_post_init(self, context):
            ran.append("post_init")

        @model_validator(mode="after")
        def note(self):
            ran.append("after")

    @tool
    async def save(note: Note, count: int):
        ran.append("tool")

    calls = ["{note: {size: 1}, count: 1}", "{note: {size: 1}, count: id}", '{note: {size: "a"}, count: id}']
    async with Engine(tools=[save]) as engine:
        found = await engine.check("\n".join(f"tools.save({arguments})" for arguments in calls))
    assert ([call["line"] for call in found.invalid], ran) == ([3], [])


async def test_a_secret_is_masked_as_in_a_run():
    closed = {"properties": {"token": {"additionalProperties": False, "properties": {"a": {}}}}}
    async with Engine(tools=[schema_tool("log_in", closed, secret=["token"])]) as engine:
        [(reported, real)] = await compare(engine, ['tools.log_in({token: {hunter2hunter2: "hunter2hunter2"}})'])
    assert reported == real and "hunter2" not in reported


async def test_what_cannot_be_sent_or_judged_does_not_stop_the_check():
    deep = "[" * 300 + "]" * 300
    calls = [f"refund({{order: {deep}, amount: 1}})", "refund({order: 1e999, amount: 1})", "broken({})", "refund`a`"]
    async with Engine(tools=[*TOOLS, schema_tool("broken", {"$ref": "#/nowhere"})]) as engine:
        found = await engine.check("\n".join([*(f"tools.{call};" for call in calls), WRONG]))
    assert (found.error, [call["line"] for call in found.invalid]) == (None, [1, 5])
