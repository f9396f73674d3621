from contextlib import AsyncExitStack

import pytest

from homes import home_without_skills  # noqa: F401
from openapi.serving import THINGS, config, opened, serving


@pytest.fixture
def server():
    with serving() as started:
        yield started


@pytest.fixture
def outside():
    """A second server, which nothing of the API's may reach."""
    with serving() as started:
        yield started


@pytest.fixture
async def open_shop(tmp_path, server):
    async with AsyncExitStack() as stack:

        async def open_shop(written=THINGS, *, url=f"{server.url}/v1", options=None, **entry):
            shop = await stack.enter_async_context(opened(config(tmp_path, written, url, **entry), **options or {}))
            await shop.status()
            return shop

        yield open_shop
