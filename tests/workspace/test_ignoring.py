import os
import random
import subprocess

import pytest

FILES = [
    f"{folder}{name}"
    for folder in ("", "src/", "src/build/", "build/", "docs/src/")
    for name in ("a.log", "keep.log", "b.py", "#c", "d e")
]
RULES = [
    *("*.log", "/b.py", "*/b.py", "?.py", "[ab].*", "[!a].*", "[[:alpha:]].log", "*"),
    *("src", "build/", "/build", "src/*", "src/**", "**/src/b.py", "docs/**/a.log", "**/build/**"),
    *("!keep.log", "!build/", "!src/build", "!*/", "!*.py"),
    *(r"\#c", "#c", r"d\ e", "b.py  ", "[a", "{a,b}.py"),
]


@pytest.mark.slow
async def test_the_rules_agree_with_git(call, save, root):
    def git(*arguments):
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *arguments], cwd=root, env=environment, text=True)

    git("init", "-q")
    save(dict.fromkeys(FILES, "x"))
    chance = random.Random(1)
    for _ in range(150):
        rules = {
            name: "\n".join(chance.sample(RULES, chance.randint(0, 4)))
            for name in (".gitignore", "src/.gitignore", ".git/info/exclude")
        }
        save(rules)
        found = {path for path in (await call("find", pattern="*")).split("\n") if (root / path).is_file()}
        assert found == set(git("ls-files", "--others", "--exclude-standard").splitlines()), rules


async def test_rules_above_the_searched_folder_apply(call, save):
    save({".gitignore": "\ufeff*.log\r\n", "src/a.log": "x", "src/b.py": "x"})
    assert await call("grep", pattern="x", path="src") == "b.py:1: x"


async def test_an_ignored_path_is_searched_when_named(call, save):
    save({".gitignore": "build/\n*.log", "build/a": "x", "b.log": "x"})
    assert await call("grep", pattern="x") == "No matches found"
    assert await call("grep", pattern="x", path="build") == "a:1: x"
    assert await call("grep", pattern="x", glob="*.log") == "b.log:1: x"


async def test_rules_too_large_to_apply_are_reported(call, save):
    save({".gitignore": "a\n" * 40_000, "a": ""})
    assert await call("find", pattern="a") == "a\n\n[Ignore rules too large to apply in: .]"
