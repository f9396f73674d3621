"""What a script gets for each kind of answer, and what is sent again."""

import base64
import gzip
import itertools
import socket
import time

import pytest

from openapi.serving import JSON, document, operation

PDF = b"%PDF\0\xff"


def typed(media_type):
    return {"Content-Type": media_type}


@pytest.mark.parametrize(
    ("status", "headers", "content", "data"),
    [
        (200, JSON, b'{"id": 12345678901234567890123}', {"id": 12345678901234567890123}),
        (200, JSON, b'\xef\xbb\xbf{"a": "\\ud83d"}', {"a": "\ufffd"}),
        (200, typed("application/problem+json; charset=utf-16"), '["é"]'.encode("utf-16"), ["é"]),
        (200, JSON | {"Content-Encoding": "gzip"}, gzip.compress(b"[1]"), [1]),
        (200, typed("text/csv; charset=windows-1252"), b"\x80", "€"),
        (200, typed("text/plain"), b"[1]", "[1]"),
        (200, {}, b"plain", "plain"),
        (204, JSON, b"", None),
        (304, {}, b"", None),
    ],
)
async def test_data(open_shop, server, status, headers, content, data):
    server.queue = [(status, headers | {"X-Total": "3"}, content)]
    value = await (await open_shop()).value("list")
    assert (value["status"], value["data"], value["headers"]["x-total"]) == (status, data, "3")


async def test_empty_text_is_text(open_shop, server):
    server.queue = [(200, typed("text/plain"), b"")]
    shop = await open_shop(document({"/x": {"get": operation("act", gives={"*/*": {"type": "string"}})}}))
    assert (await shop.value("act"))["data"] == ""


async def test_head_has_headers_and_no_data(open_shop):
    value = await (await open_shop()).value("peek")
    assert (value["data"], value["headers"]["content-length"]) == (None, "12")


@pytest.mark.parametrize(
    ("media_type", "content", "data", "note"),
    [
        ("text/plain", b"[1]", [1], None),
        ("application/json", b"[NaN]", "[NaN]", "is flawed or no JSON"),
        ("text/html", b"<p>Sign in", "<p>Sign in", "is text/html, and not the JSON that is declared"),
        ("text/plain", b"\xe9", {"uri": "x", "mimeType": "text/plain", "blob": "6Q=="}, "is not in the character set"),
    ],
)
async def test_an_answer_that_is_not_as_declared(open_shop, server, media_type, content, data, note):
    shop = await open_shop(document({"/x": {"get": operation("act", gives={"text/xml": {}, "application/json": {}})}}))
    server.queue = [(200, typed(media_type), content)]
    result = await shop.engine.run("return (await tools.api__shop__act()).data")
    assert (result.value, server.received[0].headers["accept"]) == (data, "application/json")
    assert note in result.text if note else "An answer" not in result.text


async def test_a_binary_answer_can_be_handed_over(open_shop, server):
    named = {"Content-Disposition": "attachment; filename*=UTF-8''..%2Fr%C3%A9sum%C3%A9%20%231.pdf"}
    server.queue = [(200, typed("application/pdf") | named, PDF), (200, typed("application/pdf"), PDF)]
    result = await (await open_shop()).engine.run("for (const _ of [1, 2]) file((await tools.api__shop__list()).data)")
    assert [(item.name, item.mime_type, base64.b64decode(item.data)) for item in result.output] == [
        ("résumé #1.pdf", "application/pdf", PDF),
        ("things.pdf", "application/pdf", PDF),
    ]


async def test_a_refusal_rejects_with_its_body(open_shop, server):
    shop = await open_shop()
    server.queue = [(422, {}, {"detail": "é is wrong"}), (400, {}, itertools.repeat(b"long " * 1000))]
    status, message = await shop.failure("create", {"body": 1})
    assert (status, message.startswith("api__shop__create: HTTP 422")) == ("error", True)
    assert message.endswith(': {"detail":"é is wrong"}')
    assert 4000 < len((await shop.failure("list"))[1]) < 4100


async def test_a_404_points_to_a_path_that_the_url_lacks(open_shop, server):
    written = document({"/x": {"get": operation("act")}}, servers=[{"url": "https://shop.example/api/v3/"}])
    server.queue = [(404, {}, b"")]
    assert "the document's server has /api/v3" in (await (await open_shop(written, url=server.url)).failure("act"))[1]


@pytest.mark.parametrize("status", [429, 503, 403])
async def test_a_read_waits_as_it_is_told(open_shop, server, status):
    shop = await open_shop()
    server.queue, began = [(status, {"Retry-After": "1"}, b"")], time.monotonic()
    assert (await shop.value("list"))["data"] == {"ok": True}
    assert (time.monotonic() - began >= 1, len(server.received)) == (True, 2)


async def test_a_read_does_not_wait_past_its_timeout_or_try_without_end(open_shop, server):
    shop = await open_shop()
    server.queue = [(429, {"Retry-After": "3600"}, b"")]
    assert "it asks to wait 3600 s" in (await shop.failure("list"))[1]
    server.answer = lambda got: None
    assert ((await shop.failure("list"))[0], len(server.received)) == ("error", 3)


def stalled():
    yield b"["
    time.sleep(3)


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        (None, "uncertain", "the connection was lost"),
        ((500, {}, b"oops"), "uncertain", "oops"),
        ((503, {"Retry-After": "0"}, b""), "uncertain", "HTTP 503"),
        ((429, {"Retry-After": "0"}, b""), "error", "HTTP 429"),
        ((401, {}, b""), "error", "HTTP 401"),
        ((201, {"Content-Length": 9}, iter([b"{"])), "uncertain", "it answered HTTP 201 Created, but the connection"),
        ((409, {"Content-Length": 9}, iter([b"taken"])), "error", "taken"),
        ((200, {"Content-Disposition": "a; filename*=idna''%ff"}, b"\0"), "uncertain", "cannot be read"),
        ((200, {}, stalled()), "uncertain", "the body did not end in 1 s"),
        ((200, {"Content-Encoding": "gzip"}, b"plain"), "uncertain", "not compressed as"),
    ],
)
async def test_a_write_is_sent_once(open_shop, server, answer, status, words):
    shop = await open_shop(timeout=1)
    server.queue = [answer]
    found, message = await shop.failure("create", {"body": 1})
    assert (found, words in message, len(server.received)) == (status, True, 1), message


async def test_a_write_that_reached_nobody_is_certain(open_shop):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        shop = await open_shop(url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        status, message = await shop.failure("create", {"body": 1})
    assert (status, message.endswith("so nothing was sent")) == ("error", True)


async def test_a_write_whose_handshake_never_ends_is_certain(open_shop):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        shop = await open_shop(url=f"https://127.0.0.1:{silent.getsockname()[1]}", timeout=0.3)
        assert await shop.failure("create", {"body": 1}) == (
            "error",
            "api__shop__create: it could not be reached in 0.3 s, so nothing was sent",
        )


@pytest.mark.parametrize("is_compressed", [False, True])
async def test_an_answer_without_end_stops_at_the_cap(open_shop, server, is_compressed):
    chunk = gzip.compress(bytes(1 << 24)) if is_compressed else bytes(1 << 20)
    server.queue = [(200, {"Content-Encoding": "gzip"} if is_compressed else {}, itertools.repeat(chunk))]
    assert "over 64 MiB" in (await (await open_shop()).failure("list"))[1]


async def test_an_operation_that_is_set_read_only_is_tried_again(open_shop, server):
    server.queue = [(502, {}, b"")]
    await (await open_shop(readOnly=["create"])).value("create", {"body": 1})
    assert [got.body for got in server.received] == [b"1", b"1"]


async def test_the_rate_and_one_write_at_a_time_hold(open_shop, server):
    times = []

    def slowly(got):
        times.append(time.monotonic())
        time.sleep(0.2 * (got.method == "POST"))
        return 200, {}, b""

    server.answer = slowly
    code = "await Promise.all([1, 2, 3].map(body => tools.api__shop__%s))"
    await (await open_shop()).engine.run(code % "create({body})")
    await (await open_shop(rate=2)).engine.run(code % "list()")
    assert (times[2] - times[0] >= 0.4, times[5] - times[3] > 0.7) == (True, True)


async def test_the_shape_of_an_undeclared_answer_is_learned(open_shop, server):
    shop = await open_shop()
    server.queue = [(200, {}, [{"price": 1}])]
    await shop.value("list")
    declared = (await shop.engine.run('return api("api__shop__list")')).value
    assert "observed" in declared and "data: { price: number }[]" in declared, declared
