"""Signing in and out."""

from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import httpx2
from mcp.client import oauth as sdk

from toolweave_bridge.errors import UsageError
from toolweave_mcp.client.credentials import uses_oauth
from toolweave_mcp.client.oauth import CHALLENGE, ISSUER, Notes, options_of, stored_sign_in
from toolweave_mcp.connection_config import ConnectionConfig

# Shows the user where to go. It may give the address at which their browser ended, if that is on another machine.
Visit = Callable[[str], Awaitable[str | None]]


async def sign_in(config: ConnectionConfig, visit: Visit) -> None:
    """After a refusal for want of a scope, that is asked for together with the earlier ones."""
    if not uses_oauth(config):
        raise UsageError(f"The MCP server {config.name!r} does not use OAuth")

    async def lead(local_start: str) -> None:
        async with httpx2.AsyncClient(trust_env=False) as client:
            if ended_at := await visit((await client.get(local_start)).headers["location"]):
                address = urlsplit(ended_at.strip())._replace(scheme="http", netloc=urlsplit(local_start).netloc)
                if not (await client.get(address.geturl())).is_success:
                    raise sdk.OAuthError("that is not the address at which this sign-in ended")

    notes = Notes(config)
    try:
        auth, refusal = stored_sign_in(config, may_pin=True), await notes.get(CHALLENGE)
        if options_of(config).grant == "client_credentials":
            await auth.get_access_token()
        else:
            challenge = sdk.Challenge.model_validate_json(refusal) if refusal else None
            await sdk.authorize_in_browser(auth, challenge, open_url=lead)
    except sdk.PreRegistrationRequiredError:
        raise UsageError(
            f"Cannot sign in to {config.name!r}: register a client there, and set `oauth.clientId`"
        ) from None
    except (sdk.OAuthError, ValueError) as error:
        raise UsageError(config.secrets.mask(f"Cannot sign in to {config.name!r}: {error}")) from None
    await notes.set(CHALLENGE, None)


async def sign_out(config: ConnectionConfig) -> None:
    if uses_oauth(config):
        await stored_sign_in(config).delete_tokens()
        for kind in (ISSUER, CHALLENGE):
            await Notes(config).set(kind, None)
