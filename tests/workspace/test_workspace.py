import pytest

from toolweave._workspace.workspace import Workspace
from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.validation import InvalidArguments


async def test_the_tools_work_on_one_folder(call):
    await call("write", path="src/note.txt", content="one\ntwo\n")
    await call("edit", path="src/note.txt", oldText="two", newText="three")
    assert await call("read", path="src/note.txt") == "one\nthree\n"
    assert await call("grep", pattern="thr") == "src/note.txt:2: three"
    assert await call("find", pattern="*.txt") == "src/note.txt"
    assert await call("ls") == "src/"
    assert (await call("bash", command="cat src/note.txt"))["output"] == "one\nthree\n"


def test_bash_needs_its_own_grant(workspace):
    names = ["read", "write", "edit", "grep", "find", "ls"]
    assert [tool.name for tool in workspace.tools(shell=False)] == names
    assert [tool.name for tool in workspace.tools(shell=True)] == [*names, "bash"]


def test_tools_declare_their_effects(workspace):
    tools = workspace.tools(shell=True)
    assert {tool.name for tool in tools if tool.read_only} == {"read", "grep", "find", "ls"}
    assert {tool.name for tool in tools if tool.idempotent} == {"write"}


def test_the_root_must_be_a_folder(root, save):
    save({"file": ""})
    for bad in (root / "missing", root / "file", ""):
        with pytest.raises(UsageError, match="is not a folder"):
            Workspace(bad)


def test_protect_takes_a_list(root):
    with pytest.raises(UsageError, match="list of paths"):
        Workspace(root, protect="policy.toml")


@pytest.mark.parametrize("arguments", [{"file": "a"}, {"path": "a", "limit": -1}])
async def test_wrong_arguments_are_refused(call, arguments):
    with pytest.raises(InvalidArguments):
        await call("read", **arguments)
