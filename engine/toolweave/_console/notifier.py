"""Posting to a webhook when calls begin to wait.

What has been posted is kept in a document beside the sessions, so no restart or second console repeats a post.
"""

import asyncio
import html
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from hashlib import sha256
from urllib.parse import urlencode

import httpx
import msgspec

from toolweave._audit import searching
from toolweave._audit.export import pages_of
from toolweave._audit.filters import Filter
from toolweave._audit.indexer import Indexer
from toolweave._audit.summaries import CallSummary
from toolweave._evidence import visible
from toolweave._storage.interface import RunKey
from toolweave_bridge.errors import StorageError

_POLL_SECONDS, _POST_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 10.0, 300.0
# Another console leaves a request alone for so long once this one has begun to post it.
_LEASE_SECONDS = 3 * _POST_SECONDS
# Another console's index may be behind, so a request that no longer waits here is not forgotten at once.
_KEPT_SECONDS = 86400.0
_NAMED_TOOLS = 5

_logger = logging.getLogger("toolweave.console")


class _Posted(msgspec.Struct):
    """The shared document. Both maps are by request, and times are seconds since 1970."""

    version: int = 1
    # When each was last seen to wait.
    posted: dict[str, float] = {}
    # Until when a console has each to itself.
    leased: dict[str, float] = {}


class _NotTaken(Exception):
    """The receiver did not take a post, and may have said how many seconds to wait."""

    def __init__(self, cause: str, seconds: float = 0.0) -> None:
        super().__init__(cause)
        self.seconds = seconds


class Notifier:
    """Posts once for the calls of a run that have begun to wait together."""

    def __init__(self, indexer: Indexer, webhook: str, console_url: str) -> None:
        self._indexer, self._webhook, self._console_url = indexer, webhook, console_url
        self._document = f"notified-{sha256(webhook.encode()).hexdigest()[:32]}"
        self._posted: Collection[str] = ()
        self._waiting: Collection[str] = ()
        self._last_tried: RunKey | None = None

    async def keep_posting(self) -> None:
        """Post until cancelled. After a failure it tries again, less and less often."""
        await self._indexer.is_built.wait()
        pause = _POLL_SECONDS
        async with httpx.AsyncClient(timeout=_POST_SECONDS) as client:
            while True:
                try:
                    await self._post_new(client)
                    pause = _POLL_SECONDS
                except Exception as error:
                    asked = error.seconds if isinstance(error, _NotTaken) else 0.0
                    pause = min(asked or 2 * pause, _LONGEST_PAUSE_SECONDS)
                    _logger.warning("Cannot notify, and will try again in %g s: %s", pause, error)
                await asyncio.sleep(pause)

    async def _post_new(self, client: httpx.AsyncClient) -> None:
        self._waiting = await self._indexer.index.run(searching.requests)
        if all(request in self._posted for request in self._waiting):
            return
        await self._update(lambda document: None)
        by_run: dict[RunKey, dict[str, CallSummary]] = {}
        async for page in pages_of(self._indexer.index, "waiting", Filter()):
            for _, run, call, _ in page:
                if call and call.request and call.request not in self._posted:
                    by_run.setdefault(run.key, {})[call.request] = call
        # One post that is always refused must not keep back the others.
        for key in sorted(by_run, key=lambda key: key == self._last_tried):
            self._last_tried = key
            await self._post_run(client, key, by_run[key])

    async def _post_run(self, client: httpx.AsyncClient, key: RunKey, calls: dict[str, CallSummary]) -> None:
        own: list[str] = []

        def lease(document: _Posted) -> None:
            own[:] = [request for request in calls if request not in document.posted and request not in document.leased]
            document.leased |= dict.fromkeys(own, time.time() + _LEASE_SECONDS)

        def release(document: _Posted, *, is_posted: bool) -> None:
            document.leased = {request: until for request, until in document.leased.items() if request not in own}
            document.posted |= dict.fromkeys(own if is_posted else (), time.time())

        await self._update(lease)
        if not own:
            return
        try:
            if live := [calls[one] for one in own if (calls[one].expires or float("inf")) > time.time() * 1000]:
                await self._send(client, _message(live, f"{self._console_url}?{urlencode(key._asdict())}"))
        except _NotTaken:
            await self._update(lambda document: release(document, is_posted=False))
            raise
        await asyncio.shield(self._update(lambda document: release(document, is_posted=True)))

    async def _send(self, client: httpx.AsyncClient, text: str) -> None:
        """Post a message. No error repeats the webhook's URL, which is a secret."""
        body = {"text": text, "unfurl_links": False}
        try:
            async with asyncio.timeout(_POST_SECONDS), client.stream("POST", self._webhook, json=body) as response:
                status, asked = response.status_code, response.headers.get("retry-after", "")
        except (httpx.HTTPError, TimeoutError) as error:
            raise _NotTaken(f"the receiver cannot be reached ({type(error).__name__})") from None
        if not 200 <= status < 300:
            raise _NotTaken(f"the receiver answered {status}", float(asked) if asked.isdecimal() else 0.0)

    async def _update(self, change: Callable[[_Posted], None]) -> None:
        """Change the document, and do it again on top of what another console has written meanwhile."""
        storage = self._indexer.survey.shared
        while True:
            old, now, document = await storage.read_shared(self._document), time.time(), _Posted()
            # One that is damaged costs only a repeated post.
            with suppress(ValueError):
                document = msgspec.json.decode(old or b"{}", type=_Posted)
            if document.version > 1:
                raise StorageError(f"{self._document} has format version {document.version}, not 1. Upgrade Toolweave")
            document.leased = {request: until for request, until in document.leased.items() if until > now}
            before = msgspec.json.encode(document)
            change(document)
            if msgspec.json.encode(document) == before:
                break
            seen = {request: now if request in self._waiting else at for request, at in document.posted.items()}
            document.posted = {request: at for request, at in seen.items() if at > now - _KEPT_SECONDS}
            if await storage.swap_shared(self._document, old, msgspec.json.encode(document)):
                break
        self._posted = document.posted


def _message(calls: Sequence[CallSummary], link: str) -> str:
    """Word a post, in Slack's markup. It names tools, and has nothing that a script wrote."""
    tools = Counter(call.tool for call in calls).most_common()
    names = [f"`{visible(tool).replace('`', '')}`" + (f" ({count})" if count > 1 else "") for tool, count in tools]
    listed = ", ".join(names[:_NAMED_TOOLS]) + (" and others" if len(names) > _NAMED_TOOLS else "")
    need = "approval" if all(call.waits == "approval" for call in calls) else "a decision"
    waiting = "1 call waits" if len(calls) == 1 else f"{len(calls):,} calls wait"
    return html.escape(f"{waiting} for {need}: {listed}\n", quote=False) + link
