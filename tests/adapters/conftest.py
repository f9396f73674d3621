import pytest

from toolweave import Policy


@pytest.fixture
def policy(tmp_path):
    (file := tmp_path / "policy.toml").write_text('[[rule]]\ntools = "pay"\nwhen = "args.amount > 100"\naction = "ask"')
    return Policy.load(file)


@pytest.fixture
def denying(tmp_path):
    """Make a policy that denies any call that meets a condition."""

    def load(condition):
        (file := tmp_path / "denying.toml").write_text(f'[[rule]]\ntools = "*"\nwhen = "{condition}"\naction = "deny"')
        return Policy.load(file)

    return load


@pytest.fixture
def png():
    return "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
