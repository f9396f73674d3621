"""Gemini CLI's `settings.json`, with its file of switches and its policies."""

import re
from pathlib import Path

from toolweave_mcp.config.clients.base import Client, beneath, in_seconds, user_folder
from toolweave_mcp.config.reading import Members, items, members, names
from toolweave_mcp.config.restrictions import Action, Restrictions, Rule, patterns_after
from toolweave_mcp.config.translation import bare_reference, is_set, optional_bare_reference, translated, with_texts

_SYSTEM_FOLDERS = (
    Path("/etc/gemini-cli"),
    Path("/Library/Application Support/GeminiCli"),
    *beneath("PROGRAMDATA", "gemini-cli"),
)
_SWITCHES = "mcp-server-enablement.json"
_DECISIONS: dict[str, Action] = {"allow": "allow", "ask_user": "ask"}
_VARIABLE = re.compile(r"\$\{[^{}]*\}|\$([A-Za-z_]\w*)")


class Gemini(Client):
    """Its timeouts are in milliseconds, and `$NAME` is a variable in any text."""

    optional_reference = "${%s:-}"

    @staticmethod
    def owns(document: Members, location: Path) -> bool:
        has_lists = any(isinstance(members(document, "mcp").get(key), list) for key in ("allowed", "excluded"))
        return (
            location.parent.name == ".gemini"
            or has_lists
            or isinstance(members(document, "tools").get("exclude"), list)
        )

    @property
    def project(self) -> Path | None:
        return self.project_around(".gemini")

    def translate(self, given: Members) -> Members:
        entry = in_seconds(translated(given))
        for key in entry.keys() & {"command", "args", "cwd", "url", "env", "headers", "oauth"}:
            entry[key] = with_texts(entry[key], _in_arguments if key == "args" else _in_values)
        if isinstance(entry.get("includeTools"), list):
            entry["includeTools"] = [name.partition("(")[0] for name in names(entry["includeTools"])]
        return entry

    def side_paths(self) -> list[Path]:
        return [folder / name for folder in self._settings_folders() for name in ("settings.json", _SWITCHES)]

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        name = restrictions.server
        if path and path.name == _SWITCHES:
            switches = {key.strip().lower(): switch for key, switch in settings.items()}
            restrictions.is_off |= not is_set(members(switches, name.strip().lower()).get("enabled", True))
            return
        # Each is followed by its name in earlier versions.
        allowed = names(members(settings, "mcp").get("allowed", settings.get("allowMCPServers")))
        excluded = names(members(settings, "mcp").get("excluded", settings.get("excludeMCPServers")))
        hidden = names(members(settings, "tools").get("exclude", settings.get("excludeTools")))
        restrictions.is_off |= name.lower() in map(str.lower, excluded)
        restrictions.is_off |= bool(allowed) and name.lower() not in map(str.lower, allowed)
        for tool in hidden:
            restrictions.add_all(_patterns_of(tool, name), "deny")
        for tool in names(members(settings, "tools").get("confirmationRequired")):
            restrictions.add_all(_patterns_of(tool, name), "ask")
        restrictions.ask_in_place_of_hooks(members(settings, "hooks").get("BeforeTool"), _prefix_of(name), path)
        if settings is self.file.document:
            for folder in self._settings_folders():
                self._add_policies(restrictions, folder / "policies")

    def _settings_folders(self) -> list[Path]:
        own = self.file.location.parent
        if own.name != ".gemini":
            return []
        user = user_folder("GEMINI_CLI_HOME", "") / ".gemini"
        return list(dict.fromkeys([own, user, *self.in_folders(".gemini"), *_SYSTEM_FOLDERS]))

    def _add_policies(self, restrictions: Restrictions, folder: Path) -> None:
        """Add the rules of a folder of policies, in which the highest priority wins."""
        self.file.side_files.setdefault(folder, None)
        ranked: list[tuple[float, Rule]] = []
        for path in sorted(folder.glob("*.toml")):
            for rule in map(members, items(members(self.file.side_file(path)).get("rule"))):
                patterns = _patterns_of_rule(rule, restrictions.server)
                action = _DECISIONS.get(str(rule.get("decision")), "deny")
                is_conditional = bool(rule.keys() & {"argsPattern", "toolAnnotations"})
                if is_conditional and action == "deny":
                    restrictions.deny_outright(patterns, path, "a rule")
                elif is_conditional and action == "ask":
                    restrictions.add_all(patterns, "ask")
                elif not (action == "allow" and (is_conditional or "interactive" in rule)):
                    priority = rule["priority"] if isinstance(rule.get("priority"), int | float) else 0
                    ranked += [(priority, (pattern, action)) for pattern in patterns]
        # At the same priority, "allow", "ask" and "deny" sort from the mildest to the strictest.
        restrictions.add(rule for _, rule in sorted(ranked, key=lambda one: (one[0], one[1][1])))


def _prefix_of(server: str) -> str:
    """Give how the names of a server's tools begin, where Gemini has replaced what its model would refuse."""
    return f"mcp_{re.sub(r'[^A-Za-z0-9_.:-]', '_', server)}_"


def _patterns_of(tool: str, server: str) -> list[str]:
    """Give the patterns for a tool's name in the settings, which may lack the server's name or have it in two ways."""
    if "(" in tool:
        # Only the shell's tool takes arguments there.
        return []
    if tool.startswith("mcp_"):
        return patterns_after(_prefix_of(server), tool) or patterns_after(f"mcp_{server}_", tool)
    return patterns_after(f"{server}__", tool) or patterns_after("", tool)


def _patterns_of_rule(rule: Members, server: str) -> list[str]:
    """Give the patterns of a server's tools that a policy's rule is about, in the main agent's default mode."""
    is_for_others = rule.keys() & {"subagent", "commandPrefix", "commandRegex"}
    if is_for_others or rule.get("mcpName", "*") not in ("*", server):
        return []
    if "default" not in (names(rule.get("modes")) or ["default"]):
        return []
    tools = names(rule.get("toolName", "*"))
    # Without `mcpName`, a plain name is that of one of Gemini's own tools.
    ours = [tool for tool in tools if "mcpName" in rule or tool.startswith(("mcp_", "*", f"{server}__"))]
    return [pattern for tool in ours for pattern in _patterns_of(tool, server)]


def _in_arguments(text: str) -> str:
    """Turn each `$NAME` into our form. One that is not set stays as it is, for the program to expand."""
    return _VARIABLE.sub(lambda found: optional_bare_reference(found[1]) if found[1] else found[0], text)


def _in_values(text: str) -> str:
    """Turn each `$NAME` into our form. One in capitals must be set, and any other may be part of a password."""
    if text.startswith("!"):
        return text
    return _VARIABLE.sub(
        lambda found: bare_reference(found, found[1]) if (found[1] or "").isupper() else _in_arguments(found[0]), text
    )
