"""Which credentials an HTTP server gets. OAuth goes through the SDK, with tokens kept by server name and URL."""

import os
import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp.client import oauth as sdk
from mcp.client.oauth import BearerAuth

from toolweave_bridge.callbacks import call_back
from toolweave_bridge.errors import UsageError
from toolweave_mcp.callbacks import CredentialRequest
from toolweave_mcp.config.entries import OAuth
from toolweave_mcp.config.places import credentials_folder
from toolweave_mcp.config.variables import is_secure
from toolweave_mcp.connection_config import ConnectionConfig

_USER = "local"
_REGISTRATIONS: dict[str, Any] = {"auto": "auto", "dcr": "dynamic", "cimd": "metadata_document"}
_REDIRECT = "http://127.0.0.1:0/{issuer_hash}/callback"
# Kept beside the tokens: the issuer that a configured client was first used with, and the last refusal.
ISSUER, CHALLENGE = "toolweave-issuer", "toolweave-challenge"


def uses_oauth(config: ConnectionConfig) -> bool:
    """Say whether a server is signed in to with OAuth: it is on HTTP, has no other credentials, and allows it."""
    entry = config.entry
    has_own = "authorization" in map(str.lower, entry.headers) or bool(httpx2.URL(entry.url or "").userinfo)
    return bool(entry.url) and not (has_own or entry.auth or config.credentials) and entry.oauth is not False


def auth_for(config: ConnectionConfig) -> httpx2.Auth | None:
    """Give what adds credentials to a server's requests: OAuth, the host's token, a provider's, or nothing."""
    entry, url = config.entry, config.entry.url or ""
    if uses_oauth(config):
        return stored_oauth(config)
    provider = entry.auth.provider if entry.auth else None

    async def token() -> str | None:
        if not config.credentials:
            return os.environ.get(provider_variable(provider or ""))
        request = CredentialRequest(server=config.name, url=url, provider=provider, principal=config.principal)
        return await call_back(config.credentials, request)

    return BearerAuth(token) if (provider or config.credentials) and is_secure(url) else None


def provider_variable(provider: str) -> str:
    """Name the environment variable that holds a provider's token."""
    return re.sub(r"\W", "_", provider).upper() + "_API_KEY"


class OAuthNotes:
    """What is kept on disk beside one server's tokens, by kind: `ISSUER` or `CHALLENGE`."""

    def __init__(self, config: ConnectionConfig) -> None:
        self.store = sdk.FileOAuthStore(credentials_folder(), encryption_key=None)
        self._context = sdk.AuthContext(server_url=config.entry.url or "", user_id=_USER, account=config.name)

    async def get(self, kind: str) -> str | None:
        return await self.store.get(sdk.StoreKey(kind=kind, context=self._context))

    async def set(self, kind: str, value: str | None) -> None:
        await self.store.compare_and_set(
            sdk.StoreKey(kind=kind, context=self._context), await self.get(kind), value, None
        )


def options_of(config: ConnectionConfig) -> OAuth:
    return config.entry.oauth or OAuth()


def stored_oauth(config: ConnectionConfig, *, may_pin: bool = False) -> sdk.UserAuth:
    """Give the OAuth that uses this user's stored tokens. It refreshes them, and never prompts.

    With `may_pin`, a configured client adopts the issuer that it finds.
    """
    options = options_of(config)
    notes = OAuthNotes(config)
    general = _general_settings(options)

    async def settings(_: sdk.AuthContext) -> sdk.ServerSettings:
        if not options.client_id:
            return general
        issuer = options.issuer or await notes.get(ISSUER)
        is_machine = options.grant == "client_credentials"
        if not issuer and (may_pin or is_machine):
            plain = _auth(config, notes, {config.entry.url or "": general})
            issuer = (await plain.discover()).authorization_server.issuer
            await notes.set(ISSUER, issuer)
        if not issuer:
            return general
        client = sdk.RegisteredClient(issuer=issuer, client_id=options.client_id, client_secret=options.client_secret)
        if is_machine:
            return replace(general, client=client, grant=sdk.client_credentials, scopes=general.scopes or [])
        return replace(general, client=client, client_registration="auto")

    return _auth(config, notes, settings)


def _auth(
    config: ConnectionConfig, notes: OAuthNotes, settings: dict[str, sdk.ServerSettings] | sdk.ServerSettingsLookup
) -> sdk.UserAuth:
    options = options_of(config)
    app = sdk.OAuthApp(
        options.client_name,
        store=notes.store,
        client_metadata_url=options.client_metadata_url,
        server_settings=settings,
        steps=_KnownMetadata(options.auth_server_metadata_url) if options.auth_server_metadata_url else None,
    )
    return app.auth(config.entry.url or "", user_id=_USER, account=config.name)


def _general_settings(options: OAuth) -> sdk.ServerSettings:
    """Give the SDK's settings for a server, but for any client that was registered beforehand."""
    # A client that was registered beforehand has its redirect address registered too.
    is_fixed = bool(options.callback_url or options.callback_port or options.client_id or options.client_metadata_url)
    callback = urlsplit(options.callback_url or "http://127.0.0.1/callback")
    if callback.port is None:
        callback = callback._replace(netloc=f"{callback.netloc}:{options.callback_port or 0}")
    return sdk.ServerSettings(
        client_registration=_REGISTRATIONS[options.client_registration],
        issuer=options.issuer,
        scopes=options.scope.split() if options.scope else None,
        redirect_uri=callback.geturl() if is_fixed else _REDIRECT,
        allow_fixed_redirect_uri=is_fixed,
    )


class _KnownMetadata(sdk.OAuthSteps):
    """Reads the authorization server's metadata from a set URL, for a server that names the wrong one or none."""

    def __init__(self, url: str) -> None:
        if not is_secure(url):
            raise UsageError("`authServerMetadataUrl` must use HTTPS")
        self._url = url

    async def discover(self, ctx: sdk.StepContext, /) -> sdk.Discovery:
        try:
            async with httpx2.AsyncClient(timeout=30) as client:
                document = (await client.get(self._url)).raise_for_status().json()
            metadata = sdk.AuthorizationServerMetadata.model_validate(document)
        except (httpx2.HTTPError, ValueError) as error:
            raise sdk.OAuthUnavailableError(f"Cannot read `authServerMetadataUrl`: {type(error).__name__}") from error
        if not all(map(is_secure, filter(None, (metadata.token_endpoint, metadata.authorization_endpoint)))):
            raise sdk.OAuthError("The endpoints in `authServerMetadataUrl` must use HTTPS")
        return sdk.Discovery(authorization_server=metadata, resource=ctx.server_url)
