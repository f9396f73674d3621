"""A server's question in mid-call, on its way to the user who made the call."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from mcp import types
from mcp.shared.exceptions import MCPError

from toolweave_bridge.callbacks import call_back
from toolweave_bridge.errors import describe
from toolweave_mcp.callbacks import Question
from toolweave_mcp.client.exchange import Exchange, current_exchange
from toolweave_mcp.client.failures import Rejected
from toolweave_mcp.connection_config import ConnectionConfig

_MAX_VISITS = 5

_Outcome = TypeVar("_Outcome")


async def after_visits(
    refusal: MCPError,
    send: Callable[[], Awaitable[_Outcome]],
    config: ConnectionConfig,
    exchange: Exchange,
    visit_ended: asyncio.Event,
) -> _Outcome:
    """If a call's request was refused until the user has visited some pages, ask them to, and make it again.

    Such a refusal says that nothing was done, and any other is raised. `visit_ended` is set when the server says that
    a visit is complete.
    """
    visits = _visits_in(refusal, exchange)
    for visit in visits:
        if not config.on_question or (await answer(config, [exchange], visit)).action != "accept":
            raise _visits_needed(visits)
    visit_ended.clear()
    try:
        return await send()
    except MCPError as error:
        _visits_in(error, exchange)
    # To agree is only to open the page, so the user may still be there.
    with exchange.waiting_for_user(), suppress(TimeoutError):
        await asyncio.wait_for(visit_ended.wait(), config.entry.timeout)
    try:
        return await send()
    except MCPError as error:
        raise _visits_needed(_visits_in(error, exchange)) from None


def _visits_in(error: MCPError, exchange: Exchange) -> list[types.ElicitRequestURLParams]:
    """Give the pages that the server wants visited first. Raise the error if that is not why it refuses."""
    may_ask = error.code == types.URL_ELICITATION_REQUIRED and exchange.call and not exchange.has_task
    match error.data if may_ask else None:
        case {"elicitations": [*asked]} if asked and all(isinstance(one, dict) and one.get("url") for one in asked):
            return [
                types.ElicitRequestURLParams(message=str(one.get("message") or error.message), url=str(one["url"]))
                for one in asked[:_MAX_VISITS]
            ]
    raise error


def _visits_needed(visits: list[types.ElicitRequestURLParams]) -> Rejected:
    return Rejected("the user must first visit " + " and ".join(f"{one.url} ({one.message})" for one in visits))


async def answer(
    config: ConnectionConfig, open_exchanges: Collection[Exchange], asked: types.ElicitRequestParams
) -> types.ElicitResult:
    """Put a server's question to the host's `on_question`. Cancel it unless it is known which principal it is for."""
    assert config.on_question
    # On stdio, an older server does not say which call it asks about.
    known = current_exchange.get()
    exchanges = [known] if known and known in open_exchanges else list(open_exchanges)
    calls = [exchange.call for exchange in exchanges if exchange.call]
    if not calls or any(call.principal != calls[0].principal for call in calls):
        config.log(logging.WARNING, "a question was cancelled, since it is not known whose it is")
        return types.ElicitResult(action="cancel")
    is_form = isinstance(asked, types.ElicitRequestFormParams)
    message = config.secrets.mask(asked.message)
    for call in calls:
        message = await call.mask(message)
    run_ids = {call.run_id for call in calls}
    question = Question(
        server=config.name,
        message=message,
        schema=getattr(asked, "requested_schema", None),
        url=getattr(asked, "url", None),
        principal=calls[0].principal,
        run_id=run_ids.pop() if len(run_ids) == 1 else None,
        call_id=calls[0].id if len(calls) == 1 else None,
    )
    # A question that may be about either of two runs is asked in the context of neither.
    variables = next(one.variables for one in exchanges if one.call) if question.run_id else contextvars.Context()
    try:
        with ExitStack() as waiting:
            for exchange in exchanges:
                waiting.enter_context(exchange.waiting_for_user())
            given = await asyncio.Task(call_back(config.on_question, question), context=variables.copy())
        if given is None:
            return types.ElicitResult(action="decline")
        content = (_defaults(question) | dict(given)) if is_form else None
        return types.ElicitResult(action="accept", content=content)
    except Exception as error:
        logging.getLogger("toolweave").warning("on_question failed: %s", describe(error))
        return types.ElicitResult(action="cancel")


def _defaults(question: Question) -> dict[str, Any]:
    fields = (question.schema or {}).get("properties", {})
    return {name: field["default"] for name, field in fields.items() if "default" in field}
