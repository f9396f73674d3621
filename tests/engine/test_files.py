"""`file()`, as a program that uses the library gets it."""

import base64
import json

import pytest

from toolweave import Limits

TOOLS = []


async def files_of(engine, code, **inputs):
    result = await engine.run(code, inputs=inputs)
    assert result.ok, result.text
    return [(item.name, item.mime_type, base64.b64decode(item.data, validate=True)) for item in result.output]


async def test_text_and_bytes(engine):
    code = """
        file("Été.CSV", "a,→\\ud800");
        file("empty", "");
        file("part.gz", new Uint16Array([1, 2, 3]).subarray(1));
        file("raw", new Uint8Array([255]).buffer);
        file("page", "<b>", {mimeType: "text/html; charset=utf-8"});
    """
    assert await files_of(engine, code) == [
        ("Été.CSV", "text/csv", "a,→\ufffd".encode()),
        ("empty", "text/plain", b""),
        ("part.gz", "application/gzip", b"\2\0\3\0"),
        ("raw", "application/octet-stream", b"\xff"),
        ("page", "text/html; charset=utf-8", b"<b>"),
    ]


@pytest.mark.parametrize("size", [1, 2, 3, (3 << 16) - 1, 3 << 16, (3 << 16) + 1, 1_000_001])
async def test_every_byte_arrives(engine, size):
    code = 'file("a", Uint8Array.from({length: inputs.size}, (_, n) => n % 251))'
    assert (await files_of(engine, code, size=size))[0][2] == bytes(n % 251 for n in range(size))


async def test_a_block_names_itself(engine):
    blocks = [
        {"type": "resource", "resource": {"uri": "demo://r/my%20log.gz?x=1", "mimeType": "a/b", "blob": "AAE="}},
        {"type": "resource", "resource": {"uri": "file:///a/..%2F..%2Fb", "mimeType": "text/csv", "text": "é"}},
        {"uri": "memo://insights", "mimeType": "bad\r\ntype", "text": "a"},
        {"type": "audio", "mimeType": "audio/wav", "data": "AA=="},
        {"type": "audio", "mimeType": "audio/wav", "data": "AQ=="},
    ]
    assert await files_of(engine, 'inputs.blocks.forEach(file); file("b.wav", inputs.blocks[3])', blocks=blocks) == [
        ("my log.gz", "a/b", b"\0\1"),
        ("resource.csv", "text/csv", "é".encode()),
        ("insights", "text/plain", b"a"),
        ("audio.wav", "audio/wav", b"\0"),
        ("audio (2).wav", "audio/wav", b"\1"),
        ("b.wav", "audio/wav", b"\0"),
    ]


async def test_two_files_of_one_name_are_both_kept(engine):
    names = ["é.tar.gz", "E\u0301.tar.gz", "ß", "SS"]
    found = await files_of(engine, "for (const name of inputs.names) file(name, name)", names=names)
    assert [name for name, _, _ in found] == ["é.tar.gz", "E\u0301 (2).tar.gz", "ß", "SS (2)"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *((f'{json.dumps(name)}, "x"', "has a folder") for name in ("../a", "/etc/a", "a\\b", "out/a.csv")),
        *((f'{json.dumps(name)}, "x"', "control character") for name in ("a\0", "a\nb", "\x1b[2J", "a\u202egpj.exe")),
        *((f'{json.dumps(name)}, "x"', "empty") for name in ("", ".", "..", " ")),
        ('"é".repeat(128), "x"', "255 bytes"),
        ('"a.json", {a: 1}', "JSON.stringify"),
        ('"a.json"', "undefined"),
        ('"a", Promise.resolve("")', "await"),
        ("new Uint8Array(1)", "need a name"),
        ('{type: "resource_link", uri: "a://b"}', "read_mcp_resource"),
        ("{content: []}", "one block"),
        ('{type: "audio", data: "%"}', "not base64"),
        ('"a", "x", {mimeType: "a/b\\r\\nc: d"}', "mimeType"),
        ('"a", "eA==", {encoding: "base64"}', "fromBase64"),
        ('"a", new Uint8Array((64 << 20) - 2)', "64 MiB"),
    ],
)
async def test_a_refusal_names_its_cause_and_costs_no_other_file(engine, arguments, cause):
    result = await engine.run(f'file("first", "abc"); file({arguments})')
    assert cause in result.error.message
    assert [item.name for item in result.output] == ["first"]


async def test_base64_that_is_handed_over_as_text_gets_a_word(engine):
    assert "fromBase64" in (await engine.run('file("a.gz", "H4sIAAAAAAAAA8tIzcnJBwA=")')).text


async def test_a_file_is_whole_or_absent_wherever_the_fuel_ends(engine):
    code = 'file("a", new Uint8Array(1e6)); for (;;);'
    sizes = set()
    for fuel in range(2_000_000, 40_000_000, 3_000_000):
        result = await engine.run(code, limits=Limits(fuel=fuel))
        assert result.error.kind == "budget"
        sizes.add(sum(len(base64.b64decode(item.data)) for item in result.output))
    assert sizes == {0, 1_000_000}


async def test_a_file_is_in_the_journal(engine, place):
    session = await engine.session(place[0], id=place[1])
    ran = await engine.run('text(1); file(`"data":"`, "é".repeat(1e6)); file("b", ""); text(2)', session=session)
    assert (await engine.replay(ran.run_id, session=session)).output == ran.output
    assert (await engine.resume(ran.run_id, session=session)).output == ran.output


@pytest.mark.slow
async def test_the_largest_file_fits_the_default_limits(engine):
    assert len((await files_of(engine, 'file("a", "x".repeat(64 << 20))'))[0][2]) == 64 << 20
