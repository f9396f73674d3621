"""Record the public surface and stored data of the Toolweave that Python imports, in a folder named after its commit.

Run `python -m release.record` in `tests`, with that commit's checkout installed in editable mode.
"""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import toolweave
from release import shop, surface
from scale import servers
from toolweave import Decision, Limits

HERE = Path(__file__).parent
ANN = {"user": "ann"}

_PAUSE = "await tools.refund({amount: 300});"
_SAVE = """(await tools.mcp__crm__save({mark: "marks", result: {content: [{type: "text", text: '{"id": 7}'}]}}))"""
_FIND = "(await tools.mcp__crm__find({result: {content: [], structuredContent: {plan: 'free'}}}))"

FINISHED = f"""
const rows = await tools.customers();
const paid = await Promise.all(rows.map(row => tools.pay({{to: row.name}})));
await tools.pay({{to: `${{Math.random()}} ${{crypto.randomUUID()}} ${{Date.now()}}`}});
const refused = await tools.pay({{to: 3}}).catch(() => "refused");
store("id", rows[0].id);
console.log("owed", rows[0].owes + rows[1].owes);
return [paid, refused, inputs.note, {_SAVE}.json().id, (await tools.mcp_status()).data];
"""
PAUSED = {
    "approval": """
        const first = await tools.pay({to: `lucky ${Math.random()}`});
        const refunds = await Promise.allSettled([150, 300].map(amount => tools.refund({amount})));
        store("refunds", refunds.map(one => one.value ?? "denied"));
        return [load("id"), load("refunds"), await tools.pay({to: inputs.last})];
    """,
    "expired": 'return await tools.refund({amount: 2000}).catch(() => "too late")',
    "secret": """
        const secrets = {password: "open sesame", pin: "pin-4711"};
        return [await tools.sign_in({user: "ann", ...secrets}), await tools.sign_in({user: "bo", ...secrets})];
    """,
    "server": f"const saved = {_SAVE}, found = {_FIND}; {_PAUSE} return [saved.json(), found.data, {_SAVE}.data];",
    "lookalike": f"""
        const status = await tools.mcp_status();
        await tools.pay({{to: status.data}});
        {_PAUSE}
        return [status.data, (await tools.mcp_status()).json().open];
    """,
    "large": f"""
        const text = await tools.export({{size: 66000}}), sent = await tools.upload({{body: "a".repeat(67000)}});
        {_PAUSE}
        return [text === "r".repeat(66000), sent];
    """,
    "reader": f"""
        const before = await readOutput("cut");
        {_PAUSE}
        return [before.value.length, (await readOutput("cut")).value.at(-1)];
    """,
    "run-caps": f"""
        await tools.notify({{count: 2}});
        await tools.notify({{count: 3}});
        await tools.ship({{order: 1}});
        {_PAUSE}
        const outcomes = [];
        for (const count of [6, 4, 1, 0]) outcomes.push(await tools.notify({{count}}).then(() => "ok", () => "denied"));
        return [outcomes, (await remaining()).cost];
    """,
}
_SHIP = "const done = []; for (const order of [1, 2, 3, 4]) done.push(await tools.ship({order})); return done;"
STOPPED = {
    "calls": (_SHIP, Limits(calls=2)),
    "cost": (_SHIP, Limits(cost=0.5)),
    "timeout": (
        '[await tools.pay({to: "early"}), await tools.slow(), await tools.pay({to: "late"})]',
        Limits(timeout=3),
    ),
}
# Each has the mark after which its host is killed.
CRASHED = {
    "crashed": ('[await tools.pay({to: "a"}), await tools.pay({to: "b"}), await tools.pay({to: "c"})]', "pay b"),
    "crashed-nested": ('await tools.pay_all({names: ["a", "b"]})', "pay_all"),
    "crashed-idempotent": ('[await tools.pay({to: "a"}), await tools.label({name: "paid"})]', "label paid"),
}


async def _record_runs(location):
    async with shop.engine() as engine:
        await engine.servers()

        async def run(session, run_id, code, status, **options):
            result = await engine.run(code, session=session, run_id=run_id, **options)
            assert result.status == status, result.text
            return result

        runs = await engine.session(location, id="runs", principal=ANN)
        await runs.add_message({"role": "user", "content": "Settle the accounts"})
        await run(runs, "finished", FINISHED, "completed", inputs={"note": "naïve ✓"})
        await run(runs, "cut", "Array.from({length: 200}, (_, n) => n)", "completed", limits=Limits(output_tokens=50))
        await run(runs, "failed", 'await tools.pay({to: "a"}); throw new Error("halfway")', "failed")
        await run(runs, "decided", f"{_PAUSE} return 'approved'", "paused")
        assert (await engine.resume("decided", session=runs, decisions={"decided/1": Decision("approve", by="bo")})).ok
        assert (await engine.call("pay", {"to": "direct"}, session=runs, call_id="call_1")).ok
        for run_id, code in PAUSED.items():
            await run(runs, run_id, code, "paused", inputs={"last": "cy"}, limits=Limits(cost=1))
        for run_id, (code, limits) in STOPPED.items():
            assert f"`{run_id}` limit" in (await run(runs, run_id, code, "failed", limits=limits)).error.message

        caps = await engine.session(location, id="caps", principal=ANN)
        spending = """
            for (const amount of [19.5, 30.5]) await tools.refund({amount});
            for (const n of [1, 2]) await Promise.all([tools.coupon({percent: n}), tools.ship({order: n})]);
        """
        await run(caps, "spent", spending, "completed")


async def _crash(location, run_id):
    async with toolweave.Engine(tools=shop.TOOLS) as engine:
        session = await engine.session(location, id="runs", principal=ANN)
        await engine.run(CRASHED[run_id][0], session=session, run_id=run_id)


async def _submit(location, address):
    from temporalio.client import Client

    from toolweave.temporal import Runs

    runs = Runs(await Client.connect(address), sessions=location)
    await runs.submit(
        "await tools.pay(inputs)",
        session="queue",
        run_id="submitted",
        principal=ANN,
        inputs={"to": "cy"},
        tools=["pay"],
        limits=Limits(calls=1),
    )


def _record_data(location, temporal):
    asyncio.run(_record_runs(location))
    for run_id, (_, mark) in CRASHED.items():
        command = [sys.executable, "-m", "release.record", location, run_id]
        host = subprocess.run(command, cwd=HERE.parent, env=os.environ | {"SHOP_DIES_AT": mark})
        assert (host.returncode, shop.marks()[-1]) == (-signal.SIGKILL, mark)
    asyncio.run(_submit(location, temporal.address))


def _record_surface(folder, project):
    folder.mkdir(parents=True)
    for part in surface.parts():
        facts = sorted(surface.describe(part, project).items())
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(held)}" for name, held in facts)
        (folder / f"{part}.json").write_text(f"{{\n{lines}\n}}\n")


def _dump(postgres, url):
    """Give plain SQL that any client can run, with the lines readable."""
    os.environ["PGOPTIONS"] = "-c bytea_output=escape"
    dump = postgres._run("pg_dump", "--inserts", "--no-owner", "--no-privileges", url)
    return re.sub(r"(?m)^(--|\\(un)?restrict ).*\n|^\n", "", dump)


def main():
    project = next(folder for folder in Path(toolweave.__file__).parents if (folder / "pyproject.toml").exists())
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=project, text=True).strip()
    folder = HERE / "samples" / commit
    _record_surface(folder / "surface", project)
    with tempfile.TemporaryDirectory() as scratch, servers.postgres() as postgres, servers.temporal() as temporal:
        os.environ.update(SHOP=scratch, SHOP_DELAY="60")
        (folder / "sessions").mkdir()
        _record_data(folder / "sessions", temporal)
        _record_data(url := postgres.new_database(), temporal)
        (folder / "database.sql").write_text(_dump(postgres, url))


if __name__ == "__main__":
    # A session's header has the working folder.
    os.chdir("/")
    if sys.argv[1:]:
        asyncio.run(_crash(*sys.argv[1:]))
    else:
        main()
