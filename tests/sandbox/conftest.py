import pytest

from sandbox.processes import Gate


@pytest.fixture
def gate():
    return Gate()
