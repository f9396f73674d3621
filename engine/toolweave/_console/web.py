"""The console's edge: signing in, refusing forged requests, and the headers that every answer has."""

import hmac
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from starlette.datastructures import ImmutableMultiDict
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from toolweave._audit.filters import FILTER_NAMES
from toolweave._console.access import Authenticator, OperatorLink, Reviewer
from toolweave._console.wording import Notice
from toolweave._evidence import visible
from toolweave._report.look import template_environment
from toolweave_bridge.errors import ToolweaveError, UsageError
from toolweave_bridge.values.encoding import to_valid_unicode

_MAX_FORM_BYTES = 1 << 20
# What a cookie can hold as it is.
_TOKEN = re.compile(r"[\w.~+/=-]{1,3900}", re.ASCII)
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}

Form = ImmutableMultiDict[str, str]


@dataclass(frozen=True, slots=True)
class Visit:
    """A request of a reviewer who has signed in. `form` is None unless it is a form that was sent from our own page."""

    reviewer: Reviewer
    page: str
    query: Mapping[str, str]
    form: Form | None
    # What each of this reviewer's forms must send back.
    form_key: str
    # What the page is to say at its top, even if the rest of it cannot be shown.
    notices: list[Notice] = field(default_factory=list)

    @property
    def filters(self) -> dict[str, str]:
        return {name: value for name, value in self.query.items() if name in FILTER_NAMES}

    def link(self, page: str | None = None, **changes: object) -> str:
        """Give the URL of another page with just these parameters, or of this one with these changed.

        It is relative, so the console works beneath any path.
        """
        query = changes if page is not None else {**self.query, **changes}
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        return f"./{self.page if page is None else page}" + (f"?{given}" if given else "")


Page = Callable[[Visit], Awaitable[Response]]


class Site:
    """The ASGI application. It passes each reviewer's visit to the page of that name."""

    def __init__(self, authenticate: Authenticator, public_url: str | None) -> None:
        self.pages: dict[str, Page] = {}
        self.templates = template_environment("toolweave._console")
        self.templates.finalize = _without_tricks
        self._authenticate = authenticate
        self._link = authenticate if isinstance(authenticate, OperatorLink) else None
        self._public = urlsplit(public_url or "")
        self._script = files("toolweave._console").joinpath("templates/inbox.js").read_bytes()

    def render(self, template: str, visit: Visit | None, status: int = 200, **values: Any) -> Response:
        page = self.templates.get_template(template).render(values, visit=visit)
        return HTMLResponse(to_valid_unicode(page), status)

    def refusal(self, visit: Visit | None, status: int, text: str) -> Response:
        return self.render("refusal.html", visit, status, text=text)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            response = await self._respond(Request(scope, receive))
        except ClientDisconnect:
            return
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        page = request.scope["path"].removeprefix(request.scope.get("root_path", "")).removeprefix("/")
        if page == "inbox.js":
            return Response(self._script, media_type="text/javascript")
        if not self.pages:
            return self.refusal(None, 503, "The console is starting. Try again in a moment.")
        if page not in self.pages or request.method not in ("GET", "HEAD", "POST"):
            return self.refusal(None, 404 if page not in self.pages else 405, "There is no such page.")
        form = None
        if request.method == "POST":
            if not self._is_from_own_page(request):
                return self.refusal(None, 403, "This form came from another site, so nothing was done.")
            if (form := await _read_form(request)) is None:
                return self.refusal(None, 413, "The form is larger than 1 MiB, so nothing was done.")
        query = dict(request.query_params)
        # Only the printed token may travel in a link. A lasting one would stay in histories and logs.
        linked = query.pop("token", None)
        if offered := (form and form.get("token")) or (self._link and linked):
            return await self._sign_in(
                request, offered.strip(), f"./{page}" + (f"?{urlencode(query)}" if query else "")
            )
        token = _bearer_token(request) or request.cookies.get(self._cookie_name(request), "")
        if not (_TOKEN.fullmatch(token) and (reviewer := await self._authenticate(token))):
            return self._sign_in_page(None if form is None else "You are not signed in, so nothing was done.")
        visit = Visit(reviewer, page, query, form, hmac.new(token.encode(), b"form", "sha256").hexdigest())
        if form is not None and not hmac.compare_digest(form.get("key", "").encode(), visit.form_key.encode()):
            return self.refusal(visit, 403, "This form is not from your present sign-in, so nothing was done.")
        if form and "sign_out" in form:
            response: Response = RedirectResponse("./", 303)
            response.delete_cookie(self._cookie_name(request), path="")
            return response
        return await self._show(visit)

    async def _show(self, visit: Visit) -> Response:
        try:
            return await self.pages[visit.page](visit)
        except UsageError as error:
            return self.refusal(visit, 400, f"{error}.")
        except ToolweaveError as error:
            # Its message may name the host's files.
            logging.getLogger("toolweave.console").error("%s", error)
            cause = error if visit.reviewer.principal is None else "The console's log has the cause"
            return self.refusal(visit, 503, f"The record cannot be read. {cause}.")

    async def _sign_in(self, request: Request, token: str, then: str) -> Response:
        if not (_TOKEN.fullmatch(token) and await self._authenticate(token)):
            return self._sign_in_page("That token is not a reviewer's.")
        response = RedirectResponse(then, 303)
        is_secure = "https" in (self._public.scheme, request.url.scheme)
        # With no path, it is sent only beneath this page's folder. Lax lets a link from a chat program work.
        response.set_cookie(
            self._cookie_name(request), token, path=None, secure=is_secure, httponly=True, samesite="lax"
        )
        return response

    def _sign_in_page(self, problem: str | None) -> Response:
        response = self.render("sign_in.html", None, 401, problem=problem, has_link=bool(self._link))
        response.headers["www-authenticate"] = "Bearer"
        return response

    def _cookie_name(self, request: Request) -> str:
        # A browser shares cookies between ports, and each console on this machine has a token of its own.
        return f"toolweave-{request.scope['server'][1]}" if self._link else "toolweave"

    def _is_from_own_page(self, request: Request) -> bool:
        """Ask the browser where a form came from. Other programs say nothing, and still need the form's key."""
        if site := request.headers.get("sec-fetch-site"):
            return site in ("same-origin", "none")
        origin = request.headers.get("origin")
        return origin is None or origin.partition("://")[2] in (
            request.headers.get("host"),
            self._public.netloc or None,
        )


def _without_tricks(value: object) -> object:
    """Show the characters of a value that could make it look other than it is. Markup is a template's own."""
    if type(value) is not str or (value.isascii() and value.isprintable()):
        return value
    return "\n".join(map(visible, value.replace("\r\n", "\n").split("\n")))


def _bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


async def _read_form(request: Request) -> Form | None:
    """Read a form, or give None if it is too large."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            return None
    return ImmutableMultiDict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
