import pytest

from toolweave import Engine


@pytest.fixture(scope="module")
async def shared_engine(request):
    """One engine for a test module, with the module's `TOOLS` and `HOOKS`."""
    async with Engine(tools=request.module.TOOLS, hooks=getattr(request.module, "HOOKS", None)) as opened:
        yield opened


@pytest.fixture
async def engine(shared_engine):
    """Whatever a test does to the engine, it must run the next script."""
    yield shared_engine
    assert (await shared_engine.run("return 1 + 1")).value == 2
