import pytest

from toolweave import Policy


@pytest.fixture
def policy(tmp_path):
    (file := tmp_path / "policy.toml").write_text('[[rule]]\ntools = "pay"\nwhen = "args.amount > 100"\naction = "ask"')
    return Policy.load(file)
