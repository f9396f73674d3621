"""What the host is asked on a server's behalf."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """A server asks the user to fill in a form that `schema` describes, or to visit `url`."""

    server: str
    message: str
    schema: Mapping[str, Any] | None
    url: str | None
    principal: Mapping[str, Any] | None
    call_id: str | None
    run_id: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class CredentialRequest:
    """An HTTP server is about to be sent a request for this principal."""

    server: str
    url: str
    provider: str | None
    principal: Mapping[str, Any] | None


Answerer = Callable[[Question], Mapping[str, Any] | Awaitable[Mapping[str, Any] | None] | None]
CredentialSource = Callable[[CredentialRequest], str | Awaitable[str | None] | None]
