import asyncio

import pytest

from toolweave_bridge.errors import ToolError


def edits(*pairs):
    return [{"oldText": old, "newText": new} for old, new in pairs]


async def test_every_edit_matches_the_original(call, save, root):
    save({"a": "one two three"})
    await call("edit", path="a", edits=edits(("two", "one"), ("one", "two")), oldText="three", newText="")
    assert (root / "a").read_text() == "two one "


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", "x\r\ny\r\nz\r\nc\r\n"),
        ("a\r\nb\r\nc\r\n", "b\r\nc", "y\r\nz", "a\r\ny\r\nz\r\n"),
        ("a\r\nb\r\n", "a\r", "x\r", "x\r\nb\r\n"),
        ("a\r\nb\r\n", "\nb", "", "a\r\n"),
        ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
        ("a\nb\n", "a\r\nb", "x\r\ny", "x\ny\n"),
        ("a\r\nb\nc\r\n", "b", "x\ny", "a\r\nx\ny\nc\r\n"),
        ("\ufeffa\r\n", "a", "x\ny", "\ufeffx\r\ny\r\n"),
    ],
)
async def test_line_endings_and_the_mark_are_kept(call, save, root, before, old, new, after):
    save({"a": before})
    await call("edit", path="a", oldText=old, newText=new)
    assert (root / "a").read_bytes() == after.encode()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"edits": edits(("one", "1"), ("four", "4"))}, r"edits\[1\].oldText is not in the file"),
        ({"edits": edits(("two", "2"))}, r"more than once \(lines 1 and 2\)"),
        ({"edits": edits(("one t", "1"), ("ne", "2"))}, "overlap"),
        ({"oldText": "", "newText": "x"}, "oldText is empty"),
        ({"oldText": "one", "newText": "one"}, "change nothing"),
        ({"oldText": "one"}, "both `oldText` and `newText`"),
        ({"edits": []}, "at least one item"),
    ],
)
async def test_a_refused_edit_changes_nothing(call, save, root, arguments, cause):
    save({"a": "one two\ntwo\n"})
    with pytest.raises(ToolError, match=cause):
        await call("edit", path="a", **arguments)
    assert (root / "a").read_text() == "one two\ntwo\n"


async def test_parallel_edits_all_survive_however_the_path_is_spelled(call, save, root):
    save({"a": "".join(f"<{n}>" for n in range(60))})
    (root / "link").symlink_to("a")
    paths = ["a", "link", str(root / "a")]
    await asyncio.gather(*(call("edit", path=paths[n % 3], oldText=f"<{n}>", newText=f"[{n}]") for n in range(60)))
    assert (root / "a").read_text() == "".join(f"[{n}]" for n in range(60))
