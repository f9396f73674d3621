import pytest

from cases import fixtures
from durable import bank
from toolweave import Engine


@pytest.fixture(scope="module")
async def engine():
    async with Engine(tools=[*fixtures.TOOLS, *bank.TOOLS]) as opened:
        yield opened


@pytest.fixture
async def session(engine, place):
    return await engine.session(place[0], id=place[1])


@pytest.fixture
async def file_session(engine, tmp_path):
    return await engine.session(tmp_path, id="s")
