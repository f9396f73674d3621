import json
import re

from cases.fixtures import TOOLS
from toolweave import Engine, Limits, Policy, tool
from toolweave._core.services import SERVICES, Service, ServiceRequests


async def test_timers_wait_and_replay():
    code = """
        const began = Date.now(), order = [];
        clearTimeout(setTimeout(() => order.push("cleared"), 1));
        setTimeout(() => order.push("never"), 600000);
        const ticking = setInterval(() => order.push("tick") === 2 && clearInterval(ticking), 1);
        while (order.length < 2) await new Promise(done => setTimeout(done, 20));
        return [order, Date.now() - began >= 20];
    """
    async with Engine(timers=True) as engine:
        session = await engine.session()
        result = await engine.run(code, session=session)
        assert "setTimeout" in (await engine.definitions())[0]["description"]
    async with Engine() as engine:
        assert result.value == (await engine.replay(result.run_id, session=session)).value == [["tick", "tick"], True]


async def test_random_values_replay_and_differ_between_runs(engine):
    session, code = await engine.session(), "[crypto.randomUUID(), crypto.getRandomValues(new Uint8Array(65536))]"
    first, second = [await engine.run(code, session=session) for _ in range(2)]
    assert (await engine.replay(first.run_id, session=session)).value == first.value
    assert first.value[0] != second.value[0]


async def test_random_bytes_are_chacha20_of_the_seed(engine, tmp_path):
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

    session = await engine.session(tmp_path / "s.jsonl")
    result = await engine.run("crypto.getRandomValues(new Uint8Array(200)).toHex()", session=session, run_id="r")
    seed = json.loads((tmp_path / "s.jsonl.runs" / "r.jsonl").read_text().splitlines()[0])["seed"]
    stream = Cipher(algorithms.ChaCha20(bytes.fromhex(seed), bytes(16)), None).encryptor()
    assert result.value == stream.update(bytes(200)).hex()


async def test_the_next_script_reads_what_was_cut(engine):
    options = {"session": await engine.session(), "limits": Limits(output_tokens=200)}
    for name, arguments in [("codemode", {"code": "text('a'); return tools.rows({n: 900})"}), ("rows", {"n": 900})]:
        cut = await engine.call(name, arguments, **options)
        (expression,) = re.findall(r"`(await readOutput.*?)`", cut.text)
        again = await engine.run(f"const all = {expression}; return [all.value[899].id, all.output]", **options)
        assert again.value == [899, ["a"] if name == "codemode" else []]
        assert (await engine.replay(again.run_id, session=options["session"])).value == again.value
    assert "no output of a run" in (await engine.run(expression, session=await engine.session())).text
    assert "no output of a run" in (await engine.run('await readOutput("../a")', **options)).text
    assert "needs a session" in (await engine.run(expression)).text


async def test_reading_output_brings_its_sources_to_the_branch():
    async with Engine(
        tools=TOOLS, policy=Policy(rules=[{"tools": "note", "after": "find", "action": "deny"}])
    ) as engine:
        session = await engine.session()
        await engine.run("store('k', await tools.find())", session=session)
        await engine.run("throw load('k')", session=session, run_id="shown")
        await session.branch(None)
        result = await engine.run('await readOutput("shown"); await tools.note({text: "a"})', session=session)
        assert result.calls[0].status == "denied"


async def test_an_excerpt_shows_no_secret():
    async with Engine(tools=[tool(name="enter", secret=["pin"])(lambda pin: 1 / 0)]) as engine:
        for code in ('await tools.enter({pin: "4711"})', 'tools.enter({pin: "4711"}).a.b'):
            assert "4711" not in (await engine.run(code)).text


async def test_the_example_in_the_instructions_runs(engine):
    (code,) = re.findall(r"```js\n(.*?)```", await engine.instructions(), re.DOTALL)
    result = await engine.run(code)
    assert (result.value, [item.name for item in result.output]) == ('{"hits":[{"n":1}]}', ["data.json"])


def test_a_service_takes_an_omitted_argument_as_none(monkeypatch):
    monkeypatch.setitem(SERVICES, "greet", Service(lambda run, name: f"Hello, {name or 'you'}", str | None, "name?"))
    monkeypatch.setitem(SERVICES, "strict", Service(lambda run, name: name, str, "name"))
    requests = ServiceRequests(run=None)
    assert requests.start("greet", b"", on_reply=None).json == b'"Hello, you"'
    assert requests.start("strict", b"", on_reply=None).error == "Use strict(name): Expected `str`, got `null`"
