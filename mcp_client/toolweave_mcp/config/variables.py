"""From an entry as it is written to the values that it stands for."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from subprocess import TimeoutExpired
from urllib.parse import urlsplit

from toolweave_bridge.errors import UsageError
from toolweave_mcp.config.entries import ApiEntry, OAuth, ServerEntry, is_url
from toolweave_mcp.config.reading import as_text, lookalike_in, read_bytes
from toolweave_mcp.secrets import Secrets
from toolweave_system.programs import run_in_shell

_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")
# After one of these, a shell or an interpreter takes its script.
_SCRIPT_OPTION = re.compile(r"-[a-z]{0,3}c|-e|--eval")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_COMMAND_SECONDS = 30


def is_secure(url: str) -> bool:
    """Say whether a token may be sent to a URL: it uses HTTPS, or stays on this machine."""
    parts = urlsplit(url)
    return parts.scheme == "https" or parts.hostname in _LOOPBACK


def input_variable(identifier: str) -> str:
    """Name the environment variable that stands in for one of VS Code's `inputs`."""
    return re.sub(r"\W", "_", identifier).upper()


class Expander:
    """Expands an entry's `${...}` references, `~` and `!command` values, and notes the secrets among them.

    Its methods raise `UsageError`. Without `runs_commands`, a command gives empty text.
    """

    def __init__(self, workspace: Path, secrets: Secrets, *, runs_commands: bool) -> None:
        self.workspace, self.secrets, self.runs_commands = workspace, secrets, runs_commands
        # The files that values came from.
        self.files: list[Path] = []

    def entry(self, entry: ServerEntry) -> ServerEntry:
        """Give a copy of an entry with its values expanded."""
        try:
            return _Expansion(entry, self).expanded()
        except RecursionError:
            raise UsageError("the variables in its `env` refer to each other in too long a chain") from None


def host_variables(entry: ServerEntry, workspace: Path) -> dict[str, bool]:
    """Name the host's variables that an entry reads, each with whether it needs a value. They need not be set now."""
    survey = _Survey(entry, Expander(workspace, Secrets(), runs_commands=False))
    with suppress(UsageError, RecursionError):
        survey.expanded()
    return survey.host_variables


class _Expansion:
    """The expansion of one entry. A name is the host's variable, or else its default, or else the entry's own."""

    def __init__(self, entry: ServerEntry, expander: Expander) -> None:
        self._entry, self._expander, self._secrets = entry, expander, expander.secrets
        self.host_variables: dict[str, bool] = {}
        self._own_values: dict[str, str] = {}
        # The members of `env` that are being expanded, and so cannot be referred to.
        self._pending: set[str] = set()
        self._is_finding_env_file = False

    def expanded(self) -> ServerEntry:
        entry = self._entry
        roots = [self._path(root) for root in entry.roots]
        values: dict[str, object] = {}
        if entry.command:
            values = self._for_process(entry.command)
        elif entry.url:
            values = self._for_http(entry.url)
        if isinstance(entry, ApiEntry):
            values |= self._for_api(entry)
        return entry.model_copy(update={"roots": roots, **values})

    def _for_process(self, command: str) -> dict[str, object]:
        entry = self._entry
        self.host_variables |= dict.fromkeys(entry.pass_env, False)
        env = {name: os.environ[name] for name in entry.pass_env if name in os.environ}
        env |= self._from_env_file | {name: self._own_value(name) for name in entry.env}
        for name, value in env.items():
            self._secrets.remember(name, value)
        arguments = [self._argument(*pair) for pair in zip(["", *entry.args], entry.args, strict=False)]
        for before, argument in zip(["", *arguments], arguments, strict=False):
            self._secrets.note_argument(before, argument)
        program = self._path(command)
        if any("\0" in text for text in (program, *arguments, *env, *env.values())):
            raise UsageError("its `command`, `args` or `env` has a NUL character")
        if "/" not in program and os.sep not in program and (character := lookalike_in(program)):
            raise UsageError(f"its `command` has {character}. Type it again")
        return {"command": program, "args": arguments, "env": env, "cwd": entry.cwd and self._path(entry.cwd)}

    def _for_http(self, written_url: str) -> dict[str, object]:
        entry, oauth = self._entry, self._entry.oauth
        url = self._text(written_url).strip()
        headers = {name: self._value(name, value).strip() for name, value in entry.headers.items()}
        # A header whose variable is optional and not set is left out.
        headers = {name: value for name, value in headers.items() if value or not entry.headers[name].endswith(":-}")}
        if isinstance(oauth, OAuth):
            texts = {name: self._value(name, value) for name, value in oauth if isinstance(value, str)}
            self._secrets.remember("secret", texts.get("client_secret", ""))
            oauth = oauth.model_copy(update=texts)
        _check_url(url)
        if entry.auth and not is_secure(url):
            raise UsageError("a provider's token goes only to HTTPS or to this machine")
        self._secrets.note_url(url)
        self._note_variables_of(entry.headers_helper or "")
        if entry.headers_helper and self._expander.runs_commands:
            printed = self._helper_headers(entry.headers_helper, url)
            replaced = set(map(str.lower, printed))
            headers = {name: value for name, value in headers.items() if name.lower() not in replaced} | printed
        for name, value in headers.items():
            self._secrets.remember(name, value)
            if not (value.isascii() and value.isprintable()):
                found = f", and has {character}" if (character := lookalike_in(value)) else ""
                raise UsageError(f"the header {name} must be one line of ASCII{found}")
        return {"url": url, "headers": headers, "oauth": oauth}

    def _for_api(self, entry: ApiEntry) -> dict[str, object]:
        location = self._path(entry.openapi.strip())
        if is_url(location):
            self._secrets.note_url(location)
        security = {name: self._value(name, value).strip() for name, value in entry.security.items()}
        for name, value in security.items():
            self._secrets.remember("secret", value)
            if not value.isprintable():
                raise UsageError(f"the credential for {name} in its `security` must be one line of text")
        return {"openapi": location, "security": security}

    def _helper_headers(self, command: str, url: str) -> dict[str, str]:
        """Run `headersHelper`, and give the headers that it prints."""
        env = {name: self._own_value(name) for name in self._entry.env} | {"CLAUDE_CODE_MCP_SERVER_URL": url}
        output = _run("its `headersHelper`", command, env, self._entry.cwd and self._path(self._entry.cwd))
        try:
            headers = json.loads(output)
        except ValueError:
            headers = None
        if not (isinstance(headers, dict) and all(isinstance(value, str) for value in headers.values())):
            raise UsageError('its `headersHelper` must print only a JSON object, such as {"Authorization": "..."}')
        return {name: value.strip() for name, value in headers.items()}

    @cached_property
    def _from_env_file(self) -> dict[str, str]:
        if not self._entry.env_file:
            return {}
        from toolweave_mcp.config.env_file import read_env_file

        self._is_finding_env_file = True
        try:
            return read_env_file(self._file(self._entry.env_file), self._note_host_variable)
        finally:
            self._is_finding_env_file = False

    def _own_value(self, name: str) -> str:
        """Expand a member of `env`. That is done once, since it may run a command."""
        if name not in self._own_values:
            self._pending.add(name)
            self._own_values[name] = self._value(name, self._entry.env[name])
            self._pending.remove(name)
        return self._own_values[name]

    def _own_variable(self, name: str) -> str | None:
        """Give the value that `env` or `envFile` gives a name, if either does."""
        if name in self._entry.env and name not in self._pending:
            return self._own_value(name)
        return None if self._is_finding_env_file else self._from_env_file.get(name)

    def _argument(self, before: str, argument: str) -> str:
        """Expand an argument, except for the references that the program will expand itself."""
        is_script = bool(_SCRIPT_OPTION.fullmatch(before)) and len(argument.split()) > 1
        # mcp-remote reads these from its environment, which keeps a token out of the list of processes.
        is_remote_header = before == "--header" and "mcp-remote" in " ".join(
            [self._entry.command or "", *self._entry.args]
        )

        def escaped(found: re.Match[str]) -> str:
            name = found[2]
            is_ours = ":-" in name or name in self._places or name.startswith(("env:", "file:", "input:"))
            if found[1] or is_ours or name in os.environ:
                return found[0]
            if self._own_variable(name) is not None:
                is_programs_own = is_script or is_remote_header
            else:
                is_programs_own = is_script or _is_assigned(name, self._entry.args)
            return f"${found[0]}" if is_programs_own else found[0]

        return self._path(_REFERENCE.sub(escaped, argument))

    def _file(self, written_path: str) -> Path:
        self._expander.files.append(file := Path(self._path(written_path)))
        return file

    def _path(self, text: str) -> str:
        expanded = self._text(text)
        return (
            f"{Path.home()}{expanded[1:]}" if expanded == "~" or expanded.startswith(("~/", f"~{os.sep}")) else expanded
        )

    def _value(self, name: str, text: str) -> str:
        """Expand a value, which after a `!` is a command's output.

        A password may begin with `!` too, so a lone word that is no program stays as it is.
        """
        words = text[1:].split()
        if not text.startswith("!") or not words or (len(words) == 1 and not shutil.which(words[0])):
            return self._text(text)
        self._note_variables_of(text)
        if not self._expander.runs_commands:
            return ""
        output = _run(f"the command for {name}", text[1:], {}, None)
        self._secrets.remember("secret", output)
        return output

    def _text(self, text: str) -> str:
        """Expand each `${...}` in a text. `$${...}` stands for a literal one."""
        return _REFERENCE.sub(lambda found: found[0][1:] if found[1] else self._look_up(found[2]), text)

    @cached_property
    def _places(self) -> dict[str, object]:
        folder = self._expander.workspace
        places = {"workspaceFolder": folder, "workspaceFolderBasename": folder.name, "userHome": Path.home()}
        return places | {"pathSeparator": os.sep, "/": os.sep}

    def _look_up(self, reference: str) -> str:
        """Give what a reference stands for: a well-known place, a file's text or a variable."""
        if reference in self._places:
            return str(self._places[reference])
        name, has_default, default = reference.removeprefix("env:").partition(":-")
        if name.startswith("file:"):
            file = self._file(name.removeprefix("file:"))
            content = as_text(read_bytes(file), file).strip()
            self._secrets.remember("secret", content)
            return content
        if name.startswith("input:"):
            # VS Code would prompt for it.
            name = input_variable(name.removeprefix("input:"))
        value = os.environ.get(name)
        if value is None and default == f"${name}":
            # It is no variable, and may be a part of a password.
            return default
        if value is not None or has_default or (value := self._own_variable(name)) is None:
            self._note_host_variable(name, not has_default)
        if value is None and not has_default:
            return self._unset(name)
        self._secrets.remember(name, value or default)
        return value or default

    def _note_host_variable(self, name: str, is_needed: bool) -> None:
        if name:
            self.host_variables[name] = is_needed or self.host_variables.get(name, False)

    def _note_variables_of(self, command: str) -> None:
        for name in re.findall(r"\$\{?(?!CLAUDE_CODE_MCP_SERVER_)([A-Z_][A-Z0-9_]*)", command):
            if name in os.environ:
                self._note_host_variable(name, False)

    def _unset(self, name: str) -> str:
        is_in_arguments = any(f"${{{name}}}" in argument for argument in self._entry.args)
        advice = f". If the program expands it itself, write $${{{name}}}" if is_in_arguments else ""
        raise UsageError(f"the environment variable {name} is not set{advice}")


class _Survey(_Expansion):
    """An expansion that goes on past a variable that is not set, to learn all that the entry reads."""

    def _unset(self, name: str) -> str:
        return ""

    @cached_property
    def _from_env_file(self) -> dict[str, str]:
        with suppress(UsageError):
            return super()._from_env_file
        return {}


def _is_assigned(name: str, arguments: list[str]) -> bool:
    """Say whether a program's arguments give a variable its value, as `NAME=1` or `for NAME in` do."""
    word = re.escape(name)
    assignment = re.compile(rf"(?:^|[\s;(&]){word}=(?![\"']?\$\{{{word}\}})|\b(?:for|read(?: -\w+)*) {word}\b")
    return any(map(assignment.search, arguments))


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if character := lookalike_in(parts.netloc + parts.path):
        raise UsageError(f"its `url` has {character}. Type it again")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UsageError("its `url` must be like https://host/path")


def _run(label: str, command: str, env: Mapping[str, str], cwd: str | None) -> str:
    """Give what a shell command prints. An error calls it `label`, since its text and output may hold secrets."""
    try:
        status, output = run_in_shell(command, {**os.environ, **env}, cwd, _COMMAND_SECONDS)
        text = output.decode("utf-8-sig")
    except TimeoutExpired:
        raise UsageError(f"{label} took over {_COMMAND_SECONDS} s") from None
    except OSError as error:
        raise UsageError(f"{label} cannot start in {cwd or 'this folder'}: {error.strerror}") from None
    except ValueError:
        raise UsageError(f"{label} has a NUL character, or prints what is not text") from None
    if status:
        raise UsageError(f"{label} exited with {status}")
    return text.replace("\r\n", "\n").strip()
