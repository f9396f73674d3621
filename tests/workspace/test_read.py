import base64

import pytest

from toolweave._workspace import reading
from toolweave_bridge.errors import ToolError


async def test_the_whole_text_comes_back(call, save):
    text = "naïve line\r\n" * 100_000
    save({"big.txt": text})
    assert await call("read", path="big.txt") == text


@pytest.mark.parametrize("chunk_bytes", [1, 3, 1000])
@pytest.mark.parametrize("text", ["", "é", "a\n", "\n\n", "één\r\n\ntwo\nthree", "a\u2028b\rc\nd\n"])
async def test_offset_and_limit_select_lines(call, save, monkeypatch, text, chunk_bytes):
    monkeypatch.setattr(reading, "_CHUNK_BYTES", chunk_bytes)
    save({"a": text})
    lines = text.split("\n")
    for offset in range(1, len(lines) + 1):
        for limit in (None, 0, 1, 2, 9):
            assert await call("read", path="a", offset=offset, limit=limit) == "\n".join(lines[offset - 1 :][:limit])


async def test_an_offset_past_the_end_is_an_error(call, save):
    save({"a": "one\ntwo"})
    with pytest.raises(ToolError, match="offset 3 is past its end, which is on line 2"):
        await call("read", path="a", offset=3)


async def test_a_file_too_large_for_a_result_is_read_in_parts(call, save, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TEXT_BYTES", 10)
    save({"a": "line\n" * 10})
    with pytest.raises(ToolError, match="offset and limit"):
        await call("read", path="a")
    assert await call("read", path="a", offset=5, limit=2) == "line\nline"


@pytest.mark.parametrize(
    ("data", "mime_type"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0", "image/png"),
        (b"\xff\xd8\xff\xe0\0", "image/jpeg"),
        (b"GIF89a\1\0", "image/gif"),
        (b"RIFF\n\0\0\0WEBP", "image/webp"),
    ],
)
async def test_an_image_is_known_by_its_contents(call, save, data, mime_type):
    save({"picture": data})
    expected = {"type": "image", "data": base64.b64encode(data).decode(), "mimeType": mime_type}
    assert await call("read", path="picture") == expected


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing", "Cannot read missing: no such file"),
        ("folder", "it is a folder"),
        (".", "it is a folder"),
        ("folder/a/b", "not a directory"),
        ("a\0b", "NUL character"),
        ("x" * 300, "name too long"),
    ],
)
async def test_errors_name_the_cause_and_not_the_host_path(call, save, root, path, cause):
    save({"folder/a": ""})
    with pytest.raises(ToolError, match=cause) as raised:
        await call("read", path=path)
    assert str(root) not in str(raised.value)
