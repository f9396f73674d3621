import asyncio
from functools import partial

import pytest

from agent.scripted import MODEL
from homes import home_without_skills  # noqa: F401
from models.stand_in import serving
from toolweave import Engine, Policy, tool
from toolweave.agent import Agent


@pytest.fixture
def service(monkeypatch):
    with serving() as stand_in:
        monkeypatch.setenv("LLAMA_BASE_URL", stand_in.url)
        monkeypatch.setenv("LLAMA_API_KEY", "sk-very-secret")
        yield stand_in


class World:
    """Tools whose writes a test can count, and one that waits until the test lets it go."""

    def __init__(self):
        self.written, self.is_waiting, self.may_go = [], asyncio.Event(), asyncio.Event()

    async def write(self, text: str) -> str:
        self.written.append(text)
        return "written"

    async def wait(self) -> str:
        self.is_waiting.set()
        await self.may_go.wait()
        return "waited"

    @property
    def tools(self):
        writes = [tool(self.write), tool(self.write, name="guarded"), tool(self.write, name="paid", cost=0.4)]
        return [*writes, tool(self.wait, read_only=True), tool(self.wait, name="slow_write")]


@pytest.fixture
def world():
    return World()


@pytest.fixture
async def engine(world, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('[[rule]]\ntools = "guarded"\naction = "ask"')
    async with Engine(tools=world.tools, policy=Policy.load(policy)) as opened:
        yield opened


@pytest.fixture
async def session(engine, tmp_path):
    return await engine.session(tmp_path / "chat.jsonl")


@pytest.fixture
def new_agent(engine, session, service):
    return partial(Agent, engine, session, model=MODEL)
