"""Damaged sessions, journals and policies. Each either works or raises one of our errors."""

import hashlib
import json
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

from fuzz.mutation import mutate_bytes, mutate_json, mutate_list
from toolweave import Decision, Limits, Policy, ToolweaveError
from toolweave._core import stored_sessions
from toolweave._report.page import render
from toolweave._sessions.session import session_state
from toolweave_bridge.policy.judging import Case, judge
from toolweave_bridge.policy.knowledge import Knowledge
from toolweave_bridge.policy.policy import rules_of

_SAMPLES = Path(__file__).parents[1] / "formats"
_SESSIONS = sorted([*_SAMPLES.glob("*/s.jsonl"), _SAMPLES / "pi-history" / "branches.jsonl"])
_JOURNALS = sorted(path for path in _SAMPLES.glob("*/s.jsonl.runs/*") if path.stem.count(".") == 0)
_POLICY = b"""
default = "ask"

[[rule]]
name = "large"
tools = ["ec*", "note"]
when = "args.value > 100 && principal.team in ['a'] || has(args.text) && args.text.matches('^a+$')"
action = "ask"
expires = "15m"

[[rule]]
writes = true
after = "echo"
action = "deny"
reason = "No"

[[rule]]
tools = "echo"
max_calls = 5
max_sum = { "args.value" = 500 }
per = "session"
action = "allow"
"""
_POLICY_WORDS = b"[ ] { } \" ' = * ? . , \\ ( ) - nan inf 1e999 true [[rule]] \0 \n".split(b" ")


def _lines_of(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n") if line]


def _changed_lines(random, path):
    lines = _lines_of(path)
    return mutate_list(random, lines, lambda line: mutate_json(random, line, lines))


def _dumped(line):
    return json.dumps(line, separators=(",", ":")).encode()


async def _each_may_refuse(*actions):
    for action in actions:
        with suppress(ToolweaveError):
            await action()


async def _open(engine, path):
    """As its owner, whoever that has become."""
    try:
        principal = json.loads(path.read_bytes().partition(b"\n")[0])["principal"]
    except (ValueError, KeyError, TypeError):
        principal = None
    return await engine.session(path, principal=principal)


async def damaged_session(engine, random, folder):
    content = b"".join(_dumped(line) + b"\n" for line in _changed_lines(random, random.choice(_SESSIONS)))
    (path := folder / "s.jsonl").write_bytes(
        mutate_bytes(random, content, [content]) if random.random() < 0.2 else content
    )
    before = path.read_bytes()
    with suppress(ToolweaveError):
        session = await _open(engine, path)
        for entry in random.sample(entries := await session.entries(), min(len(entries), 5)):
            await session.branch(entry["id"])
            await _each_may_refuse(session.context, session.store)
        await _each_may_refuse(
            lambda: engine.definitions(session),
            lambda: session.set_prompt(sections={"a": "b"}, tools=[]),
            lambda: engine.run('store("k", load("k") ?? 1); await tools.paid()', session=session),
            lambda: session.compact("So far"),
            lambda: stored_sessions.verify(session_state(session)),
            lambda: render(session_state(session)),
        )
    assert path.read_bytes().startswith(before.rpartition(b"\n")[0])


def _chained(lines):
    """With hashes that fit, so that the damage gets past them."""
    previous, content = b"", b""
    for line in lines:
        members = {key: value for key, value in line.items() if key != "hash"} if isinstance(line, dict) else {"": line}
        rest = _dumped(members)[1:]
        previous = hashlib.sha256(previous + rest).hexdigest().encode()
        content += b'{"hash":"%b",%b\n' % (previous, rest)
    return content


async def damaged_journal(engine, random, folder):
    journal = random.choice(_JOURNALS)
    header = journal.parent.with_suffix("").read_bytes().partition(b"\n")[0]
    (path := folder / "s.jsonl").write_bytes(header + b"\n")
    shutil.copytree(
        journal.parent, runs := folder / "s.jsonl.runs", ignore=lambda _, names: [n for n in names if n.count(".") == 1]
    )
    content, run = _chained(_changed_lines(random, journal)), journal.stem
    (runs / journal.name).write_bytes(mutate_bytes(random, content, [content]) if random.random() < 0.1 else content)
    session = await _open(engine, path)

    async def resume():
        pending = [call for left in await engine.unfinished(session) for call in left.pending]
        decisions = {call.id: Decision("approve" if call.reason == "approval" else "retry") for call in pending}
        await engine.resume(run, session=session, decisions=decisions, limits=Limits(timeout=1))

    await _each_may_refuse(
        lambda: engine.replay(run, session=session),
        lambda: stored_sessions.verify(session_state(session)),
        lambda: render(session_state(session)),
        resume,
        lambda: engine.run("return 1", session=session, reuse=run),
        lambda: engine.cancel(run, session=session),
    )


def _as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(member)}" for key, member in value.items()) + "}"
    return f"[{', '.join(map(_as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


async def damaged_policy(engine, random, folder):
    """One that loads must give a verdict on any call."""
    rules = tomllib.loads(_POLICY.decode())
    changed = mutate_list(random, rules["rule"], lambda rule: mutate_json(random, rule, [rules]))
    as_bytes = random.random() < 0.5
    content = (
        mutate_bytes(random, _POLICY, [_POLICY], _POLICY_WORDS) if as_bytes else f"rule = {_as_toml(changed)}".encode()
    )
    (path := folder / "policy.toml").write_bytes(content)
    try:
        policy = Policy.load(path)
    except ToolweaveError:
        return
    for tool in await engine.search("echo note"):
        arguments = mutate_json(random, {"value": 200, "text": "aa"}, [rules])
        case = Case(
            (tool.name,), not tool.read_only, tool, arguments if isinstance(arguments, dict) else {}, {"team": "a"}
        )
        case.tainted_by, case.knowledge = ["echo"], Knowledge(b"{}")
        verdict = judge([rules_of(policy)], case)
        assert verdict.action in ("allow", "ask", "deny")
