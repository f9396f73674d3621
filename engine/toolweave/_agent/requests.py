"""One streamed request to a chat model, which ends as a message whatever happens."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_ai import (
    InstructionPart,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolDefinition,
    exceptions,
)
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import ModelRequestParameters, StreamedResponse

from toolweave._agent.chat import ChatClient
from toolweave._agent.images import with_fitted_images
from toolweave._agent.local_servers import is_local
from toolweave._agent.messages import calls_of, for_model, from_model, images_of, message_text, pair_results
from toolweave._sessions.projection import Message
from toolweave_bridge.errors import describe
from toolweave_bridge.models.pricing import TokenCounts
from toolweave_bridge.tools.secrecy import masked_text
from toolweave_bridge.values.encoding import encode

_FAULTS = {
    exceptions.ModelAuthenticationError: "refused the key",
    exceptions.ModelRateLimitError: "is rate limited",
    exceptions.ContentFilterError: "refused the request",
    exceptions.UnexpectedModelBehavior: "gave a malformed answer",
    exceptions.ModelConnectionError: "cannot be reached",
}
_MAX_ERROR_CHARACTERS = 2000
TOKENS_PER_IMAGE = 1600
# It leans high, since a limit must hold where the provider counts nothing.
_BYTES_PER_TOKEN = 3


class Bill(NamedTuple):
    """What a request used and cost."""

    tokens: TokenCounts
    cost: Decimal
    # Whether the provider left out some of the counts.
    is_estimate: bool = False

    def as_usage(self) -> dict[str, Any]:
        return self.tokens.as_usage(self.cost) | ({"estimated": True} if self.is_estimate else {})


@dataclass(frozen=True)
class ChatPrompt:
    """What a model is sent: the system prompt, the messages and the tools' definitions."""

    system: str
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()

    @cached_property
    def estimated_tokens(self) -> int:
        sent = [self.system, self.tools, *([message_text(one), calls_of(one)] for one in pair_results(self.messages))]
        return _tokens_in(sent) + TOKENS_PER_IMAGE * sum(len(images_of(one)) for one in self.messages)


@dataclass
class ChatRequest:
    """One request to a chat model, and once it is sent, its response or error."""

    chat: ChatClient
    prompt: ChatPrompt
    max_tokens: int | None = None
    began: float = field(default_factory=time.monotonic)
    response: ModelResponse = field(default_factory=lambda: ModelResponse([]))
    error: BaseException | None = None
    # Whether the provider may have begun to work on it.
    is_billed: bool = False

    async def send(self, on_delta: Callable[[str, str], None] | None = None) -> None:
        """Stream the response.

        An error is kept in `error`, with what had arrived, and only a cancellation is raised.
        """
        stream: StreamedResponse | None = None
        try:
            messages = await with_fitted_images(self.prompt.messages, self.chat.image_limits)
            self.is_billed = True
            async with self._open_stream(messages) as stream:
                async for event in stream:
                    if on_delta and (delta := _delta_of(event)):
                        on_delta(*delta)
        except (Exception, asyncio.CancelledError) as error:
            self.error = error
            if isinstance(error, asyncio.CancelledError):
                raise
            self.is_billed = stream is not None
        finally:
            if stream:
                self.response = stream.get()

    def bill(self) -> Bill:
        """Give what the request used. What the provider did not count is estimated from the text."""
        usage = self.response.usage
        counted = tokens = TokenCounts(
            input=usage.input_tokens,
            output=usage.output_tokens,
            cache_read=usage.cache_read_tokens,
            cache_write=usage.cache_write_tokens,
        )
        if self.is_billed and not tokens.input:
            tokens = replace(tokens, input=self.prompt.estimated_tokens)
        # Some providers count the output only at its end.
        if self.response.parts and (not tokens.output or self.error or self.response.finish_reason is None):
            written = [getattr(part, "content", None) or getattr(part, "args", None) for part in self.response.parts]
            tokens = replace(tokens, output=max(tokens.output, _tokens_in(list(map(str, written)))))
        return Bill(tokens, self.chat.cost_of_response(tokens, usage.cost), tokens != counted)

    @property
    def has_overflowed(self) -> bool:
        """Whether the prompt did not fit in the model's context window."""
        # pydantic-ai does not know llama.cpp's name for it.
        is_known = isinstance(self.error, exceptions.ModelContextWindowExceededError)
        body = self.error.body if isinstance(self.error, exceptions.ModelHTTPError) else None
        return is_known or (isinstance(body, Mapping) and body.get("type") == "exceed_context_size_error")

    def message(self, usage: dict[str, Any]) -> Message:
        """Give the reply as a session's message, whose `stopReason` says how it ended."""
        named = {"role": "assistant", "api": "pydantic-ai", "provider": self.chat.provider, "model": self.chat.id}
        message = named | from_model(self.response) | {"usage": usage}
        if isinstance(self.error, asyncio.CancelledError):
            return message | {"stopReason": "aborted", "errorMessage": "The request was aborted"}
        if fault := self.fault:
            return message | {"stopReason": "error", "errorMessage": fault}
        if self.response.finish_reason == "length":
            return message | {"stopReason": "length"}
        return message | {"stopReason": "toolUse" if self.response.tool_calls else "stop"}

    @property
    def fault(self) -> str | None:
        """Why the request failed, or None if it did not."""
        error = self.error
        response = self.response
        if self.has_overflowed:
            what = f"was sent more than its window holds: {error}"
        elif error:
            what = next((text for kind, text in _FAULTS.items() if isinstance(error, kind)), "failed")
            what += f": {error if isinstance(error, exceptions.AgentRunError) else describe(error)}"
            if self._has_wrong_address:
                what += ". The server's address usually ends in /v1"
        elif response.finish_reason == "content_filter":
            what = f"refused the request: {(response.provider_details or {}).get('refusal') or 'it gave no reason'}"
        elif response.finish_reason == "error" or response.state != "complete" or self._lacks_finish_reason:
            what = "broke off its answer"
        elif not (response.text or response.tool_calls or self._allows_empty_reply):
            what = "used up its output before it answered" if response.finish_reason == "length" else "said nothing"
        else:
            return None
        # Providers quote a key that they refuse.
        return masked_text(f"{self.chat.name} {what}", self.chat.keys)[:_MAX_ERROR_CHARACTERS]

    @property
    def _has_wrong_address(self) -> bool:
        """Whether a local server found nothing at an address that lacks the usual path."""
        model = self.chat.model
        is_missing = isinstance(self.error, exceptions.ModelHTTPError) and self.error.status_code == 404
        return is_missing and is_local(model) and not str(model.base_url).rstrip("/").endswith("/v1")

    @property
    def _lacks_finish_reason(self) -> bool:
        """Whether the stream ended with neither a reason nor its usage.

        pydantic-ai lets a chat stream end with no reason, as some providers' do. Those still send their usage.
        """
        details = self.response.provider_details or {}
        return bool(self.response.usage.unmeasured_requests) and "finish_reason" not in details

    @property
    def _allows_empty_reply(self) -> bool:
        """Whether an empty reply is fine. Some models have nothing to add once their calls have their results."""
        return self.response.finish_reason != "length" and self.prompt.messages[-1]["role"] == "toolResult"

    def _open_stream(self, messages: Sequence[Message]) -> Any:
        chat = self.chat
        prompt = self.prompt
        settings = self.chat.settings.copy()
        if self.max_tokens:
            settings["max_tokens"] = self.max_tokens
        tools = [
            ToolDefinition(
                name=tool["name"], description=tool["description"], parameters_json_schema=tool["input_schema"]
            )
            for tool in prompt.tools
        ]
        parameters = ModelRequestParameters(function_tools=tools, instruction_parts=[InstructionPart(prompt.system)])
        history = for_model(messages)
        return model_request_stream(chat.model, history, model_settings=settings, model_request_parameters=parameters)


def _tokens_in(value: object) -> int:
    return len(encode(value)) // _BYTES_PER_TOKEN + 1


def _delta_of(event: object) -> tuple[str, str] | None:
    """Give the kind and the text that a streamed event adds, if it adds any."""
    match event:
        case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return ("text", text) if text else None
        case PartStartEvent(part=ThinkingPart(content=str(text))):
            return ("thinking", text) if text else None
        case PartDeltaEvent(delta=ThinkingPartDelta(content_delta=str(text))):
            return "thinking", text
    return None
