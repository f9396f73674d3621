"""What goes over the wire for each kind of parameter and body."""

import json
from email.parser import BytesParser
from email.policy import HTTP

import pytest

from openapi.serving import TEXT, document, operation, parameter

LIST, OBJECT = ["blue", "black"], {"R": 100, "G": 200}
# As in the specification's table, with what a URL cannot hold encoded.
STYLES = [
    ("path", "simple", False, ["/blue", "/blue,black", "/R,100,G,200"]),
    ("path", "simple", True, ["/blue", "/blue,black", "/R=100,G=200"]),
    ("path", "label", False, ["/.blue", "/.blue,black", "/.R,100,G,200"]),
    ("path", "label", True, ["/.blue", "/.blue.black", "/.R=100.G=200"]),
    ("path", "matrix", False, ["/;c=blue", "/;c=blue,black", "/;c=R,100,G,200"]),
    ("path", "matrix", True, ["/;c=blue", "/;c=blue;c=black", "/;R=100;G=200"]),
    ("query", "form", False, ["?c=blue", "?c=blue,black", "?c=R,100,G,200"]),
    ("query", "form", True, ["?c=blue", "?c=blue&c=black", "?R=100&G=200"]),
    ("query", "spaceDelimited", False, ["?c=blue", "?c=blue%20black", "?c=R%20100%20G%20200"]),
    ("query", "pipeDelimited", False, ["?c=blue", "?c=blue%7Cblack", "?c=R%7C100%7CG%7C200"]),
    ("query", "deepObject", True, ["?c=blue", "?c%5B%5D=blue&c%5B%5D=black", "?c%5BR%5D=100&c%5BG%5D=200"]),
    ("header", "simple", False, ["blue", "blue,black", "R,100,G,200"]),
    ("header", "simple", True, ["blue", "blue,black", "R=100,G=200"]),
    ("cookie", "form", False, ["c=blue", "c=blue,black", "c=R,100,G,200"]),
]
BINARY = {"type": "string", "format": "binary"}


def one(*parameters, path="/x", **more):
    return document({path: {"post": operation("act", *parameters, **more)}})


@pytest.mark.parametrize(("location", "style", "explode", "expected"), STYLES)
async def test_styles(open_shop, server, location, style, explode, expected):
    path = "/x/{c}" if location == "path" else "/x"
    shop = await open_shop(one(parameter("c", location, style=style, explode=explode), path=path))
    for value in ("blue", LIST, OBJECT):
        await shop.value("act", {"c": value})
    header = {"header": "c", "cookie": "cookie"}.get(location)
    assert [got.headers[header] if header else got.target.removeprefix("/v1/x") for got in server.received] == expected


async def test_values_are_written_exactly(open_shop, server):
    as_json = {"name": "f", "in": "query", "content": {"application/json": {"schema": {}}}}
    fixed = parameter("v", schema={"default": "2"}, required=True)
    written = one(*map(parameter, "abcd"), parameter("e", allowReserved=True), as_json, fixed, path="/é x?fixed=1#name")
    shop = await open_shop(written, url=f"{server.url}/v1/?tenant=7")
    await shop.value("act", {"a": True, "b": 2**70, "c": "é &=+#", "d": None, "e": "a/b&c", "f": {"k": [1]}})
    assert server.targets == [
        f"/v1/%C3%A9%20x?fixed=1&a=true&b={2**70}&c=%C3%A9%20%26%3D%2B%23&e=a/b%26c&f=%7B%22k%22%3A%5B1%5D%7D&v=2&tenant=7"
    ]


async def test_parameters_that_share_a_name_each_get_an_argument(open_shop, server):
    parameters = [parameter("id"), parameter("id", "header"), parameter("body"), parameter("id_query")]
    shop = await open_shop(one(*parameters, path="/x/{id}", body={"application/json": {}}))
    await shop.value("act", {"id": 1, "id_query_query": 2, "id_header": 3, "body_query": 4, "id_query": 5, "body": [6]})
    [got] = server.received
    assert (got.target, got.headers["id"], got.body) == ("/v1/x/1?id=2&body=4&id_query=5", "3", b"[6]")


async def test_an_operation_overrides_the_parameters_of_its_path(open_shop):
    item = {"parameters": [parameter("a", schema=TEXT), parameter("b")], "get": operation("act", parameter("a"))}
    shop = await open_shop(document({"/x": item}))
    await shop.value("act", {"a": 1, "b": 2})
    assert (await shop.failure("act", {"c": 1}))[0] == "invalid"


@pytest.mark.parametrize(
    ("media_type", "schema", "given", "sent_type", "sent"),
    [
        ("application/merge-patch+json", {}, {"a": None}, "application/merge-patch+json", b'{"a":null}'),
        ("*/*", {"type": "object"}, {"a": 1}, "application/json", b'{"a":1}'),
        ("application/xml", {"type": "object"}, "<é/>", "application/xml; charset=utf-8", "<é/>".encode()),
        (
            "application/octet-stream",
            BINARY,
            {"blob": "AP8=", "mimeType": "a/b"},
            "application/octet-stream",
            b"\0\xff",
        ),
        ("image/*", {}, {"text": "<svg/>", "mimeType": "image/svg+xml"}, "image/svg+xml", b"<svg/>"),
        (
            "application/x-www-form-urlencoded",
            {},
            {"a": "x y", "b": [1, 2], "c": {"d": 1}, "e": None},
            "application/x-www-form-urlencoded",
            b"a=x%20y&b=1&b=2&c=%7B%22d%22%3A1%7D",
        ),
    ],
)
async def test_bodies(open_shop, server, media_type, schema, given, sent_type, sent):
    shop = await open_shop(one(body={media_type: schema}))
    await shop.value("act", {"body": given})
    assert [(got.headers["content-type"], got.body) for got in server.received] == [(sent_type, sent)]


async def test_a_form_member_has_its_own_style(open_shop, server):
    content = {"application/x-www-form-urlencoded": {"encoding": {"items": {"style": "deepObject"}}}}
    shop = await open_shop(one(requestBody={"content": content}))
    await shop.value("act", {"body": {"items": [{"price": "p"}]}})
    await shop.value("act")
    assert [got.body for got in server.received] == [b"items%5B0%5D%5Bprice%5D=p", b""]


async def test_a_multipart_body_has_files_fields_and_json(open_shop, server):
    members = {"files": {"type": "array", "items": BINARY}, "note": {"type": "object"}, "count": {"type": "integer"}}
    shop = await open_shop(one(body={"multipart/form-data": {"properties": members}}))
    result = await shop.engine.run("""await tools.api__shop__act({body: {
        files: [{name: 'a"\\r\\nX: 1.csv', text: "é"}, {blob: new Uint8Array([0, 255]), mimeType: "image/png"}],
        note: {text: "no file"}, count: 2}})""")
    assert result.error is None
    [got] = server.received
    message = BytesParser(policy=HTTP).parsebytes(
        f"Content-Type: {got.headers['content-type']}\n\n".encode() + got.body
    )
    assert [(p.get_filename(), p["content-type"], p.get_payload(decode=True)) for p in message.iter_parts()] == [
        ("a%22%0D%0AX: 1.csv", "text/csv", "é".encode()),
        ("files", "image/png", b"\0\xff"),
        (None, "application/json", b'{"text":"no file"}'),
        (None, None, b"2"),
    ]


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ("aGk=", "object"),
        ({}, "either `text` or `blob`"),
        ({"text": "a", "blob": "aGk="}, "either `text` or `blob`"),
        ({"blob": "not base64"}, "For text, use `text`"),
        ({"text": "a", "mimeType": "a/b\r\nX: 1"}, "mimeType"),
    ],
)
async def test_a_file_that_is_in_doubt_is_refused(open_shop, server, given, fault):
    shop = await open_shop(one(body={"image/png": BINARY}))
    status, message = await shop.failure("act", {"body": given})
    assert (status, fault in message, server.received) == ("invalid", True, [])


async def test_schemas_follow_their_direction(open_shop, server):
    schemas = {
        "Id": {"type": "integer", "readOnly": True},
        "Base": {"properties": {"id": {"$ref": "#/components/schemas/Id"}, "pin": TEXT | {"writeOnly": True}}},
        "User": {
            "allOf": [
                {"$ref": "#/components/schemas/Base"},
                {
                    "required": ["id", "name"],
                    "properties": {"name": TEXT | {"nullable": True}, "boss": {"$ref": "#/components/schemas/User"}},
                },
            ]
        },
    }
    user = {"application/json": {"$ref": "#/components/schemas/User"}}
    shop = await open_shop(one(body=user, gives=user) | {"components": {"schemas": schemas}})
    await shop.value("act", {"body": {"name": None, "pin": "1", "boss": {"id": 1, "name": "Ann"}}})
    assert "body.boss.name" in (await shop.failure("act", {"body": {"name": "", "boss": {"name": 1}}}))[1]
    gives = json.dumps((await shop.tools())["act"].output_schema)
    assert ("pin" in gives, '"id"' in gives, len(server.received)) == (False, True, 1)


async def test_a_dry_run_sends_only_reads(open_shop, server):
    shop = await open_shop()
    code = "await tools.api__shop__list(); return tools.api__shop__create({body: 1})"
    result = await shop.engine.run(code, dry_run=True)
    assert result.value == {"status": 200, "headers": {}, "data": {}}
    assert ([call.status for call in result.calls], len(server.received)) == (["ok", "planned"], 1)


async def test_an_empty_filter_is_never_dropped_in_silence(open_shop, server):
    ids = parameter("ids")
    form = {"application/x-www-form-urlencoded": {}}
    item = {"get": operation("list", ids), "delete": operation("remove", ids), "post": operation("tag", body=form)}
    shop = await open_shop(document({"/x": item, "/y": {"get": operation("pick", ids | {"required": True})}}))
    for name in ("remove", "pick"):
        assert "an empty value cannot be sent" in (await shop.failure(name, {"ids": []}))[1]
    assert "was called without ids" in (await shop.run("list", {"ids": []})).text
    assert "without body.tags, body.note" in (await shop.run("tag", {"body": {"tags": [], "note": None, "n": 0}})).text
    assert [got.method for got in server.received] == ["GET", "POST"]


async def test_a_body_takes_the_media_type_that_can_hold_it(open_shop, server):
    upload = {"type": "object", "properties": {"file": BINARY, "title": TEXT}}
    patches = {"application/json-patch+json": {"type": "array"}, "application/merge-patch+json": {"type": "object"}}
    item = {
        "post": operation("create", body={"application/json": upload, "multipart/form-data": upload}),
        "patch": operation("change", body=patches),
    }
    shop = await open_shop(document({"/x": item}))
    for name, body in [("create", {"title": "a"}), ("create", {"file": {"text": "b"}}), ("change", []), ("change", {})]:
        await shop.value(name, {"body": body})
    sent = [got.headers["content-type"].partition(";")[0] for got in server.received]
    assert sent == ["application/json", "multipart/form-data", *patches]
