"""Reading documents, flaws and all, and the settings that name their operations."""

import asyncio
import json

import pytest

from openapi.serving import THINGS, config, document, opened, operation, parameter
from toolweave import Decision, Engine, Policy
from toolweave_mcp.openapi.document import server_urls

YAML = """\
openapi: 3.1
info: {title: Lamps, version: 2024-01-01}
x-shared: &shared
  in: query
  required: true
paths:
  /lamps:
    get:
      operationId: list
      parameters:
        - <<: *shared
          name: on
          schema: {enum: [on, no, 2024-01-01, 12:30, 007, 1.5, 2, true, "3", ~]}
        - {<<: *shared, name: 5, required: false}
      responses:
        200:
          content:
            application/json:
              schema: {type: [integer, "null"]}
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
LONG_BOMB = f"a: &a {'x' * 100_000}\nb: &b [{'*a,' * 40}]\nc: [{'*b,' * 40}]"
DEEP_BOMB = f"a: &a {'[' * 150}{']' * 150}\nb: {'[' * 150}*a{']' * 150}"


@pytest.mark.parametrize("content", [YAML, "\ufeff" + YAML.replace("\n", "\r\n"), f"---\n{YAML}---\n"])
async def test_yaml_means_what_it_says(open_shop, content):
    tool = (await (await open_shop(content.encode())).tools())["list"]
    values = ["on", "no", "2024-01-01", "12:30", "007", 1.5, 2, True, "3", None]
    assert tool.input_schema["properties"] == {"on": {"enum": values}, "5": {}}
    assert tool.input_schema["required"] == ["on"]
    assert tool.output_schema["properties"]["data"] == {"type": ["integer", "null"]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"swagger": "2.0"}', "Convert it with: npx swagger2openapi"),
        (b"swagger: 2.0", "Convert it with: npx swagger2openapi"),
        (b"openapi: 4.0.0", "it is OpenAPI 4.0.0"),
        (b"", "it is empty"),
        (b"[]", "holds no object"),
        (b'{"mcpServers": {}}', "has no `openapi` member"),
        (b'{"openapi": "3.0.0", "paths": []}', "`paths` is not an object"),
        (
            b'{"openapi": "3.0.0",\n"paths": {',
            "not valid JSON: Expecting property name enclosed in double quotes: line 2",
        ),
        (b"openapi: 3.0.0\n\tpaths: {}", "not valid YAML: line 2"),
        ("a:\u00a01\nb: 2".encode(), "line 1 has a no-break space"),
        (b"// note\n{}", "not valid JSON: Expecting value: line 1"),
        (b"<!DOCTYPE html>", "it is HTML"),
        (b"```yaml\nopenapi: 3.0.0\n```", "Markdown fence"),
        (YAML.encode("utf-16"), "Save it as UTF-8"),
        (b"a: 1\n---\nb: 2", "several YAML documents"),
        (b"a: &a [*a]", "the alias *a"),
        (BOMB.encode(), "its aliases stand for over"),
        (LONG_BOMB.encode(), "its aliases stand for over"),
        (DEEP_BOMB.encode(), "line 2: it is nested more than"),
        (b"- " * 10_000, "nest"),
        (b'{"a":' * 10_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
async def test_what_is_no_document_is_told(open_shop, content, cause):
    shop = await open_shop(content)
    status, message = await shop.failure("list")
    assert message.startswith("The API 'shop' could not be loaded: Cannot read") and cause in message, message
    assert (status, (await shop.status()).state) == ("error", "failed")


def test_the_default_of_a_servers_variable_is_taken_as_it_is():
    variables = {"a": {"default": "{b}{b}"}, "b": {"default": 2}}
    assert server_urls({"servers": [{"url": "/{a}/{b}/{c}", "variables": variables}]}) == ["/{b}{b}/2/{c}"]


async def test_a_flawed_operation_spoils_no_other_and_nothing_is_fetched(open_shop, outside):
    far = {"$ref": f"{outside.url}/parts.json#/a"}
    paths = {
        "/a": {"get": operation("far", far), "put": "text", "trace": operation("echo")},
        "/b": {
            "get": operation("round", {"$ref": "#/components/parameters/p"}),
            "post": operation("x", requestBody=far),
        },
        "/c": {"get": operation("swagger", parameter("a", "body")), "put": operation("y", parameter("a", style="odd"))},
        "/d": far,
        "/e": {"post": operation("sound", body={"application/json": far}, gives={"application/json": far})},
        "/f": {"get": {"parameters": None, "responses": [], "summary": 5, "security": "x", "servers": [1]}},
        "x-note": "no path",
    }
    components = {"parameters": {"p": {"$ref": "#/components/parameters/p"}}}
    shop = await open_shop(document(paths, components=components))
    await shop.value("sound", {"body": {"any": "thing"}})
    assert (list(await shop.tools()), outside.received) == (["sound", "get_f"], [])
    assert [line.replace(far["$ref"], "FAR") for line in (await shop.status()).skipped] == [
        "GET /a (far): a parameter refers to FAR, which is in another file, and is not read",
        "PUT /a: it is not an object",
        "TRACE /a (echo): TRACE would send the credentials back",
        "GET /b (round): a parameter refers to itself",
        "POST /b (x): its body refers to FAR, which is in another file, and is not read",
        "GET /c (swagger): its parameter a is in 'body', and not in path, query, header, cookie",
        "PUT /c (y): it has the style 'odd' in a query, which takes form, spaceDelimited, pipeDelimited, deepObject",
        "/d: the path refers to FAR, which is in another file, and is not read",
    ]


NAMED = document(
    {
        "/pets/{petId}": {"get": {}, "put": operation("pets/save"), "delete": operation("pets/delete-one")},
        "/pets": {"post": operation("pets/save"), "get": operation("pets.find")},
    }
)


async def test_each_operation_has_a_name_of_its_own(open_shop):
    tools = await (await open_shop(NAMED)).tools()
    assert {name: tool.read_only for name, tool in tools.items()} == {
        "get_pets_petId": True,
        "pets_save_put_pets_petId": False,
        "pets_delete_one": False,
        "pets_save_post_pets": False,
        "pets_find": True,
    }


@pytest.mark.parametrize(("save", "delete"), [("pets/save", "pets/delete-*"), ("pets_save", "pets_delete_one")])
async def test_settings_take_either_spelling(open_shop, server, save, delete):
    shop = await open_shop(NAMED, excludeTools=[save], ask=[delete], cost={delete: 2}, toolExposure={"*find": "direct"})
    tools = await shop.tools()
    assert [tool.exposure for tool in tools.values()] == ["codemode", "hidden", "codemode", "hidden", "direct"]
    assert tools["pets_delete_one"].cost == 2
    result = await shop.run("pets_delete_one", {"petId": 1})
    assert (result.calls[0].rule, server.received) == ("`ask` of the API shop", [])
    assert [one["name"] for one in await shop.engine.definitions()] == ["codemode", "api__shop__pets_find"]


async def test_a_paused_write_is_sent_once_by_a_later_engine(tmp_path, server):
    mcp = config(tmp_path, THINGS, server.url, ask=["create"])
    code = "await tools.api__shop__list(); return (await tools.api__shop__create({body: 1})).status"
    async with Engine(mcp=mcp) as engine:
        paused = await engine.run(code, session=await engine.session(tmp_path / "sessions", id="s"))
    async with Engine(mcp=mcp) as engine:
        session = await engine.session(tmp_path / "sessions", id="s")
        resumed = await engine.resume(
            paused.run_id, session=session, decisions={paused.calls[1].id: Decision("approve")}
        )
        replayed = await engine.replay(paused.run_id, session=session)
    assert (resumed.value, replayed.value, [got.method for got in server.received]) == (200, 200, ["GET", "POST"])


async def test_a_rule_finds_an_operation_by_its_id(open_shop, tmp_path):
    (file := tmp_path / "policy.toml").write_text('[[rule]]\ntools = "api__shop__pets/save"\naction = "deny"')
    shop = await open_shop(NAMED, options={"policy": Policy.load(file)})
    assert (await shop.failure("pets_save_post_pets"))[0] == "denied"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"openapi": "shop.json"}, "it needs a `url` beside `openapi`"),
        ({"openapi": "shop.json", "command": "x"}, "takes no `command`"),
        ({"openApi": "shop.json", "url": "http://127.0.0.1"}, "Did you mean 'openapi'"),
        ({"openapi": "shop.json", "url": "127.0.0.1/v1"}, "must be like https://host/path"),
        ({"openapi": "shop.json", "url": "http://127.0.0.1", "security": {"a": "${UNSET}"}}, "UNSET is not set"),
    ],
)
async def test_a_faulty_entry_is_told_and_overrides_nothing(tmp_path, server, entry, cause):
    with pytest.warns(UserWarning, match="The API 'shop' cannot be used") as caught:
        async with opened([config(tmp_path, THINGS, server.url), {"mcpServers": {"shop": entry}}]) as shop:
            assert (await shop.status()).state == "invalid"
    assert cause in str(caught[0].message)


async def test_the_document_lies_beside_its_configuration_and_is_protected(tmp_path, server):
    (folder := tmp_path / "settings").mkdir()
    (folder / "shop.json").write_text(json.dumps(THINGS))
    (folder / "apis.json").write_text(json.dumps({"shop": {"openapi": "shop.json", "url": server.url}}))
    async with opened(folder / "apis.json", workspace=tmp_path) as shop:
        await shop.value("list")
        code = 'await tools.write({path: "settings/%s.json", content: "{}"})'
        assert (await shop.engine.run(code % "other")).error is None
        assert "protected" in (await shop.engine.run(code % "shop")).error.message


async def test_a_document_that_was_missing_is_read_once_it_is_there(server):
    server.queue, server.answer = [(404, {}, b"")], lambda got: (200, {}, THINGS)
    async with opened({"mcpServers": {"shop": {"openapi": f"{server.url}/d?key=abc", "url": server.url}}}) as shop:
        assert (await shop.status()).problem.endswith(f"{server.url}/d: it answered HTTP 404 Not Found")
        await asyncio.sleep(1.1)
        assert "list" in await shop.tools()


async def test_a_document_whose_schemas_all_lead_to_each_other_stays_small(tmp_path, server):
    def reference(number):
        return {"$ref": f"#/components/schemas/S{number % 1000}"}

    schemas = {f"S{n}": {"properties": {"a": reference(n + 1), "b": reference(2 * n)}} for n in range(1000)}
    paths = {"/x": {"get": operation("act", gives={"application/json": reference(1)})}}
    async with Engine(mcp=config(tmp_path, document(paths, components={"schemas": schemas}), server.url)) as engine:
        declared = (await engine.run('return api("api__shop__act")')).value
    assert "a?: $S2" in declared and "not declared here" in declared and "$S999" not in declared
