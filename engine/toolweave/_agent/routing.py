"""Virtual models: a router picks the physical model for each request."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pydantic_ai.models import Model

from toolweave._agent.chat import ChatClient, ChatModel
from toolweave._agent.messages import has_failed
from toolweave._agent.transcript import Transcript
from toolweave._sessions.entries import custom
from toolweave._sessions.projection import Message, selected_model
from toolweave_bridge.callbacks import awaited
from toolweave_bridge.errors import ToolError, UsageError, describe
from toolweave_bridge.values.checked import json_bytes

_ROUTER = "router"
# The type of entry in which Pi keeps a router's state.
_STATE_TYPE = "pi.virtual-model-state"

Reason = Literal["user", "continuation", "retry", "direct"]


@dataclass(slots=True, kw_only=True)
class Route:
    """What a router sees. A change to `state` is kept on the branch."""

    reason: Reason
    messages: list[Message]
    # The key of the model that last answered on this branch.
    previous: str | None
    state: Any


@dataclass(frozen=True)
class Router:
    """A virtual model. `route`, plain or async, gives the key of one of `models` for each request."""

    name: str
    _: KW_ONLY
    models: Mapping[str, ChatModel | Model | str]
    route: Callable[[Route], str | Awaitable[str]]

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and isinstance(self.models, Mapping) and callable(self.route)):
            raise UsageError("A Router takes a name, `models` by key, and a function `route` that gives a key")


class ModelSelector:
    """Gives the model for each request: the one that was asked for, or the one that its router picks."""

    def __init__(self, model: Router | ChatModel | Model | str) -> None:
        self._router = model if isinstance(model, Router) else None
        if isinstance(model, Router):
            self._chats = {key: ChatClient(physical) for key, physical in model.models.items()}
            self._names: dict[str, Any] = {"provider": _ROUTER, "modelId": model.name}
        else:
            chat = ChatClient(model)
            self._chats = {"": chat}
            self._names = {"provider": chat.provider, "modelId": chat.id}

    @property
    def name(self) -> str:
        return self._router.name if self._router else self._chats[""].name

    async def record_selection(self, transcript: Transcript) -> None:
        """Add a `model_change` entry, unless the branch already names this model or router."""
        selection = self._names | ({} if self._router else self._chats[""].remembered)
        if selected_model(transcript.path()) != selection:
            await transcript.session.add_entry({"type": "model_change", **selection})

    async def pick(self, transcript: Transcript, reason: Reason) -> ChatClient:
        """Choose the model for a request.

        A `direct` request is outside the conversation, and neither sees the router's state nor changes it.
        """
        chat = await self._route(transcript, reason)
        await chat.ask_server()
        return chat

    async def _route(self, transcript: Transcript, reason: Reason) -> ChatClient:
        if not self._router:
            return self._chats[""]
        messages = transcript.copy_of_messages()
        state = None if reason == "direct" else self._state(transcript)
        route = Route(reason=reason, messages=messages, previous=self._previous(messages), state=state)
        before = json_bytes(state, "state")
        try:
            key = await awaited(self._router.route(route))
            is_changed = json_bytes(route.state, "state") != before
        except Exception as error:
            raise ToolError(f"The router {self._router.name} failed: {describe(error)}") from error
        if not (isinstance(key, str) and key in self._chats):
            raise ToolError(f"The router {self._router.name} gave {key!r}, and has only {', '.join(self._chats)}")
        if is_changed and reason != "direct":
            await transcript.session.add_entry(custom(_STATE_TYPE, {**self._names, "state": route.state}))
        return self._chats[key]

    def _state(self, transcript: Transcript) -> Any:
        """Give the state that this router last left on the branch."""
        kept = (entry.fields()["data"] for entry in reversed(transcript.path()) if entry.is_custom(_STATE_TYPE))
        return next((data["state"] for data in kept if self._names.items() <= data.items()), None)

    def _previous(self, messages: list[Message]) -> str | None:
        """Give the key of the model that last answered."""
        last = next((m for m in reversed(messages) if m["role"] == "assistant" and not has_failed(m)), {})
        name = f"{last.get('provider')}:{last.get('model')}"
        return next((key for key, chat in self._chats.items() if chat.name == name), None)
