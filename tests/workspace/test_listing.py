import pytest

from toolweave_bridge.errors import ToolError


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.ts", ["a.ts", "src/b.ts", "src/deep/c.ts"]),
        ("src/*.ts", ["src/b.ts"]),
        ("./src/**/*.{js,ts}", ["src/b.ts", "src/deep/c.ts", "src/deep/d.js"]),
        ("src/*", ["src/b.ts", "src/deep/"]),
        ("src/**", ["src/b.ts", "src/deep/", "src/deep/c.ts", "src/deep/d.js"]),
        ("*/", ["src/", "src/deep/"]),
        ("[!ab].?s", ["src/deep/c.ts", "src/deep/d.js"]),
        ("*env", [".env"]),
        ("readme.*", ["README.md"]),
        ("Readme.*", ["No files found matching pattern"]),
    ],
)
async def test_find_matches_globs(call, save, pattern, expected):
    save(dict.fromkeys([".env", "a.ts", "README.md", "src/b.ts", "src/deep/c.ts", "src/deep/d.js"], ""))
    assert (await call("find", pattern=pattern)).split("\n") == expected


async def test_find_is_relative_to_its_path(call, save, root):
    save({"src/a.ts": "", "b.ts": ""})
    assert await call("find", pattern="*.ts", path="src") == "a.ts"
    assert await call("find", pattern=f"{root}/src/*.ts") == "src/a.ts"


async def test_a_glob_that_would_backtrack_finishes(call, save):
    save({"a" * 200: ""})
    assert await call("find", pattern="*a" * 30 + "b") == "No files found matching pattern"


async def test_a_malformed_glob_is_an_error(call):
    with pytest.raises(ToolError, match=r"a \[ is not closed"):
        await call("find", pattern="[a")


async def test_ls_sorts_names_and_marks_folders(call, save, root):
    save({"B": "", "a": "", ".gitignore": "a", "c/d": ""})
    (root / "link").symlink_to("c")
    (root / "empty").mkdir()
    assert await call("ls") == ".gitignore\na\nB\nc/\nempty/\nlink/"
    assert await call("ls", path="empty") == "(empty directory)"


async def test_limits_are_reported(call, save):
    save({"a": "", "b": "", "c": ""})
    assert (await call("ls", limit=2)).startswith("a\nb\n\n[2 entries limit reached")
    assert (await call("find", pattern="*", limit=2)).startswith("a\nb\n\n[2 results limit reached")
