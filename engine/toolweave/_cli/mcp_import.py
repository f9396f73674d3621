"""`toolweave mcp import`: copying another client's servers, and telling how to put the gateway in their place."""

import asyncio
import os
import sys
import sysconfig
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from toolweave._cli.prompting import read_line
from toolweave._cli.terminal import one_line, say, warn
from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.client.process import CERTIFICATE_VARIABLES
from toolweave_mcp.config.clients.base import Client, ConfigFile
from toolweave_mcp.config.dialects import document_in, servers_in
from toolweave_mcp.config.editing import editing
from toolweave_mcp.config.entries import check_entry, is_url, matches
from toolweave_mcp.config.places import PROJECT_FILE, global_file
from toolweave_mcp.config.reading import Members, members, parse, read_bytes
from toolweave_mcp.config.variables import host_variables
from toolweave_mcp.naming import namespace_of
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.read_only_guess import read_only_patterns
from toolweave_mcp.server import Server
from toolweave_system.streams import is_terminal

# They say where our files and the host's certificates are. A client may not pass them on, and they are no secrets.
_PLACE_VARIABLES = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", *CERTIFICATE_VARIABLES)
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


@dataclass
class _Proposal:
    """A guess at one server's `readOnly`."""

    patterns: list[str]
    # The tools that the patterns take in.
    tools: list[str]
    is_accepted: bool = False


def import_file(source: Path, target: Path, *, accept: bool, connect: bool) -> int:
    """Copy the servers of another client's file into one of ours, and give the number that were skipped."""
    document = document_in(read_bytes(source), source)
    found = servers_in(ConfigFile(document, source, is_for_any_folder=target != PROJECT_FILE))
    entries = {
        name: _with_whole_path(entry, source)
        for name, written in found.entries.items()
        if (entry := _importable_entry(name, written, found.problems.get(name)))
    }
    saved = _servers_of(target)
    undecided = {
        name: entry
        for name, entry in entries.items()
        if not _clash(name, entry, saved) and "readOnly" not in saved.get(name, entry) and "openapi" not in entry
    }
    proposals = asyncio.run(_propose_read_only(undecided)) if connect else {}
    is_asking = not accept and is_terminal(sys.stdin) and is_terminal(sys.stderr)
    # Before the file is locked, since a person may take long.
    for name, proposal in proposals.items():
        proposal.is_accepted = asyncio.run(_offer(name, proposal)) if is_asking else accept
    imported = _save(entries, proposals, target)
    say(one_line(f"Servers imported into {target}: {imported} of {len(found.entries)}"))
    if proposals and not (accept or is_asking):
        say("If the proposed tools change nothing, run this again with --accept-read-only.")
    if imported:
        _print_gateway_entry(found.client, source, target)
    return len(found.entries) - imported


def _servers_of(path: Path) -> Members:
    return members(parse(read_bytes(path), path), "mcpServers") if path.exists() else {}


def _importable_entry(name: str, written: object, problem: str | None) -> Members | None:
    """Check another client's entry, and give it in our form. Warn and give None if it must be skipped.

    Variables stay as they are written, so no secret is copied out of the environment.
    """
    try:
        if problem:
            raise UsageError(problem)
        entry = check_entry(written)
        if entry.auth:
            raise UsageError("`auth` would send it a provider's token. Add that by hand, if you mean it")
        if _is_gateway([entry.command or "", *entry.args]):
            raise UsageError("it is Toolweave's gateway, which would start itself without end")
    except UsageError as error:
        warn(one_line(f"Skipped {name}: {error}"))
        return None
    return entry.model_dump(by_alias=True, exclude_defaults=True)


def _with_whole_path(entry: Members, source: Path) -> Members:
    """Make the path of an API's document, which begins at the file that names it, mean the same in another file."""
    location = entry.get("openapi", "")
    if not location or is_url(location) or location.startswith(("~", "$")):
        return entry
    return entry | {"openapi": str(source.absolute().parent / location)}


def _is_gateway(command: list[str]) -> bool:
    """Tell whether a command starts a `toolweave serve` that would read this same configuration."""
    words = [Path(word).name for word in command]
    return ("toolweave", "serve") in pairwise(words) and not {"--mcp", "--no-mcp"} & set(words)


def _clash(name: str, entry: Members, servers: Members) -> str | None:
    """Name the saved server that is in an entry's way. The same entry from an earlier import is not."""
    for other, saved in servers.items():
        is_same = other == name and saved in (entry, {"readOnly": members(saved).get("readOnly")} | entry)
        if namespace_of(other) == namespace_of(name) and not is_same:
            return other
    return None


def _save(entries: dict[str, Members], proposals: dict[str, _Proposal], target: Path) -> int:
    """Add the entries to a file, with the proposals that were accepted. Give the number that it then has of them."""
    imported = 0
    with editing(target) as servers:
        for name, entry in entries.items():
            if other := _clash(name, entry, servers):
                warn(one_line(f"Skipped {name}: {target} has another {other!r}, which stays as it is"))
                continue
            imported += 1
            servers.setdefault(name, entry)
            say(one_line(f"Imported {name}{'' if entry.get('enabled', True) else ', which is switched off'}"))
            for key in ("includeTools", "excludeTools", "ask"):
                if key in entry:
                    _show("Kept", key, entry[key])
            if proposal := proposals.get(name):
                _show("Saved" if proposal.is_accepted else "Proposed", "readOnly", proposal.patterns)
                if proposal.is_accepted:
                    servers[name] = servers[name] | {"readOnly": proposal.patterns}
    return imported


def _show(label: str, key: str, value: Any) -> None:
    say(one_line(f"  {label}: {encode({key: value}).decode()[1:-1]}"))


async def _propose_read_only(entries: dict[str, Members]) -> dict[str, _Proposal]:
    """Connect to the servers, and guess from their tools which of them change nothing."""
    server_pool = ServerPool({"mcpServers": entries})
    proposals = {}
    async with server_pool.opened():
        servers = [one for one in server_pool.servers_of(None) if isinstance(one, Server)]
        await asyncio.gather(*(server.ready() for server in servers))
        for server in servers:
            if server.problem and server.state != "disabled":
                warn(f"Warning: {server.problem}")
            if patterns := read_only_patterns(server.listed):
                tools = [tool["name"] for tool in server.listed if matches(tool["name"], patterns)]
                proposals[server.name] = _Proposal(patterns, tools)
    return proposals


async def _offer(name: str, proposal: _Proposal) -> bool:
    """Ask the person at the terminal whether to save a proposal. Only a yes does."""
    warn(one_line(f"These tools of {name} seem to change nothing: {', '.join(proposal.tools)}"))
    warn("A read-only tool runs in a dry run, is sent again after a failure, and counts as a read for the policy.")
    answer = await read_line(f"Save {', '.join(proposal.patterns)} as read-only? [y/N]")
    return (answer or "").lower() in ("y", "yes")


def _print_gateway_entry(client: Client, source: Path, target: Path) -> None:
    """Print the entry that makes a client start the gateway, with the variables that the gateway's servers read."""
    places = {name: os.environ[name] for name in _PLACE_VARIABLES if os.environ.get(name)}
    needed = _variables_of(_servers_of(global_file()) | _servers_of(target))
    # Every client passes the first two on.
    variables = {name: needed[name] for name in sorted(needed) if name not in ("HOME", "PATH", *places)}
    if client.has_hidden_switches:
        warn(
            f"What you switched off in that program's window is in no file of settings. Switch it off in {target} too."
        )
    if target == PROJECT_FILE:
        say("The gateway has these servers only when it is started in this folder.")
    say(one_line(f"To use them through the gateway, put this in place of the imported servers in {source}:"))
    say(client.gateway_entry([*_own_command(), "serve", "--mcp-errors", "throw", "--timers"], places, variables))


def _variables_of(servers: Members) -> dict[str, bool]:
    """Name the variables that it takes to use some servers, each with whether it must be set."""
    variables: dict[str, bool] = {}
    for written in servers.values():
        try:
            entry = check_entry(written)
        except UsageError:
            continue
        if not entry.enabled:
            continue
        own = host_variables(entry, Path.cwd())
        if entry.url:
            own = {name: False for name in os.environ if name.upper() in _PROXY_VARIABLES} | own
        if entry.auth:
            from toolweave_mcp.client.credentials import provider_variable

            own[provider_variable(entry.auth.provider)] = True
        variables |= {name: is_needed or variables.get(name, False) for name, is_needed in own.items()}
    return variables


def _own_command() -> list[str]:
    """Give the command that starts this installation, whatever a client's `PATH` is."""
    program = Path(sysconfig.get_path("scripts"), "toolweave" + sysconfig.get_config_var("EXE"))
    # Without -P, Python would import from the folder in which the client starts it.
    return [str(program)] if program.is_file() else [sys.executable, "-P", "-m", "toolweave"]
