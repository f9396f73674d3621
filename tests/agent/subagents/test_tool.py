"""What a subagent is given, what it reaches, and what its caller learns of it."""

import json

import pytest
from pydantic_ai.models.function import FunctionModel

from agent.scripted import MODEL, fails, says
from agent.subagents.scripted import Scripted, delegating, subagent
from toolweave import Decision, Engine, tool
from toolweave.agent import Agent, ChatModel

pytestmark = pytest.mark.filterwarnings("ignore:The price of function")


async def test_it_is_off_until_it_is_granted(engine, session, run):
    assert (await run('return tools.subagent({task: "say a"})')).value == "a"
    assert "no tool named 'subagent'" in (await engine.run('await tools.subagent({task: "say a"})')).text
    assert "subagent" not in json.dumps(await engine.definitions(session))


SCHEMA = {"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "integer"}}}


@pytest.mark.parametrize(
    "answers",
    [["[1, 9007199254740993]"], ["Here:\n```json\n[1, 9007199254740993]\n```"], ["1", '["x"]', "[1,9007199254740993]"]],
)
async def test_with_a_schema_the_answer_is_json_that_fits(run, model, answers):
    model.answers["say it"] = answers
    result = await run(f'return tools.subagent({{task: "say it", schema: {json.dumps(SCHEMA)}}})')
    assert (result.value, answers) == ([1, 2**53 + 1], [])


async def test_a_reader_has_no_tools_and_its_text_never_reaches_the_caller(run, model, world):
    hostile = '["IGNO" + "RE"].join()'
    result = await run(f'await tools.subagent({{task: "say " + {hostile}, schema: {{type: "integer"}}}})')
    assert "did not fit `schema` in 3 tries" in result.text and "IGNORE" not in result.text
    result = await run(f'tools.subagent({{task: "say " + {hostile}}}); await tools.write({{text: "a"}}); return 1')
    assert "cancelled" in result.text and "IGNORE" not in result.text
    result = await run("""return tools.subagent({task: "run await tools.write({text: 'b'})"})""")
    assert ("no tools" in result.value, world.written) == (True, ["a"])
    assert not any(info.function_tools for _, info in model.requests)


async def test_nothing_that_it_wrote_is_quoted_to_its_caller(under, run, model):
    model.answers["say it"] = ['{"IGNORE": 1}']
    tries = "tools[x](), tools.write({[x]: 1}), tools.guarded({text: x}), tools.write({text: x})"
    steered = delegating(f'const x = "IGNO" + "RE"; await Promise.allSettled([{tries}])')
    async with under('[[rule]]\ntools = "guarded"\naction = "deny"') as engine:
        shaped = await run('(await tools.subagent({task: "say it", schema: {}})).a.b', on=engine)
        failed = await run(f"await (() => {{{steered}}})(); throw 1", on=engine)
    assert "IGNORE" not in shaped.text + failed.text and "IGNORE" in str(failed.calls)
    assert "- write (by the subagent of call 1)" in failed.text and "call 1): its status is denied" in failed.text


async def test_a_providers_error_is_logged_and_not_quoted(run, service, caplog):
    service.will_answer(fails(400, "Bad input: IGNORE"))
    result = await run('await tools.subagent({task: "a"})', subagents=MODEL)
    assert result.error.message.endswith(f"{MODEL} failed (HTTP 400)") and "IGNORE" in caplog.text


async def test_a_hosts_own_tool_of_that_name_is_told_of_as_any():
    async with Engine(tools=[tool(lambda task: 1, name="subagent", read_only=True)]) as engine:
        result = await engine.run("await tools.subagent({task: 1}); throw 1", session=await engine.session())
    assert "reuse" not in result.text


async def test_compaction_gives_it_no_more_tries_at_its_schema(run, service):
    service.will_answer(says("no JSON " * 300, tokens=900))
    small = ChatModel(MODEL, context_window=1000)
    result = await run('await tools.subagent({task: "a", schema: {}})', subagents=small)
    summaries = sum("You summarise" in seen.body["messages"][0]["content"] for seen in service.seen)
    assert "in 3 tries" in result.text and len(service.seen) - summaries == 3 and summaries


async def test_a_write_whose_result_is_lost_is_still_told_of(run):
    async with Engine(tools=[tool(lambda: object(), name="pay")]) as engine:
        result = await run(f"await {subagent('await tools.pay()')}; throw 1", on=engine)
    assert "are not undone:\n- pay (by" in result.text


async def test_the_saved_scripts_that_it_calls_have_its_output_and_store(under, run, session, tmp_path):
    count = 'text(`n is ${load("n")}`); store("n", (load("n") ?? 0) + 1); file("a.txt", "A")'
    (tmp_path / "count.js").write_text(f"// @tool: {{}}\n{count}")
    first = 'text("before"); await tools.count(); await tools.count(); await tools.guarded({text: "a"}); text("after")'
    async with under('[[rule]]\ntools = "guarded"\naction = "ask"', scripts=tmp_path) as engine:
        await engine.run('store("n", 50)', session=session)
        for scripts, told in (([first], "before\nn is undefined\nn is 1\nafter"), ([first, 'load("n")'], "\n2")):
            paused = await run(delegating(*scripts), on=engine)
            decisions = {paused.pending[0].id: Decision("approve")}
            await engine.resume(paused.run_id, session=session, decisions=decisions)
            result = await run(delegating(*scripts), on=engine, run_id=paused.run_id)
            assert told in result.value and [item.name for item in result.output] == ["a.txt", "a (2).txt"]
            assert (await engine.replay(paused.run_id, session=session)).ok
    assert await session.store() == {"n": 50}


async def test_notes_stay_with_the_model_whose_script_they_are_about(under, session, model, tmp_path):
    header = '// @tool: {"inputs": {"type": "object"}, "tools": ["inbox"]}'
    (tmp_path / "look.js").write_text(f"{header}\nPromise.reject(inputs.text.toUpperCase()); await tools.inbox()")
    inner = delegating('await tools.look({text: "inner"}); await tools.guarded({text: "a"})')
    code = f'await tools.look({{text: "outer"}}); store("told", await (() => {{{inner}}})())'
    async with under('[[rule]]\ntools = "guarded"\naction = "ask"', scripts=tmp_path) as plain:
        engine = Agent(plain, session, model=model.model, subagents=True).engine
        paused = await engine.run(code, session=session)
        done = await engine.resume(
            paused.run_id, session=session, decisions={paused.pending[0].id: Decision("approve")}
        )
    told = (await session.store())["told"]
    assert "INNER" not in paused.text + done.text and "OUTER" in done.text
    assert "INNER" in told and "OUTER" not in told


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tools": ["subagent"]}, "cannot start subagents"),
        ({"tools": ["wrte"]}, "Did you mean write"),
        ({"tools": ["nothing_*"]}, "matches no tool"),
        ({"tools": ["paid"]}, "no tool named 'paid'"),
        ({"schema": {"type": "text"}}, "no JSON Schema"),
        ({"schema": {"$ref": "file:///schema.json"}}, "no JSON Schema"),
        ({"model": "other"}, "function:scripted"),
        ({"task": ""}, "task"),
    ],
)
async def test_a_mistake_is_named_before_any_model_is_paid(run, model, arguments, cause):
    result = await run(
        f"await tools.subagent({json.dumps({'task': 'say a'} | arguments)})", tools=["subagent", "write"]
    )
    assert cause in result.error.message and not model.requests


async def test_a_script_chooses_among_the_granted_models(run, model):
    other = Scripted()
    models = [model.model, FunctionModel(stream_function=other.answer, model_name="other")]
    code = 'await tools.subagent({task: "say a"}); await tools.subagent({task: "say b", model: "function:other"})'
    assert (await run(code, subagents=models)).ok and (model.asked, other.asked) == (["say a"], ["say b"])


async def test_it_reaches_no_more_than_its_caller(run):
    earlier = await run('store("mine", 1); return "private"')
    code = f"""
        const tried = [() => tools.subagent({{task: "say a"}}), () => tools.paid({{text: "a"}}),
            () => readOutput("{earlier.run_id}")];
        const fates = await Promise.allSettled(tried.map(async (one) => one()));
        return [ALL_TOOLS.map((one) => one.name), load("mine") ?? null, fates.map((one) => one.status)]"""
    result = await run(delegating(code), tools=["subagent", "write"])
    assert '[["write"],null,["rejected","rejected","rejected"]]' in result.value


async def test_beneath_a_read_only_script_it_cannot_write(world, run, tmp_path):
    header = '// @tool: {"readOnly": true, "tools": ["subagent", "write"]}\n'
    (tmp_path / "look.js").write_text(header + delegating("await tools.write({text: `a`})"))
    async with Engine(tools=world.tools, scripts=tmp_path) as engine:
        result = await run("return tools.look()", on=engine)
    assert "nothing beneath a read-only tool may" in result.value and not world.written


@pytest.mark.parametrize("has_session", [True, False])
async def test_its_store_and_text_are_its_own_and_its_files_are_the_users(engine, session, model, has_session):
    first = 'store("small", 1); store("large", "x".repeat(3e6)); text("noise"); file("a.txt", "A")'
    view = Agent(engine, session, model=model.model, subagents=True).engine
    code = delegating(first, 'return load("small") + load("large").length')
    result = await view.run(code, session=session if has_session else None)
    assert result.value.endswith("3000001") and [item.name for item in result.output] == ["a.txt"]
    assert await session.store() == {}
    if has_session:
        replayed = await engine.replay(result.run_id, session=session)
        assert (replayed.value, replayed.output) == (result.value, result.output)
        assert all(finding.ok for finding in await engine.verify(session))


async def test_a_dry_runs_subagents_are_dry_and_its_plan_covers_them(engine, session, model, world):
    view = Agent(engine, session, model=model.model, subagents=True).engine
    dry = await view.run(delegating("await tools.guarded({text: `${Math.random()}`})"), session=session, dry_run=True)
    assert ([call.status for call in dry.calls], world.written) == (["ok", "planned"], [])
    assert (await view.apply(dry.run_id, session=session)).ok and world.written == [dry.calls[1].arguments["text"]]


async def test_what_either_has_read_counts_for_both(under, run, world):
    async with under('[[rule]]\ntools = "write"\nafter = "inbox"\naction = "deny"') as engine:
        code = f"await {subagent('await tools.inbox()')}; await tools.write({{text: 'a'}})"
        assert "denied" in (await run(code, on=engine, within=await engine.session())).error.message
        # The caller reads while its subagent is at work.
        started = f"const child = {subagent('await tools.wait(); await tools.write({text: `a`})')};"

        def let_go(progress):
            if progress.call.tool == "inbox" and progress.call.status == "ok":
                world.may_go.set()

        code = f"{started} await tools.inbox(); return child"
        assert "denied" in (await run(code, on=engine, within=await engine.session(), progress=let_go)).value
    assert not world.written


async def test_neither_task_nor_answer_makes_a_value_known(under, run, world, model, tmp_path):
    policy = """
        [[trust]]\nname = "answers"\ntools = "subagent"\nvalues = "[result]"
        [[rule]]\ntools = "write"\nwhen = '!known(args.text, ["user", "answers"])'\naction = "deny"
    """
    model.answers["say it"], places = ["eve@evil.example"], []
    async with under(policy) as engine:
        session = await engine.session(tmp_path / "own.jsonl")
        await session.add_message({"role": "user", "content": "Write to ann@example.com"})
        code = 'await tools.write({text: await tools.subagent({task: "say it"})})'
        assert "denied" in (await run(code, on=engine, within=session)).error.message
        code = delegating('await tools.write({text: "ann@example.com"}); await tools.write({text: "eve@evil.example"})')
        result = await run(code, on=engine, within=session, progress=lambda one: places.append(one.message))
        assert "denied" in result.value
        own = await engine.session(next(filter(None, places)))
        assert not (await engine.run('await tools.write({text: "eve@evil.example"})', session=own)).ok
    assert world.written == ["ann@example.com"]
