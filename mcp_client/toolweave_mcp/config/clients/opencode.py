"""OpenCode's `opencode.json`, in its first format and its second."""

import re
from collections.abc import Iterator
from pathlib import Path

from toolweave_mcp.config.clients.base import Client, ConfigFile, user_folder
from toolweave_mcp.config.entries import ServerEntry, simplified
from toolweave_mcp.config.reading import Members, items, members
from toolweave_mcp.config.restrictions import Action, Restrictions, Rule, patterns_after
from toolweave_mcp.config.translation import as_number, is_set, translated, with_texts

_FILE_NAMES = ("opencode.json", "opencode.jsonc")
_ACTIONS: dict[str, Action] = {"allow": "allow", "ask": "ask"}


class OpenCode(Client):
    """Its rules match `server_tool`, and the last that matches wins. Its timeouts are in milliseconds."""

    reference = optional_reference = "{env:%s}"

    def __init__(self, file: ConfigFile) -> None:
        super().__init__(file)
        self.section = ("mcp", "servers") if "servers" in members(file.document, "mcp") else ("mcp",)

    @staticmethod
    def owns(document: Members, location: Path) -> bool:
        """Say whether `mcp` is OpenCode's. VS Code's settings have `mcp.servers` too, with other types of entry."""
        shared = members(document, "mcp")
        kinds = [members(entry).get("type") for entry in members(shared, "servers").values()]
        return "servers" not in shared or location.name in _FILE_NAMES or "local" in kinds or "remote" in kinds

    @property
    def project(self) -> Path | None:
        folder = self.file.location.parent
        if self.file.location.name not in _FILE_NAMES or folder.parts[-2:] == (".config", "opencode"):
            return None
        if folder.name == ".opencode":
            return self.project_around(".opencode")
        return None if folder == _user_folder() else folder

    def entries(self) -> object:
        shared = members(self.file.document, "mcp")
        if not isinstance(shared.get("servers"), dict | None):
            return shared["servers"]
        first = {name: entry for name, entry in shared.items() if isinstance(entry, dict)}
        # Beside the second format's servers lie its options.
        if "servers" in shared:
            first = {name: entry for name, entry in first.items() if isinstance(entry.get("type"), str)}
        return first | members(shared, "servers")

    def translate(self, given: Members) -> Members:
        entry = translated(with_texts(given, self._with_our_references))
        if entry.get("protocol") == "legacy":
            del entry["protocol"]
        timeouts = entry.pop("timeout", None)
        if (single := as_number(timeouts)) is not None:
            # It limits calls too, but a short one is set with only the list of tools in mind.
            timeouts = {
                "startup": single,
                "execution": max(single, ServerEntry.model_fields["timeout"].default * 1000),
            }
        elif not isinstance(timeouts, dict | None):
            return entry | {"startupTimeout": timeouts}
        timeouts = members(self.file.document, "mcp", "timeout") | members(timeouts)
        for theirs, ours in (("catalog", "startupTimeout"), ("startup", "startupTimeout"), ("execution", "timeout")):
            if (milliseconds := as_number(timeouts.get(theirs))) is not None:
                entry[ours] = max(milliseconds / 1000, entry.get(ours, 0))
        return entry

    def side_paths(self) -> list[Path]:
        if self.file.location.name not in _FILE_NAMES:
            return []
        folders = [self.file.location.parent, _user_folder(), *self.folders, *self.in_folders(".opencode")]
        return [*(folder / name for folder in folders for name in _FILE_NAMES), _user_folder() / "config.json"]

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        self.adopt_entry(restrictions, entry, settings)
        # One file may choose the agent that a session begins with, and another define it.
        chosen = [str(one["default_agent"]) for one, _ in self._all_settings() if "default_agent" in one]
        for agent in dict.fromkeys(chosen or ["build"]):
            self._add_permissions(restrictions, agent, settings, path)

    def _add_permissions(self, restrictions: Restrictions, agent: str, settings: Members, path: Path | None) -> None:
        """Add a file's rules, and those that it has for an agent, which have the last word."""
        prefix = f"{simplified(restrictions.server)}_"
        rules: list[Rule] = []
        for scope in (settings, *(members(settings, key, agent) for key in ("agent", "agents", "mode"))):
            for tool, resource, effect in _permissions_in(scope):
                patterns, action = patterns_after(prefix, tool), _ACTIONS.get(str(effect), "deny")
                if resource == "*":
                    rules += [(pattern, action) for pattern in patterns]
                elif tool == "*":
                    continue  # It is about the paths and commands of OpenCode's own tools.
                elif action == "deny":
                    restrictions.deny_outright(patterns, path, f"the rule for {tool}")
                else:
                    restrictions.add_all(patterns, action)
        restrictions.add(rules)

    def process_entry(self, command: list[str], env: Members) -> Members:
        return {"type": "local", "command": command} | ({"environment": env} if env else {})

    def _with_our_references(self, text: str) -> str:
        """Turn `{env:NAME}` and `{file:PATH}` into our form. A path is relative to the file that has it."""
        if self.file.path:
            folder = self.file.location.parent
            text = re.sub(r"(?<!\$)\{file:([^~/{}][^{}]*)\}", lambda found: f"{{file:{folder / found[1]}}}", text)
        return re.sub(r"(?<!\$)(\{(?:env|file):)", r"$\1", text)


def _user_folder() -> Path:
    return user_folder("XDG_CONFIG_HOME", ".config") / "opencode"


def _permissions_in(scope: Members) -> Iterator[tuple[str, object, object]]:
    """Give the rules of a file or an agent in order, each as a tool's wildcard, a resource and an effect."""
    permission = scope.get("permission")
    rules = [
        (tool, resource, effect)
        for tool, rule in ({"*": permission} if isinstance(permission, str) else members(permission)).items()
        for resource, effect in (rule if isinstance(rule, dict) else {"*": rule}).items()
    ]
    # In OpenCode a leading catch-all undoes the switches in `tools`, which is not what their author meant.
    default = rules.pop(0)[2] if rules[:1] in ([("*", "*", "ask")], [("*", "*", "allow")]) else None
    if default:
        yield "*", "*", default
    for tool, is_on in members(scope, "tools").items():
        yield tool, "*", (default or "allow") if is_set(is_on) else "deny"
    yield from rules
    for rule in map(members, items(scope.get("permissions"))):
        yield str(rule.get("action")), rule.get("resource", "*"), rule.get("effect")
