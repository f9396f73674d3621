"""From an entry as it is written to the values that it stands for."""

import os
import re
import shutil
import subprocess
from io import StringIO
from pathlib import Path
from urllib.parse import urlsplit

from toolweave_bridge.errors import UsageError
from toolweave_mcp.config.entries import OAuth, ServerEntry
from toolweave_mcp.config.reading import as_text, read_bytes
from toolweave_mcp.secrets import Secrets

_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_COMMAND_SECONDS = 30


def is_secure(url: str) -> bool:
    """Say whether a token may be sent to a URL: it uses HTTPS, or stays on this machine."""
    parts = urlsplit(url)
    return parts.scheme == "https" or parts.hostname in _LOOPBACK


class Expander:
    """Expands an entry's `${...}` references, `~` and `!command` values, and notes the secrets among them.

    Its methods raise `UsageError`. Without `runs_commands`, a command gives empty text.
    """

    def __init__(self, workspace: Path, secrets: Secrets, *, runs_commands: bool) -> None:
        self._workspace, self._secrets, self._runs_commands = workspace, secrets, runs_commands

    def entry(self, entry: ServerEntry) -> ServerEntry:
        """Give a copy of an entry with its values expanded."""
        roots = [self._path(root) for root in entry.roots]
        values = self._for_process(entry, entry.command) if entry.command else self._for_http(entry, entry.url or "")
        return entry.model_copy(update={"roots": roots, **values})

    def _for_process(self, entry: ServerEntry, command: str) -> dict[str, object]:
        env = {name: os.environ[name] for name in entry.pass_env if name in os.environ}
        if entry.env_file:
            from dotenv import dotenv_values

            text = self._read_text(entry.env_file)
            env |= {name: value or "" for name, value in dotenv_values(stream=StringIO(text)).items()}
        env |= {name: self._value(name, value) for name, value in entry.env.items()}
        for name, value in env.items():
            self._secrets.remember(name, value)
        arguments = [self._path(argument) for argument in entry.args]
        for before, argument in zip(["", *arguments], arguments, strict=False):
            self._secrets.note_argument(before, argument)
        return {
            "command": self._path(command),
            "args": arguments,
            "env": env,
            "cwd": entry.cwd and self._path(entry.cwd),
        }

    def _for_http(self, entry: ServerEntry, written_url: str) -> dict[str, object]:
        url = self._text(written_url).strip()
        oauth = entry.oauth
        try:
            is_valid = urlsplit(url).scheme in ("http", "https") and bool(urlsplit(url).hostname)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError("its `url` must be like https://host/path")
        if entry.auth and not is_secure(url):
            raise UsageError("a provider's token goes only to HTTPS or to this machine")
        self._secrets.note_url(url)
        headers = {name: self._value(name, value).strip() for name, value in entry.headers.items()}
        for name, value in headers.items():
            self._secrets.remember(name, value)
            if not (value.isascii() and value.isprintable()):
                raise UsageError(f"the header {name} must be one line of ASCII")
        if isinstance(oauth, OAuth):
            texts = {name: self._value(name, value) for name, value in oauth if isinstance(value, str)}
            self._secrets.remember("secret", texts.get("client_secret", ""))
            oauth = oauth.model_copy(update=texts)
        return {"url": url, "headers": headers, "oauth": oauth}

    def _read_text(self, written_path: str) -> str:
        file = Path(self._path(written_path))
        return as_text(read_bytes(file), file)

    def _path(self, text: str) -> str:
        expanded = self._text(text)
        return f"{Path.home()}{expanded[1:]}" if expanded == "~" or expanded.startswith("~/") else expanded

    def _value(self, name: str, text: str) -> str:
        """Expand a value, which after a `!` is a command's output.

        A password may begin with `!` too, so a lone word that is no program stays as it is.
        """
        words = text[1:].split()
        if not text.startswith("!") or not words or (len(words) == 1 and not shutil.which(words[0])):
            return self._text(text)
        if not self._runs_commands:
            return ""
        try:
            done = subprocess.run(
                text[1:], shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_COMMAND_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise UsageError(f"the command for {name} took over {_COMMAND_SECONDS} s") from None
        if done.returncode:
            raise UsageError(f"the command for {name} exited with {done.returncode}")
        self._secrets.remember("secret", done.stdout.strip())
        return done.stdout.strip()

    def _text(self, text: str) -> str:
        """Expand each `${...}` in a text. `$${...}` stands for a literal one."""
        return _REFERENCE.sub(lambda found: found[0][1:] if found[1] else self._look_up(found[2]), text)

    def _look_up(self, reference: str) -> str:
        """Give what a reference stands for: a well-known place, a file's text or an environment variable."""
        folder = self._workspace
        places = {"workspaceFolder": folder, "workspaceFolderBasename": folder.name, "userHome": Path.home()}
        if place := (places | {"pathSeparator": os.sep, "/": os.sep}).get(reference):
            return str(place)
        name, has_default, default = reference.removeprefix("env:").partition(":-")
        if name.startswith("file:"):
            content = self._read_text(name.removeprefix("file:")).strip()
            self._secrets.remember("secret", content)
            return content
        if name.startswith("input:"):
            # VS Code would prompt for it.
            name = re.sub(r"\W", "_", name.removeprefix("input:")).upper()
        if name not in os.environ and not has_default:
            raise UsageError(f"the environment variable {name} is not set")
        value = os.environ.get(name) or default
        self._secrets.remember(name, value)
        return value
