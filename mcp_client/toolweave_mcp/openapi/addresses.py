"""Where a request may go: beneath the entry's `url`, and to the operation that was called."""

import glob
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import httpx2

from toolweave_bridge.errors import UsageError

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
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

    def joined(self, target: str) -> httpx2.URL:
        """Give the URL of a path and query that are already encoded. Nothing in them can change the host."""
        return self._origin.copy_with(raw_path=(self.path + target).encode("ascii"))

    def is_origin_of(self, url: httpx2.URL) -> bool:
        origin = self._origin
        return (url.scheme, url.raw_host, url.port) == (origin.scheme, origin.raw_host, origin.port)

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


def route_of(name: str, method: str, template: str) -> Route:
    literals = PLACEHOLDER.split(template)[::2]
    pattern = "?*".join(glob.escape(unquote(literal).lower()) for literal in literals)
    return Route(name, method, _segments(pattern), sum(len(literal.replace("/", "")) for literal in literals))


class Router:
    """Tells when the values in a path turn it into that of another operation, which may be hidden or need approval."""

    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes: dict[tuple[str, int], list[Route]] = defaultdict(list)
        for route in routes:
            self._routes[route.method, len(route.segments)].append(route)

    def rival_of(self, own: Route, path: str) -> str | None:
        """Name an operation that fits an encoded path better than the one that it was made for."""
        # Many servers ignore case, and many decode `%2F` before they look for the route.
        for segments in ([unquote(segment).lower() for segment in _segments(path)], _segments(unquote(path).lower())):
            least = own.fixed_length + (len(segments) == len(own.segments))
            for route in self._routes.get((own.method, len(segments)), ()):
                if route.fixed_length >= least and all(map(fnmatchcase, segments, route.segments)):
                    return route.name
        return None


def _segments(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]
