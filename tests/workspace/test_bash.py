import asyncio

import psutil
import pytest

from toolweave_bridge.errors import ToolError

WITH_CHILD = "sleep 1000 & echo $! > draft; mv draft child"


async def child_of(root):
    while not (root / "child").exists():
        await asyncio.sleep(0.01)
    return int((root / "child").read_text())


async def has_ended(pid):
    try:
        for _ in range(3000):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            await asyncio.sleep(0.01)
    except psutil.NoSuchProcess:
        return True
    return False


async def test_a_failing_command_is_a_result(call, root):
    result = await call("bash", command=r"pwd -P; cat; printf 'bad \xff' >&2; exit 3")
    assert isinstance(result.pop("wall_time_seconds"), float)
    assert result == {"output": f"{root.resolve()}\nbad \ufffd", "truncated": False, "exit_code": 3}


async def test_a_signal_gives_the_shells_exit_code(call):
    assert (await call("bash", command="kill -TERM $$"))["exit_code"] == 143


async def test_long_output_keeps_both_ends(call):
    result = await call("bash", command="seq 1000000")
    assert result["truncated"]
    assert result["output"].startswith("1\n2\n")
    assert result["output"].endswith("\n1000000\n")
    assert len(result["output"]) < 2**20 + 100


async def test_cancellation_kills_the_group(call, root):
    task = asyncio.create_task(call("bash", command=f"trap '' TERM; {WITH_CHILD}; wait"))
    child = await child_of(root)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await has_ended(child)


async def test_a_timeout_kills_the_group_and_quotes_the_output(call, root):
    with pytest.raises(ToolError, match="started\n\nbash timed out after 1 s"):
        await call("bash", command=f"echo started; {WITH_CHILD}; wait", timeout=1)
    assert await has_ended(await child_of(root))


async def test_endless_output_does_not_hold_off_the_timeout(call):
    with pytest.raises(ToolError, match="timed out"):
        await call("bash", command="yes", timeout=0.1)


async def test_a_background_process_outlives_the_call_without_holding_it_up(call, root):
    result = await call("bash", command=f"{WITH_CHILD}; echo done")
    child = psutil.Process(await child_of(root))
    status = child.status()
    child.kill()
    assert result["output"] == "done\n"
    assert status != psutil.STATUS_ZOMBIE


async def test_a_command_that_cannot_start_names_the_cause(call, root):
    with pytest.raises(ToolError, match="NUL character"):
        await call("bash", command="echo \0")
    root.rmdir()
    with pytest.raises(ToolError, match="Cannot start bash in the workspace: no such file"):
        await call("bash", command="true")
