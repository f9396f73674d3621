"""Which credentials an HTTP server gets."""

import os
import re

import httpx2
from mcp.client.oauth import BearerAuth

from toolweave_bridge.callbacks import ask
from toolweave_mcp.callbacks import CredentialRequest
from toolweave_mcp.client.oauth import stored_sign_in
from toolweave_mcp.config.variables import is_secure
from toolweave_mcp.connection_config import ConnectionConfig


def uses_oauth(config: ConnectionConfig) -> bool:
    entry = config.entry
    has_own = "authorization" in map(str.lower, entry.headers) or bool(httpx2.URL(entry.url or "").userinfo)
    return bool(entry.url) and not (has_own or entry.auth or config.credentials) and entry.oauth is not False


def auth_for(config: ConnectionConfig) -> httpx2.Auth | None:
    entry, url = config.entry, config.entry.url or ""
    if uses_oauth(config):
        return stored_sign_in(config)
    provider = entry.auth.provider if entry.auth else None

    async def token() -> str | None:
        if not config.credentials:
            return os.environ.get(provider_variable(provider or ""))
        request = CredentialRequest(server=config.name, url=url, provider=provider, principal=config.principal)
        return await ask(config.credentials, request)

    return BearerAuth(token) if (provider or config.credentials) and is_secure(url) else None


def provider_variable(provider: str) -> str:
    return re.sub(r"\W", "_", provider).upper() + "_API_KEY"
