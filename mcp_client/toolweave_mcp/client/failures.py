"""What a failed request means. Above all: may the server have acted on it?"""

import shlex

import httpx2
from mcp import types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from toolweave_bridge.errors import ToolError, ToolweaveError, describe
from toolweave_bridge.tools.tool import AnswerLost
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.client.credentials import CHALLENGE, OAuthNotes, provider_variable
from toolweave_mcp.client.exchange import Exchange
from toolweave_mcp.client.raw_messages import TOO_LARGE
from toolweave_mcp.connection_config import ConnectionConfig, Dropped, NeedsSignIn, Transient


class Rejected(ToolError):
    """The server answered with an error."""


def innermost(error: BaseException) -> BaseException:
    """Give the first exception inside any exception groups."""
    return innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def as_tool_error(error: BaseException, exchange: Exchange, config: ConnectionConfig) -> ToolError:
    """Turn a request's failure into the `ToolError` to raise. Its message follows the server's name and a colon."""
    error = innermost(error)
    if isinstance(error, AuthorizationRequiredError):
        return NeedsSignIn(await _sign_in_advice(error, config))
    kind, message = _classify(error, exchange)
    return kind(config.secrets.mask(message))


def _classify(error: BaseException, exchange: Exchange) -> tuple[type[ToolError], str]:
    """Give a failure's class and message. `AnswerLost` and `Dropped` say that the server may have acted."""
    status = exchange.status or 0
    cause = error.__cause__ if isinstance(error, MCPError) else error
    if isinstance(error, ToolweaveError):
        return ToolError, str(error)
    if exchange.was_too_large:
        return AnswerLost, TOO_LARGE
    if isinstance(error, OAuthError):
        return ToolError, str(error)
    if isinstance(error, SessionNotFoundError):
        return Transient, "it no longer knows this session. The next call starts a new one"
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and not status:
        return Transient, f"it cannot be reached: {cause or 'timed out'}".removesuffix(": ")
    if status >= 400:
        detail = f" ({error.message})" if isinstance(error, MCPError) and error.code != types.INTERNAL_ERROR else ""
        message = f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}{detail}"
        if status >= 500:
            return Dropped, message
        return (Transient if status in (408, 429) else Rejected), message
    if isinstance(error, TimeoutError):
        return AnswerLost, "it did not answer in time"
    if isinstance(error, ConnectionClosedError | httpx2.TransportError):
        return Dropped, "the connection was lost"
    if isinstance(error, MCPError):
        is_unreadable = error.code in (types.PARSE_ERROR, types.CONNECTION_CLOSED)
        detail = f" {encode(error.data).decode()[:1000]}" if error.data else ""
        return AnswerLost if is_unreadable else Rejected, error.message + detail
    return AnswerLost, describe(error)[:500]


async def _sign_in_advice(error: AuthorizationRequiredError, config: ConnectionConfig) -> str:
    """Say how to get the credentials that a server wants, and keep its challenge for the next sign-in."""
    server = f"The MCP server {config.name!r}"
    if config.credentials:
        return f"{server} wants other credentials than the host supplied"
    if config.entry.auth:
        return f"{server} wants a valid token in {provider_variable(config.entry.auth.provider)}"
    notes = OAuthNotes(config)
    # A later refusal with no scope must not hide one that says what to ask for.
    if error.challenge and (error.challenge.insufficient_scope or not await notes.get(CHALLENGE)):
        await notes.set(CHALLENGE, error.challenge.model_dump_json())
    need = "more permissions" if error.reason == "insufficient_scope" else "a sign-in"
    advice = f"toolweave mcp login {shlex.quote(config.name)}"
    if config.entry.headers:
        advice += ", or check its `headers`"
    return f"{server} needs {need}. The user can run: {advice}"
