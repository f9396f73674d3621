"""Conversion between a session's messages, which are in Pi's shapes, and pydantic-ai's."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from toolweave._sessions.projection import Message, text_of
from toolweave_bridge.values.encoding import NotJson, check_depth, to_valid_unicode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_sandbox.host.messages import OutputItem

INTERRUPTED = "The call was interrupted, and its result is not known. Check its effects before you repeat it."
# What a provider needs back with a block, such as the signature of its reasoning. Pi ignores this member.
_PROVIDER_DATA = "replay"
_PROVIDER_FIELDS = ("id", "signature", "provider_name", "provider_details")
_SUMMARIES = {"compactionSummary": "the conversation so far", "branchSummary": "a branch that was left"}


def has_failed(message: Message) -> bool:
    """Tell whether a message is a failed reply.

    It stays in the session, but no model is shown it and its calls never run.
    """
    return message["role"] == "assistant" and message.get("stopReason") in ("error", "aborted")


def calls_of(message: Message) -> list[dict[str, Any]]:
    if message["role"] != "assistant" or has_failed(message):
        return []
    return [block for block in _blocks(message) if block.get("type") == "toolCall"]


def pair_results(messages: Sequence[Message]) -> list[Message]:
    """Give the messages that a model may be sent: each call has one result, and each result follows its call."""
    shown: list[Message] = []
    results: dict[str, list[Message]] = {}
    for message in reversed(messages):
        if message["role"] == "toolResult":
            results.setdefault(message.get("toolCallId", ""), []).append(message)
        elif message["role"] != "system" and not has_failed(message):
            answers = []
            for call in calls_of(message):
                found = results.get(call["id"])
                answers.append(found.pop() if found else tool_result(call, INTERRUPTED, is_error=True))
            shown += [*reversed(answers), message]
            if message["role"] == "assistant":
                results = {}
    return shown[::-1]


def tool_result(call: dict[str, Any], text: str, *, is_error: bool, output: Sequence[OutputItem] = ()) -> Message:
    """Make the message that answers a call, with the images among its `output`."""
    images = [{"type": "image", "data": one.data, "mimeType": one.mime_type} for one in output if one.type == "image"]
    named = {"role": "toolResult", "toolCallId": call["id"], "toolName": call["name"]}
    return named | {"content": [{"type": "text", "text": text}, *images], "isError": is_error}


def for_model(messages: Sequence[Message]) -> list[ModelMessage]:
    """Convert a session's messages to pydantic-ai's."""
    history: list[ModelMessage] = []
    parts: list[ModelRequestPart] = []
    for message in pair_results(messages):
        if message["role"] != "assistant":
            parts += _request_parts(message)
        elif said := list(_response_parts(message)):
            if parts:
                history.append(ModelRequest(parts))
            history.append(ModelResponse(said, **message.get(_PROVIDER_DATA, {})))
            parts = []
    return [*history, ModelRequest(parts)] if parts else history


def from_model(response: ModelResponse) -> Message:
    """Convert pydantic-ai's response to the content and origin of a session's message."""
    origin = {name: value for name in ("provider_name", "canonical_system") if (value := getattr(response, name))}
    message = {"content": [block for part in response.parts if (block := _block_of(part))], _PROVIDER_DATA: origin}
    named = {"responseModel": response.model_name, "responseId": response.provider_response_id}
    return message | {name: value for name, value in named.items() if value}


def message_text(message: Message) -> str:
    """Give the text of any message, as a model reads it."""
    role = message["role"]
    if role in _SUMMARIES:
        return f"A summary of {_SUMMARIES[role]}:\n<summary>\n{message.get('summary')}\n</summary>"
    if role == "bashExecution" and not message.get("excludeFromContext"):
        return f"I ran `{message.get('command')}`, which printed:\n{message.get('output')}"
    return text_of(message.get("content"))


def images_of(message: Message) -> list[dict[str, Any]]:
    return [block for block in _blocks(message) if block.get("type") == "image"]


def _blocks(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _request_parts(message: Message) -> list[ModelRequestPart]:
    text = to_valid_unicode(message_text(message))
    images = [BinaryContent(base64.b64decode(one["data"]), media_type=one["mimeType"]) for one in images_of(message)]
    content: str | list[str | BinaryContent] = [*filter(None, [text]), *images] if images else text
    if message["role"] == "toolResult":
        part = ToolReturnPart(message["toolName"], content, _call_id(message["toolCallId"]))
        part.outcome = "failed" if message.get("isError") else "success"
        return [part]
    return [UserPromptPart(content)] if content else []


def _call_id(stored: str) -> str:
    """Drop the second id that Pi joins to OpenAI's with a bar, since other providers refuse it."""
    return stored.partition("|")[0]


def _response_parts(message: Message) -> Iterator[ModelResponsePart]:
    for block in _blocks(message):
        provider_data = block.get(_PROVIDER_DATA, {})
        if block["type"] == "toolCall":
            yield ToolCallPart(block["name"], block.get("arguments"), _call_id(block["id"]), **provider_data)
        elif block["type"] == "thinking" and provider_data:
            yield ThinkingPart(block["thinking"], **provider_data)
        elif block["type"] == "text" and block["text"]:
            yield TextPart(to_valid_unicode(block["text"]), **provider_data)


def _block_of(part: ModelResponsePart) -> dict[str, Any] | None:
    match part:
        case TextPart():
            block: dict[str, Any] = {"type": "text", "text": part.content}
        case ThinkingPart():
            block = {"type": "thinking", "thinking": part.content}
        case ToolCallPart():
            block = {"type": "toolCall", "id": part.tool_call_id, "name": part.tool_name, **_arguments_of(part)}
        case _:
            return None
    provider_data = {name: value for name in _PROVIDER_FIELDS if (value := getattr(part, name, None))}
    return block | {_PROVIDER_DATA: provider_data} if provider_data else block


def _arguments_of(part: ToolCallPart) -> dict[str, Any]:
    """Decode a call's arguments for its block. If they are no JSON object, the block says `malformed`."""
    text = to_valid_unicode(part.args_as_json_str() if isinstance(part.args, dict) else part.args or "{}")
    try:
        # Within the session's entry, they lie a few levels deeper.
        check_depth(b"[[[[%b]]]]" % text.encode())
        if not isinstance(arguments := decode_untrusted(text.encode()), dict):
            raise NotJson("they are not an object")
    except NotJson as error:
        return {"arguments": {}, "malformed": {"text": text, "cause": str(error)}}
    return {"arguments": arguments}
