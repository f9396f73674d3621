"""`toolweave diagnose`: running the checks so that none can hide another, and showing their results."""

import asyncio
import json
import logging
import os
import sys
import warnings
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import click

from toolweave._cli.address import Address, session_option
from toolweave._cli.diagnose.checks import Check, cause_of, check_policy, check_sandbox, check_tools, unexpected
from toolweave._cli.diagnose.credentials import Credentials
from toolweave._cli.diagnose.export import Member, fact_members, session_members, write_export
from toolweave._cli.diagnose.servers import CheckedServers, load_servers
from toolweave._cli.diagnose.storage import check_storage
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import ExitCode, json_option, one_line, reserve_stdout, say
from toolweave_bridge.errors import UsageError

_DEFAULT_EXPORT = "toolweave-diagnosis.zip"
_MAX_SECONDS = 3600
_MAX_DETAIL_LINES, _MAX_DETAIL_CHARACTERS = 12, 500
_ABOUT_SESSION = (
    "It holds the conversation, with its scripts and what the tools answered. Known credentials and secret arguments "
    "are masked, but nothing else is. Read it before you share it."
)
_HEED_IT = "Correct the file or option that it names."


@click.command()
@session_option(required=False)
@click.option(
    "--export",
    "export_file",
    type=click.Path(path_type=Path),
    metavar="[FILE]",
    is_flag=False,
    flag_value=_DEFAULT_EXPORT,
    help=f"Write a ZIP for a bug report ({_DEFAULT_EXPORT}).",
)
@click.option("--include-session", is_flag=True, help="Put the conversation of --session into the export.")
@click.option(
    "--timeout",
    "seconds",
    type=click.IntRange(1, _MAX_SECONDS),
    default=20,
    metavar="SECONDS",
    help="How long a server, a database or a file may take (20).",
)
@json_option
@with_setup
def diagnose(
    setup: Setup, address: Address | None, export_file: Path | None, include_session: bool, seconds: int, as_json: bool
) -> None:
    """Check the installation, and say what to mend. Exit with 1 if a check fails."""
    if include_session and not (export_file and address and not address.is_many):
        raise click.UsageError("--include-session needs --export, and a --session that names one session.")
    if export_file and os.path.lexists(export_file):
        raise UsageError(f"{export_file} is there already. Remove it, or name another file after --export")
    reserve_stdout()
    # What servers and libraries log would reach mcp.log or the terminal without our masking.
    logging.disable()
    diagnosis = _Diagnosis(setup, address, seconds)
    diagnosis.run(include_session=include_session)
    checks = [replace(check, detail=diagnosis.credentials.masked(check.detail)) for check in diagnosis.checks]
    report: dict[str, object] = {"checks": list(map(asdict, checks)), "export": None}
    if not as_json:
        say(_describe_checks(checks))
    try:
        if export_file:
            members, has_session = diagnosis.export_members(), bool(diagnosis.session)
            write_export(export_file, members)
            listing = [{"name": one.name, "size": len(one.content), "holds": one.holds} for one in members]
            report["export"] = {"path": str(export_file), "has_session": has_session, "members": listing}
            if not as_json:
                say(_describe_export(export_file, members, has_session=has_session))
    finally:
        if as_json:
            say(json.dumps(report))
    sys.exit(ExitCode.FAILED if any(check.status == "failed" for check in checks) else ExitCode.COMPLETED)


@dataclass
class _Diagnosis:
    """Runs the checks, and keeps their results with what the export needs."""

    setup: Setup
    address: Address | None
    seconds: float
    credentials: Credentials = field(default_factory=Credentials)
    checks: list[Check] = field(default_factory=list)
    session: list[Member] = field(default_factory=list)
    _walls: list[str] | None = None
    _servers: CheckedServers | None = None
    _secret_names: set[str] = field(default_factory=set)

    def run(self, *, include_session: bool) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", UserWarning)
            # First and alone, so that neither a tools file nor busy servers can disturb it.
            asyncio.run(self._check_sandbox())
            self._check_files()
            asyncio.run(self._check_servers_and_storage(include_session=include_session))
        for text in dict.fromkeys(str(warning.message) for warning in caught):
            self.checks.append(Check("settings", "warning", "Loading them gave a warning.", _HEED_IT, text))

    def export_members(self) -> list[Member]:
        servers = self._servers.configured if self._servers else []
        return [*fact_members(self.checks, self._walls, self.setup, servers), *self.session]

    async def _check_sandbox(self) -> None:
        try:
            checks, self._walls = await check_sandbox(require_walls=self.setup.require_walls)
        except Exception as error:
            checks = [unexpected("guest", error)]
        self.checks += checks

    def _check_files(self) -> None:
        tools, self._secret_names = check_tools(self.setup, self.seconds)
        self.checks.append(tools)
        if self.setup.policy_file:
            self.checks.append(check_policy(self.setup.policy_file, self.seconds))
        # Only now, since a tools file may load variables.
        self.credentials.add_machine()
        self.credentials.add_found_in(self.setup.principal_json)
        if self.address and self.address.is_database:
            self.credentials.add_database(self.address.parts[0])
        try:
            checks, self._servers = load_servers(self.setup, self.credentials, self.seconds)
        except Exception as error:
            checks = [unexpected("servers", error)]
        self.checks += checks

    async def _check_servers_and_storage(self, *, include_session: bool) -> None:
        servers, (storage, is_readable) = await asyncio.gather(self._check_servers(), self._check_storage())
        self.checks += [*servers, *storage]
        # Connecting may have renewed a stored token.
        self.credentials.add_machine()
        if include_session and is_readable and self.address:
            try:
                self.session = await session_members(self.address, self.credentials, self._secret_names)
            except Exception as error:
                remedy = "See to the session first."
                self.checks.append(Check("export", "failed", "The session is left out.", remedy, cause_of(error)))

    async def _check_servers(self) -> list[Check]:
        if not self._servers:
            return []
        for server in self._servers.configured:
            self._secret_names.update(server.entry.secret if server.entry else ())
        return await self._servers.check()

    async def _check_storage(self) -> tuple[list[Check], bool]:
        try:
            return await check_storage(self.address, self.seconds)
        except Exception as error:
            return [unexpected("session", error)], False


def _describe_checks(checks: list[Check]) -> str:
    lines = []
    for check in checks:
        lines.append(f"{check.status:<8} {check.name}: {check.summary}")
        quoted = check.detail.splitlines()
        if len(quoted) > _MAX_DETAIL_LINES:
            quoted = [quoted[0], "…", *quoted[2 - _MAX_DETAIL_LINES :]]
        # Marked, so that a server's text cannot pass for a line of ours.
        lines += [
            f"{'':8} | {line[:_MAX_DETAIL_CHARACTERS]}{'…' * (len(line) > _MAX_DETAIL_CHARACTERS)}" for line in quoted
        ]
        if check.remedy:
            lines.append(f"{'':8} To mend: {check.remedy}")
    return "\n".join(map(one_line, lines))


def _describe_export(path: Path, members: list[Member], *, has_session: bool) -> str:
    width = max(len(member.name) for member in members)
    lines = [f"{len(member.content):>11,} bytes  {member.name:<{width}}  {member.holds}" for member in members]
    ending = _ABOUT_SESSION if has_session else "It holds no session and no credential."
    return "\n".join(map(one_line, ["", f"Wrote {path}, and sent nothing:", *lines, ending]))
