"""The reference servers."""

import json
from pathlib import Path

import pytest

from servers.starting import config, reference
from toolweave import Engine

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
async def engine(folder):
    servers = config(
        everything=reference("everything", roots=[str(folder)]),
        files=reference("filesystem", folder, trustHints=True),
        memory=reference("memory", env={"MEMORY_FILE_PATH": str(folder / "memory.jsonl")}, readOnly=["read_*"]),
    )
    async with Engine(mcp=servers, on_question=lambda question: {"name": "Ann"}) as opened:
        yield opened


async def test_32_parallel_writes_all_survive(engine):
    result = await engine.run("""
        const entity = n => ({name: `${n}`, entityType: "number", observations: []});
        const create = n => tools.mcp__memory__create_entities({entities: [entity(n)]});
        await Promise.all(Array.from({length: 32}, (_, n) => create(n)));
        return (await tools.mcp__memory__read_graph()).json().entities.length;
    """)
    assert result.value == 32
    assert [call.read_only for call in result.calls] == [False] * 32 + [True]


async def test_data_is_the_text_that_structured_content_only_wraps(engine, folder):
    (folder / "rows.json").write_text(json.dumps([{"id": 2**64 + n} for n in range(100_000)]))
    code = """
        const result = await tools.mcp__files__read_text_file({path: inputs.path});
        return [typeof result.data, result.json().at(-1).id, Object.keys(result).sort()];
    """
    result = await engine.run(code, inputs={"path": f"{folder}/rows.json"})
    assert result.value == ["string", 2**64 + 99_999, ["content", "structuredContent"]]
    assert result.calls[0].read_only


async def test_an_error_result_resolves_and_is_reported(engine, folder):
    arguments, session = {"path": f"{folder}/absent"}, await engine.session()
    code = """
        const result = await tools.mcp__files__read_text_file(inputs);
        try { result.data } catch (error) { return [result.isError, error.message.includes("ENOENT")] }
    """
    result = await engine.run(code, inputs=arguments, session=session)
    assert (result.value, result.calls[0].status) == ([True, True], "error")
    assert "These calls failed:\n- mcp__files__read_text_file" in result.text
    assert (await engine.replay(result.run_id, session=session)).text == result.text
    direct = await engine.call("mcp__files__read_text_file", arguments)
    assert (direct.ok, "ENOENT" in direct.text) == (False, True)


async def test_images_and_structured_content(engine):
    result = await engine.run("""
        image((await tools.mcp__everything__get_tiny_image()).content.find(block => block.type == "image"));
        return Object.keys((await tools["mcp__everything__get-structured-content"]({location: "Chicago"})).data);
    """)
    assert (result.output[0].mime_type, "temperature" in result.value) == ("image/png", True)
    direct = await engine.call("mcp__everything__get_tiny_image")
    assert (direct.output, "[image: image/png]" in direct.text) == (result.output, True)


async def test_roots_questions_and_resources(engine, folder):
    result = await engine.run("""
        const {resources} = await tools.list_mcp_resources();
        const {contents} = await tools.read_mcp_resource({server: "everything", uri: resources[0].uri});
        const {resourceTemplates} = await tools.list_mcp_resource_templates({server: "everything"});
        while (!await describeTool("mcp__everything__get_roots_list"));
        const roots = await tools.mcp__everything__get_roots_list();
        const asked = await tools.mcp__everything__trigger_elicitation_request();
        return [contents[0].text.length, resourceTemplates.length, roots.data, asked.data];
    """)
    length, templates, roots, asked = result.value
    assert (length > 0, templates > 0, folder.as_uri() in roots, "Ann" in asked) == (True,) * 4


async def test_wrong_arguments_never_reach_the_server(engine):
    assert (await engine.call("mcp__everything__get_sum", {"a": "x", "b": 1})).calls[0].status == "invalid"


async def test_the_readmes_example(tmp_path):
    for name in ("a.py", "deep/b.py", "deep/c.js", "d"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    examples = Path(__file__).parents[2] / "examples"
    entry = json.loads((examples / "mcp.json").read_text())["mcpServers"]["files"] | reference("filesystem", tmp_path)
    async with Engine(mcp=config(files=entry)) as engine:
        result = await engine.run((examples / "file_types.js").read_text())
    assert result.value == ".py 2\nother 1\n.js 1"
