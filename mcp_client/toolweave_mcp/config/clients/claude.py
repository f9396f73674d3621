"""Claude Code's `~/.claude.json` and `.mcp.json`, and Claude Desktop's file."""

import os
import re
import warnings
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from toolweave_mcp.config.clients.base import Client, beneath, in_seconds, user_folder
from toolweave_mcp.config.entries import simplified
from toolweave_mcp.config.reading import Members, items, members, names
from toolweave_mcp.config.restrictions import Restrictions, patterns_after
from toolweave_mcp.config.translation import translated, with_texts

_MANAGED_FOLDERS = (
    Path("/etc/claude-code"),
    Path("/Library/Application Support/ClaudeCode"),
    *beneath("PROGRAMFILES", "ClaudeCode"),
)
_FILE_NAMES = (".claude.json", ".mcp.json", "managed-mcp.json")


class ClaudeDesktop(Client):
    """Its file holds every value as it is, and its switches for single tools are elsewhere."""

    reference = None
    has_hidden_switches = True


class ClaudeCode(Client):
    """Servers are switched off for each project in `~/.claude.json`, and tools in the files of settings."""

    optional_reference = "${%s:-}"

    @staticmethod
    def owns(document: Members, location: Path) -> bool:
        return location.name in _FILE_NAMES or bool(members(document, "projects"))

    @property
    def project(self) -> Path | None:
        return self.file.location.parent if self.file.location.name == ".mcp.json" else None

    def entries(self) -> object:
        """Give the user's servers, and those that the same file keeps for this project."""
        projects = members(self.file.document, "projects")
        here = next((key for key in self._project_keys if members(projects, key).get("mcpServers")), None)
        if elsewhere := [key for key in projects if key != here and members(projects, key).get("mcpServers")]:
            warnings.warn(
                f"{self.file.path} also has servers that count only in {', '.join(elsewhere[:5])}", stacklevel=1
            )
        sections = [super().entries(), projects[here]["mcpServers"] if here else None]
        wrong = [section for section in sections if not isinstance(section, dict | None)]
        return wrong[0] if wrong else members(sections[0]) | members(sections[1])

    def translate(self, given: Members) -> Members:
        if "CLAUDE_PROJECT_DIR" not in os.environ:
            given = with_texts(given, lambda text: text.replace("${CLAUDE_PROJECT_DIR}", "${workspaceFolder}"))
        # Claude Code ignores less than a second, so such a number was meant as seconds.
        return in_seconds(translated(given), least=1000)

    def side_paths(self) -> list[Path]:
        if self.file.location.name not in _FILE_NAMES:
            return []
        return [
            user_folder("CLAUDE_CONFIG_DIR", "") / ".claude.json",
            user_folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json",
            self.file.location.parent / ".claude" / "settings.json",
            *self.in_folders(".claude/settings.json", ".claude/settings.local.json"),
            *(folder / "managed-settings.json" for folder in _MANAGED_FOLDERS),
            *(path for folder in _MANAGED_FOLDERS for path in sorted(folder.glob("managed-settings.d/*.json"))),
        ]

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        name, projects = restrictions.server, members(settings, "projects")
        for scope in (settings, *(members(projects, key) for key in self._project_keys)):
            off = names(scope.get("disabledMcpServers"))
            if self.project:
                off += names(scope.get("disabledMcpjsonServers"))
            restrictions.is_off |= simplified(name) in map(simplified, off)
        restrictions.is_off |= _is_blocked(name, entry, settings)
        if self.file.is_for_any_folder and not (self.project or restrictions.is_off):
            self._switch_off_everywhere(restrictions, projects)
        _add_permissions(restrictions, settings, path)

    def process_entry(self, command: list[str], env: Members) -> Members:
        return {"type": "stdio"} | super().process_entry(command, env)

    @cached_property
    def _project_keys(self) -> list[str]:
        return [key for folder in self.folders for key in (str(folder), str(folder.resolve()))]

    def _switch_off_everywhere(self, restrictions: Restrictions, projects: Members) -> None:
        """Switch off a server that is off in some other project, since one entry is to serve them all."""
        name = restrictions.server
        if name in members(projects, next(iter(self._project_keys)), "mcpServers"):
            return
        if off := [key for key in projects if name in names(members(projects, key).get("disabledMcpServers"))]:
            restrictions.is_off = True
            warnings.warn(
                f"The MCP server {name!r} is switched off in {', '.join(off[:5])}. An imported entry counts in every "
                'folder, so it has "enabled": false',
                stacklevel=1,
            )


def _add_permissions(restrictions: Restrictions, settings: Members, path: Path | None) -> None:
    """Add the rules for `mcp__server`, `mcp__server__tool` and wildcards. No `allow` lifts one of them."""
    server = f"mcp__{simplified(restrictions.server)}"
    permissions = members(settings, "permissions")
    for action in ("deny", "ask"):
        for rule in names(permissions.get(action)):
            tool, _, arguments = rule.removesuffix(")").partition("(")
            tool = re.sub(r"[^\w*-]", "_", tool.strip(), flags=re.ASCII)
            patterns = ["*"] if tool == server else patterns_after(f"{server}__", tool)
            if action == "deny" and arguments not in ("", "*"):
                restrictions.deny_outright(patterns, path, f"the rule for {tool}")
            else:
                restrictions.add_all(patterns, action)
    if not settings.get("disableAllHooks"):
        restrictions.ask_in_place_of_hooks(members(settings, "hooks").get("PreToolUse"), f"{server}__", path)


def _is_blocked(name: str, entry: Members, settings: Members) -> bool:
    """Say whether `deniedMcpServers` has a server, or `allowedMcpServers` lacks it."""
    if any(_describes(members(one), name, entry) for one in items(settings.get("deniedMcpServers"))):
        return True
    if settings.get("allowedMcpServers") is None:
        return False
    allowed = list(map(members, items(settings["allowedMcpServers"])))
    # A name is enough only while the list has no command or URL to hold this kind of server to.
    by_address = [one for one in allowed if ("serverCommand" if "command" in entry else "serverUrl") in one]
    return not any(_describes(one, name, entry) for one in by_address or allowed)


def _describes(listed: Members, name: str, entry: Members) -> bool:
    """Say whether an item of those lists stands for a server, by its name, its command or its URL."""
    if "serverName" in listed:
        return bool(listed["serverName"] == name)
    if "serverCommand" in listed:
        command = [str(word) for word in (entry.get("command"), *items(entry.get("args")))]
        return listed["serverCommand"] in (command, list(map(_with_variables, command)))
    url, pattern = _with_variables(str(entry.get("url", ""))).lower(), str(listed.get("serverUrl")).lower()
    plain = url.partition("?")[0].rstrip("/")
    return "url" in entry and any(fnmatchcase(one, pattern.replace("[", "[[]")) for one in (url, plain, f"{plain}/"))


def _with_variables(text: str) -> str:
    return re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", lambda found: os.environ.get(found[1]) or found[2] or "", text)
