"""What is particular to Windows. These run only there, where test_under_wine.py runs them."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from servers.starting import config, plain
from toolweave import BlockingEngine, Engine, Limits, Policy, StartError, UsageError, tool
from toolweave._run_files import files_in, save_files
from toolweave_mcp.config.entries import ServerEntry
from toolweave_mcp.config.variables import Expander
from toolweave_mcp.secrets import Secrets
from toolweave_sandbox.host import launching
from toolweave_system.programs import run_in_shell
from toolweave_system.signals import OutOfTime, time_limit
from toolweave_system.windows import kernel, worker_process
from toolweave_system.windows.workers import SpawnedWorkers

ARGUMENTS = ["-y", "a b", "a&echo b", 'say "hi" & echo', "^|<>()", "!PATH!", "", "C:\\a b\\", 'a\\"b', "x=1;y,2", "é"]


def children():
    return psutil.Process().children()


@pytest.fixture
def launcher(tmp_path):
    """An entry whose command is a batch file on the PATH, as npx is. It notes its arguments, and runs a server."""
    (folder := tmp_path / "Program Files (x86)").mkdir()
    (folder / "note.py").write_text(
        "import json, pathlib, runpy, sys\n"
        "pathlib.Path(__file__).with_name('arguments').write_text(json.dumps(sys.argv[3:]))\n"
        "del sys.argv[0]; runpy.run_path(sys.argv[0])"
    )
    (folder / "launch.cmd").write_text(f'@"{sys.executable}" -IS "%~dp0note.py" %*')
    # Node puts a script for Unix shells beside each batch file.
    (folder / "launch").write_text("#!/bin/sh")
    return {"command": "launch", "args": plain(tmp_path)["args"][1:], "env": {"Path": str(folder)}}


async def act(entry):
    async with Engine(mcp=config(s=entry)) as engine:
        return await engine.run("return (await tools.mcp__s__act()).content.length")


async def test_the_walls_are_those_that_hold(engine):
    # Wine does not enforce a job's limits, so it must not be said to.
    is_wine = hasattr(kernel.ctypes.windll.ntdll, "wine_get_version")
    assert engine.walls == (set() if is_wine else {"job"})
    with pytest.raises(StartError, match="no_new_privs, landlock, rlimits, seccomp"):
        await Engine(require_walls=True).__aenter__()


@pytest.mark.parametrize(("limits_memory", "limits_processes"), [(True, True), (True, False), (False, True)])
def test_a_job_is_a_wall_only_if_both_of_its_limits_hold(monkeypatch, limits_memory, limits_processes):
    monkeypatch.setattr(kernel, "can_commit", lambda size: not limits_memory)
    if limits_processes:
        monkeypatch.setattr(subprocess, "Popen", Mock(side_effect=OSError(0, "Over quota", None, 1816)))
    assert worker_process._is_bounded() == (limits_memory and limits_processes)


def test_the_workspace_is_refused_with_the_reason(tmp_path):
    with pytest.raises(UsageError, match="not proved to stay inside"):
        Engine(workspace=tmp_path)


async def test_a_runaway_is_killed_and_closing_leaves_no_process():
    before = children()
    async with Engine() as engine:
        (first,) = set(children()) - set(before)
        result = await engine.run("for (;;);", limits=Limits(timeout=0.5))
        assert result.error.kind == "timeout"
        await asyncio.to_thread(first.wait, 30)
        assert [run.value for run in await asyncio.gather(*(engine.run(f"return {n}") for n in range(3)))] == [0, 1, 2]
    assert set(children()) <= set(before)


async def test_a_burst_of_runs_takes_whichever_workers_are_ready(monkeypatch):
    async with Engine() as engine:
        # No other ever is.
        monkeypatch.setattr(SpawnedWorkers, "prepare_worker", lambda group: asyncio.Future())
        results = await asyncio.gather(*(engine.run(f"return {n}") for n in range(20)))
    assert [result.value for result in results] == list(range(20))


async def test_a_worker_that_dies_fails_its_run_alone():
    @tool(read_only=True)
    def kill() -> None:
        for worker in set(children()) - set(before):
            worker.kill()
            worker.wait()

    before = children()
    async with Engine(tools=[kill]) as engine:
        assert (await engine.run("await tools.kill()")).error.kind == "sandbox"
        assert (await engine.run("return 1")).value == 1


async def test_a_worker_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setattr(launching, "_PROGRAM", "import absent_module")
    with pytest.raises(StartError, match="No module named 'absent_module'"):
        await Engine().__aenter__()


async def test_deep_recursion_and_large_values(engine):
    assert (await engine.run("try { (function f() { f() })() } catch (error) { return error.name }")).value
    assert (await engine.run("return (await tools.echo({value: 'é'.repeat(1e7)})).length")).value == 10**7


@pytest.mark.parametrize("name", ["con", "NUL", "aux.chat", "com1", "Lpt9.a.b"])
async def test_a_reserved_name_is_no_sessions_or_runs(engine, tmp_path, name):
    with pytest.raises(UsageError, match="Windows reserves"):
        await engine.session(tmp_path, id=name)
    session = await engine.session(tmp_path, id="console")
    with pytest.raises(UsageError, match="Windows reserves"):
        await engine.run("return 1", session=session, run_id=name.partition(".")[0])
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["console.jsonl"]


@pytest.mark.parametrize("name", ["s.jsonl:stream", "s.jsonl.", "s.jsonl ", "SESSIO~1.JSO"])
async def test_a_path_that_leads_into_another_file_is_refused(engine, tmp_path, name):
    with pytest.raises(UsageError, match="Windows reserves"):
        await engine.session(f"{tmp_path}\\{name}")


async def test_ids_that_differ_in_case_never_share_a_file(engine, tmp_path):
    session = await engine.session(tmp_path, id="Ann")
    assert (await engine.run("store('k', 1); return 1", session=session, run_id="pay")).value == 1
    with pytest.raises(UsageError, match=r"takes 'ann\.jsonl' and 'Ann\.jsonl' for one file"):
        await engine.session(tmp_path, id="ann")
    with pytest.raises(UsageError, match="The run cannot have this id"):
        await engine.run("store('k', 1); return 1", session=session, run_id="PAY")
    opened = await asyncio.gather(*(engine.session(tmp_path, id=id) for id in ("bob", "BOB")), return_exceptions=True)
    assert sum(isinstance(one, UsageError) for one in opened) == 1


async def test_a_scripts_files_get_names_of_their_own(engine, tmp_path):
    names = ["NUL", "con.txt", "a:b", "a?b", "a_b", "c.", "c", "c ", "long name.txt", "LONGNA~1.TXT"]
    result = await engine.run("for (const name of inputs.names) file(name, name)", inputs={"names": names})
    saved = save_files(result.run_id, files_in(result.output), tmp_path)
    assert [saved.paths[name].read_text() for name in names] == names
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted(saved.paths.values())


async def test_a_batch_file_gets_its_arguments_as_they_are(launcher):
    assert (await act(launcher | {"args": launcher["args"] + ARGUMENTS})).value == 1
    assert json.loads(Path(launcher["env"]["Path"], "arguments").read_text()) == ARGUMENTS


@pytest.mark.parametrize("argument", ["%PATH%", "a\necho b"])
async def test_an_argument_that_cmd_would_change_is_refused(launcher, argument):
    result = await act(launcher | {"args": [*launcher["args"], argument]})
    assert "cmd would change an argument of launch.cmd" in result.error.message


async def test_the_current_folder_is_not_searched_for_a_command(launcher, monkeypatch):
    monkeypatch.chdir(launcher.pop("env")["Path"])
    assert "cannot start launch: No such file" in (await act(launcher)).error.message
    assert (await act(launcher | {"command": "./launch"})).value == 1


async def test_a_server_that_exits_is_quoted():
    result = await act({"command": sys.executable, "args": ["-c", "import sys; sys.exit('no key')"]})
    assert "exit status 1" in result.error.message and "no key" in result.error.message


def test_the_loop_of_jupyter_and_uvicorn_will_do(tmp_path):
    with ThreadPoolExecutor() as thread, asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        assert thread.submit(runner.run, act(plain(tmp_path))).result().value == 1


def test_a_blocking_engine_with_a_policy_on_zones_and_patterns(tmp_path):
    when = "timestamp('2027-01-01T00:30:00Z').getHours('Europe/Berlin') == 1 && args.to.matches('^e.e$')"
    policy = Policy(rules=[{"tools": "mcp__s__act", "when": when, "action": "deny"}])
    with BlockingEngine(mcp=config(s=plain(tmp_path)), policy=policy) as engine:
        calls = [engine.run(f"await tools.mcp__s__act({{to: '{to}'}})").calls[0] for to in ("eve", "ann")]
    assert [call.status for call in calls] == ["denied", "ok"]


def test_ctrl_c_ends_a_blocking_run():
    @tool(read_only=True)
    async def press() -> None:
        signal.raise_signal(signal.SIGINT)

    with BlockingEngine(tools=[press]) as engine, pytest.raises(KeyboardInterrupt):
        engine.run("await tools.press(); for (;;);", limits=Limits(timeout=3600, fuel=10**15))


def test_editors_of_the_configuration_take_turns(tmp_path):
    command = [sys.executable, "-m", "toolweave", "mcp", "add", "--local"]
    editors = [subprocess.Popen([*command, name, "--", "npx", name], cwd=tmp_path) for name in "abc"]
    assert [editor.wait() for editor in editors] == [0, 0, 0]
    (file,) = (tmp_path / ".toolweave").iterdir()
    assert sorted(json.loads(file.read_text())["mcpServers"]) == ["a", "b", "c"]


def test_the_command_line_takes_its_arguments_as_they_are(tmp_path):
    text = "${OS} %OS% $$5 ~ *"
    command = [sys.executable, "-m", "toolweave", "run", "-e", "return inputs.text", "--input", f"text={text}"]
    assert subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True).stdout.strip() == text


def test_a_command_for_a_value_prints_utf8(tmp_path):
    (tmp_path / "show.py").write_text(f"import sys; sys.stdout.buffer.write({'Zoë'.encode()!a})")
    entry = ServerEntry(command="server", env={"WHO": f'!"{sys.executable}" "{tmp_path / "show.py"}"'})
    assert Expander(tmp_path, Secrets(), runs_commands=True).entry(entry).env == {"WHO": "Zoë"}


def test_a_command_that_takes_too_long_ends_with_what_it_started():
    with pytest.raises(subprocess.TimeoutExpired):
        run_in_shell(f'"{sys.executable}" -c "import time; time.sleep(3600)"', dict(os.environ), None, 2)


def test_a_time_limit_ends_a_sleep():
    with pytest.raises(OutOfTime), time_limit(0.1):
        time.sleep(200)
