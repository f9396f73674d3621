"""The credentials of an API: where each goes, and which names no argument may therefore use."""

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from toolweave_bridge.errors import UsageError
from toolweave_mcp.config.entries import ApiEntry
from toolweave_mcp.openapi.addresses import BaseUrl
from toolweave_mcp.openapi.document import Document, text_at
from toolweave_mcp.secrets import Secrets

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CREDENTIAL_HEADER = re.compile(
    r"(?:proxy-)?authorization|(?:set-)?cookie2?|authentication-info|(?:x-)?(?:api-?key|(?:auth|access)-token)"
)
# These frame a request, or tell a proxy or a framework to take it for another.
_ROUTING_HEADER = re.compile(
    r"host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|accept-encoding|forwarded|proxy-.*"
    r"|content-(?:length|type)|x-(?:forwarded-.*|host|(?:original|rewrite)-ur[il]|http-method|.*method-override)"
)

# An operation's `security`: alternatives, each of which names the schemes that it needs together.
Requirements = Sequence[Sequence[str]]


class Scheme(NamedTuple):
    """Where one of a document's security schemes has its credential."""

    location: str
    name: str
    # The word before it in an `Authorization` header.
    word: str = ""


BEARER, _BASIC = Scheme("header", "Authorization", "Bearer"), Scheme("header", "Authorization", "Basic")


@dataclass(slots=True)
class Credentials:
    """All that the host adds to one request, by location and name. None of it is encoded yet."""

    values: dict[str, dict[str, str]] = field(default_factory=lambda: {"header": {}, "query": {}, "cookie": {}})

    def add(self, scheme: Scheme, credential: str, secrets: Secrets) -> None:
        """Put a credential in its place, unless another is there, and remember it as a secret."""
        secrets.remember("secret", credential)
        if scheme == _BASIC:
            user, _, password = credential.partition(":")
            # Some APIs take their key as the user's name.
            secrets.remember("secret", password or user)
            credential = b64encode(f"{user}:{password}".encode()).decode()
            secrets.remember("secret", credential)
        elif scheme.location != "query" and not (credential.isascii() and credential.isprintable()):
            raise UsageError(f"the credential for its {scheme.location} {scheme.name} must be one line of ASCII")
        if scheme.word and not credential.lower().startswith(f"{scheme.word.lower()} "):
            credential = f"{scheme.word} {credential}"
        name = scheme.name.lower() if scheme.location == "header" else scheme.name
        self.values[scheme.location].setdefault(name, credential)


class Security:
    """Joins what an entry configures to what its document says of security. It remembers each secret in `secrets`."""

    def __init__(self, entry: ApiEntry, base: BaseUrl, schemes: Mapping[str, Scheme | None], secrets: Secrets) -> None:
        self._entry, self._base = entry, base
        self._schemes = {name: scheme for name, scheme in schemes.items() if scheme}
        if unknown := [name for name in entry.security if name not in self._schemes]:
            cause = "is of a kind that Toolweave cannot send" if unknown[0] in schemes else "the document does not have"
            raise UsageError(
                f"its `security` names {unknown[0]!r}, which {cause}. "
                f"The schemes that it can use: {', '.join(self._schemes) or 'none, so use `headers`'}"
            )
        if wrong := [name for name in entry.headers if not HEADER_NAME.fullmatch(name)]:
            raise UsageError(f"{wrong[0]!r} in its `headers` cannot be the name of a header")
        configured = self.credentials(None, None, secrets).values
        self._taken = {(place, folded_name(name)) for place, named in configured.items() for name in named}
        self._taken |= {(scheme.location, folded_name(scheme.name)) for scheme in self._schemes.values()}
        for place, name, _ in self._schemes.values():
            # A credential may be under a name that does not suggest one.
            secrets.remember("secret", configured[place].get(name.lower() if place == "header" else name, ""))
        for value in configured["cookie"].values():
            secrets.remember("cookie", value)

    def is_reserved(self, location: str, name: str) -> bool:
        """Say whether a name is the host's to set, and so no argument's."""
        folded = folded_name(name)
        if location != "header":
            # Servers read `key[]` as `key`.
            return (location, folded) in self._taken or (location, folded.partition("[")[0]) in self._taken
        return self.is_private_header(name) or bool(_ROUTING_HEADER.fullmatch(folded))

    def is_private_header(self, name: str) -> bool:
        """Say whether a header is configured or carries a credential, and so is taken out of answers."""
        folded = folded_name(name)
        is_taken = ("header", folded) in self._taken and folded != "content-type"
        return is_taken or bool(_CREDENTIAL_HEADER.fullmatch(folded))

    def credentials(self, required: Requirements | None, token: str | None, secrets: Secrets) -> Credentials:
        """Give what goes with a request. `token` is what the host's `credentials` function gave."""
        found = configured_credentials(self._entry, self._base, secrets)
        for name in self._chosen(required):
            found.add(self._schemes[name], self._entry.security[name], secrets)
        if token:
            found.add(self._scheme_for_token(required), token, secrets)
        return found

    def _chosen(self, required: Requirements | None) -> Iterable[str]:
        """Name the schemes to send: the first configured alternative, or else all, since documents omit some."""
        if required is not None and not required:
            return ()
        given = self._entry.security
        return next((names for names in required or () if names and all(name in given for name in names)), given)

    def _scheme_for_token(self, required: Requirements | None) -> Scheme:
        """Send the host's token as a bearer's, unless the operation takes only other kinds."""
        names = [name for alternative in required or [list(self._schemes)] for name in alternative]
        schemes = [self._schemes[name] for name in names if name in self._schemes]
        # A cookie is mostly a browser's session, and a basic login is no token.
        return min(schemes or [BEARER], key=lambda one: (one != BEARER, one.location == "cookie", one == _BASIC))


def configured_credentials(entry: ApiEntry, base: BaseUrl, secrets: Secrets) -> Credentials:
    """Give what an entry's `headers` and `url` add to every request. That needs no document."""
    found = Credentials()
    headers = found.values["header"] = {name.lower(): value for name, value in entry.headers.items()}
    for cookie in headers.pop("cookie", "").split(";"):
        name, has_value, value = cookie.strip().partition("=")
        if has_value:
            found.values["cookie"][name] = value
    found.values["query"] = dict(base.query)
    if base.login:
        found.add(_BASIC, base.login, secrets)
    return found


def schemes_of(document: Document) -> dict[str, Scheme | None]:
    """Give a document's security schemes by name. None stands for one that takes more than a fixed credential."""
    declared = document.section("components", "securitySchemes")
    return {name: _scheme(document.resolved_or_empty(scheme)) for name, scheme in declared.items()}


def _scheme(declared: dict[str, object]) -> Scheme | None:
    kind, location, name = text_at(declared, "type").lower(), text_at(declared, "in"), text_at(declared, "name")
    if kind in ("oauth2", "openidconnect"):
        return BEARER
    if kind == "http":
        return {"bearer": BEARER, "basic": _BASIC}.get(text_at(declared, "scheme").lower())
    is_sound = bool(name) if location == "query" else location in ("header", "cookie") and HEADER_NAME.fullmatch(name)
    is_routing = location == "header" and _ROUTING_HEADER.fullmatch(folded_name(name))
    return Scheme(location, name) if kind == "apikey" and is_sound and not is_routing else None


def folded_name(name: str) -> str:
    """Spell a name as the loosest server would read it."""
    return name.strip().lower().replace("_", "-").replace(".", "-").replace(" ", "-")
