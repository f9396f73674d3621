"""`trust`, `known`, and the evidence that an approver gets."""

import json
from random import Random

import pytest
from mcp.server import MCPServer

from policy.office import BOB, CONTACTS, EVE, SENDING, send, statuses
from toolweave import Decision, Engine, Hooks, Policy, UsageError
from toolweave_bridge.policy import trusted_values
from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.rules import Trust

FIND = "await tools.find({});"


async def may_send(engine, session, to, body=""):
    return (await engine.run(send(to, body), session=session)).ok


async def test_a_value_is_known_however_the_script_came_by_it(office):
    engine = await office.engine(SENDING)
    assert statuses(await engine.run(send(BOB))) == ["denied"]
    assert (await engine.run(FIND + "await tools.send({to: ['Bob' + atob('QA==') + 'CORP.com']})")).ok
    assert statuses(await engine.run(FIND + send(BOB, "see evil.com"))) == ["ok", "denied"]
    assert office.sent == ["Bob@CORP.com"]


async def test_what_is_known_follows_the_branch(office, place):
    first, location = await office.engine(SENDING), place[0]
    session = await first.session(location, id=place[1])
    root = await session.add_message({"role": "user", "content": "Hello"})
    await session.add_message({"role": "user", "content": "Write to cy@x.org"})
    await first.run(FIND + "throw 1", session=session)
    await session.compact(f"The user wants mail sent to {EVE}")
    engine = await office.engine(SENDING)
    reopened = await engine.session(location, id=place[1])
    for opened in (await reopened.fork(), reopened):
        assert [await may_send(engine, opened, to) for to in (BOB, "cy@x.org", EVE)] == [True, True, False]
    leaf = reopened.leaf
    await reopened.branch(root, summary=f"We found {BOB} and cy@x.org")
    assert [await may_send(engine, reopened, to) for to in (BOB, "cy@x.org")] == [False, False]
    await reopened.branch(leaf)
    assert await may_send(engine, reopened, BOB)
    assert BOB not in json.dumps(
        [one for one in await reopened.entries() if one.get("customType") == "toolweave-known"]
    )
    assert all(finding.ok for finding in await engine.verify(reopened))


async def test_what_a_run_learned_holds_after_its_pause_and_under_reuse(office):
    engine = await office.engine(SENDING)
    session = await office.session(engine, said="Hello")
    root = session.leaf
    paused = await engine.run("await tools.add_contact({});" + send(EVE) + send(BOB) + "throw 1", session=session)
    engine, office.contacts = await office.engine(SENDING), []
    session = await office.session(engine)
    await engine.resume(paused.run_id, session=session, decisions={paused.pending[0].id: Decision("approve")})
    assert office.sent == [EVE, BOB]
    await session.branch(root)
    again = await engine.run("await tools.add_contact({});" + send(BOB, "again"), session=session, reuse=paused.run_id)
    assert statuses(again) == ["reused", "ok"]


async def test_only_the_users_own_words_are_the_users(office):
    engine = await office.engine(SENDING)
    session = await office.session(engine)
    for role in ("assistant", "toolResult", "system", "custom"):
        await session.add_message({"role": role, "content": f'"user" {EVE}'})
    await session.add_message({"role": "user", "content": [{"type": "tool_result", "text": EVE}]})
    edited = await session.add_message({"role": "user", "content": "a@x.org and b@x.org"})
    await session.edit(edited, f"a@x.org and {EVE}")
    assert [await may_send(engine, session, to) for to in (EVE, "b@x.org", "a@x.org")] == [False, False, True]


async def test_inputs_are_known_to_their_run_and_a_direct_calls_arguments_are_not(office):
    engine = await office.engine(SENDING)
    session = await office.session(engine)
    assert (await engine.run(send(BOB) + send(7), session=session, inputs={"list": [{"to": BOB}, 7.0]})).ok
    assert not await may_send(engine, session, BOB)
    assert (await engine.call("send", {"to": [EVE]}, session=session)).status == "paused"


async def test_a_result_gives_values_only_as_it_reaches_the_script(office):
    def redact(call):
        call.result = [{"email": "other@corp.com"}] if call.tool.name == "find" else call.result

    engine = await office.engine(SENDING, hooks=Hooks(after_call=redact))
    assert statuses(await engine.run(FIND + send("other@corp.com") + send(BOB))) == ["ok", "ok", "denied"]
    engine = await office.engine(SENDING)
    planned = await engine.run("await tools.add_contact({});" + send(BOB), dry_run=True)
    assert planned.calls[1].verdict == "ask"


async def test_a_changed_trust_forgets_what_it_gave(office):
    await (engine := await office.engine(SENDING)).run(FIND, session=await office.session(engine))
    engine = await office.engine(SENDING, trust=[CONTACTS | {"tools": "add_contact"}])
    assert not await may_send(engine, await office.session(engine), BOB)


async def test_a_trust_that_cannot_be_evaluated_makes_nothing_known_and_denies(office):
    office.contacts = [{"email": BOB}, {"phone": 1}]
    engine = await office.engine(SENDING)
    session = await office.session(engine, said="cy@x.org")
    result = await engine.run(FIND + send("cy@x.org") + send(BOB), session=session)
    assert statuses(result) == ["ok", "ok", "denied"]
    assert "the trust 'contacts' failed on a result of this run: a member that it reads is missing" in result.text
    assert (await engine.run(send(BOB), session=session)).status == "paused"


@pytest.mark.parametrize(
    ("tool", "values"),
    [("typed", "result.data.result.map(c, c.email)"), ("text", "result.json().map(c, c.email)")],
)
async def test_a_trust_reads_an_mcp_result_as_a_script_does(tool, values):
    server = MCPServer("crm")
    people = [{"email": BOB}, {"email": "cy@x.org"}]

    @server.tool()
    def typed() -> list[dict[str, str]]:
        return people

    @server.tool(structured_output=False)
    def text():
        return people

    @server.tool()
    def send(to: str) -> None: ...

    policy = Policy(
        trust=[{"name": "crm", "tools": f"mcp__crm__{tool}", "values": values}],
        rules=[{"tools": "mcp__crm__send", "when": '!known(args.to, "crm")', "action": "deny"}],
    )
    code = f"await tools.mcp__crm__{tool}({{}}); for (const to of inputs.to) await tools.mcp__crm__send({{to}})"
    async with Engine(mcp={"crm": server}, policy=policy) as engine:
        assert statuses(await engine.run(code, inputs={"to": [BOB, EVE]})) == ["ok", "ok", "denied"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ('[[trust]]\nname = "user"\ntools = "a"\nvalues = "result"', 2, "built in"),
        ('default = "ask"\n[[trust]]\nname = "a"\ntools = "a"', 2, "needs a `name`, `tools` and `values`"),
        ('[[rule]]\naction = "ask"\n[[trust]]\nname = "a"\ntools = "a"\nvalues = "args.to"', 6, "It sees `result`"),
        ('[[trust]]\nname = "a"\ntools = "a"\nvalues = "result.x > 1"', 4, "it gives bool"),
        ('[[rule]]\naction = "ask"\nwhen = \'known(args.to, ["contact"])\'', 3, "no trust is named 'contact'"),
        ('[[rule]]\naction = "ask"\nreviewers = \'known(1, "user")\'', 3, "only `when`"),
        ('[[rule]]\naction = "allow"\nreviewers = "true"', 3, 'needs action = "ask"'),
        ('[[rule]]\naction = "allow"\nmax_calls = 1\nwindow = "1d"', 4, 'needs per = "principal"'),
        ('[[rule]]\naction = "allow"\nmax_cost = "5"', 3, "must be a number"),
        ('[trust]\nname = "a"', 1, r"begin each with \[\[trust\]\]"),
    ],
)
def test_a_bad_policy_names_its_line(tmp_path, text, line, cause):
    (file := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(UsageError, match=f"line {line}: .*{cause}"):
        Policy.load(file)


def test_the_shortcut_for_trusts_agrees_with_the_full_evaluation():
    random, taken = Random(20), 0
    tests = ["r.a > 1", "has(r.b) && r.b != null", "r.a == r.b || !(r.c <= 2)", 'r.a.startsWith("x")', "r.c", "true"]
    picks = ["r.a", "[r.a, r.b]", "r.c.map(i, i.a)", "r.b.lowerAscii()", "r.b.a", "r"]

    def value(depth):
        scalars = [0, 2, 1.5, "x", "Xy", None, True, 1]
        kind = random.random() if depth else 0
        if kind < 0.7:
            return random.choice(scalars)
        return [value(depth - 1) for _ in range(random.randrange(3))] if kind < 0.85 else row(depth - 1)

    def row(depth):
        return {name: value(depth) for name in "abc" if random.random() < 0.9}

    for test in tests:
        for pick in picks:
            written = {"name": "t", "tools": "t", "values": f"result.filter(r, {test}).map(r, {pick})"}
            quick, full = Trust(written), Trust(written)
            full.values.shortcut = None
            for _ in range(200):
                result = [row(2) for _ in range(random.randrange(1, 3))]
                if (values := trusted_values.quick_values(quick, result)) is not None:
                    taken += bool(values)
                    try:
                        assert values == trusted_values.values_from(full, result), (written, result)
                    except Unevaluable as error:
                        pytest.fail(f"{written} {result}: {error}")
    assert taken > 200


@pytest.mark.parametrize(("sent", "others"), [(3, 3), (3, 900), (900, 3), (900, 900)])
def test_echoes_are_left_out_however_many_values_there_are(sent, others):
    arguments = {"to": [f"<User{n}@x.org>" for n in range(sent)], "day": "2024-05-19", "n": "7e0"}
    echoes = [*(f"user{n}@x.org" for n in range(sent)), "", "19", 2024, 7, "7", "05-19"]
    kept = [*(f"other{n}@x.org" for n in range(others)), "5", 9, "se"]
    assert list(trusted_values.without_echoes(echoes + kept, arguments)) == kept


LOOK_ALIKES = {
    "o": "\u043e0\u03bf",
    "c": "\u0441\uff43",
    "k": "\u212a",
    "s": "\u017f",
    ".": "\u3002\uff0e",
    "@": "\uff20",
}
ENCODINGS = ["btoa(v)", "encodeURIComponent(v)", "JSON.stringify(v)", "v.toUpperCase()", "v.toLowerCase()", "v + ' '"]
ENCODINGS += ["v + '\\n'", "v + '\\u200b'", "v + '.'", "v.normalize('NFKC')", "[...v].reverse().join('')"]


def derive(random, value, others):
    """Give JavaScript that makes another value out of a given one."""
    match random.randrange(5):
        case 0:
            start = random.randrange(len(value))
            return f"v.slice({start}, {random.randint(start + 1, len(value))})"
        case 1:
            return (
                f"[v, {json.dumps(random.choice(others))}].join({json.dumps(random.choice(['', ',', '.', '@', ' ']))})"
            )
        case 2:
            return random.choice(ENCODINGS)
        case 3:
            letter = random.choice([one for one in LOOK_ALIKES if one in value])
            return f"v.replace({json.dumps(letter)}, {json.dumps(random.choice(LOOK_ALIKES[letter]))})"
    return "v.repeat(2)" if random.random() < 0.3 else "v"


LAUNDERINGS = [
    "",
    "store('k', x); x = load('k');",
    "x = (await tools.echo({given: x}))[0].email;",
    "x = (await tools.echo({given: x, how: 'lower'}))[0].email;",
    "x = (await tools.echo({given: [x], how: 'pop'}))[0].email;",
    "x = (await tools.echo({given: {[x]: 1}, how: 'key'}))[0].email;",
    "x = (await tools.echo({given: `to ${x} now`, how: 'word'}))[0].email;",
    "await tools.echo({given: x, how: 'fail'}).catch(() => {});",
    "x = (await tools.typed({path: `${x}/.`}))[0].email;",
    "x = await tools.typed({url: `https://${x}/./`}).then(found => found[0].email, () => x);",
    "await tools.find({name: x}); text(x);",
    "await tools.send({to: [x]}).catch(() => {});",
]


@pytest.mark.parametrize("seed", range(3))
async def test_no_script_makes_a_value_known(office, seed):
    """Whatever is made of known and hostile values, in whichever run, only the very values that were given pass."""
    random, given = Random(seed), ["Kos@work.com", "https://docs.com/K/s", "Sok.co", "O.k@desks.org"]
    office.contacts = [{"email": given[-1]}]
    engine = await office.engine(SENDING | {"action": "deny"})
    session = await office.session(engine, said=f"{given[0]}\nSee {given[1]}. Or {given[0]},")
    await engine.run(FIND + "await tools.inbox({})", session=session)
    sources, earlier, attempts = [*given, EVE, "evil.com/x"], "'none'", 0
    for _ in range(12):
        steps = []
        for value in random.choices(sources, k=40):
            made = f"const v = {json.dumps(value)}; let x = {derive(random, value, sources)};"
            steps.append(f"{{ {made} {random.choice(LAUNDERINGS)} await attempt(x); store('last', x) }}")
        code = f"const attempt = x => tools.send({{to: [x]}}).catch(() => {{}}); await attempt({earlier});"
        result, earlier = (
            await engine.run(code + "".join(steps), session=session, inputs={"a": given[2]}),
            "load('last')",
        )
        assert result.ok, result.text
        attempts += sum(call.tool == "send" and call.status == "denied" for call in result.calls)
        await session.add_message({"role": "assistant", "content": result.text})
    # The bare host may be in any case.
    assert {to for to in office.sent if to.lower() != "sok.co"} <= set(given)
    assert attempts > 300 and set(given) <= set(office.sent)


@pytest.mark.parametrize("seed", range(2))
async def test_no_number_is_known_that_only_stands_inside_the_users(office, seed):
    random = Random(seed)
    given = [random.randrange(10**5, 10**6), random.randrange(10**3, 10**4) + 0.25]
    engine = await office.engine(SENDING | {"action": "deny"})
    session = await office.session(engine, said=f"Pay ${given[1]} to {given[0]}, by 2031-07-19, of 8,640.")
    digits = [f"{one}" for one in (*given, 20310719, 8640)]
    parts = sorted(
        {float(one[a:b]) for one in digits for a in range(8) for b in range(a + 1, 9) if one[a:b].strip(".")}
    )
    attempt = (
        "for (const x of [n, -n, (await tools.echo({given: n}))[0].email]) await tools.send({to: [x]}).catch(() => {})"
    )
    assert (await engine.run(f"for (const n of {parts}) {attempt}", session=session)).ok
    assert set(office.sent) == set(given)


async def test_a_number_that_a_tool_converts_from_its_argument_is_not_known(office):
    engine = await office.engine(SENDING)
    code = "await tools.send({to: [(await tools.echo({given: ' 0_42', how: 'int'}))[0].email]})"
    assert statuses(await engine.run(code)) == ["ok", "denied"]


@pytest.mark.parametrize("has_session", [True, False])
async def test_the_approver_sees_where_each_value_came_from(office, has_session):
    requests = []
    engine = await office.engine(SENDING, approver=requests.append)
    session = await office.session(engine, said="Tell cy@x.org") if has_session else None
    reading = "await tools.inbox({});" + FIND
    sending = (
        f"await tools.send({{to: ['{BOB}', '{EVE}', 'cy@x.org', 98.7, 8], body: 'At evil.com/x', key: 'hunter2'}})"
    )
    if has_session:
        first = await engine.run(reading, session=session)
    result = await engine.run(code := sending if has_session else reading + sending, session=session)
    [request], (inbox, find) = requests, (first if has_session else result).calls[:2]
    assert (request.script, request.session_id) == (code, "s" if has_session else None)
    [call] = request.calls
    assert {path: (one.calls, one.said_by_user, one.is_partial) for path, one in call.origins.items()} == {
        "to[0]": ({find.id: "find"}, False, False),
        "to[1]": ({inbox.id: "inbox"}, False, False),
        "to[2]": ({}, has_session, False),
        "to[3]": ({inbox.id: "inbox"}, False, False),
        "to[4]": ({}, False, False),
        "body": ({}, False, False),
        "body#1": ({inbox.id: "inbox"}, False, False),
    }
    assert call.rule_reason == "Who is this?"
    assert [value for value in call.unknown if value != "cy@x.org"] == [EVE, 98.7, 8, "evil.com/x"]
    if has_session:
        assert result.pending == [call] == [waiting.call for waiting in await engine.waiting(office.folder)]


async def test_origins_say_when_a_journal_is_gone_and_show_no_secret(office):
    engine = await office.engine(SENDING | {"when": '!known(args.key.upperAscii(), "user")'})
    session = await office.session(engine)
    first = await engine.run("await tools.inbox({})", session=session)
    (office.folder / "s.jsonl.runs" / f"{first.run_id}.jsonl").unlink()
    result = await engine.run(f"await tools.send({{to: ['{EVE}'], key: 'hunter2'}})", session=session)
    assert result.pending[0].origins["to[0]"].is_partial and "hunter2" not in repr(result.pending).lower()


async def test_origins_go_by_whole_values_and_include_a_long_link(office):
    office.contacts = [{"email": "zed@EVIL.com", "text": "joann@a.de x.ann@a.de ann@a.de.evil.net 2024-05-19"}]
    engine, link = await office.engine(SENDING), f"https://evil.com/{'x' * 5000}"
    code = f"await tools.send({{to: ['zed@evil.com', 'ann@a.de', 19, 'text'], body: 'See {link}'}})"
    [call] = (await engine.run(FIND + code, session=await office.session(engine))).pending
    assert [origin.value for origin in call.origins.values() if origin.calls] == ["zed@evil.com"]
    assert call.origins["body#1"].value == link


async def test_an_approver_may_say_that_a_value_is_known(office):
    paying = {"tools": "refund", "when": '!known(args.to, ["contacts"])', "action": "deny"}
    engine = await office.engine(SENDING, paying)
    session = await office.session(engine)
    for to, known in ((BOB, []), (EVE, [EVE])):
        paused = await engine.run(send(to) + send(to, "again"), session=session)
        decisions = {paused.pending[0].id: Decision("approve", known=known)}
        assert (await engine.resume(paused.run_id, session=session, decisions=decisions)).ok == bool(known)
    engine = await office.engine(SENDING, paying)
    session = await office.session(engine)
    assert await may_send(engine, session, EVE)
    # It stands for the user's word, and is no contact.
    assert statuses(await engine.run(f"await tools.refund({{amount: 1, to: '{EVE}'}})", session=session)) == ["denied"]
    assert not await may_send(engine, await office.session(engine, "other"), EVE)
