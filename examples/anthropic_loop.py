"""An agent on the plain Anthropic SDK.

python examples/anthropic_loop.py MODEL "Which orders are late?"
"""

import asyncio
import sys
from typing import Any

from anthropic import AsyncAnthropic
from saving import save_files
from shop import orders, refund

from toolweave import Engine


async def main(model: str, question: str) -> None:
    async with Engine(tools=[orders, refund]) as engine, AsyncAnthropic() as client:
        session = await engine.session()
        messages: list[Any] = [{"role": "user", "content": question}]
        while True:
            tools: list[Any] = await engine.definitions(session)
            system = await engine.instructions(session)
            reply = await client.messages.create(
                model=model, max_tokens=4096, system=system, tools=tools, messages=messages
            )
            if not (calls := [block for block in reply.content if block.type == "tool_use"]):
                print("".join(block.text for block in reply.content if block.type == "text"))
                return
            answers = []
            for call in calls:
                result = await engine.call(call.name, call.input, session=session, call_id=call.id)
                save_files(result)
                answers.append(
                    {"type": "tool_result", "tool_use_id": call.id, "content": result.text, "is_error": not result.ok}
                )
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": answers}]


asyncio.run(main(*sys.argv[1:]))
