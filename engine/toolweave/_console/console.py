"""Putting the console together, and serving it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

import httpx
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from toolweave import _http
from toolweave._arguments import check_positive
from toolweave._audit import export
from toolweave._audit.filters import Filter
from toolweave._audit.indexer import Indexer, indexing
from toolweave._console import access
from toolweave._console.actions import Actions
from toolweave._console.background import Background
from toolweave._console.notifier import Notifier
from toolweave._console.pages import Pages
from toolweave._console.web import Site
from toolweave._engine import Engine, engine_state
from toolweave._storage.locations import StrPath
from toolweave_bridge.errors import UsageError
from toolweave_system.files import user_name

if TYPE_CHECKING:
    from mcp.server.auth.provider import TokenVerifier

    from toolweave._temporal.client import Runs

# Beside a gateway.
PATH = "/console/"
# A small location is indexed by then, so its first page is complete.
_FIRST_SWEEP_SECONDS = 2.0


@asynccontextmanager
async def serving(
    engine: Engine,
    *,
    sessions: StrPath,
    host: str = "127.0.0.1",
    port: int = 8001,
    reviewers: Mapping[str, Mapping[str, Any]] | None = None,
    verifier: "TokenVerifier | None" = None,
    reviewer_of: access.ReviewerOf | None = None,
    public_url: str | None = None,
    notify: str | None = None,
    temporal: "Runs | None" = None,
    deps: Any = None,
    drain: float = 25.0,
) -> AsyncIterator[str]:
    """Serve the console while the block lasts, and give its link. Decided runs go on in this open engine.

    With neither `reviewers` nor a `verifier`, it listens only on loopback, and the link has a fresh token.
    """
    if not isinstance(engine, Engine):
        raise UsageError("The console takes an open Engine")
    if (reviewers is not None and verifier) or bool(verifier) != bool(reviewer_of):
        raise UsageError("Pass `reviewers`, or a `verifier` with `reviewer_of`, which says whose tokens are reviewers'")
    engine_state(engine).require_open()
    identity, authenticate = engine_state(engine).identity, None
    if reviewers is not None:
        authenticate = access.by_table(access.reviewers_table(reviewers, identity), identity)
    elif verifier and reviewer_of:
        authenticate = access.by_verifier(verifier, reviewer_of, identity)
    console = Console(engine, sessions, authenticate, public_url=public_url, notify=notify, drain=drain)
    async with console.serving(host, port, temporal=temporal, deps=deps) as link:
        yield link


class Console:
    """The console's parts. It answers while `running` lasts, on a port of its own or on a gateway's."""

    def __init__(
        self,
        engine: Engine,
        sessions: StrPath,
        authenticate: access.Authenticator | None,
        *,
        public_url: str | None,
        notify: str | None,
        drain: float,
    ) -> None:
        check_positive(drain=drain)
        self._engine, self._sessions, self._drain_seconds = engine, sessions, drain
        self._public_url = public_url and _checked_url(public_url, "public_url").removesuffix("/") + "/"
        self._notify = notify if notify is None else _checked_url(notify, "notify")
        self._link = None
        if not authenticate:
            authenticate = self._link = access.OperatorLink(user_name())
        self._background: Background | None = None
        self._site = Site(authenticate, self._public_url)

    def check_address(self, address: _http.Address) -> None:
        """Raise `UsageError` if the console must not listen there."""
        if self._link and not address.is_loopback:
            needed = "reviewers' tokens (--reviewers) or a verifier"
            raise UsageError(f"Others could reach {address}, so the console needs {needed} to listen there")
        if self._notify and not self._public_url and address.is_unspecified:
            raise UsageError(f"A link to {address} leads nowhere, so notifying needs the console's --public-url")

    def url_beside(self, other_url: str) -> str:
        return urljoin(other_url, PATH)

    def beside(self, other: ASGIApp) -> ASGIApp:
        """Give an application that is the console beneath `PATH`, and the other one everywhere else."""

        async def route(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or not f"{scope['path']}/".startswith(PATH):
                await other(scope, receive, send)
            elif scope["path"].startswith(PATH):
                await self._site({**scope, "root_path": PATH}, receive, send)
            else:
                await RedirectResponse(f".{PATH}")(scope, receive, send)

        return route

    @asynccontextmanager
    async def serving(self, host: str, port: int, *, temporal: "Runs | None", deps: Any = None) -> AsyncIterator[str]:
        """Do as `running`, on a port of its own."""
        with _http.listen(host, port, self.check_address) as listener:
            async with (
                self.running(f"{_http.url_of(listener)}/", temporal=temporal, deps=deps) as link,
                _http.serving(self._site, listener),
            ):
                yield link

    @asynccontextmanager
    async def running(self, url: str, *, temporal: "Runs | None" = None, deps: Any = None) -> AsyncIterator[str]:
        """Keep the index current and go on with runs while the block lasts. Give the link to the console at `url`."""
        url = self._public_url or url
        async with indexing(self._sessions) as indexer:
            # To refuse a location that cannot be used, before a reviewer finds out.
            await indexer.survey.stamps({})
            self._background = Background(self._engine, temporal, deps)
            actions = Actions(self._engine, indexer.survey, self._background)
            self._site.pages = Pages(self._site, self._engine, indexer, actions).by_name
            work = [indexer.keep_sweeping(), _take_up_decided(indexer, actions)]
            work += [Notifier(indexer, self._notify, url).keep_posting()] if self._notify else []
            tasks = [asyncio.Task(one) for one in work]
            try:
                await indexer.catch_up(_FIRST_SWEEP_SECONDS)
                yield f"{url}?token={self._link.token}" if self._link else url
            finally:
                await self.drain()
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def drain(self) -> None:
        """Go on with no further run, and give those that are going on their time to end."""
        if self._background:
            await self._background.drain(self._drain_seconds)


async def _take_up_decided(indexer: Indexer, actions: Actions) -> None:
    await indexer.is_built.wait()
    async for page in export.pages_of(indexer.index, "stalled", Filter()):
        actions.go_on_with_decided(item.run.key for item in page if item.run.is_decided)


def _checked_url(url: object, name: str) -> str:
    """Give a URL of the web. The error does not repeat it, since a webhook's is a secret."""
    with suppress(httpx.InvalidURL, ValueError):
        parsed = httpx.URL(url.strip() if isinstance(url, str) else "")
        if parsed.scheme in ("http", "https") and parsed.host and 0 < (parsed.port or 1) < 1 << 16:
            return str(parsed)
    raise UsageError(f"`{name}` takes a URL that begins with https:// or http://")
