"""Files that earlier releases wrote. Never change one: add a folder for each new version."""

import shutil
from pathlib import Path

import pytest

from durable import bank
from toolweave import Decision, Engine, Limits, UsageError
from toolweave._lifecycle.verification import verify


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("journal-1"), tmp_path / "sample")


async def test_journal_1_in_session_3(folder):
    async with Engine(tools=bank.TOOLS) as engine:
        session = await engine.session(folder, id="s", principal={"user": "ann"})
        options = {"session": session, "deps": folder}
        assert all(finding.ok for finding in await verify(session._cursor))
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
