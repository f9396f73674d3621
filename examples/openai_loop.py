"""An agent on the plain OpenAI SDK.

python examples/openai_loop.py MODEL "Which orders are late?"
"""

import asyncio
import json
import sys
from typing import Any

from openai import AsyncOpenAI
from saving import save_files
from shop import orders, refund

from toolweave import Engine

MAX_TURNS = 20


def arguments_of(text: str) -> Any:
    """Decode a call's arguments. A small model may send broken JSON, and the engine then tells it what is wanted."""
    try:
        return json.loads(text)
    except ValueError:
        return text


async def main(model: str, question: str) -> None:
    async with Engine(tools=[orders, refund]) as engine, AsyncOpenAI() as client:
        session = await engine.session()
        items: list[Any] = [{"role": "user", "content": question}]
        for _ in range(MAX_TURNS):
            tools: list[Any] = [
                {
                    "type": "function",
                    "name": one["name"],
                    "description": one["description"],
                    "parameters": one["input_schema"],
                    "strict": False,
                }
                for one in await engine.definitions(session)
            ]
            system = await engine.instructions(session)
            reply = await client.responses.create(model=model, instructions=system, tools=tools, input=items)
            if not (calls := [item for item in reply.output if item.type == "function_call"]):
                print(reply.output_text)
                return
            items += reply.output
            for call in calls:
                arguments = arguments_of(call.arguments)
                result = await engine.call(call.name, arguments, session=session, call_id=call.call_id)
                save_files(result)
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result.text})
        print(f"The model had not finished after {MAX_TURNS} turns.")


asyncio.run(main(*sys.argv[1:]))
