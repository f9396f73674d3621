"""What keeps the code easy to follow, and that neither ruff nor import-linter can check."""

import re
import sys
from pathlib import Path

import pytest

from toolweave import Engine, tool

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = tuple(ROOT / name for name in ("engine", "mcp_client", "bridge", "sandbox", "system"))


@pytest.mark.parametrize("read_only", [True, False])
async def test_a_run_with_one_call_touches_few_files(read_only, tmp_path):
    @tool(read_only=read_only)
    async def add(a: int, b: int) -> int:
        return a + b

    called = set()
    async with Engine(tools=[add]) as engine:
        session = await engine.session(tmp_path, id="chat")
        # The first run also imports modules and fills caches.
        await engine.run(code := "return tools.add({a: 1, b: 2})", session=session)
        sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_filename))
        try:
            result = await engine.run(code, session=session)
        finally:
            sys.setprofile(None)
    ours = {path for path in map(Path, called) if any(map(path.resolve().is_relative_to, PACKAGES))}
    assert result.value == 3
    assert "stages.py" in {path.name for path in ours}
    of_system = {path for path in ours if "toolweave_system" in path.parts}
    assert len(ours - of_system) <= 46 and len(of_system) <= 6, sorted(map(str, ours))


def test_only_the_system_package_asks_which_system_it_is_on():
    asks = re.compile(
        r"sys\.platform|os\.name\b|platform\.system|hasattr\((os|signal|socket)\b|^import (fcntl|pwd)", re.M
    )
    asking = {package.name for package in PACKAGES for path in package.rglob("*.py") if asks.search(path.read_text())}
    assert asking == {"system"}


def test_few_private_members_are_reached_and_each_says_why():
    lines = [line for package in PACKAGES for path in package.rglob("*.py") for line in path.read_text().split("\n")]
    excused = [line for line in lines if "SLF001" in line]
    assert all(re.search(r"# noqa: SLF001 \(.{10,}\)$", line) for line in excused), excused
    reaches = [line for line in excused for _ in re.findall(r"(?<!self)\._[a-z]", line)]
    # Each of our public classes has one accessor. The others are into libraries that offer no public way.
    ours = [line for line in reaches if "promised for good" in line]
    assert 0 < len(ours) <= 6 and len(reaches) - len(ours) <= 16, excused
