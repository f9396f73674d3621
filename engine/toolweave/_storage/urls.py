"""The URL of a database, and the form of it that may be shown."""

import math
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from toolweave_bridge.errors import UsageError

# Also what is meant as one, and must not become a folder: libpq's keywords, and a URL that `pathlib` has mangled.
_URL = re.compile(r"\s*(?:[A-Za-z][\w+.-]*://|postgres(?:ql)?:/|(?:host|hostaddr|port|dbname|user|password)\s*=)")
_PARTS = re.compile(r"(postgres(?:ql)?://)(?:([^/?#@:]*)(?::([^/?#@]*))?@)?([^?#@]*)(?:\?([^#]*))?")
_SECRET_PARAMETERS = ("password", "sslpassword")
# asyncpg would send these on to the server. The lease does the work of the first two.
_LIBPQ_ONLY = ("connect_timeout", "keepalives", "channel_binding")
DEFAULT_LEASE = 15.0
_DEFAULT_POOL_SIZE = 10


def is_url(location: object) -> bool:
    """Say whether a location is meant as a database, even if it is malformed."""
    return bool(_URL.match(str(location)))


@dataclass(frozen=True)
class DatabaseUrl:
    """A database's URL, taken apart. `shown` has no secrets, and `lease` is in seconds."""

    shown: str
    lease: float
    pool_size: int
    for_driver: str = field(repr=False)
    secrets: frozenset[str] = field(repr=False)


def read_url(location: object) -> DatabaseUrl:
    """Parse a URL. No error repeats any of it, since a password may lie anywhere in one that is malformed."""
    if not (parts := _PARTS.fullmatch(str(location).strip())):
        raise UsageError(
            "A database is named as in postgresql://user:password@host/database, with the session's id apart. "
            "Percent-encode any of / ? # @ in the password"
        )
    scheme, user, password, place, query = parts.groups()
    try:
        for host in place.partition("/")[0].split(","):
            _ = urlsplit(f"//{host}").port
        parameters = dict(parse_qsl(query or "", strict_parsing=True, keep_blank_values=True))
    except ValueError:
        raise UsageError("The database's URL has a bad port or parameter. Percent-encode its password") from None
    public = {name: value for name, value in parameters.items() if name not in _SECRET_PARAMETERS}
    lease = _pop_number(parameters, "lease", DEFAULT_LEASE)
    pool_size = _pop_number(parameters, "pool_size", _DEFAULT_POOL_SIZE)
    if parameters.get("channel_binding") == "require":
        raise UsageError("The database's driver has no channel binding. Use sslmode=verify-full in its place")
    parameters = {name: value for name, value in parameters.items() if not name.startswith(_LIBPQ_ONLY)}
    secrets = (password, unquote(password or ""), *map(parameters.get, _SECRET_PARAMETERS))
    credentials = ""
    if user is not None:
        credentials = f"{user}@" if password is None else f"{user}:{password}@"
    shown_user = f"{user}@" if user else ""
    return DatabaseUrl(
        shown=f"{scheme}{shown_user}{place}?{urlencode(public, safe='/')}".removesuffix("?"),
        lease=lease,
        pool_size=int(pool_size),
        for_driver=f"{scheme}{credentials}{place}?{urlencode(parameters)}",
        secrets=frozenset(filter(None, secrets)),
    )


def _pop_number(parameters: dict[str, str], name: str, default: float) -> float:
    try:
        if 1 <= (number := float(parameters.pop(name, default))) < math.inf:
            return number
    except ValueError:
        pass
    raise UsageError(f"`{name}` in the database's URL must be a number, at least 1")
