"""One HTTP API as the bridge sees it. Its document is read once, and all principals share its tools."""

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING

from toolweave_bridge.errors import ToolweaveError, describe
from toolweave_mcp.connection_config import ConnectionConfig, logger
from toolweave_mcp.secrets import Secrets
from toolweave_mcp.source import Source

if TYPE_CHECKING:
    from toolweave_mcp.openapi.caller import Access


class ApiSource(Source):
    """The `ToolSource` of one API. It is `connected` once its document is loaded, which sends the API nothing."""

    async def _run_connection(self, connect_done: asyncio.Event) -> None:
        """Load the document, and keep the API's connections until the pool closes."""
        secrets, access = Secrets(), None
        try:
            access = await self._new_access(secrets)
            await self._load(access)
            connect_done.set()
            await asyncio.Event().wait()
        except Exception as error:
            cause = secrets.mask(str(error) if isinstance(error, ToolweaveError) else describe(error))
            self._fail("failed", f"{self._configured.label} could not be loaded: {cause}")
        finally:
            connect_done.set()
            if access:
                await access.close()

    async def _new_access(self, secrets: Secrets) -> "Access":
        # In a thread first, since importing the HTTP client is slow.
        await asyncio.to_thread(import_module, "toolweave_mcp.openapi.loading")
        from toolweave_mcp.openapi.caller import Access

        async def expand() -> ConnectionConfig:
            return await asyncio.to_thread(self._pool.connection_config, self._configured, None, secrets)

        return Access(await expand(), expand)

    async def _load(self, access: "Access") -> None:
        from toolweave_mcp.openapi.loading import load

        limiter = self._pool.limiter_of(self.name, access.entry)
        loaded = await load(access, self._configured.document_file, self.namespace, limiter)
        self.namespace, self.instructions, self.tools, self.skipped = loaded
        self._state, self.problem = "connected", None
        for skipped in self.skipped:
            logger.warning("[%s] skipped %s", self.name, skipped)
        self._pool.on_listed()
