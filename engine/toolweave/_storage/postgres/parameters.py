"""What a URL's parameters mean, by libpq's rules. The driver knows only some, and would send the rest to the server."""

import configparser
import os
import random
import re
import socket
import ssl
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from toolweave._storage.urls import DatabaseUrl, split_host

# libpq's parameters, each with the variable that gives its default.
_VARIABLES = {
    **{name: f"PG{name.replace('_', '').upper()}" for name in (
        "host", "port", "user", "password", "passfile", "options", "target_session_attrs", "load_balance_hosts",
        "sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl", "sslcrldir", "sslcertmode", "sslsni", "sslnegotiation",
        "ssl_min_protocol_version", "ssl_max_protocol_version", "requiressl", "channel_binding", "require_auth",
        "requirepeer", "gssencmode", "gssdelegation", "gsslib", "krbsrvname", "min_protocol_version",
    )},
    "dbname": "PGDATABASE",
    "application_name": "PGAPPNAME",
    "connect_timeout": "PGCONNECT_TIMEOUT",
}  # fmt: skip
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_TLS_VERSIONS = {"ssl_min_protocol_version": "minimum_version", "ssl_max_protocol_version": "maximum_version"}
_FOR_DRIVER = (
    *("user", "password", "passfile", "dbname", "target_session_attrs", "gsslib", "krbsrvname"),
    *("sslmode", "sslpassword", "sslnegotiation", *_TLS_FILES, *_TLS_VERSIONS),
)
# What the driver cannot do, with the values that ask nothing of it.
_UNSUPPORTED = {
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    "min_protocol_version": ("3.0",),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
    "scram_client_key": (),
    "scram_server_key": (),
    "oauth_issuer": (),
    # Prisma's. The tables are always in the schema `toolweave`.
    "schema": ("public", "toolweave"),
}
# Limits that always hold here, and what providers print for other drivers.
_WITHOUT_EFFECT = (
    *("sslcompression", "max_protocol_version"),
    *("supa", "pool_timeout", "statement_cache_size", "prepared_statement_cache_size"),
)
# A system that lacks one of these options goes without it, as libpq does.
_TCP_OPTIONS = {
    "keepalives_idle": getattr(socket, "TCP_KEEPIDLE", getattr(socket, "TCP_KEEPALIVE", None)),
    "keepalives_interval": getattr(socket, "TCP_KEEPINTVL", None),
    "keepalives_count": getattr(socket, "TCP_KEEPCNT", None),
    "tcp_user_timeout": getattr(socket, "TCP_USER_TIMEOUT", None),
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
# The server would refuse a misspelt one too, but only after the password had gone out unprotected.
_ABOUT_SECURITY = re.compile(r"(?!ssl_renegotiation_limit$)[^.]*(?:ssl|tls|gss|cert|channel|auth(?!oriz))[^.]*", re.I)


@dataclass(kw_only=True)
class Parameters:
    """How to connect. An empty host, or a port of None, is left to the driver's default."""

    hosts: list[tuple[str, int | None]]
    # In seconds, for each host.
    connect_timeout: float | None
    is_behind_pooler: bool
    socket_options: list[tuple[int, int, int]]
    for_driver: dict[str, str] = field(repr=False)
    server_settings: dict[str, str] = field(repr=False)

    def missing_files(self) -> list[str]:
        """Name the parameters whose certificate or key is not there."""
        paths = {name: self.for_driver.get(name, "system") for name in _TLS_FILES}
        return [name for name, path in paths.items() if path != "system" and not Path(path).exists()]


def read_parameters(url: DatabaseUrl) -> Parameters:
    """Join the URL with its service and the `PG*` variables. Raise `ValueError`, naming any parameter at fault."""
    left = _with_defaults({name: value for name, value in url.parameters if value})
    for name, harmless in _UNSUPPORTED.items():
        if name in left and left.pop(name) not in harmless:
            other = f" other than {' or '.join(harmless)}" if harmless else ""
            raise ValueError(f"Toolweave cannot honour {_named(name)}{other}")
    for name in _WITHOUT_EFFECT:
        left.pop(name, None)
    has_host_name = "host" in left and "hostaddr" in left
    hosts = _pop_hosts(left)
    _settle_tls(left, hosts)
    if has_host_name and left.get("sslmode") == "verify-full":
        raise ValueError("Toolweave cannot verify the name in `host` while it connects to `hostaddr`")
    left.setdefault("application_name", left.pop("fallback_application_name", "toolweave"))
    parameters = Parameters(
        hosts=hosts,
        connect_timeout=max(_pop_integer(left, "connect_timeout", 0), 0) or None,
        is_behind_pooler=_pop_choice(left, "pgbouncer", "false", "true", "0", "1") in ("true", "1"),
        socket_options=_pop_socket_options(left),
        for_driver={name: left.pop(name) for name in _FOR_DRIVER if name in left},
        server_settings=left,
    )
    if unknown := next(filter(_ABOUT_SECURITY.fullmatch, left), None):
        raise ValueError(f"Toolweave does not know the parameter `{unknown}`")
    return parameters


def context_for_system_roots(given: dict[str, str]) -> ssl.SSLContext:
    """Make the TLS context for `sslrootcert=system`. The driver makes any other, and would look for such a file."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    context.set_alpn_protocols(["postgresql"])
    if revoked := given.get("sslcrl") or _usual_file("root.crl"):
        context.load_verify_locations(revoked)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if certificate := given.get("sslcert") or _usual_file("postgresql.crt"):
        key = given.get("sslkey") or _usual_file("postgresql.key")
        context.load_cert_chain(certificate, key, lambda: given.get("sslpassword", ""))
    for name, attribute in _TLS_VERSIONS.items():
        if name in given:
            version = _pop_choice(dict(given), name, "TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
            setattr(context, attribute, ssl.TLSVersion[version.replace(".", "_")])
    return context


def _with_defaults(given: dict[str, str]) -> dict[str, str]:
    """Fill in what the URL leaves out: from its service, and then from the environment."""
    variables = {name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))}
    # SQLAlchemy's spelling takes any mode.
    if mode := given.pop("ssl", None):
        given.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode.lower(), mode))
    is_named = "service" in given
    service = _service(given.pop("service", os.environ.get("PGSERVICE", "")))
    if service is None and is_named:
        raise ValueError("No service file defines this `service`")
    return variables | (service or {}) | given


def _service(name: str) -> dict[str, str] | None:
    """Give the parameters of a service, or None if no file defines it."""
    if not name:
        return None
    paths = [os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")]  # noqa: PTH111 (never raises)
    if folder := os.environ.get("PGSYSCONFDIR"):
        paths.append(f"{folder}/pg_service.conf")
    for path in paths:
        services = configparser.ConfigParser(interpolation=None, strict=False)
        try:
            services.read(path)
        except configparser.Error:
            # Its message quotes the line, which may hold a password.
            raise ValueError(f"The service file {path} is malformed") from None
        if services.has_section(name):
            return {"dbname" if key == "database" else key: value for key, value in services[name].items() if value}
    return None


def _pop_hosts(left: dict[str, str]) -> list[tuple[str, int | None]]:
    hosts = [split_host(host) for host in left.pop("hostaddr", left.pop("host", "")).split(",")]
    ports = left.pop("port", "").split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise ValueError(f"{_named('port')} has {len(ports)} ports for {len(hosts)} hosts")
    if not all(re.fullmatch(r"[0-9]{0,5}", port) and int(port or 0) < 1 << 16 for port in ports):
        raise ValueError(f"{_named('port')} must be a number up to 65535")
    found = [(host, int(own or port or 0) or None) for (host, own), port in zip(hosts, ports, strict=True)]
    if _pop_choice(left, "load_balance_hosts", "disable", "random") == "random":
        random.shuffle(found)
    return found


def _settle_tls(left: dict[str, str], hosts: list[tuple[str, int | None]]) -> None:
    """Reduce all that asks for TLS to `sslmode` and `sslrootcert`."""
    if left.get("sslrootcert") == "system" and left.setdefault("sslmode", "verify-full") != "verify-full":
        raise ValueError("`sslrootcert=system` needs `sslmode=verify-full`, since anyone can get such a certificate")
    if _pop_choice(left, "requiressl", "0", "1") == "1":
        left.setdefault("sslmode", "require")
    if left.get("sslmode", "prefer").replace("_", "-") not in _SSL_MODES:
        raise ValueError(f"{_named('sslmode')} must be one of {', '.join(_SSL_MODES)}")
    if _pop_choice(left, "channel_binding", "prefer", "disable", "require") != "require":
        return
    if left.get("sslmode") == "disable" or any(not host or host.startswith("/") for host, _ in hosts):
        raise ValueError("`channel_binding=require` needs a connection with TLS")
    # Both keep anyone from standing between us and the server.
    left["sslmode"] = "verify-full"
    left.setdefault("sslrootcert", _usual_file("root.crt") or "system")
    warnings.warn(
        "The database's driver has no channel binding, so the server's certificate and name are verified instead. "
        f"To say so yourself, replace channel_binding=require by sslmode=verify-full&sslrootcert={left['sslrootcert']}",
        stacklevel=1,
    )


def _pop_socket_options(left: dict[str, str]) -> list[tuple[int, int, int]]:
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(_pop_integer(left, "keepalives", 1) != 0))]
    for name, option in _TCP_OPTIONS.items():
        if (value := _pop_integer(left, name, 0)) > 0 and option is not None:
            options.append((socket.IPPROTO_TCP, option, value))
    return options


def _pop_choice(left: dict[str, str], name: str, default: str, *others: str) -> str:
    if (value := left.pop(name, default)) not in (default, *others):
        raise ValueError(f"{_named(name)} must be one of {', '.join((default, *others))}")
    return value


def _pop_integer(left: dict[str, str], name: str, default: int) -> int:
    """Take out a parameter that only tunes the connection, which therefore works without it."""
    if not re.fullmatch(r"\s*-?[0-9]{1,9}(\.[0-9]*)?\s*", value := left.pop(name, str(default))):
        warnings.warn(f"The database's {_named(name)} must be a number, so it is ignored", stacklevel=1)
        return default
    return int(float(value))


def _named(name: str) -> str:
    """Name a parameter for a message, with its variable if that is set."""
    variable = _VARIABLES.get(name, "")
    return f"`{name}` ({variable})" if variable in os.environ else f"`{name}`"


def _usual_file(name: str) -> str | None:
    """Give the path of a file in libpq's own folder, if it is there."""
    path = os.path.expanduser(f"~/.postgresql/{name}")  # noqa: PTH111 (never raises)
    return path if os.access(path, os.F_OK) else None
