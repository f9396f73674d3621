"""What a failed request means. Above all: may the server have acted on it?"""

import httpx2
from mcp import types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from toolweave_bridge.errors import ToolError, ToolweaveError, describe
from toolweave_bridge.tools.tool import AnswerLost
from toolweave_mcp.client.credentials import CHALLENGE, OAuthNotes, provider_variable
from toolweave_mcp.client.exchange import Exchange
from toolweave_mcp.client.raw_messages import TOO_LARGE, words_of
from toolweave_mcp.connection_config import ConnectionConfig, Dropped, NeedsSignIn, Throttled, TimedOut, Transient
from toolweave_system.paths import shell_word

_MAX_CHARACTERS = 2000
# With these codes, the server or something before it says that it lost track of the request.
_LOST_CODES = (types.PARSE_ERROR, types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT)


class Rejected(ToolError):
    """The server answered with an error."""


class Unreadable(Rejected, AnswerLost):
    """The server answered, but not in a way that shows whether it acted."""


def innermost(error: BaseException) -> BaseException:
    """Give the first exception inside any exception groups."""
    return innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def as_tool_error(error: BaseException, exchange: Exchange, config: ConnectionConfig) -> ToolError:
    """Turn a request's failure into the `ToolError` to raise. Its message follows the server's name and a colon."""
    error = innermost(error)
    if isinstance(error, AuthorizationRequiredError):
        said = f". It said: {exchange.words}" if exchange.words else ""
        kind: type[ToolError] = NeedsSignIn
        message = await _sign_in_advice(error, config) + said
    else:
        kind, message = _classify(error, exchange)
    if exchange.has_task and not (isinstance(error, ToolError) or issubclass(kind, AnswerLost)):
        kind, message = AnswerLost, f"its task could not be followed: {message}"
    # Cut only now, so that no secret is cut in two.
    failure = kind(config.secrets.mask(message)[:_MAX_CHARACTERS])
    if isinstance(failure, Transient):
        failure.retry_after = exchange.retry_after
    return failure


def _classify(error: BaseException, exchange: Exchange) -> tuple[type[ToolError], str]:
    """Give a failure's class and message. `AnswerLost` and its subclasses say that the server may have acted."""
    status, said = exchange.status, f" ({exchange.words})" if exchange.words else ""
    cause = error.__cause__ if isinstance(error, MCPError) else error
    if isinstance(error, ToolweaveError):
        return type(error) if isinstance(error, ToolError) else ToolError, str(error)
    if exchange.was_too_large:
        return AnswerLost, TOO_LARGE
    if isinstance(error, OAuthError):
        return ToolError, str(error)
    if isinstance(error, SessionNotFoundError):
        return Transient, f"it no longer knows this session{said}. The next call starts a new one"
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and not status:
        return Transient, f"it cannot be reached: {cause or 'timed out'}".removesuffix(": ")
    if status >= 400:
        wait = "" if exchange.retry_after is None else f". It asks to wait {exchange.retry_after:.0f} s"
        message = f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip() + wait + said
        return Dropped if status >= 500 else Throttled if status in (408, 429) else Rejected, message
    if isinstance(error, TimeoutError):
        return TimedOut, f"it did not answer in time{said}"
    if isinstance(cause, httpx2.DecodingError):
        return AnswerLost, f"its answer could not be decompressed as its Content-Encoding says: {cause}"
    if isinstance(error, ConnectionClosedError | httpx2.TransportError):
        return Dropped, f"the connection was lost{said}"
    if isinstance(error, MCPError):
        # 202 says that the request was taken, and that no answer will come.
        return Unreadable if error.code in _LOST_CODES or status == 202 else Rejected, words_of(error.error)
    return AnswerLost, describe(error)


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
    advice = f"toolweave mcp login {shell_word(config.name)}"
    if config.entry.headers:
        advice += ", or check its `headers`"
    return f"{server} needs {need}. The user can run: {advice}"
