"""Asking for approvals through the SDK's interruptions, from a tool that has already begun.

The SDK lets only one kind of tool interrupt while it runs: an agent that is used as a tool. So each pause is put to the
person by a small agent of ours. Its model is no real one. It "calls" each waiting call, by a tool that needs approval
and does nothing, and then reports the answers. The SDK keeps that agent's run inside the application's `RunState`.

Each pause gets a new run of that agent, so `always_approve` cannot reach a call that nobody has seen.
"""

import json
from collections.abc import AsyncIterator, Iterable
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    Model,
    ModelResponse,
    RunConfig,
    RunContextWrapper,
    Tool,
    TResponseInputItem,
    Usage,
)
from agents.agent_tool_state import drop_agent_tool_run_result, get_agent_tool_state_scope, peek_agent_tool_run_result
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from pydantic import BaseModel

from toolweave_bridge.decisions import Decision, PendingCall
from toolweave_bridge.values.encoding import encode


class ShownCall(BaseModel):
    """A waiting call, with its arguments as JSON."""

    id: str
    tool: str
    arguments: str


class Question(BaseModel):
    """The calls that a person is asked about, and what leads back to their run."""

    conversation: str
    call_id: str
    calls: list[ShownCall]


class Answer(BaseModel):
    """A question, and the SDK's output for each of its calls."""

    question: Question
    outputs: dict[str, str]

    def decision_on(self, call_id: str) -> Decision:
        if (output := self.outputs[call_id]) == _approval_of(call_id):
            return Decision("approve", by="the agent's user")
        return Decision("deny", by="the agent's user", reason=output)


class Asker:
    """Asks on behalf of one of the agent's tools."""

    def __init__(self, name: str) -> None:
        # The application's settings are not for this agent: a `model` among them would replace ours.
        self.tool = _AskingAgent(name=f"{name} script", model=_AskingModel()).as_tool(
            name,
            None,
            run_config=RunConfig(tracing_disabled=True),
            failure_error_function=None,
            parameters=Question,
            input_builder=lambda given: json.dumps(given["params"]),
        )

    async def ask(self, ctx: ToolContext[Any], conversation: str, call_id: str, calls: Iterable[PendingCall]) -> None:
        """Have the agent's run interrupted for these calls, once the tool returns."""
        shown = [ShownCall(id=call.id, tool=call.tool, arguments=encode(call.arguments).decode()) for call in calls]
        question = Question(conversation=conversation, call_id=call_id, calls=shown)
        await self.tool.on_invoke_tool(ctx, question.model_dump_json())

    async def answer(self, ctx: ToolContext[Any]) -> Answer | None:
        """Give the answer to the question that was asked. With None some calls still wait, and interrupt again."""
        # The agent goes on from its saved input. This only tells it which tools it needs.
        calls = [ShownCall(id="", tool=item.name, arguments="") for item in nested_run(ctx).interruptions]
        reminder = Question(conversation="", call_id="", calls=calls)
        if not (output := await self.tool.on_invoke_tool(ctx, reminder.model_dump_json())):
            return None
        forget_nested_run(ctx)
        return Answer.model_validate_json(output)


def nested_run(ctx: ToolContext[Any]) -> Any:
    """Give what the SDK keeps of an agent that was interrupted inside this call, or None."""
    return ctx.tool_call and peek_agent_tool_run_result(ctx.tool_call, scope_id=get_agent_tool_state_scope(ctx))


def forget_nested_run(ctx: ToolContext[Any]) -> None:
    assert ctx.tool_call
    drop_agent_tool_run_result(ctx.tool_call, scope_id=get_agent_tool_state_scope(ctx))


def _approval_of(call_id: str) -> str:
    """Give an approved call's output. A rejected one's is the application's message."""
    return f"toolweave approved {call_id}"


class _AskingAgent(Agent[Any]):
    """Has a tool for each name in its question, since a server may add tools at any time."""

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        async def approved(ctx: ToolContext[Any], arguments: str) -> str:
            return _approval_of(ctx.tool_call_id)

        names = {call.tool for call in Question.model_validate(run_context.tool_input).calls}
        return [FunctionTool(name, "", {}, approved, needs_approval=True) for name in sorted(names)]


class _AskingModel(Model):
    """Makes the calls in its question, and then gives an `Answer`."""

    async def get_response(
        self, system_instructions: str | None, input: str | list[TResponseInputItem], *others: Any, **options: Any
    ) -> ModelResponse:
        items: list[Any] = list(input)
        question = Question.model_validate_json(items[0]["content"])
        outputs = {item["call_id"]: item["output"] for item in items if item.get("type") == "function_call_output"}
        output: list[Any]
        if outputs:
            answer = Answer(question=question, outputs=outputs).model_dump_json()
            text = ResponseOutputText(type="output_text", text=answer, annotations=[])
            output = [
                ResponseOutputMessage(id="answer", type="message", role="assistant", status="completed", content=[text])
            ]
        else:
            output = [
                ResponseFunctionToolCall(type="function_call", call_id=one.id, name=one.tool, arguments=one.arguments)
                for one in question.calls
            ]
        return ModelResponse(output=output, usage=Usage(), response_id=None)

    def stream_response(self, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        raise NotImplementedError("The SDK streams an agent that is a tool only if it is given `on_stream`")
