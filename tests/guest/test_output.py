"""`image`, and the limits on output and the store."""

from base64 import b64encode

import pytest

from toolweave import Limits

IMAGES = {
    "image/png": b"\x89PNG\r\n\x1a\nrest",
    "image/jpeg": b"\xff\xd8\xff\xe0rest",
    "image/gif": b"GIF89arest",
    "image/webp": b"RIFF\x00\x00\x00\x00WEBPrest",
}


@pytest.mark.parametrize("mime_type", IMAGES)
async def test_an_image_is_typed_by_its_bytes(engine, mime_type):
    data = b64encode(IMAGES[mime_type]).decode()
    result = await engine.run(f"""
        const url = "data:image/bmp;base64,{data}";
        image(url); image({{image_url: url}}); image({{image_url: {{url}}}});
        image({{type: "image", data: "{data}", mimeType: "text/plain"}});
    """)
    assert [(item.type, item.data, item.mime_type) for item in result.output] == [("image", data, mime_type)] * 4


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("", "takes a data: URL"),
        ("'https://example.invalid/a.png'", "fetches nothing"),
        ("'data:image/png;base64,!!'", "not base64"),
        ("'data:image/png;base64,'", "none of them"),
        ("'data:image/png;base64,aGVsbG8='", "none of them"),
    ],
)
async def test_what_is_no_image_is_refused(engine, argument, complaint):
    result = await engine.run(f"image({argument})")
    assert complaint in result.error.message
    assert result.output == []


@pytest.mark.parametrize(("count", "size"), [(100_000, 1), (16, 1 << 20)], ids=["items", "characters"])
async def test_output_limit(engine, count, size):
    code = f"""
        for (let i = 0; i < {count}; i++) text("x".repeat({size}));
        await tools.echo();
        try {{ console.log("y") }} catch {{ return "caught" }}
    """
    result = await engine.run(code)
    assert result.error.kind == "budget"
    assert "output limit" in result.error.message
    assert len(result.output) == count


async def test_returned_value_limit(engine):
    result = await engine.run("return 'x'.repeat(64 << 20)")
    assert result.error.kind == "budget"
    assert "64 MiB" in result.error.message


async def test_argument_limit(engine):
    result = await engine.run("return await tools.echo({value: 'x'.repeat(64 << 20)}).catch((error) => error.message)")
    assert "64 MiB" in result.value
    assert result.calls == []


async def test_the_longest_value_that_stays_in_the_sessions_lines(engine):
    session = await engine.session()
    code = """
        const longest = "x".repeat(256 * 1024 - 2);
        store("a", longest);
        store("b", longest + "x");
        store("c", "→".repeat(longest.length));
    """
    assert (await engine.run(code, session=session)).ok
    assert [list(entry["data"]["set"]) for entry in (await session.entries())[:2]] == [["a", "c"], ["b"]]


async def test_store_total_limit_counts_earlier_runs_and_deletions(engine):
    session = await engine.session(limits=Limits(store=1 << 20))
    assert (await engine.run("for (const key of 'abcd') store(key, '\\n😀'.repeat(62000))", session=session)).ok
    code = """
        const value = "x".repeat(100000);
        try { store("e", value) } catch (error) { text(error.name) }
        store("a", undefined);
        store("e", value);
    """
    assert [item.text for item in (await engine.run(code, session=session)).output] == ["RangeError"]
    assert sorted(await session.store()) == list("bcde")
