import pytest

from toolweave._workspace.workspace import Workspace
from toolweave_bridge.tools.tool import backend_of


@pytest.fixture
def root(tmp_path):
    folder = tmp_path / "workspace"
    folder.mkdir()
    return folder


@pytest.fixture
def workspace(root):
    return Workspace(root)


@pytest.fixture
def call(workspace):
    tools = {tool.name: tool for tool in workspace.tools(shell=True)}

    async def call(name, **arguments):
        return await tools[name].handler(**await backend_of(tools[name]).validator.validate(arguments, is_large=False))

    return call


@pytest.fixture
def save(root):
    def save(files):
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)

    return save
