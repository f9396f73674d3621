import pytest

from console.desk import Shop, signed_in
from toolweave._audit import indexer


@pytest.fixture(autouse=True)
def own_index(tmp_path, monkeypatch):
    monkeypatch.setattr(indexer, "user_cache", lambda: tmp_path / "cache")


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "sessions")


@pytest.fixture
def location(request, folder):
    """A folder, or for a test that is marked `everywhere`, also a database of its own."""
    if getattr(request, "param", "files") == "files":
        yield folder
        return
    with request.getfixturevalue("postgres").temporary_database() as url:
        yield url


@pytest.fixture
async def shop(location):
    async with (shop := Shop(location)).engine:
        yield shop


@pytest.fixture
async def url(shop):
    async with shop.console() as link:
        yield link


@pytest.fixture
async def fay(url):
    async with signed_in(url) as visitor:
        yield visitor
