"""Policy files."""

from pathlib import Path

import pytest

from servers.starting import config, plain
from toolweave import Engine, Policy, UsageError, tool
from toolweave_bridge.policy.policy import rules_of

GOOD = 'default = "ask"\n\n[[rule]]\ntools = "a"\naction = "allow"\n\n[[rule]]\n'
EXAMPLE = Path(__file__).parents[2] / "examples" / "refunds" / "policy.toml"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (GOOD + 'action = "allow"\ntool = "a"', 9, "no key 'tool'"),
        (GOOD + 'action = "Allow"', 8, '`action` must be "allow"'),
        (GOOD + 'tools = "a"', 7, "`action` must be"),
        (GOOD + 'action = "ask"\nwhen = "args.n >"', 9, "Syntax error"),
        (GOOD + 'action = "ask"\nwhen = "amount > 1"', 9, "undeclared reference to 'amount'"),
        (GOOD + 'action = "ask"\nwhen = "1 + 1"', 9, "gives int"),
        (GOOD + 'action = "ask"\ntools = []', 9, "not empty"),
        (GOOD + 'action = "ask"\nwrites = "false"', 9, "true or false"),
        (GOOD + 'action = "ask"\nexpires = "soon"', 9, "30m"),
        (GOOD + 'action = "allow"\nexpires = 5', 9, "needs action"),
        (GOOD + 'max_calls = 5\naction = "deny"', 8, "Past the cap"),
        (GOOD + 'action = "allow"\nmax_sum = { args.n = "5" }', 9, "must be a number"),
        (GOOD + 'action = "allow"\nper = "session"', 9, "needs `max_calls`"),
        (GOOD + 'action = "allow"\ndefault = "deny"', 9, "no key 'default'"),
        (GOOD + "action = allow", 8, "Invalid value"),
        ('# Mine\n[[rules]]\naction = "deny"', 2, "no key 'rules'"),
        ('\n[rule]\naction = "deny"', 2, "begin each with"),
        ('default = "no"', 1, "`default` must be"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line_and_cause(tmp_path, text, line, cause):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(UsageError) as refusal:
        Policy.load(tmp_path / "policy.toml")
    assert all(part in str(refusal.value) for part in ("policy.toml", f"line {line}", cause))


def test_a_file_as_windows_saves_it_is_the_same_policy(tmp_path):
    (tmp_path / "policy.toml").write_bytes(b"\xef\xbb\xbf" + EXAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert rules_of(Policy.load(tmp_path / "policy.toml")).hash == rules_of(Policy.load(EXAMPLE)).hash


async def test_a_pattern_that_matches_no_tool_gets_a_warning(tmp_path):
    rules = [{"tools": ["mine", "Mine", "mcp__s__act", "mcp__s__absent"], "after": "mcp__t__*", "action": "deny"}]
    with pytest.warns(UserWarning) as warned:
        options = {"tools": [tool(lambda: 1, name="mine")], "mcp": config(s=plain(tmp_path))}
        async with Engine(policy=Policy(rules=rules), **options) as engine:
            await engine.servers()
    assert [str(one.message).split("'")[1] for one in warned] == ["Mine", "mcp__t__*", "mcp__s__absent"]


async def test_file_tools_cannot_touch_the_policy(tmp_path):
    (tmp_path / "policy.toml").write_text('default = "allow"')
    async with Engine(workspace=tmp_path, policy=Policy.load(tmp_path / "policy.toml")) as engine:
        for name, arguments in (("read", {}), ("write", {"content": ""})):
            assert "protected" in (await engine.call(name, {"path": "policy.toml", **arguments})).text
