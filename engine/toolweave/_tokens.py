"""Bearer tokens, and the principals that they stand for."""

import re
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from toolweave_bridge.errors import UsageError
from toolweave_bridge.principals import Identity
from toolweave_bridge.values.checked import json_object

if TYPE_CHECKING:
    from mcp.server.auth.provider import AccessToken

_HASHED = re.compile(r"sha256:([0-9a-fA-F]{64})")
_TOKEN = re.compile(r"[\w.~+/=-]{16,}", re.ASCII)
_SHAPE = 'The tokens must map each token to its principal: {"TOKEN": {"user": "ann"}}'


class TokenTable:
    """Verifies tokens against a list. It looks them up by hash, so its timing tells nothing of a token."""

    def __init__(
        self,
        principals: Mapping[str, Mapping[str, Any]],
        identity: Identity,
        check: Callable[[object, str], object] | None = None,
    ) -> None:
        """`check` gets each principal and what to call it, and raises `UsageError` if the table must not have it."""
        self._identity, self._check = identity, check or identity.checked
        self._principals: dict[str, dict[str, Any]] = {}
        if not self.replace(principals):
            raise UsageError(_SHAPE)

    def replace(self, principals: Mapping[str, Mapping[str, Any]]) -> bool:
        """Take another list, which may be empty, and say whether it differs. One that is wrong changes nothing."""
        if not isinstance(principals, Mapping):
            raise UsageError(_SHAPE)
        table: dict[str, dict[str, Any]] = {}
        for number, (token, principal) in enumerate(principals.items(), 1):
            hashed = _HASHED.fullmatch(str(token))
            if not hashed and not _TOKEN.fullmatch(str(token)):
                raise UsageError(f"Token {number} must be 16 or more letters and digits, or sha256: and its hash")
            key = hashed[1].lower() if hashed else _hash(token)
            if key in table:
                raise UsageError(f"Token {number} is listed twice")
            table[key] = json_object(principal, name := f"the principal of token {number}")
            self._check(principal, name)
        earlier, self._principals = self._principals, table
        return table != earlier

    def principal_of(self, token: str) -> dict[str, Any] | None:
        return self._principals.get(_hash(token))

    async def verify_token(self, token: str) -> "AccessToken | None":
        # Only the gateway needs the SDK.
        from mcp.server.auth.provider import AccessToken

        if (principal := self.principal_of(token)) is None:
            return None
        return AccessToken(token=token, client_id=self._identity.key_of(principal), scopes=[], claims=principal)


def _hash(token: str) -> str:
    return sha256(token.encode()).hexdigest()


def listed_principal(token: "AccessToken") -> Mapping[str, Any]:
    """Give the principal that a `TokenTable` lists for the token."""
    return token.claims or {}


def identity_of(token: "AccessToken") -> Mapping[str, Any]:
    """Give a principal that stays the same when the token is renewed. A subject is unique only for its issuer."""
    issuer = (token.claims or {}).get("iss")
    if token.subject:
        return {"issuer": issuer, "subject": token.subject}
    return {"issuer": issuer, "client": token.client_id}
