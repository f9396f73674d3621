"""The checks of MCP servers and HTTP APIs: their files, and a connection to each."""

import asyncio
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolweave._cli.diagnose.checks import Check, cause_of, counted, short_path, unexpected
from toolweave._cli.diagnose.credentials import Credentials, without_lookalikes
from toolweave._cli.setup import Setup
from toolweave_bridge.errors import UsageError
from toolweave_bridge.sources import ServerStatus, status_of
from toolweave_mcp.config import trust
from toolweave_mcp.config.loading import ConfiguredServer, McpConfig, load
from toolweave_mcp.config.places import PROJECT_FILE, global_file
from toolweave_mcp.config.reading import read_bytes
from toolweave_mcp.connection_config import ConnectionConfig
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.secrets import Secrets
from toolweave_mcp.source import Source
from toolweave_system.paths import shell_word
from toolweave_system.signals import OutOfTime, time_limit

# A connection that has timed out gets so long to stop its process, and to tell what that wrote.
_GRACE_SECONDS = 4
_TOO_SLOW = "It did not answer in time.", "See that it works on its own, or raise --timeout and its `startupTimeout`."
_RUN_BY_HAND = "Run its command by hand, and mend what that reports."
# By the first line of a server's problem, a summary and a remedy. A summary takes only digits from that text.
_SERVER_FAULTS = {
    r"the environment variable \S+ is not set": ("A variable that it needs is not set.", "Set that variable."),
    r"`headersHelper`|the command for ": ("A command in its entry failed.", "Run that command by hand, and mend it."),
    r"cannot be used: ": ("Its entry cannot be used.", "Correct the entry."),
    r"cannot start |its `cwd`": ("Its program cannot be started.", "Install it, or correct `command` and `cwd`."),
    r"\(exit status (\d{1,3})\)": ("It exited with status {}.", _RUN_BY_HAND),
    r"\(signal (\d{1,2})\)": ("It was ended by signal {}.", _RUN_BY_HAND),
    r"HTTP (40[13])\b": ("It answered HTTP {}.", "Renew or correct the credentials in its entry."),
    r"HTTP (\d{3})\b": ("It answered HTTP {}.", "Check its `url`, and that the service is up."),
    r"CERTIFICATE_VERIFY_FAILED": ("Its certificate is not trusted.", "Put its authority's file in SSL_CERT_FILE."),
    r"cannot be reached": ("It cannot be reached.", "Start it, or correct its `url` or the proxy."),
    r"did not answer in time": _TOO_SLOW,
    r"could not be loaded": ("Its document cannot be loaded.", "Correct `openapi`, or the document that it names."),
    r"": ("It could not connect.", "Check that its entry names an MCP server."),
}


class _AllSecrets(Secrets):
    """Masks every credential along with a server's own, so that none is cut in two when its text is shortened."""

    def __init__(self, credentials: Credentials) -> None:
        super().__init__()
        self._credentials = credentials

    def mask(self, text: str, shortest: int = 0) -> str:
        return super().mask(self._credentials.masked(text), shortest)


class CheckedServers(ServerPool):
    """A pool that checks its servers within a time, and learns the credentials that each is given."""

    def __init__(self, config: McpConfig, workspace: Path | None, credentials: Credentials, seconds: float) -> None:
        super().__init__(config, workspace=workspace)
        self._known, self._seconds = credentials, seconds
        self._expanded: dict[str, ConnectionConfig] = {}

    def connection_config(
        self, configured: ConfiguredServer, principal: Mapping[str, Any] | None, secrets: Secrets
    ) -> ConnectionConfig:
        return self._expanded[configured.name]

    async def check(self) -> list[Check]:
        """Connect to all the servers at once, and give a result for each."""
        async with self.opened():
            return await asyncio.gather(*map(self._check_one, self.configured, self.servers_of(None)))

    async def _check_one(self, configured: ConfiguredServer, source: Source) -> Check:
        name = f"{'API' if configured.is_api else 'server'} {without_lookalikes(configured.name)}"
        try:
            if configured.entry:
                await self._expand(configured)
            async with asyncio.timeout(self._seconds + _GRACE_SECONDS):
                return _judge_server(name, await status_of(source), is_api=configured.is_api)
        except UsageError as error:
            return _failed_server(name, str(error))
        except TimeoutError:
            return Check(name, "failed", *_TOO_SLOW)
        except Exception as error:
            return unexpected(name, error)

    async def _expand(self, configured: ConfiguredServer) -> None:
        """Run an entry's commands, and keep the result for its connection."""
        expand, secrets = super().connection_config, _AllSecrets(self._known)
        try:
            config = await asyncio.wait_for(_in_daemon_thread(lambda: expand(configured, None, secrets)), self._seconds)
        except TimeoutError:
            raise UsageError(f"the command for one of its values took over {self._seconds:g} s") from None
        self._known.add_entry(config.entry.model_dump(by_alias=True, exclude_defaults=True))
        entry = config.entry.model_copy(update={"startup_timeout": min(config.entry.startup_timeout, self._seconds)})
        self._expanded[configured.name] = replace(config, entry=entry)


def _in_daemon_thread(work: Callable[[], ConnectionConfig]) -> asyncio.Future[ConnectionConfig]:
    """Run work in a thread that the process does not wait for, as it would for those of `asyncio.to_thread`."""
    future: Future[ConnectionConfig] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


def _judge_server(name: str, status: ServerStatus, *, is_api: bool) -> Check:
    if status.state == "disabled":
        return Check(name, "ok", "It is switched off.")
    if status.state == "needs sign-in":
        login = f"toolweave mcp login {shell_word(without_lookalikes(status.name))}"
        remedy = f"Run `{login}`, or correct the token in its entry."
        return Check(name, "failed", "It wants credentials.", remedy, status.problem or "")
    if status.state != "connected":
        return _failed_server(name, status.problem or "It closed the connection")
    if status.skipped:
        summary = f"It has {counted(len(status.tools), 'operation')}, and {len(status.skipped)} more cannot be used."
        return Check(name, "warning", summary, "Correct those in its document.", "\n".join(status.skipped))
    if not status.tools:
        return Check(name, "warning", "It offers no tools.", "If it should, check its arguments and your rights there.")
    if is_api:
        return Check(name, "ok", f"Its document has {counted(len(status.tools), 'operation')}. None was called.")
    return Check(name, "ok", f"It connected, and has {counted(len(status.tools), 'tool')}.")


def _failed_server(name: str, problem: str) -> Check:
    matches = ((re.search(pattern, problem.partition("\n")[0]), words) for pattern, words in _SERVER_FAULTS.items())
    digits, (summary, remedy) = next((found.groups(), words) for found, words in matches if found)
    return Check(name, "failed", summary.format(*digits), remedy, problem)


def load_servers(setup: Setup, credentials: Credentials, seconds: float) -> tuple[list[Check], CheckedServers]:
    """Check each file of servers on its own, and give a pool of the servers in those that can be read."""
    workspace = (setup.workspace or Path.cwd()).absolute()
    usual = [path for path in (global_file(), PROJECT_FILE) if os.path.lexists(path)]
    # A session may have been recorded with other files than those that are checked.
    for path in (*usual, *setup.mcp_files):
        credentials.add_server_file(path, workspace)
    paths: Sequence[Path] = () if setup.no_mcp else setup.mcp_files or usual
    checks = [_check_file(path, workspace, seconds, needs_trust=not setup.mcp_files) for path in paths]
    readable = [path for path, check in zip(paths, checks, strict=True) if check.status == "ok"]
    # Only as the usual files do they have their own scopes.
    config: McpConfig = True if paths and readable == usual and not setup.mcp_files else readable
    try:
        with time_limit(seconds):
            pool = CheckedServers(config, setup.workspace, credentials, seconds)
    except (UsageError, OutOfTime) as error:
        checks.append(Check("servers", "failed", "None can be used.", "Mend what is named.", cause_of(error)))
        pool = CheckedServers(None, None, credentials, seconds)
    return checks or [Check("servers", "ok", "None is configured.")], pool


def _check_file(path: Path, workspace: Path, seconds: float, *, needs_trust: bool) -> Check:
    shown = short_path(path)
    try:
        with time_limit(seconds):
            if needs_trust and path == PROJECT_FILE and not trust.is_trusted(path, read_bytes(path)):
                remedy = "Read it, and then run `toolweave mcp trust`."
                return Check("servers", "warning", f"{shown} is not trusted, so it is ignored.", remedy)
            count = len(load(path, workspace)[0])
    except (Exception, OutOfTime) as error:
        return Check("servers", "failed", f"{shown} cannot be read.", "Correct or remove that file.", cause_of(error))
    return Check("servers", "ok", f"{shown} names {counted(count, 'server')}.")
