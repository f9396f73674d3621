import pytest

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
