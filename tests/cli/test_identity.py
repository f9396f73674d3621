"""The operator's command line, with sessions whose owners change their roles."""

import json

import pytest

from toolweave import Engine

ADMIN, VIEWER = {"user": "ann", "role": "admin"}, {"user": "ann", "role": "viewer"}
TOOLS = """
from toolweave import Context, tool

@tool
def role(ctx: Context) -> str:
    return ctx.principal["role"]
"""
OPTIONS = ["--no-mcp", "--tools", "tools.py", "--session", "s.jsonl", "--json"]


@pytest.fixture
def pause(cli, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "policy.toml").write_text('default = "ask"')

    def pause(principal):
        options = ["--policy", "policy.toml", "--principal", json.dumps(principal)]
        return json.loads(cli("run", "-e", "return tools.role({})", *OPTIONS, *options).stdout)["run_id"]

    return pause


async def test_the_operator_acts_with_the_owners_latest_role(cli, pause, tmp_path):
    owners, someone_elses = pause(ADMIN), pause({"user": "operator", "role": "support"})
    await Engine(identity=["user"]).session(tmp_path / "s.jsonl", principal=VIEWER)
    resumed = [cli("resume", run_id, "--approve", "all", *OPTIONS) for run_id in (owners, someone_elses)]
    assert [json.loads(done.stdout)["value"] for done in resumed] == ["viewer", "support"]
    assert json.loads(cli("run", "-e", "return tools.role({})", *OPTIONS).stdout)["value"] == "viewer"
    assert json.loads(cli("session", "list", "--json").stdout)[0]["principal"] == VIEWER
    assert 'principal {"user": "ann", "role": "viewer"}' in cli("session", "show", "s.jsonl").stdout


def test_a_damaged_journal_does_not_hide_a_folders_other_runs(cli, pause, tmp_path):
    damaged, sound = pause(ADMIN), pause(ADMIN)
    (tmp_path / "s.jsonl.runs" / f"{damaged}.jsonl").write_text("}{\n")
    done = cli("session", "pending", ".", "--json")
    assert [(one["session"], one["run_id"]) for one in json.loads(done.stdout)] == [("s.jsonl", sound)]
    assert "is damaged" in done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--identity", "user", "--principal", "{}"], "no 'user'"), (["--identity", "user,"], "`identity` takes")],
)
def test_a_mistake_is_named(cli, options, cause):
    done = cli("run", "--no-mcp", "-e", "1", *options)
    assert (done.returncode, cause in done.stderr) == (2, True)
