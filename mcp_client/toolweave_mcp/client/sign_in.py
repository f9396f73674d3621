"""Signing in and out."""

from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import httpx2
from mcp.client import oauth as sdk

from toolweave_bridge.errors import UsageError
from toolweave_mcp.client.credentials import CHALLENGE, ISSUER, OAuthNotes, options_of, stored_oauth, uses_oauth
from toolweave_mcp.connection_config import ConnectionConfig

# Shows the user where to go. It may give the address at which their browser ended, if that is on another machine.
Visit = Callable[[str], Awaitable[str | None]]


async def sign_in(config: ConnectionConfig, visit: Visit) -> None:
    """Sign in to a server with OAuth, and store the tokens.

    After a refusal for want of a scope, that is asked for together with the earlier ones.
    """
    if not uses_oauth(config):
        raise UsageError(f"The MCP server {config.name!r} does not use OAuth")

    async def open_url(local_start: str) -> None:
        """Send the user to sign in. If their browser ends up on another machine, finish at the local address."""
        async with httpx2.AsyncClient(trust_env=False) as client:
            if ended_at := await visit((await client.get(local_start)).headers["location"]):
                address = urlsplit(ended_at.strip())._replace(scheme="http", netloc=urlsplit(local_start).netloc)
                if not (await client.get(address.geturl())).is_success:
                    raise sdk.OAuthError("that is not the address at which this sign-in ended")

    notes = OAuthNotes(config)
    try:
        auth = stored_oauth(config, may_pin=True)
        refusal = await notes.get(CHALLENGE)
        if options_of(config).grant == "client_credentials":
            await auth.get_access_token()
        else:
            challenge = sdk.Challenge.model_validate_json(refusal) if refusal else None
            await sdk.authorize_in_browser(auth, challenge, open_url=open_url)
    except sdk.PreRegistrationRequiredError:
        raise UsageError(
            f"Cannot sign in to {config.name!r}: register a client there, and set `oauth.clientId`"
        ) from None
    except (sdk.OAuthError, ValueError) as error:
        raise UsageError(config.secrets.mask(f"Cannot sign in to {config.name!r}: {error}")) from None
    await notes.set(CHALLENGE, None)


async def sign_out(config: ConnectionConfig) -> None:
    """Delete a server's stored tokens, and what is kept beside them."""
    if uses_oauth(config):
        await stored_oauth(config).delete_tokens()
        for kind in (ISSUER, CHALLENGE):
            await OAuthNotes(config).set(kind, None)
