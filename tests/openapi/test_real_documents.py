"""GitHub's document, ReadMe's examples, and a FastAPI application."""

import base64
import json
import re
import socket
import subprocess
import threading
from typing import Annotated
from urllib.parse import parse_qsl

import jsonschema_rs
import pytest
import uvicorn
from fastapi import Cookie, Depends, FastAPI, Form, Header, HTTPException, Query, Response, UploadFile
from fastapi.security import APIKeyQuery, HTTPBasic, HTTPBasicCredentials
from pydantic import BaseModel

from npm import programs
from openapi.serving import opened
from toolweave import Engine
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.tools.schema_graph import at_pointer

GITHUB = programs.MODULES / "@octokit/openapi/generated/api.github.com.json"
EXAMPLES = programs.MODULES / "@readme/oas-examples"
METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace")


def entry(file, server):
    programs.node()
    return {"mcpServers": {"shop": {"openapi": str(file), "url": server.url}}}


def type_check(folder, sources):
    """Give what `tsc --strict` says of some modules."""
    for number, source in enumerate(sources):
        (folder / f"m{number}.ts").write_text(f"{source}\nexport {{}};\n")
    files = [f"m{number}.ts" for number in range(len(sources))]
    command = [programs.node(), programs.MODULES / "typescript/bin/tsc", "--strict", "--noEmit", "--target", "esnext"]
    done = subprocess.run([*command, *files], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def declared(tools):
    return declare_tools({tool.name: tool for tool in tools})


class GitHub:
    """Answers with the document's examples, once a request has passed the document's own rules."""

    PAGES = 3

    def __init__(self):
        self.document = json.loads(GITHUB.read_bytes())

    def follow(self, part):
        return at_pointer(self.document, part["$ref"][1:]) if "$ref" in part else part

    def __call__(self, got):
        path, _, query = got.target.partition("?")
        for template, item in self.document["paths"].items():
            if found := re.fullmatch(re.sub(r"\{[^}]+\}", "([^/]+)", template), path):
                given = dict(zip(re.findall(r"\{([^}]+)\}", template), found.groups(), strict=True))
                return self.answer(item[got.method.lower()], given | dict(parse_qsl(query)), got)
        return 404, {}, {"message": "Not Found"}

    def answer(self, operation, given, got):
        parameters = {one["name"]: one for one in map(self.follow, operation["parameters"])}
        assert {name for name, one in parameters.items() if one.get("required")} <= given.keys() <= parameters.keys()
        for name, text in given.items():
            schema = self.follow(parameters[name]["schema"])
            jsonschema_rs.Draft4Validator(schema).validate(int(text) if schema["type"] == "integer" else text)
        if body := operation.get("requestBody"):
            schema = body["content"][got.headers["content-type"]]["schema"]
            jsonschema_rs.Draft4Validator(schema).validate(json.loads(got.body))
        status = min(operation["responses"])
        example = self.follow(operation["responses"][status]["content"][got.headers["accept"]]["examples"]["default"])
        page = int(given.get("page", self.PAGES))
        return int(status), {"Link": f'<?page={page + 1}>; rel="next"'} if page < self.PAGES else {}, example["value"]


PAGING = """
const where = {owner: "octocat", repo: "Hello-World"}, byLabel = {};
for (let page = 1, more = true; more; page++) {
  const {data, headers} = await tools.api__shop__issues_list_for_repo({...where, state: "all", per_page: 1, page});
  for (const label of data.flatMap(issue => issue.labels)) byLabel[label.name] = (byLabel[label.name] ?? 0) + 1;
  more = headers.link?.includes('rel="next"');
}
const {status, data} = await tools.api__shop__issues_create({...where, body: {title: "Report", labels: ["bug"]}});
return [byLabel, status, data.number];
"""
SEARCHES = {
    "list issues of a repository": "issues_list_for_repo",
    "create an issue": "issues_create",
    "get a pull request": "pulls_get",
    "list commits": "repos_list_commits",
    "delete a repository": "repos_delete",
}


@pytest.mark.slow
async def test_a_script_finds_githubs_operations_and_pages_through_issues(server):
    async with opened(entry(GITHUB, server)) as shop, Engine() as bare:
        server.answer, status = GitHub(), await shop.status()
        assert (len(status.tools), [line.split()[2] for line in status.skipped]) == (
            1222,
            ["(repos/upload-release-asset):"],
        )
        assert await shop.engine.definitions() == await bare.definitions()
        for query, name in SEARCHES.items():
            assert (await shop.engine.search(query))[0].name == f"api__shop__{name}"
        overview = (await shop.engine.run('return api("shop")')).value
        assert "issues… (" in overview and len(overview) < 2000
        result = await shop.engine.run(PAGING)
        assert (result.error, result.value, len(server.received)) == (None, [{"bug": 3}, 201, 1347], 4)
        assert (await shop.failure("issues_list_for_repo", {"owner": "a", "repo": "b", "state": "x"}))[0] == "invalid"


USE = """
const {data} = await tools.api__shop__issues_list_for_repo({owner: "o", repo: "r", state: "open"});
const title: string = data[0].title;
// @ts-expect-error
data[0].no_such_member;
// @ts-expect-error
await tools.api__shop__issues_create({owner: "o", repo: "r", body: {}});
"""


@pytest.mark.slow
async def test_githubs_declarations_pass_tsc(server, tmp_path):
    async with opened(entry(GITHUB, server)) as shop:
        tools = (await shop.status()).tools
    assert type_check(tmp_path, [declared(tools) + USE]) == (0, "")


@pytest.mark.slow
async def test_each_of_readmes_examples_loads_or_names_what_it_skipped(server, tmp_path):
    programs.node()
    files = sorted(file for file in EXAMPLES.glob("[23].*/**/*") if file.suffix in (".json", ".yaml"))
    entries = {f"d{number}": {"openapi": str(file), "url": server.url} for number, file in enumerate(files)}
    async with Engine(mcp={"mcpServers": entries}) as engine:
        statuses = dict(zip(files, await engine.servers(), strict=True))
    sources, reasons = [], set()
    for file, status in statuses.items():
        version, _, *rest = file.relative_to(EXAMPLES).parts
        if version == "2.0":
            assert "it is Swagger 2" in status.problem
            continue
        assert status.problem is None, file
        if (twin := EXAMPLES.joinpath(version, "json", *rest).with_suffix(".json")).exists():
            written = json.loads(twin.read_bytes())
            paths = written.get("paths", {}).values()
            items = [at_pointer(written, item["$ref"][1:]) if "$ref" in item else item for item in paths]
            assert len(status.tools) + len(status.skipped) == sum(key in METHODS for item in items for key in item), (
                file
            )
        reasons |= {line.partition(": ")[2].partition(",")[0] for line in status.skipped}
        sources.append(declared(status.tools))
    assert (len(sources) > 100, server.received) == (True, [])
    assert reasons <= {"it has a server of its own", "TRACE would send the credentials back"}
    assert type_check(tmp_path, sources) == (0, "")


class Order(BaseModel):
    id: int
    note: str | None = None
    parts: list["Order"] = []


def shop_application():
    application, orders = FastAPI(title="Orders", generate_unique_id_function=lambda route: route.name), {}

    @application.post("/orders", status_code=201)
    def create(order: Order, login: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]) -> Order:
        assert (login.username, login.password) == ("ann", "pass:w@rd/e")
        return orders.setdefault(order.id, order)

    @application.get("/orders/{id}")
    def read(id: int, key: Annotated[str, Depends(APIKeyQuery(name="key"))]) -> Order:
        if id not in orders:
            raise HTTPException(404, f"No order for {key}")
        return orders[id]

    @application.delete("/orders/{id}", status_code=204)
    def delete(id: int) -> None:
        del orders[id]

    @application.get("/echo/{path:path}")
    def echo(
        path: str, tag: Annotated[list[str], Query()], x_mode: Annotated[str, Header()], c: Annotated[int, Cookie()]
    ):
        return [path, tag, x_mode, c]

    @application.post("/form")
    def form(name: Annotated[str, Form()], sizes: Annotated[list[int], Form()]):
        return [name, sizes]

    @application.post("/reverse", response_class=Response)
    async def reverse(files: list[UploadFile], label: Annotated[str, Form()]):
        content = b"".join([await file.read() for file in files])[::-1]
        headers = {"Content-Disposition": f'attachment; filename="{label}-{files[0].filename}"'}
        return Response(content, headers=headers, media_type="application/zip")

    return application


@pytest.fixture
def fastapi_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(shop_application(), log_config=None))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


ORDERS = """
const call = (name, given) => tools["api__shop__" + name](given);
const made = await call("create", {body: {id: 2n ** 64n, note: null, parts: [{id: 2}]}});
const read = await call("read", {id: made.data.id});
const deleted = await call("delete", {id: made.data.id});
const first = await call("reverse", {body: {label: "x", files: [{name: "a.zip", blob: new Uint8Array([0, 255])}]}});
file((await call("reverse", {body: {label: "y", files: [first.data, {text: "ab"}]}})).data);
return [
  made.status, read.data, deleted.status, deleted.data,
  await call("read", {id: 1}).catch(error => error.message),
  (await call("echo", {path: "a/é b", tag: ["1,2", "&"], "x-mode": "fast", c: 3})).data,
  (await call("form", {body: {name: "é+", sizes: [1, 2]}})).data,
];
"""


async def test_a_fastapi_application_works_from_its_own_document(fastapi_url):
    security = {"HTTPBasic": "ann:pass:w@rd/e", "APIKeyQuery": "the-api-key"}
    shop = {"openapi": f"{fastapi_url}/openapi.json", "url": fastapi_url, "security": security}
    async with Engine(mcp={"mcpServers": {"shop": shop}}) as engine:
        result = await engine.run(ORDERS)
        declaration = (await engine.run('return api("api__shop__read")')).value
    assert result.error is None
    assert result.value == [
        201,
        {"id": 2**64, "note": None, "parts": [{"id": 2, "note": None, "parts": []}]},
        204,
        None,
        'api__shop__read: HTTP 404 Not Found: {"detail":"No order for [secret]"}',
        ["a/é b", ["1,2", "&"], "fast", 3],
        ["é+", [1, 2]],
    ]
    assert [(item.name, base64.b64decode(item.data)) for item in result.output] == [("y-x-a.zip", b"ba\0\xff")]
    assert re.search(r"parts\?: \$Order\w*\[\].*data: \$Order", declaration, re.DOTALL), declaration
