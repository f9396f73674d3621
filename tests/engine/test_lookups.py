"""What `api()` and `tool_search` find, and how briefly they say it."""

import re

import pytest

from servers.starting import config, plain
from toolweave import Engine

TEXT = {"type": "string"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def listed(name, description, **properties):
    return {"name": name, "description": description, "inputSchema": record(**properties)}


def large(prefix):
    return record(**{f"{prefix}_{n}": TEXT | {"description": f"All about {prefix} {n}. " * 10} for n in range(12)})


REPO = TEXT | {"description": "Where the repository lies."}
GIT = [
    listed("git_log", "Shows the commit logs", repo=REPO),
    listed("git_commit", "Records changes to the repository", repo=REPO),
    listed("git_diff", "Shows differences between branches or commits", repo=REPO),
    listed("git_diff_staged", "Shows changes that are staged for commit", repo=REPO),
    listed("git_status", "Shows the working tree status", repo=REPO),
]
OFFICE = [
    listed("log", "Write a line to the audit log."),
    listed("write_file", "Create a file, or overwrite one."),
    listed("read_file", "Read a file. DEPRECATED: use read_text_file."),
    listed("read_text_file", "Read a file as text, in any encoding that can be detected."),
    listed("create_directory", "Create a directory."),
    listed("navigate", "Navigate the browser to a URL."),
    listed("delete_invoice", "Delete an invoice."),
    listed("get_invoice", "Get an invoice by its number, with all of its lines."),
    listed("create_chart", "Add a chart.")
    | {"inputSchema": record(["data"], data=record(**dict.fromkeys("abcde", TEXT)), options=large("option"))},
    listed("describe_sheet", "Describe a sheet.") | {"outputSchema": record(["view"], name=TEXT, view=large("pane"))},
]
JOBS = [listed(f"job_{n}", f"Do job {n}. " + "It takes a while. " * 50) for n in range(8)]


@pytest.fixture(scope="module")
async def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    servers = {"git": plain(folder, GIT, instructions="Local repositories.\nUse absolute paths.")}
    async with Engine(mcp=config(**servers, office=plain(folder, OFFICE), work=plain(folder, JOBS))) as opened:
        yield opened


async def api(engine, *subjects):
    result = await engine.run("return api(...inputs.subjects)", inputs={"subjects": subjects})
    assert result.ok, result.text
    return result.value


def declared(text):
    return re.findall(r"^  mcp__(\w+)\(", text, re.MULTILINE)


def mentioned(text):
    return re.findall(r"^// mcp__(\w+__\w+): ", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("subjects", "expected"),
    [
        (["git", "log"], ["git__git_log"]),
        (["git", "commit"], ["git__git_commit"]),
        ([{"namespace": "git", "query": "commit"}], ["git__git_commit"]),
        (["git", "working tree", "log"], ["git__git_status", "git__git_log"]),
        (["git", "log, commit"], ["git__git_log", "git__git_commit"]),
        (["log"], ["office__log"]),
        (["git", "log", "office", "log"], ["git__git_log", "office__log"]),
        (["git", "log", "write_file"], ["git__git_log", "office__write_file"]),
        (["git"], sorted(f"git__{tool['name']}" for tool in GIT)),
    ],
)
async def test_a_namespace_is_the_scope_of_what_follows(engine, subjects, expected):
    assert declared(await api(engine, *subjects)) == expected


async def test_words_that_match_nothing_in_the_scope_are_sought_everywhere(engine):
    text = await api(engine, "git", "browser")
    assert "Nothing in mcp__git matches 'browser'" in text
    assert {"office__navigate", "git__git_log"} <= set(declared(text))


async def test_a_much_better_match_outside_the_scope_is_mentioned(engine):
    assert "office__write_file" in mentioned(await api(engine, "git", "write a file or changes"))


async def test_weaker_matches_get_a_line_each(engine):
    text = await api(engine, "git", "commit")
    assert set(mentioned(text)) == {"git__git_log", "git__git_diff", "git__git_diff_staged"}


async def test_a_run_is_given_each_preamble_once(engine):
    code = """return [await api("git", "log", "git", "status"), await api("git", "commit"), await api("write_file"),
                      await describeTool("mcp__git__git_log")]"""
    for _ in range(2):
        texts = (await engine.run(code)).value
        assert [text.count("type CallToolResult") for text in texts] == [1, 0, 0, 1]
        assert [text.count("Use absolute paths.") for text in texts] == [1, 0, 0, 0]
        assert [text.count("declare const tools") for text in texts] == [1, 1, 1, 1]


async def test_an_answer_describes_a_common_argument_once(engine):
    text = await api(engine, "git")
    assert (text.count("repo?: string"), text.count(REPO["description"])) == (len(GIT), 1)


@pytest.mark.parametrize(
    ("words", "name", "key"),
    [
        ("draw a graph", "create_chart", "option_11"),
        ("create chart", "create_chart", "option_11"),
        ("describe a worksheet", "describe_sheet", "pane_11"),
    ],
)
async def test_a_long_declaration_is_outlined_unless_it_is_named(engine, words, name, key):
    searched = (await engine.call("tool_search", {"query": words, "limit": 1})).text
    for text in (await api(engine, words), searched):
        assert f"{key}?" in text and "All about" not in text
        assert f'api("mcp__office__{name}") has them in full' in text
    whole = await api(engine, f"mcp__office__{name}")
    assert f"{key}?: string" in whole and "All about" in whole and "outlined" not in whole


async def test_a_required_argument_is_never_outlined(engine):
    assert "e?: string" in await api(engine, "draw a graph")


async def test_tool_search_mentions_the_matches_that_it_has_no_room_to_declare(engine):
    text = (await engine.call("tool_search", {"query": "job"})).text
    assert (len(declared(text)), len(mentioned(text))) == (3, 2)


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("save a file", "write_file"),
        ("make a folder", "create_directory"),
        ("open a web page", "navigate"),
        ("read a file", "read_text_file"),
        ("invoice", "get_invoice"),
        ("erase an invoice", "delete_invoice"),
        ("what changes are there", "git_diff_staged"),
    ],
)
async def test_everyday_words_find_a_tool(engine, query, best):
    assert (await engine.search(query))[0].name.endswith(f"__{best}")
