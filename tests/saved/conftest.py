import pytest

from cli.conftest import cli  # noqa: F401
from saved.shop import Shop


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "scripts")
