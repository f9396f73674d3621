"""Where a request may go: beneath the entry's `url`, and to the operation that was called."""

import glob
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import httpx2

from toolweave_bridge.errors import UsageError

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_ANY = "?*"
# Each proxy on the way may decode a path once more.
_MOST_DECODINGS = 4
# Some servers end a segment at `;`, `?`, `#` or NUL, take `\` for `/`, or ignore white space.
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\s*+\.\.?\s*+(?:[/\\;?#\0]|\Z)")


def has_dot_segment(path: str) -> bool:
    """Say whether any server might find `.` or `..` among a path's segments."""
    for _ in range(_MOST_DECODINGS):
        if _DOT_SEGMENT.search(path):
            return True
        earlier, path = path, unicodedata.normalize("NFKC", unquote(path))
        if path == earlier:
            return False
    return True


def without_secrets(url: str) -> str:
    """Give a URL without its login and query."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


class BaseUrl:
    """An entry's `url`. Its query goes with every request."""

    def __init__(self, url: str) -> None:
        try:
            given = httpx2.URL(url)
        except httpx2.InvalidURL:
            raise UsageError("its `url` must be like https://host/path") from None
        if PLACEHOLDER.search(url):
            raise UsageError("its `url` still has a {variable}. Put the value in its place")
        self._origin = given.copy_with(userinfo=b"", raw_path=b"/", fragment=None)
        self.path = _path_of(given).rstrip("/")
        self.query = parse_qsl(given.query.decode(), keep_blank_values=True)
        self.login = f"{given.username}:{given.password}" if given.userinfo else None

    def __str__(self) -> str:
        """Give it with nothing that may be secret."""
        return str(self._origin).rstrip("/") + self.path

    def url_of(self, target: str) -> httpx2.URL:
        """Give the URL of a path and query that are already encoded. Nothing in them can change the host."""
        return self._origin.copy_with(raw_path=(self.path + target).encode("ascii"))

    def is_origin_of(self, url: httpx2.URL) -> bool:
        origin = self._origin
        return (url.scheme, url.raw_host, url.port) == (origin.scheme, origin.raw_host, origin.port)

    def path_within(self, url: httpx2.URL) -> str:
        """Give the encoded path of a URL that this one holds, from where an operation's begins."""
        return _path_of(url).removeprefix(self.path)

    def holds(self, url: httpx2.URL) -> bool:
        """Say whether a URL lies beneath this one, however its server reads it."""
        path = _path_of(url)
        is_beneath = f"{path}/".startswith(f"{self.path}/") and not has_dot_segment(path.removeprefix(self.path))
        return is_beneath and self.is_origin_of(url) and not url.userinfo


def _path_of(url: httpx2.URL) -> str:
    return url.raw_path.partition(b"?")[0].decode("ascii")


class Route(NamedTuple):
    """An operation's method and path, as a server's router sees them."""

    name: str
    method: str
    # A glob for each segment.
    segments: list[str]
    # How many of its characters no parameter gives.
    fixed_length: int
    # Whether scripts may not call it freely: it is hidden, skipped, or needs approval.
    is_restricted: bool

    @property
    def fixed_segments(self) -> set[int]:
        """The places of the segments that have no parameter."""
        return {place for place, segment in enumerate(self.segments) if _ANY not in segment}


def route_of(name: str, method: str, template: str, *, is_restricted: bool) -> Route:
    literals = PLACEHOLDER.split(template)[::2]
    pattern = _ANY.join(glob.escape(unquote(literal).lower()) for literal in literals)
    fixed_length = sum(len(literal.replace("/", "")) for literal in literals)
    return Route(name, method, _segments(pattern), fixed_length, is_restricted)


class Routes:
    """Tells when a path may lead to another operation than the one that was called."""

    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes: dict[tuple[str, int], list[Route]] = defaultdict(list)
        for route in routes:
            self._routes[route.method, len(route.segments)].append(route)

    def rival_of(self, own: Route, path: str) -> str | None:
        """Name an operation that a server may choose for an encoded path, in place of the one that it was made for."""
        fitting = (route for route in self._fitting(own.method, path) if _may_win(route, own))
        # Some servers also take an ending such as `.json` for a format, and pass over what follows a semicolon.
        bare = (route for route in self._fitting(own.method, _without_ending(path)) if route.is_restricted)
        return next((route.name for route in chain(fitting, (one for one in bare if _may_win(one, own)))), None)

    def restricted_at(self, own: Route, path: str) -> str | None:
        """Name a restricted operation, other than `own`, that fits an encoded path best."""
        best = max(self._fitting(own.method, path), key=lambda one: (one.fixed_length, one.is_restricted), default=own)
        return best.name if best.is_restricted and best is not own else None

    def _fitting(self, method: str, path: str) -> Iterator[Route]:
        # Many servers ignore case, and many decode `%2F` before they look for the route.
        for segments in ([unquote(segment).lower() for segment in _segments(path)], _segments(unquote(path).lower())):
            for route in self._routes.get((method, len(segments)), ()):
                if all(map(fnmatchcase, segments, route.segments)):
                    yield route


def _may_win(rival: Route, own: Route) -> bool:
    """Say whether a server may prefer a rival to the operation that was called, and that would matter."""
    if len(rival.segments) != len(own.segments):
        return rival.fixed_length >= own.fixed_length
    fixes_more = bool(rival.fixed_segments - own.fixed_segments)
    if rival.is_restricted:
        return fixes_more or rival.fixed_length > own.fixed_length
    # Reads that only divide a segment otherwise, as `{range}` and `{from}...{to}` do, are one operation spelt twice.
    return rival.fixed_length > own.fixed_length and (fixes_more or own.method not in ("GET", "HEAD"))


def _without_ending(path: str) -> str:
    folder, _, last = path.rpartition("/")
    return f"{folder}/{re.split(r'[.;]|%3[Bb]', last)[0] or last}"


def _segments(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]
