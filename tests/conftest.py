import pytest

from cases.fixtures import TOOLS
from toolweave import Engine


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def engine():
    async with Engine(tools=TOOLS) as opened:
        yield opened
