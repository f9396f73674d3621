"""Keeping a provider's prompt cache alive while tools run, where that is expected to save money."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from decimal import Decimal

from toolweave._agent.requests import ChatRequest
from toolweave._agent.spending import AgentSpending
from toolweave._agent.transcript import Transcript
from toolweave_bridge.models.pricing import TokenCounts

# A cache's life counts from the start of the request that last used it.
_SHARE_OF_LIFETIME = 0.9
_LEAST_SAVING = Decimal("0.05")
# The least that OpenAI takes.
_OUTPUT_TOKENS = 16


@asynccontextmanager
async def kept_warm(transcript: Transcript, spending: AgentSpending, request: ChatRequest) -> AsyncIterator[None]:
    """Keep the cache of `request` alive while the block lasts."""
    done = asyncio.Event()
    warming = asyncio.Task(_warm(request, transcript, spending, done))
    try:
        yield
    except BaseException:
        warming.cancel()
        await asyncio.wait([warming])
        raise
    done.set()
    # A refresh under way is paid for, so its usage is waited for.
    await warming


async def _warm(last: ChatRequest, transcript: Transcript, spending: AgentSpending, done: asyncio.Event) -> None:
    """Repeat the request just before its cache expires, until `done` is set or that no longer pays."""
    chat = last.chat
    usage = last.response.usage
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    if not (chat.cache_seconds and cached):
        return
    refresh_cost = chat.cost_of(TokenCounts(input=usage.input_tokens, cache_read=cached, output=_OUTPUT_TOKENS))
    write_cost = chat.cost_of(TokenCounts(input=cached, cache_write=cached))
    read_cost = chat.cost_of(TokenCounts(input=cached, cache_read=cached))
    # What the next request would cost more if the cache were lost. All refreshes together must cost less.
    saving = write_cost - read_cost
    while saving - refresh_cost >= _LEAST_SAVING:
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), last.began + _SHARE_OF_LIFETIME * chat.cache_seconds - time.monotonic())
        is_lost = time.monotonic() > last.began + chat.cache_seconds
        if done.is_set() or is_lost or spending.limit_met(refresh_cost):
            return
        last = ChatRequest(chat, last.prompt, max_tokens=_OUTPUT_TOKENS)
        try:
            await last.send()
        finally:
            bill = last.bill()
            await spending.charge(bill)
            await transcript.add_usage("cache_warm", chat.provider, chat.id, bill.as_usage())
        if last.error or not bill.tokens.cache_read:
            return
        saving -= bill.cost
