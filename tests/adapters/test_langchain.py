import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import date

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool, Tool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from toolweave import Engine, UsageError
from toolweave.langchain import from_langchain, to_langchain

TWO_APPROVALS = "for (const amount of [1, 200, 300]) await tools.pay({amount}); return 'all paid'"


@dataclass
class Account:
    owner: str = "ann"
    paid: list = field(default_factory=list)


@tool
def pay(amount: int, runtime: ToolRuntime[Account]) -> str:
    """Pay an amount."""
    runtime.context.paid.append(amount)
    return f"{runtime.context.owner} paid {amount}"


async def weekday(day: date) -> str:
    """Name a day."""
    return day.strftime("%A")


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


class Chat:
    def __init__(self, tools, *scripts):
        calls = [{"name": "codemode", "args": {"code": code}, "id": "call_0"} for code in scripts]
        model = Scripted(messages=(one for call in calls for one in (AIMessage("", tool_calls=[call]), "done")))
        self.account = Account()
        self._agent = create_agent(model, tools, context_schema=Account, checkpointer=InMemorySaver())

    async def send(self, given=None, thread="one"):
        """Give the amounts that wait for approval, or else what the model was told."""
        config = {"configurable": {"thread_id": thread}}
        state = await self._agent.ainvoke(given or {"messages": ["go"]}, config, context=self.account)
        if pauses := state.get("__interrupt__"):
            self.ids = [request["id"] for request in pauses[0].value["action_requests"]]
            return [request["args"]["amount"] for request in pauses[0].value["action_requests"]]
        return state["messages"][-2].content

    async def decide(self, *kinds):
        return await self.send(Command(resume={"decisions": [{"type": kind} for kind in kinds]}))


@pytest.fixture
async def tools(policy):
    async with Engine(tools=from_langchain([pay, weekday], read_only=["weekday"]), policy=policy) as engine:
        yield await to_langchain(engine)


async def test_scripts_call_the_agents_tools_with_its_context(tools):
    told = await Chat(tools, "return [await tools.pay({amount: 5}), await tools.weekday({day: '2024-02-29'})]").send()
    assert "ann paid 5" in told and "Thursday" in told
    assert [tool.name for tool in tools] == ["codemode"]
    assert "Pay an amount" in tools[0].description


@pytest.mark.parametrize("arguments", ["{amount: 'x'}", "{amount: 1, runtime: {context: {}}}"])
async def test_bad_arguments_reach_no_tool(tools, arguments):
    chat = Chat(tools, f"tools.pay({arguments})")
    assert "failed" in await chat.send() and not chat.account.paid


async def test_the_store_belongs_to_the_thread(tools):
    chat = Chat(tools, "store('k', 7)", *["return 'is ' + load('k')"] * 2)
    await chat.send()
    assert "is 7" in await chat.send()
    assert "is undefined" in await chat.send(thread="other")


async def test_each_pause_is_an_interrupt(tools):
    chat = Chat(tools, TWO_APPROVALS)
    assert (await chat.send(), chat.account.paid) == ([200], [1])
    assert (await chat.decide("approve"), chat.account.paid) == ([300], [1, 200])
    assert "all paid" in await chat.decide("approve")
    assert chat.account.paid == [1, 200, 300]


async def test_an_earlier_approval_does_not_decide_a_later_call(tools):
    chat = Chat(tools, TWO_APPROVALS)
    await chat.send()
    await chat.decide("approve")
    assert "denied" in await chat.decide("reject")
    assert chat.account.paid == [1, 200]


@pytest.mark.parametrize(("kinds", "paid"), [(("reject", "approve"), [300]), (("approve",), [])])
async def test_parallel_calls_are_each_decided(tools, kinds, paid):
    chat = Chat(tools, "await Promise.allSettled([200, 300].map(amount => tools.pay({amount})))")
    assert await chat.send() == [200, 300]
    await chat.decide(*kinds)
    assert chat.account.paid == paid


async def test_an_approval_of_a_lost_run_repeats_nothing(policy):
    async with Engine(tools=from_langchain([pay]), policy=policy) as engine:
        chat = Chat(tools := await to_langchain(engine), TWO_APPROVALS)
        await chat.send()
        # As after a restart with a durable checkpointer, and sessions in memory.
        tools[0].coroutine = (await to_langchain(engine))[0].coroutine
        assert "no longer there" in await chat.decide("approve")
    assert chat.account.paid == [1]


async def test_a_decision_with_an_id_counts_only_for_that_call(tools):
    chat = Chat(tools, TWO_APPROVALS)

    def approval():
        return Command(resume={"decisions": [{"type": "approve", "id": chat.ids[0]}]})

    await chat.send()
    first = approval()
    assert [await chat.send(first), await chat.send(first), chat.account.paid] == [[300], [300], [1, 200]]
    assert "all paid" in await chat.send(approval())


async def test_tools_of_one_string_work_and_a_handled_error_still_fails():
    def charge() -> str:
        """Charge the card."""
        raise ToolException("card declined")

    given = [Tool("shout", str.upper, "Shout."), StructuredTool.from_function(charge, handle_tool_error=True)]
    async with Engine(tools=from_langchain(given)) as engine:
        result = await engine.run("text(await tools.shout({__arg1: 'hi'})); await tools.charge({})")
    assert "HI" in result.text and "card declined" in result.text
    assert [call.status for call in result.calls] == ["ok", "error"]


def test_read_only_names_must_exist():
    with pytest.raises(UsageError, match="weekdy"):
        from_langchain([weekday], read_only=["weekdy"])


async def test_each_caller_keeps_its_context_variables():
    tenant = ContextVar("tenant")

    @tool
    def who() -> str:
        """Name the tenant."""
        return f"tenant {tenant.get()}"

    async def ask(name):
        tenant.set(name)
        return await Chat(tools, "return tools.who()").send(thread=name)

    async with Engine(tools=from_langchain([who])) as engine:
        tools = await to_langchain(engine)
        assert [told[-8:] for told in await asyncio.gather(*map(ask, "ABC"))] == [f"tenant {name}" for name in "ABC"]


async def test_text_does_not_become_nan():
    @tool
    def refund(amount: float) -> None:
        """Refund an amount."""

    async with Engine(tools=from_langchain([refund])) as engine:
        assert (await engine.call("refund", {"amount": "NaN"})).calls[0].status == "invalid"


async def test_a_file_is_the_artifact_and_no_part_of_the_content(tools):
    call = {"name": "codemode", "args": {"code": "file('a.png', new Uint8Array([0, 1, 2])); throw 1"}, "id": "call_0"}
    agent = create_agent(Scripted(messages=iter([AIMessage("", tool_calls=[call]), "done"])), tools)
    message = (await agent.ainvoke({"messages": ["go"]}))["messages"][-2]
    assert message.artifact == {"files": [{"name": "a.png", "mime_type": "image/png", "data": "AAEC"}]}
    assert isinstance(message.content, str) and "AAEC" not in message.content
