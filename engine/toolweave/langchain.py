"""LangChain's tools in scripts, and scripts as a LangChain tool. It needs the `langchain` extra."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import interrupt

from toolweave._adapting import RUN_LOST, AdapterCall, record_user_words
from toolweave._conversations import Conversations
from toolweave._engine import Engine
from toolweave._evidence import evidence_lines
from toolweave._framework_tools import Collector, side_outputs
from toolweave._langchain.arguments import current_runtime
from toolweave._langchain.tools import for_scripts
from toolweave._results import RunResult
from toolweave._storage.locations import StrPath
from toolweave_bridge.decisions import Decision, PendingCall
from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.tool import Tool

__all__ = ["from_langchain", "to_langchain"]

_Runtime = ToolRuntime[Any, Any]
_Content = str | list[dict[str, Any]]


def from_langchain(tools: Iterable[BaseTool | Callable[..., Any]], *, read_only: Collection[str] = ()) -> list[Tool]:
    """Give tools for an `Engine`. Each gets the runtime, state and store that LangGraph would inject."""
    node = ToolNode(list(tools))
    if unknown := set(read_only) - node.tools_by_name.keys():
        raise UsageError(f"`read_only` names {min(unknown)!r}, which is none of these tools")
    return [for_scripts(tool, node, tool.name in read_only) for tool in node.tools_by_name.values()]


async def to_langchain(
    engine: Engine,
    *,
    sessions: StrPath | None = None,
    principal: Callable[[_Runtime], Mapping[str, Any] | None] | None = None,
    user_words: Callable[[_Runtime], Iterable[str]] | None = None,
) -> list[BaseTool]:
    """Give `codemode` and the engine's direct tools, for an agent. Each thread has its own session."""
    conversations, collector = Conversations(engine, sessions), Collector()

    def as_langchain_tool(definition: Mapping[str, Any]) -> BaseTool:
        async def run_tool(runtime: _Runtime, **arguments: Any) -> tuple[_Content, dict[str, Any] | None]:
            owner = principal(runtime) if principal else None
            thread = runtime.config.get("configurable", {}).get("thread_id")
            name = os.urandom(16).hex() if thread is None else str(thread)
            session = await conversations.open(owner, conversations.id_of(owner, name), keep=thread is not None)
            await record_user_words(engine, session, partial(user_words or _user_texts, runtime))
            model_call = AdapterCall(engine, session, f"{_asking_message_id(runtime)} {runtime.tool_call_id}", runtime)
            if _is_answered(runtime) and await model_call.pause_count() is None:
                return RUN_LOST, None
            token = current_runtime.set(runtime)
            try:
                with collector.collect(model_call) as outputs:
                    result = await _ask_for_approvals(model_call, await model_call.run(definition["name"], arguments))
            finally:
                current_runtime.reset(token)
            return _content_of(result), outputs.for_application(result)

        return StructuredTool(
            name=definition["name"],
            description=definition["description"],
            args_schema=definition["input_schema"],
            coroutine=run_tool,
            response_format="content_and_artifact",
        )

    script, *direct = await engine.definitions()
    script["description"] += "\n\n" + await engine.instructions()
    return [as_langchain_tool(definition) for definition in (script, *direct)]


def _asking_message_id(runtime: _Runtime) -> str | None:
    """Give the id of the model's latest message. A call's own id may repeat, as some providers count anew in each."""
    return next((message.id for message in reversed(_messages_of(runtime)) if isinstance(message, AIMessage)), None)


def _user_texts(runtime: _Runtime) -> Iterator[str]:
    """Give the text of the user's messages, less the `HumanMessage`s that a summary, a tool or an agent may have added.

    LangChain marks its own with `lc_source`. A tool's follow its result, and another agent's have its name.
    """
    # Each step of the path is a node that runs a graph. Beneath a tool, the prompt is another agent's.
    *outer, _ = runtime.config.get("configurable", {}).get("checkpoint_ns", "").split("|")
    if any(step.startswith("tools:") for step in outer):
        return
    follows_tool = False
    for message in convert_to_messages(_messages_of(runtime)):
        if not isinstance(message, HumanMessage):
            follows_tool = isinstance(message, ToolMessage) or (follows_tool and not isinstance(message, AIMessage))
        elif not (follows_tool or message.name or "lc_source" in message.additional_kwargs):
            yield str(message.text)


def _messages_of(runtime: _Runtime) -> Any:
    state = runtime.state
    return state.get("messages", ()) if isinstance(state, Mapping) else getattr(state, "messages", state)


def _is_answered(runtime: _Runtime) -> bool:
    """Tell whether LangGraph runs the tool again, with the answer to an interrupt. It has no public way to tell."""
    scratchpad = runtime.config.get("configurable", {}).get("__pregel_scratchpad")
    answers = [*scratchpad.resume, scratchpad.get_null_resume(False)] if scratchpad else ()
    return any(map(_decisions_in, answers))


def _decisions_in(answer: object) -> list[dict[str, Any]]:
    """Give the decisions in the answer to an interrupt, or none if it has another shape."""
    given = answer.get("decisions") if isinstance(answer, Mapping) else None
    return given if isinstance(given, list) and all(isinstance(one, dict) for one in given) else []


async def _ask_for_approvals(model_call: AdapterCall, result: RunResult) -> RunResult:
    """Interrupt the graph for each pause of the run, and resume the run with the answers."""
    # LangGraph runs the tool again, and hands out every earlier answer in order. Those were for other calls.
    earlier = 0
    if model_call.to_approve(result):
        earlier = (await model_call.pause_count() or 0) - 1
    while waiting := model_call.to_approve(result):
        given = _decisions_in(interrupt(_request_for(waiting) | side_outputs().artifacts_so_far()))
        if any("id" in one for one in given):
            named = {one.get("id"): one for one in given}
            if decisions := {call.id: _decision(named[call.id]) for call in waiting if call.id in named}:
                result = await model_call.decide(result, decisions)
                earlier = 0
        elif earlier > 0:
            earlier -= 1
        else:
            # LangGraph would hand a malformed answer out again each time, so raising would leave the thread stuck.
            if len(given) != len(waiting):
                given = [{"message": "the answer had no decision for each call"}] * len(waiting)
            decisions = {call.id: _decision(one) for call, one in zip(waiting, given, strict=True)}
            result = await model_call.decide(result, decisions)
    return result


def _request_for(calls: list[PendingCall]) -> dict[str, Any]:
    """Build an interrupt's value, in the form of LangChain's human-in-the-loop middleware."""
    return {
        "action_requests": [
            {"id": call.id, "name": call.tool, "args": call.arguments, "description": _description_of(call)}
            for call in calls
        ],
        "review_configs": [{"action_name": call.tool, "allowed_decisions": ["approve", "reject"]} for call in calls],
    }


def _description_of(call: PendingCall) -> str:
    return "\n".join([call.rule or "The policy asks", *evidence_lines(call)])


def _decision(given: Mapping[str, Any]) -> Decision:
    action: Any = "approve" if given.get("type") == "approve" else "deny"
    return Decision(action, by="the agent's user", reason=given.get("message"))


def _content_of(result: RunResult) -> _Content:
    images = [{"type": "image", "base64": i.data, "mime_type": i.mime_type} for i in result.output if i.type == "image"]
    return [{"type": "text", "text": result.text}, *images] if images else result.text
