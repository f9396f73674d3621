"""A model that does as its task says, and the scripts that hand it tasks."""

import asyncio
import json

from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from ports import wait_until

FIFTY = "return Promise.all(Array.from({length: 50}, (_, n) => tools.subagent({task: `say document ${n}`})))"


class Scripted:
    """A model that does as its prompt says: `say TEXT`, or `run CODE`, with ` then ` between several scripts.

    After its scripts it replies with what the last one gave.
    """

    def __init__(self):
        self.asked, self.requests, self.working, self.most_working = [], [], 0, 0
        self.may_answer, self.answers = asyncio.Event(), {}
        self.may_answer.set()
        self.model = FunctionModel(stream_function=self.answer, model_name="scripted")

    async def answer(self, messages, info):
        task, last = messages[0].parts[0].content, messages[-1].parts[-1]
        self.requests.append((messages, info))
        if task.startswith("say "):
            self.asked.append(task)
            self.working += 1
            self.most_working = max(self.most_working, self.working)
            try:
                await self.may_answer.wait()
                await asyncio.sleep(0.01)
            finally:
                self.working -= 1
            yield self.answers[task].pop(0) if task in self.answers else task.removeprefix("say ")
        elif scripts := task.removeprefix("run ").split(" then ")[len(messages) // 2 :]:
            yield {0: DeltaToolCall("codemode", json.dumps({"code": scripts[0]}), tool_call_id="c")}
        else:
            yield str(last.content)

    async def until_working(self, count):
        await asyncio.to_thread(wait_until, lambda: self.working == count)


def delegating(*scripts, **options):
    """A script that has one subagent run these scripts."""
    return f"return {subagent(*scripts, **options)}"


def subagent(*scripts, tools=("*",)):
    """The call of a subagent that runs these scripts."""
    return f"tools.subagent({json.dumps({'task': 'run ' + ' then '.join(scripts), 'tools': tools})})"
