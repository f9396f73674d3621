import base64
import gzip

import pytest

from toolweave import Engine
from toolweave._workspace import reading
from toolweave_bridge.errors import ToolError

TEXT = "menu\ncafé\n"
NOT_UTF_8 = [
    (TEXT.encode("latin-1"), r"line 2 is not UTF-8 \(byte 0xE9\)"),
    (TEXT.encode("utf-16"), "UTF-16"),
    (TEXT.encode("utf-16-le"), "UTF-16"),
    (f"\ufeff{TEXT}".encode("utf-32-be"), "UTF-32"),
    (b"menu\0\1\2", "binary data"),
]


async def test_the_mark_is_hidden_and_kept(call, save, root):
    save({"a": f"\ufeff{TEXT}"})
    assert await call("read", path="a") == TEXT
    for content in ("new", "\ufeffnew"):
        await call("write", path="a", content=content)
        assert (root / "a").read_bytes() == b"\xef\xbb\xbfnew"


async def test_grep_sees_neither_the_mark_nor_carriage_returns(call, save):
    save({"a": "\ufeffmenu\r\ncafé\r\n"})
    assert await call("grep", pattern="^(menu|café)$") == "a:1: menu\na:2: café"


@pytest.mark.parametrize(("data", "cause"), NOT_UTF_8)
async def test_other_encodings_are_refused_and_left_alone(call, save, root, data, cause):
    save({"a": data})
    with pytest.raises(ToolError, match=cause):
        await call("read", path="a")
    with pytest.raises(ToolError, match=cause):
        await call("edit", path="a", oldText="menu", newText="list")
    assert (root / "a").read_bytes() == data


async def test_grep_names_the_text_that_it_could_not_search(call, save):
    save({"latin": TEXT.encode("latin-1"), "wide": TEXT.encode("utf-16"), "binary": "\0café"})
    assert await call("grep", pattern="café") == (
        "No matches found\n\n[Bytes that are not UTF-8 count as U+FFFD, which may hide matches in: latin. "
        "Skipped (it is UTF-16 or UTF-32, not UTF-8): wide]"
    )


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("latin1", b"menu\ncaf\xe9\n", TEXT),
        ("Windows-1252", b"5 \x80\r\n", "5 €\r\n"),
        ("shift_jis", b"\x93\xfa\x96\x7b", "日本"),
        ("utf16le", b"a\0=\xd8\0\xde", "a😀"),
        ("UTF-16BE", b"\0a\0\n", "a\n"),
        ("utf-16", b"\xff\xfea\0", "a"),
        ("utf-32", b"\xff\xfe\0\0a\0\0\0", "a"),
        ("utf-8-sig", b"\xef\xbb\xbfa", "a"),
        ("utf8", b"", ""),
        ("utf-8", b"up\n\0\0\0up\n", "up\n\0\0\0up\n"),
        ("base64", b"\x89PNG\r\n\x1a\n\0", "iVBORw0KGgoA"),
        ("base64", b"\xef\xbb\xbfa", "77u/YQ=="),
    ],
)
async def test_an_encoding_is_read_and_written(call, root, name, data, text):
    await call("write", path="a", content=text, encoding=name)
    assert (root / "a").read_bytes() == data
    assert await call("read", path="a", encoding=name) == text


@pytest.mark.parametrize(("name", "codec"), [("utf-16", "utf-16-be"), ("utf-16le", "utf-16-le"), ("utf-8", "utf-8")])
async def test_a_file_keeps_the_mark_of_its_encoding(call, save, root, name, codec):
    save({"a": "\ufeffold".encode(codec)})
    assert await call("read", path="a", encoding=name) == "old"
    await call("write", path="a", content="new", encoding=name)
    assert (root / "a").read_bytes() == "\ufeffnew".encode(codec)
    await call("write", path="a", content="é", encoding="latin1")
    assert (root / "a").read_bytes() == b"\xe9"


@pytest.mark.parametrize("chunk_bytes", [5, 7, 1000])
@pytest.mark.parametrize("name", ["utf-16", "utf-32-be", "gb18030"])
async def test_lines_are_counted_in_the_text_and_not_in_its_bytes(call, save, monkeypatch, name, chunk_bytes):
    monkeypatch.setattr(reading, "_CHUNK_BYTES", chunk_bytes)
    # In UTF-16, this character has the byte of a line feed.
    save({"a": "上\n😀上\r\n\ufeffc\nd".encode(name)})
    assert await call("read", path="a", encoding=name, offset=2, limit=2) == "😀上\r\n\ufeffc"


@pytest.mark.parametrize(
    ("data", "arguments", "cause"),
    [
        (b"a", {"encoding": "klingon"}, "there is no encoding 'klingon'.*windows-1252.*base64"),
        (b"a", {"encoding": "punycode"}, "there is no encoding"),
        (b"a", {"encoding": "zlib"}, "there is no encoding"),
        (b"a", {"encoding": "a\0"}, "there is no encoding"),
        (b"a", {"encoding": "base64", "limit": 1}, "count lines"),
        (b"a\nb\n\x81", {"encoding": "cp1252"}, r"line 3 is not cp1252 \(byte 0x81\)"),
        (b"a\0\n\0b", {"encoding": "utf-16le"}, "line 2 is not utf-16le"),
        (b"a\0", {"encoding": "utf-16"}, 'no byte order mark. Read it with encoding "utf-16-le" or "utf-16-be"'),
        (b"\xfe\xff\0a", {"encoding": "utf-16le"}, 'Read it with encoding "utf-16-be"'),
        (b"\xef\xbb\xbfa", {"encoding": "latin1"}, 'Read it with encoding "utf-8"'),
        (b"a\0b\0", {"encoding": "latin1"}, 'not latin1. Read it with encoding "utf-16-le"'),
        (TEXT.encode("utf-16-be"), {}, 'Read it with encoding "utf-16-be"'),
        (b"\x1f\x8b\x08\0", {}, 'Read it with encoding "base64"'),
    ],
)
async def test_a_wrong_encoding_is_named(call, save, data, arguments, cause):
    save({"a": data})
    with pytest.raises(ToolError, match=f"Cannot read a: .*{cause}"):
        await call("read", path="a", **arguments)


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        ("a\n5 €", "latin1", r"latin1 cannot hold '€' \(U\+20AC\), which is on line 2"),
        # Python would write the byte of a backslash.
        ("¥5", "shift_jis", "cannot hold '¥'"),
        ("a", "klingon", "there is no encoding"),
        ("not base64!", "base64", "the content is not base64"),
        ("é", "base64", "the content is not base64"),
    ],
)
async def test_what_cannot_be_written_changes_nothing(call, root, content, encoding, cause):
    with pytest.raises(ToolError, match=cause):
        await call("write", path="new/a", content=content, encoding=encoding)
    assert not list(root.iterdir())


async def test_base64_neither_forges_nor_reads_a_session(call, save):
    header = b'{"type":"session","version":3,"id":"a"}\n'
    with pytest.raises(ToolError, match="would pass for a session"):
        await call("write", path="a", content=base64.b64encode(header).decode(), encoding="base64")
    save({"a": header})
    with pytest.raises(ToolError, match="protected"):
        await call("read", path="a", encoding="base64")


async def test_a_script_writes_bytes(root):
    code = "await tools.write({path: 'a', content: new Uint8Array([0, 255]), encoding: 'base64'})"
    async with Engine(workspace=root) as engine:
        assert (await engine.run(code)).ok
    assert (root / "a").read_bytes() == b"\0\xff"


async def test_grep_names_text_with_nul_bytes_and_no_binary_file(call, save):
    save({"bare": "名前\n".encode("utf-16-be"), "crashed.log": b"up\n\0\0\0up\n", "a.gz": gzip.compress(b"up\n" * 99)})
    assert await call("grep", pattern="up") == (
        "No matches found\n\n[Skipped (it seems to be UTF-16 or UTF-32, not UTF-8): bare. "
        "Skipped (it has NUL bytes among its text): crashed.log]"
    )
