"""The URL of a database, and the form of it that may be shown."""

import math
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_plus, urlencode, urlsplit

from toolweave_bridge.errors import UsageError

# Also what is meant as one, and must not become a folder: libpq's keywords, and a URL that `pathlib` has mangled.
_URL = re.compile(
    r"\s*(?:(?:jdbc:)?[A-Za-z][\w+.-]*://|(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?:/"
    r"|(?:host|hostaddr|port|dbname|user|password)\s*=)"
)
_SCHEME = r"(postgres(?:ql)?(?:\+\w+)?://)"
_QUERY = r"(?:\?([^#]*))?"
_HOSTS_AND_NAME = r"([\w.%:,\[\]-]*/[^?#@/]*)"
# A well-formed URL, and then two whose passwords were not percent-encoded. Only a database's name shows where such a
# password ends. With both `/` and one of `@` or `?` in it, nothing does.
_READINGS = (
    re.compile(rf"{_SCHEME}(?:([^/?#@:]*)(?::([^/?#@]*))?@)?([^?#@]*){_QUERY}"),
    re.compile(rf"{_SCHEME}([^/?#:]*)(?::([^/]*))?@{_HOSTS_AND_NAME}{_QUERY}"),
    re.compile(rf"{_SCHEME}([^/?#:]*):([^@?]*)@{_HOSTS_AND_NAME}{_QUERY}"),
)
_HOST_AND_PORT = re.compile(r"\[([^\]]+)\](?::(\d*))?|([^:/]*):(\d*)")
# Wider than libpq's names, so that a misspelt one is hidden too.
_SECRET_NAME = re.compile(r"pass(?!file$)|pwd|secret|token|_key$", re.IGNORECASE)
_MAY_HOLD_AT_SIGN = ("user", "password", "sslpassword", "application_name")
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
    # By libpq's names, with the host, port, user, password and dbname among them.
    parameters: tuple[tuple[str, str], ...] = field(repr=False)
    # To try if the password is refused. In `password=a+b`, libpq sees a plus sign, and `urlencode` meant a space.
    other_password: str | None = field(repr=False)
    secrets: frozenset[str] = field(repr=False)


def read_url(location: object) -> DatabaseUrl:
    """Parse a URL. No error repeats any of it, since a password may lie anywhere in one that is malformed."""
    readings = [parts for reading in _READINGS if (parts := reading.fullmatch(str(location).strip()))]
    for parts in readings:
        try:
            return _from_parts(*parts.groups())
        except UsageError:
            raise
        except ValueError:
            continue
    if readings:
        raise UsageError("The database's URL has a bad port or parameter. Percent-encode its password")
    raise UsageError(
        "A database is named as in postgresql://user:password@host/database, with the session's id apart. "
        "Percent-encode any of / ? # @ in the password"
    )


def split_host(host: str) -> tuple[str, str]:
    """Split `HOST:PORT` or `[ADDRESS]:PORT`. The port is empty if there is none."""
    if found := _HOST_AND_PORT.fullmatch(host):
        return found[1] or found[3], found[2] or found[4] or ""
    return host, ""


def _from_parts(scheme: str, user: str | None, password: str | None, place: str, query: str | None) -> DatabaseUrl:
    """Make a URL of its parts as they were typed. Raise `ValueError` if they cannot be its parts."""
    typed = _split_query(query or "", joins_hosts="+" in scheme)
    if "/" not in place and any("@" in value for name, value in typed.items() if name not in _MAY_HOLD_AT_SIGN):
        raise ValueError("This query is the end of a password")
    given = {name: unquote_plus(value) for name, value in typed.items()}
    public = {name: value for name, value in given.items() if not _SECRET_NAME.search(name)}
    secrets = [password or "", *(value for name, value in typed.items() if name not in public)]
    other_password = None
    if "+" in typed.get("password", ""):
        given["password"], other_password = unquote(typed["password"]), given["password"]
    # As in libpq, the query overrides what stands before it.
    parameters = _place_parameters(place) | {"user": unquote(user or ""), "password": unquote(password or "")}
    if database := given.pop("database", ""):
        parameters["dbname"] = parameters["dbname"] or database
    parameters |= {name: value for name, value in given.items() if value or name not in parameters}
    lease = _pop_number(parameters, "lease", DEFAULT_LEASE)
    pool_size = _pop_number(parameters, "pool_size", _pop_number(parameters, "connection_limit", _DEFAULT_POOL_SIZE))
    shown_user = f"{user.replace('@', '%40')}@" if user else ""
    return DatabaseUrl(
        shown=f"{scheme}{shown_user}{place}?{urlencode(public, safe='/')}".removesuffix("?"),
        lease=lease,
        pool_size=int(pool_size),
        parameters=tuple(parameters.items()),
        other_password=other_password,
        secrets=frozenset(form for one in secrets if one for form in (one, unquote(one), unquote_plus(one))),
    )


def _split_query(query: str, *, joins_hosts: bool) -> dict[str, str]:
    """Give the values as they were typed. The last of a name counts, but SQLAlchemy repeats `host` to name several."""
    values: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, value = pair.split("=", 1)
        name = unquote_plus(name)
        values[name] = f"{values[name]},{value}" if joins_hosts and name == "host" and name in values else value
    return values


def _place_parameters(place: str) -> dict[str, str]:
    """Turn `HOST:PORT,HOST:PORT/DATABASE` into parameters."""
    hosts, _, name = place.partition("/")
    for host in hosts.split(","):
        _ = urlsplit(f"//{host}").port
    names, ports = zip(*map(split_host, hosts.split(",")), strict=True)
    return {"host": unquote(",".join(names)), "port": ",".join(ports) if any(ports) else "", "dbname": unquote(name)}


def _pop_number(parameters: dict[str, str], name: str, default: float) -> float:
    try:
        if 1 <= (number := float(parameters.pop(name, default))) < math.inf:
            return number
    except ValueError:
        pass
    raise UsageError(f"`{name}` in the database's URL must be a number, at least 1")
