import pytest

from sandbox.processes import CallLimiter


@pytest.fixture
def gate():
    return CallLimiter()
