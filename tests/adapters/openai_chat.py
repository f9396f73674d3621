"""An agent of the OpenAI Agents SDK with a scripted model, and a tool for it."""

import json
from dataclasses import dataclass, field

from agents import (
    Agent,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunState,
    function_tool,
    set_tracing_disabled,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from toolweave import Engine
from toolweave.openai_agents import from_openai_agents, to_openai_agents

# The SDK would send traces to OpenAI.
set_tracing_disabled(True)


@dataclass
class Account:
    owner: str = "ann"
    thread: str | None = None
    paid: list = field(default_factory=list)


@function_tool
def pay(ctx: RunContextWrapper[Account], amount: int) -> str:
    """Pay an amount.

    Args:
        amount: In whole dollars.
    """
    ctx.context.paid.append(amount)
    return f"{ctx.context.owner} paid {amount}"


def script(code, call_id="call_0"):
    return function_call("codemode", {"code": code}, call_id=call_id)


def amount_in(interruption):
    return json.loads(interruption.arguments)["amount"]


class Chat:
    """An agent whose model makes the turns that it is given, and then ends."""

    def __init__(self, tools, *, stream=False, reload=False, **config):
        self.account, self.turns = Account(), []
        self.model = ScriptedModel([ModelStep.respond(self._reply)] * 20)
        self.agent = Agent(name="clerk", model=self.model, tools=tools)
        self._stream, self._reload, self._config = stream, reload, RunConfig(**config)

    def _reply(self, call):
        return self.turns.pop(0) if self.turns else [assistant_message("done")]

    async def send(self, *turns):
        self.turns = [[script(one, f"call_{n}")] if isinstance(one, str) else one for n, one in enumerate(turns)]
        return await self.run("go", context=self.account)

    async def run(self, given, **options):
        """Give the amounts that wait for approval, or else what the model was last told."""
        if self._stream:
            self.result = Runner.run_streamed(self.agent, given, run_config=self._config, **options)
            async for _ in self.result.stream_events():
                pass
        else:
            self.result = await Runner.run(self.agent, given, run_config=self._config, **options)
        if self.result.interruptions:
            return sorted(map(amount_in, self.result.interruptions))
        self.told = [item["output"] for item in self.model.last_call.input if "output" in item]
        return self.told[-1]

    def save(self):
        return self.result.to_state().to_string(context_serializer=vars)

    async def decide(self, *kinds, saved=None):
        if saved or self._reload:
            state = await RunState.from_string(self.agent, saved or self.save(), context_override=self.account)
        else:
            state = self.result.to_state()
        for item, kind in zip(sorted(state.get_interruptions(), key=amount_in), kinds, strict=True):
            if kind in ("approve", "always"):
                state.approve(item, always_approve=kind == "always")
            elif kind:
                state.reject(item, rejection_message=kind)
        return await self.run(state)


async def told_of(code, *tools, **options):
    async with Engine(tools=from_openai_agents(tools), **options) as engine:
        return await Chat(await to_openai_agents(engine)).send(code)


async def result_of(code, *tools, **options):
    async with Engine(tools=from_openai_agents(tools), **options) as engine:
        return await engine.run(code, deps=Account())
