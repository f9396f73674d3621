"""Requests stay beneath `url`, and credentials stay in the host."""

import base64
import json
import logging
import posixpath
import random
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from openapi.serving import THINGS, document, opened, operation, parameter
from toolweave import Limits
from toolweave_mcp.openapi import caller

KEY = "s3cr3t/k+y&0123"
SCHEMES = {
    "bearer": {"type": "http", "scheme": "Bearer"},
    "basic": {"type": "http", "scheme": "basic"},
    "oauth": {"type": "oauth2"},
    "header": {"type": "apiKey", "in": "header", "name": "X-Shop"},
    "query": {"type": "apiKey", "in": "query", "name": "k"},
    "cookie": {"type": "apiKey", "in": "cookie", "name": "sid"},
    "digest": {"type": "http", "scheme": "digest"},
}
SECURED = THINGS | {"components": {"securitySchemes": SCHEMES}}
LOGIN = base64.b64encode(f"ann:{KEY}".encode()).decode()


def echo(status):
    def answer(got):
        told = {"target": got.target, "decoded": unquote(got.target), **got.headers}
        headers = {"Set-Cookie": "sid=fresh", "X-Shop": "new", "Link": got.target, "X-Seen": str(got.headers["x-shop"])}
        return status, headers | {"Content-Type": "application/json"}, json.dumps(told).replace("/", "\\/").encode()

    return answer


@pytest.mark.parametrize(
    ("entry", "header", "sent"),
    [
        ({"security": {"bearer": "${KEY}"}}, "authorization", f"Bearer {KEY}"),
        ({"security": {"oauth": "Bearer ${KEY}"}}, "authorization", f"Bearer {KEY}"),
        ({"security": {"basic": "ann:${KEY}"}}, "authorization", f"Basic {LOGIN}"),
        ({"security": {"header": "$KEY"}}, "x-shop", KEY),
        ({"security": {"cookie": "${KEY}"}}, "cookie", f"sid={KEY}"),
        ({"security": {"query": "${KEY}"}}, None, f"/v1/things?k={quote(KEY, '')}"),
        ({"headers": {"X-Shop": KEY}}, "x-shop", KEY),
        ({"headers": {"Cookie": f"a=1; b={KEY}"}}, "cookie", f"a=1; b={KEY}"),
        ({"url": f"http://ann:{quote(KEY, '')}@HOST/v1"}, "authorization", f"Basic {LOGIN}"),
        ({"url": f"http://HOST/v1?k={quote(KEY, '')}"}, None, f"/v1/things?k={quote(KEY, '')}"),
    ],
)
async def test_a_credential_is_sent_and_never_seen(open_shop, server, monkeypatch, caplog, entry, header, sent):
    monkeypatch.setenv("KEY", KEY)
    caplog.set_level(logging.INFO)
    entry = json.loads(json.dumps(entry).replace("HOST", urlsplit(server.url).netloc))
    shop, seen = await open_shop(SECURED, **entry), []
    for status in (200, 400):
        server.answer = echo(status)
        seen.append((await shop.run("list")).model_dump_json())
    server.answer = lambda got: (200, {"Content-Type": "image/png"}, b"\0" + f"{got.target} {got.headers}".encode())
    seen.append(base64.b64decode((await shop.value("list"))["data"]["blob"]).decode())
    assert [got.headers[header] if header else got.target for got in server.received] == [sent] * 3
    assert all("[secret]" in text for text in seen)
    assert "HTTP Request" in caplog.text
    for hidden in ("s3cr3t", LOGIN, "fresh", '"new"'):
        assert hidden not in "".join(seen) + caplog.text


async def test_an_operation_gets_the_schemes_that_it_asks_for(open_shop, server):
    paths = {
        "/a": {"get": operation("a", security=[{"oauth": []}, {"basic": [], "header": []}])},
        "/b": {"get": operation("b")},
        "/c": {"get": operation("c", security=[])},
    }
    written = SECURED | {"paths": paths, "security": [{"bearer": []}]}
    shop = await open_shop(written, security={"basic": f"ann:{KEY}", "bearer": "token", "header": "key"})
    for name in "abc":
        await shop.value(name)
    assert [(got.headers["authorization"], got.headers["x-shop"]) for got in server.received] == [
        (f"Basic {LOGIN}", "key"),
        ("Bearer token", None),
        (None, None),
    ]


@pytest.mark.parametrize(("name", "cause"), [("nope", "does not have"), ("digest", "cannot send")])
async def test_a_scheme_that_cannot_be_used_is_named(open_shop, name, cause):
    problem = (await (await open_shop(SECURED, security={name: KEY})).status()).problem
    assert cause in problem and "bearer, basic, oauth" in problem


async def test_a_token_is_renewed_after_it_is_refused(open_shop, server, tmp_path):
    (file := tmp_path / "token").write_text("the-first-token")
    shop = await open_shop(headers={"Authorization": f"Bearer ${{file:{file}}}"})
    file.write_text("the-second-token")
    server.queue, server.answer = [(401, {}, b"")], echo(200)
    await shop.failure("list")
    assert (await shop.value("list"))["data"]["authorization"] == "Bearer [secret]"
    assert [got.headers["authorization"][7:] for got in server.received] == ["the-first-token", "the-second-token"]


async def test_principals_share_one_document_and_nothing_else(server):
    asked = []

    def credentials(request):
        asked.append((request.server, request.url, request.principal))
        return f"token-of-{request.principal['user']}"

    server.queue, server.answer = [(200, {}, THINGS)], echo(200)
    entry = {"openapi": f"{server.url}/openapi.json", "url": server.url}
    async with opened({"mcpServers": {"shop": entry}}, credentials=credentials) as shop:
        for user in ("ann", "bob"):
            value = await shop.value("list", session=await shop.engine.session(principal={"user": user}))
            assert value["data"]["authorization"] == "Bearer [secret]"
    assert asked == [("shop", server.url, {"user": user}) for user in ("ann", "bob")]
    assert [(got.target, got.headers["authorization"], got.headers["cookie"]) for got in server.received] == [
        ("/openapi.json", None, None),
        ("/things", "Bearer token-of-ann", None),
        ("/things", "Bearer token-of-bob", None),
    ]


async def test_the_hosts_token_goes_where_the_document_takes_it(open_shop, server):
    shop = await open_shop(SECURED | {"security": [{"header": []}]}, options={"credentials": lambda request: KEY})
    await shop.value("list")
    assert [(got.headers["x-shop"], got.headers["authorization"]) for got in server.received] == [(KEY, None)]


async def test_only_the_apis_origin_gets_credentials_for_its_document(server, outside):
    outside.answer = lambda got: (200, {}, THINGS)
    server.answer = lambda got: (302, {"Location": f"{outside.url}/moved"}, b"")
    for location in (f"{outside.url}/direct", f"{server.url}/own"):
        entry = {"openapi": location, "url": f"{server.url}/v1?k={quote(KEY)}", "headers": {"X-Shop": KEY}}
        async with opened({"mcpServers": {"shop": entry}}) as shop:
            assert "list" in await shop.tools()
    assert [(got.target, got.headers["x-shop"]) for got in outside.received] == [("/direct", None), ("/moved", None)]
    assert [got.headers["x-shop"] for got in server.received] == [KEY]


async def test_no_parameter_is_one_of_the_hosts(open_shop):
    headers = ["Host", "authorization", "X_Shop", "X-Tenant", "Cookie", "Content-Length", "X-HTTP-Method-Override"]
    parameters = [parameter(name, "header") for name in (*headers, "X-Forwarded-Host", "Idempotency-Key")]
    parameters += [parameter("k"), parameter("sid", "cookie"), parameter("filter")]
    shop = await open_shop(SECURED | {"paths": {"/x": {"get": operation("act", *parameters)}}}, headers={"x-tenant": 1})
    assert list((await shop.tools())["act"].input_schema["properties"]) == ["Idempotency-Key", "filter"]
    assert "only the host sets 'k'" in (await shop.failure("act", {"filter": {"k": "mine"}}))[1]


async def test_a_path_value_is_one_segment_or_is_refused(open_shop, server):
    shop = await open_shop()
    for value in (
        "",
        " ",
        "/",
        ".",
        "..",
        "%2e%2e",
        "%252E.",
        "../x",
        "a/../../x",
        "..\\x",
        "..;",
        "\uff0e\uff0e",
        [],
        None,
    ):
        assert (await shop.failure("get", {"id": value}))[0] == "invalid", value
    for value in ("a?b#c", "docs/a.md", "a...b", ".hidden", "100%"):
        await shop.value("get", {"id": value})
    assert [target[11:] for target in server.targets] == ["a%3Fb%23c", "docs%2Fa.md", "a...b", ".hidden", "100%25"]


async def test_a_path_value_cannot_reach_another_operation(open_shop, server):
    routes = {"/u/{id}": "get", "/u/all": "all", "/u/{id}/keys": "keys", "/u/{id}:reset": "reset"}
    written = document({path: {"get": operation(name)} for path, name in routes.items()})
    shop = await open_shop(written, includeTools=["get"])
    for value, rival in {"ALL": "all", "1/keys": "keys", "1/keys/": "keys", "1:reset": "reset"}.items():
        assert (await shop.failure("get", {"id": value}))[1].endswith(f"the operation api__shop__{rival}")
    await shop.value("get", {"id": "keys"})
    assert server.targets == ["/v1/u/keys"]


async def test_a_document_cannot_send_a_request_elsewhere(open_shop, server, outside):
    host = urlsplit(outside.url).netloc
    paths = [f"//{host}/a", f"@{host}/a", f"{outside.url}/a", "/../a", "/%2e%2e/a"]
    written = {path: {"get": operation(f"op{number}")} for number, path in enumerate(paths)}
    written["/own"] = {"get": operation("own", servers=[{"url": f"{outside.url}/files"}])}
    shop = await open_shop(document(written, servers=[{"url": outside.url}]))
    for name in await shop.tools():
        await shop.value(name)
    assert server.targets == [f"/v1/{host}/a", f"/v1/@{host}/a", f"/v1/{outside.url}/a"]
    assert (len((await shop.status()).skipped), outside.received) == (3, [])


async def test_a_read_follows_redirects_only_beneath_the_url(open_shop, server, outside):
    shop = await open_shop(SECURED, security={"query": "the-api-key"})
    server.queue = [(301, {"Location": "/v1/moved?k=the-api-key&a=1"}, b""), (307, {"Location": "again"}, b"")]
    assert (await shop.value("list"))["data"] == {"ok": True}
    assert server.targets[1:] == ["/v1/moved?a=1&k=the-api-key", "/v1/again?k=the-api-key"]
    for location in (f"{outside.url}/v1/a", "/v10", "/v1/%2e%2e/a", "/v1/../a", "http://[", "file:///v1/a", "mailto:a"):
        server.queue, server.received[:] = [(302, {"Location": location}, b"")], []
        result = await shop.run("list")
        assert result.error is None, (location, result.error)
        assert (result.value["status"], result.value["headers"]["location"]) == (302, location)
        assert ("was not followed" in result.text, len(server.received), outside.received) == (True, 1, [])
    server.answer, server.received[:] = lambda got: (302, {"Location": "things"}, b""), []
    assert "redirected more than" in (await shop.failure("list"))[1]
    assert len(server.received) == caller.MAX_REDIRECTS + 1


@pytest.mark.parametrize("status", [302, 303, 307, 308])
async def test_a_write_follows_no_redirect(open_shop, server, status):
    server.queue = [(status, {"Location": "/v1/things/"}, b"")]
    result = await (await open_shop()).run("create", {"body": 1})
    assert len(server.received) == 1
    if status in (307, 308):
        assert result.calls[0].status == "error" and "was not carried out" in result.error.message
    else:
        assert result.value["status"] == status and "never sent twice" in result.text


async def test_no_spelling_or_redirect_reaches_a_hidden_operation(open_shop, server):
    routes = {"/u/{id}": "get", "/u/all": "all", "/{a}/list": "list", "/shop/{b}": "shop", "/u/me": "me"}
    written = document({path: {"get": operation(name)} for path, name in routes.items()})
    shop = await open_shop(written, excludeTools=["all", "shop"])
    for name, arguments in [("get", {"id": "all.json"}), ("get", {"id": "all;x"}), ("list", {"a": "shop"})]:
        assert (await shop.failure(name, arguments))[0] == "invalid"
    server.queue = [(302, {"Location": "/v1/u/me"}, b""), (302, {"Location": "/v1/u/all"}, b"")]
    assert "redirects to the operation api__shop__all" in (await shop.failure("get", {"id": "me.json"}))[1]
    assert server.targets == ["/v1/u/me.json", "/v1/u/me"]


async def test_a_read_that_is_spelt_twice_is_no_rival(open_shop, server):
    routes = {"/compare/{range}": "compare", "/compare/{from}...{to}": "older"}
    shop = await open_shop(document({path: {"get": operation(name)} for path, name in routes.items()}))
    await shop.value("compare", {"range": "main...dev"})
    assert server.targets == ["/v1/compare/main...dev"]


async def test_an_objects_key_cannot_pass_for_another_parameter(open_shop, server):
    form = {"application/x-www-form-urlencoded": {"encoding": {"extra": {"style": "form"}}}}
    refund = operation("refund", parameter("amount"), parameter("meta"), requestBody={"content": form})
    shop = await open_shop(document({"/refunds": {"post": refund}}))
    for more in (
        *({"meta": {key: 9999}} for key in ("amount", "Amount", "amount[]", "_method")),
        {"body": {"to": "ann", "extra": {"to": "bo"}}},
        {"body": {"_method": "DELETE"}},
    ):
        assert (await shop.failure("refund", {"amount": 1, **more}))[0] == "invalid"
    await shop.value("refund", {"amount": 1, "meta": {"why": "late"}})
    assert server.targets == ["/v1/refunds?amount=1&why=late"]


async def test_a_principals_token_takes_a_header_and_no_proxy(open_shop, server, outside, monkeypatch):
    monkeypatch.setenv("http_proxy", outside.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    schemes = {
        "cookie": {"type": "apiKey", "in": "cookie", "name": "sessionid"},
        "basic": {"type": "http", "scheme": "basic"},
        "token": {"type": "apiKey", "in": "header", "name": "Authorization"},
    }
    written = document({"/x": {"get": operation("get")}}, components={"securitySchemes": schemes})
    await (await open_shop(written, options={"credentials": lambda request: "Token of-ann-1234"})).value("get")
    assert ([got.headers["authorization"] for got in server.received], outside.received) == (["Token of-ann-1234"], [])


async def test_the_environments_proxy_is_used(open_shop, server, outside, monkeypatch):
    monkeypatch.setenv("http_proxy", outside.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    await (await open_shop(SECURED, security={"query": "the-api-key"})).value("list")
    assert (outside.targets, server.received) == ([f"{server.url}/v1/things?k=the-api-key"], [])


PIECES = [
    *("..", ".", "/", "\\", "%2e", "%2E", "%2f", "%5c", "%25", "%", "?", "#", "&", "=", ";", "@", ":", ",", " ", "\t"),
    *("\r\n", "\n", "\0", "%0d%0a", "\x85", "\u2028", "\uff0e", "\uff0f", "X-Evil: 1", "Host", "k", "sid", "{b}"),
    *("a", "b", "7", "v1", "x"),
]
USUAL_HEADERS = {
    "host",
    "user-agent",
    "accept",
    "accept-encoding",
    "content-length",
    "content-type",
    "x-shop",
    "cookie",
}


def random_value(rng, pieces, depth=0):
    roll = rng.random()
    if depth < 2 and roll < 0.15:
        return [random_value(rng, pieces, depth + 1) for _ in range(rng.randrange(3))]
    if depth < 2 and roll < 0.3:
        keys = rng.sample(["k", "sid", *rng.choices(pieces, k=4)], rng.randrange(3))
        return {key: random_value(rng, pieces, depth + 1) for key in keys}
    return "".join(rng.choices(pieces, k=rng.randrange(5)))


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)])
async def test_no_argument_leaves_the_url_or_adds_a_header(open_shop, server, outside, seed):
    rng, paths = random.Random(seed), {}
    for number, template in enumerate(["/{a}/{b}", "/{a}{b}", "/{a}.{b}/x", "/x/.{a}/{b}", "/x/%2{a}/{b}"] * 6):
        in_path = [parameter(name, "path", style=rng.choice(["simple", "label", "matrix"])) for name in "ab"]
        query = parameter("q", style=rng.choice(["form", "deepObject"]), allowReserved=rng.random() < 0.5)
        parameters = [*in_path, query, parameter("h", "header"), parameter("c", "cookie")]
        parameters = [one | {"explode": rng.random() < 0.5} for one in parameters]
        content = {"content": {rng.choice(["image/*", "multipart/form-data"]): {}}}
        paths[f"{template}#{number}"] = {"post": operation(f"op{number}", *parameters, requestBody=content)}
    security = {"header": "the-header", "query": "the-query", "cookie": "the-cookie"}
    shop = await open_shop(SECURED | {"paths": paths}, security=security, concurrency=4)
    pieces, calls = [*PIECES, outside.url, outside.url[5:]], []
    for _ in range(1500):
        arguments = {"a": "a", "b": "b"} | {name: random_value(rng, pieces) for name in rng.sample("abqhc", 2)}
        if rng.random() < 0.2:
            arguments["body"] = {"text": "a", "mimeType": "a/b;" + "".join(rng.choices(pieces, k=2))}
        calls.append([f"api__shop__op{rng.randrange(len(paths))}", arguments])
    code = "await Promise.allSettled(inputs.calls.map(([name, given]) => tools[name](given)))"
    result = await shop.engine.run(code, inputs={"calls": calls}, limits=Limits(calls=len(calls)))

    assert {call.status for call in result.calls} == {"ok", "invalid"}
    assert (len(server.received) > 500, outside.received) == (True, [])
    for got in server.received:
        path, _, query = got.target.partition("?")
        for reading in (path, unquote(path), unquote(unquote(path)).replace("\\", "/")):
            assert posixpath.normpath(reading).startswith("/v1/"), got.target
        names = [name.lower() for name in got.headers]
        assert set(names) <= USUAL_HEADERS | {"h"} and len(names) == len(set(names)), got.headers
        assert (got.headers["host"], got.headers["x-shop"]) == (urlsplit(server.url).netloc, "the-header")
        assert [value for name, value in parse_qsl(query) if name == "k"] == ["the-query"]
        assert [one for one in got.headers["cookie"].split("; ") if one.startswith("sid=")] == ["sid=the-cookie"]
