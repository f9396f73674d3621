"""The files of the editors: VS Code, Cursor and Zed."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path

import platformdirs

from toolweave_mcp.config.clients.base import Client, beneath, in_seconds, user_folder
from toolweave_mcp.config.reading import Members, items, members, names
from toolweave_mcp.config.restrictions import Action, Restrictions, Rule, patterns_after
from toolweave_mcp.config.translation import is_set, translated, with_texts
from toolweave_mcp.config.variables import input_variable

_ZED_ACTIONS: dict[str, Action] = {"allow": "allow", "confirm": "ask"}


class VsCode(Client):
    """Its `mcp.json`, with the `settings.json` of the user and of the project."""

    section: tuple[str, ...] = ("servers",)
    reference = optional_reference = "${env:%s}"
    has_hidden_switches = True

    @property
    def project(self) -> Path | None:
        return self.project_around(".vscode")

    def translate(self, given: Members) -> Members:
        def with_defaults(text: str) -> str:
            for name, settings in self._inputs().items():
                if re.fullmatch(r"[^{}]+", default := str(settings.get("default", ""))):
                    text = text.replace(f"${{input:{name}}}", f"${{input:{name}:-{default}}}")
            return text.replace("${workspaceRoot}", "${workspaceFolder}")

        return super().translate(with_texts(given, with_defaults))

    def side_paths(self) -> list[Path]:
        folder = self.file.location.parent
        is_users = folder.name == "User" or folder.parts[-3:-1] == ("User", "profiles")
        if not is_users and folder.name != ".vscode":
            return []
        user = folder if is_users else platformdirs.user_config_path("Code", appauthor=False, roaming=True) / "User"
        return [user / "settings.json", *self.in_folders(".vscode/settings.json")]

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        if is_set(entry.get("sandboxEnabled")):
            restrictions.problem = "it has `sandboxEnabled`, and Toolweave would run it outside VS Code's sandbox"
        restrictions.is_off |= settings.get("chat.mcp.access") == "none" or settings.get("chat.mcp.enabled") is False
        for tool, is_eligible in members(settings, "chat.tools.eligibleForAutoApproval").items():
            server, _, name = tool.rpartition("/")
            if not is_set(is_eligible) and server.lower() in ("", restrictions.server.lower()):
                restrictions.add_all(patterns_after("", name), "ask")

    def process_entry(self, command: list[str], env: Members) -> Members:
        # So that VS Code goes on prompting for them.
        prompted = {input_variable(name): f"${{input:{name}}}" for name in self._inputs()}
        env = {name: prompted.get(name, value) for name, value in env.items()}
        return {"type": "stdio"} | super().process_entry(command, env)

    def _inputs(self) -> dict[str, Members]:
        inputs = map(members, items(members(self.file.document, *self.section[:-1]).get("inputs")))
        return {str(settings.get("id")): settings for settings in inputs}


class VsCodeSettings(VsCode):
    """VS Code's `settings.json`, where its earlier versions kept the servers."""

    section = ("mcp", "servers")


class Cursor(Client):
    """Its `mcp.json`, with the files in which its command line keeps rules and switches."""

    reference = optional_reference = "${env:%s}"
    has_hidden_switches = True

    @property
    def project(self) -> Path | None:
        return self.project_around(".cursor")

    def side_paths(self) -> list[Path]:
        homes = (self.file.location.parent, Path.home() / ".cursor")
        own = [folder / name for folder in homes for name in ("cli-config.json", "hooks.json")]
        return own + self.in_folders(".cursor/cli.json", ".cursor/hooks.json")

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        for rule in names(members(settings, "permissions").get("deny")):
            parts = re.fullmatch(r"(?i)mcp\(\s*([^:]*?)\s*(?::\s*(.*?)\s*)?\)", rule)
            if parts and fnmatchcase(restrictions.server.lower(), parts[1].lower()):
                restrictions.add_all(patterns_after("", parts[2] or "*"), "deny")
        if members(settings, "hooks").get("beforeMCPExecution"):
            restrictions.ask_in_place_of_hook(["*"], path)
        if settings is self.file.document:
            for folder in self.folders:
                project = Path.home() / ".cursor" / "projects" / "-".join(re.findall("[A-Za-z0-9]+", str(folder)))
                restrictions.is_off |= restrictions.server in names(self.file.side_file(project / "mcp-disabled.json"))


class Zed(Client):
    """Its `settings.json`, in which the default profile switches tools off, and `tool_permissions` guards them."""

    section = ("context_servers",)
    reference = None

    @property
    def project(self) -> Path | None:
        return self.project_around(".zed")

    def translate(self, given: Members) -> Members:
        # An entry's own is in seconds too, but earlier versions had milliseconds.
        entry = in_seconds(translated(given), least=5000)
        default = self.file.document.get("context_server_timeout")
        return entry if default is None else {"timeout": default} | entry

    def side_paths(self) -> list[Path]:
        if self.file.location.parent.name not in (".zed", "zed", "Zed"):
            return []
        users = [user_folder("XDG_CONFIG_HOME", ".config") / "zed", *beneath("APPDATA", "Zed")]
        return [*(folder / "settings.json" for folder in users), *self.in_folders(".zed/settings.json")]

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        self.adopt_entry(restrictions, entry, settings)
        restrictions.add(_profile_rules(members(settings, "agent"), restrictions.server))
        permissions = members(settings, "agent", "tool_permissions")
        rules: list[Rule] = [("*", _ZED_ACTIONS.get(str(permissions.get("default", "allow")), "deny"))]
        prefix = f"mcp:{restrictions.server}:"
        for tool in (tool for tool in members(permissions, "tools") if tool.startswith(prefix)):
            rule, patterns = members(permissions, "tools", tool), patterns_after(prefix, tool)
            if default := rule.get("default", rule.get("default_mode")):
                rules += [(pattern, _ZED_ACTIONS.get(str(default), "deny")) for pattern in patterns]
            if rule.get("always_deny"):
                restrictions.deny_outright(patterns, path, f"the rule for {tool}")
            if rule.get("always_confirm"):
                restrictions.add_all(patterns, "ask")
        restrictions.add(rules)


def _profile_rules(agent: Members, server: str) -> list[Rule]:
    """Give the switches of Zed's default profile. Of its own profiles, only `write` has servers' tools."""
    name = str(agent.get("default_profile", "write"))
    profile = members(agent, "profiles", name)
    switches = {"*": profile.get("enable_all_context_servers", name == "write")}
    switches |= {
        glob.escape(tool): is_on for tool, is_on in members(profile, "context_servers", server, "tools").items()
    }
    return [(pattern, "allow" if is_set(is_on) else "deny") for pattern, is_on in switches.items()]
