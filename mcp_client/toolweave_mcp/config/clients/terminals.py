"""Codex's `config.toml` and Pi's `mcp.json`. In both, a project's entry adjusts the user's of the same name."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from toolweave_mcp.config.clients.base import Client, user_folder
from toolweave_mcp.config.reading import Members, members
from toolweave_mcp.config.restrictions import Restrictions
from toolweave_mcp.config.translation import bare_reference, translated, with_texts


class Codex(Client):
    """It gives a server only a short list of variables, and those that the entry names."""

    section = ("mcp_servers",)

    @property
    def project(self) -> Path | None:
        return None if self.file.location.parent == _codex_home() else self.project_around(".codex")

    def side_paths(self) -> list[Path]:
        if self.file.location.parent.name != ".codex" and self.file.location.parent != _codex_home():
            return []
        return [_codex_home() / "config.toml", *self.in_folders(".codex/config.toml")]

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        self.adopt_entry(restrictions, entry, settings)
        for key in ("experimental_environment", "environment_id"):
            if "command" in entry and entry.get(key, "local") != "local":
                restrictions.problem = f"its `{key}` runs it elsewhere, and Toolweave would run it on this machine"

    def gateway_entry(self, command: list[str], env: Mapping[str, str], variables: Mapping[str, bool]) -> str:
        # JSON's strings and lists are also TOML's.
        values = {"command": command[0], "args": command[1:], "env_vars": [*env, *variables]}
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value]
        return "\n".join(["[mcp_servers.toolweave]", *lines])


def _codex_home() -> Path:
    return user_folder("CODEX_HOME", ".codex")


class Pi(Client):
    """Its format is ours, except that `$NAME` is a variable anywhere in `env` and `headers`."""

    @staticmethod
    def owns(location: Path) -> bool:
        return location.parent.name == ".pi" or location.parent.parts[-2:] == (".pi", "agent")

    @property
    def project(self) -> Path | None:
        return self.project_around(".pi")

    def translate(self, given: Members) -> Members:
        return translated(given | {key: with_texts(given[key], _from_pi) for key in given.keys() & {"env", "headers"}})

    def side_paths(self) -> list[Path]:
        return [] if self.project else self.in_folders(".pi/mcp.json")

    def restrict(self, restrictions: Restrictions, entry: Members, settings: Members, path: Path | None) -> None:
        # A whole entry is another server, which only shares the name.
        if not members(settings, "mcpServers", restrictions.server).keys() & {"command", "url", "type"}:
            self.adopt_entry(restrictions, entry, settings)


def _from_pi(text: str) -> str:
    """Turn `$NAME` into our form, and `$$` and `$!` into a default that is the character itself."""
    if text.startswith("!"):
        return text

    def in_our_form(found: re.Match[str]) -> str:
        if found["name"]:
            return bare_reference(found, found["name"])
        return f"${{:-{found['escaped']}}}" if found["escaped"] else found[0]

    return re.sub(r"\$\$\{|\$(?P<escaped>[$!])|\$(?P<name>[A-Za-z_]\w*)", in_our_form, text)
