"""Files that earlier releases wrote. Never change one: add a folder for each new version."""

import shutil
from pathlib import Path

import pytest

from durable import bank
from toolweave import Decision, Engine, Limits, Policy, Tool, UsageError
from toolweave._core.stored_sessions import verify
from toolweave._sessions.session import session_state


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("journal-1"), tmp_path / "sample")


async def test_journal_1_in_session_3(folder):
    async with Engine(tools=bank.TOOLS) as engine:
        session = await engine.session(folder, id="s", principal={"user": "ann"})
        options = {"session": session, "deps": folder}
        assert all(finding.ok for finding in await verify(session_state(session)))
        assert await session.store() == bank.STORED | {"id": 2**70}
        assert [message["role"] for message in await session.context()] == ["system", "compactionSummary", "user"]

        for run_id, value in {"completed": "done", "heir": "mended", "decided": "seen", "listed": 206}.items():
            assert (await engine.replay(run_id, session=session)).value == value
        assert (await engine.call("pay", {"to": "direct"}, call_id="call_1", **options)).value == "paid direct"
        with pytest.raises(UsageError, match="expired"):
            await engine.replay("expired", session=session)

        assert [run.run_id for run in await engine.unfinished(session)] == ["crashed"]
        decisions = {"crashed/2": Decision("resolve", value="seen")}
        assert (await engine.resume("crashed", decisions=decisions, **options)).value == "seen"
        assert (await engine.resume("limited", limits=Limits(calls=2), **options)).ok
        assert (await engine.run('await tools.pay({to: "b"})', reuse="failed", **options)).ok
        assert bank.marks(folder) == ["after the crash", "past the limit"]


async def test_journal_1_under_a_policy(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("journal-1-policy"), tmp_path / "sample")
    paid = []
    tools = [
        Tool(name="complaints", description="", input_schema={}, handler=list, read_only=True),
        Tool(name="refund", description="", input_schema={}, handler=lambda order, amount: paid.append(amount)),
    ]
    asked = {"tools": "refund", "after": "complaints", "when": "args.amount > 100", "action": "deny"}
    capped = {"name": "capped", "max_sum": {"args.amount": 30}, "per": "session", "action": "allow"}
    async with Engine(tools=tools) as engine:
        session = await engine.session(folder, id="s")
        result = await engine.resume("asked", session=session, decisions={"asked/4": Decision("approve")})
        assert (result.value, result.usage.cost, paid) == (["fulfilled"] * 3, 0.04, [300])
    async with Engine(tools=tools, policy=Policy(rules=[asked, capped])) as engine:
        script = "await Promise.allSettled([101, 11, 10].map(amount => tools.refund({order: 4, amount})))"
        result = await engine.run(script, session=await engine.session(folder, id="s"))
        assert [call.status for call in result.calls] == ["denied", "denied", "ok"]
        assert result.calls[0].rule == "rule 1"
