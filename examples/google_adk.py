"""An agent on Google's Agent Development Kit (`pip install google-adk`).

python examples/google_adk.py MODEL "Which orders are late?"
"""

import asyncio
import sys
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.models import BaseLlm
from google.adk.runners import InMemoryRunner
from google.adk.tools import BaseTool, ToolContext
from google.genai import types
from saving import save_files
from shop import orders, refund

from toolweave import Engine, Session


class EngineTool(BaseTool):
    """`codemode`, or one of the engine's direct tools."""

    def __init__(self, engine: Engine, session: Session, definition: dict[str, Any]) -> None:
        super().__init__(name=definition["name"], description=definition["description"])
        self.engine, self.session, self.schema = engine, session, definition["input_schema"]

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration(
            name=self.name, description=self.description, parameters_json_schema=self.schema
        )

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> dict[str, str]:
        result = await self.engine.call(self.name, args, session=self.session, call_id=tool_context.function_call_id)
        save_files(result)
        return {"result": result.text}


async def main(model: str | BaseLlm, question: str) -> None:
    async with Engine(tools=[orders, refund]) as engine:
        session = await engine.session()

        # ADK takes each {name} in a string of instructions for a variable of its session, and ours may hold
        # `const {data} = ...`. It leaves what a function gives as it is.
        async def instruction(context: ReadonlyContext) -> str:
            return await engine.instructions(session)

        tools = [EngineTool(engine, session, definition) for definition in await engine.definitions(session)]
        agent = LlmAgent(name="shop", model=model, instruction=instruction, tools=[*tools])
        async with InMemoryRunner(agent) as runner:
            await runner.run_debug(question)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
