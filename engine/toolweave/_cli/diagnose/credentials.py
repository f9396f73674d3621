"""The credentials that this machine holds, gathered so that `toolweave diagnose` can mask them in others' text.

Any configured value may be one, whatever its name. So a value counts unless it is short or plainly something else.
"""

import json
import os
import re
import sqlite3
import warnings
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import platformdirs

from toolweave._audit.masking import Mask
from toolweave._storage.urls import read_url
from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.secrecy import MASK
from toolweave_bridge.values.encoding import to_valid_unicode
from toolweave_mcp.config.clients.base import ConfigFile
from toolweave_mcp.config.dialects import servers_in
from toolweave_mcp.config.places import credentials_folder
from toolweave_mcp.config.reading import members, names, parse, read_bytes

# A shorter value would turn up in ordinary text. The first is for one that its name or place shows to be secret.
_MIN_SECRET, _MIN_OTHER = 4, 8

_SECRET_WORDS = r"token|secret|pass(?:word|wd|phrase)|(?:api|access|private|secret)[_-]?key|authorization|cookie"
# In a conversation, `key` and `auth` are ordinary words.
_SECRET_MEMBER = re.compile(rf"(?:{_SECRET_WORDS})$", re.I)
_SECRET_SETTING = re.compile(r"token|secret|key|pass|pwd|credential|auth(?!or(?!iz))|cookie|security|sig|_pat$", re.I)
_PLAIN_VARIABLE = re.compile(
    r"_|(?:OLD)?PWD|HOME|HOSTNAME|USER|LOGNAME|SHELL|LANG(?:UAGE)?|LC_\w+|TZ|(?:COLOR)?TERM(?:_PROGRAM)?|LS_COLORS"
    r"|XDG_\w+|(?:MAN|PYTHON|LD_LIBRARY_)?PATH|VIRTUAL_ENV\w*|CONDA_DEFAULT_ENV|NO_PROXY|TOOLWEAVE_MODEL"
    r"|PG(?:HOST|USER|DATABASE|SSLMODE)|USER(?:NAME|PROFILE|DOMAIN\w*)|(?:LOCAL)?APPDATA|PATHEXT|PROCESSOR_\w+|OS",
    re.I,
)
_PLAIN_KEYS = {
    *("type", "description", "protocol", "cwd", "roots", "passEnv", "envFile", "secret", "rate", "auth", "ask"),
    *("exposure", "toolExposure", "includeTools", "excludeTools", "readOnly"),
}
_PLAIN_OAUTH_KEYS = {"clientName", "clientRegistration", "grant", "scope"}
# A switch, an option, a reference, an npm package or a program's file.
_PLAIN_VALUE = re.compile(
    r"(?i:true|false|none|null)|--[a-z-]+|\$\{[\w:]+\}|@[a-z-]+/[a-z-]+(?:@[\w.]+)?|[\w./-]+\.(?:py|[mc]?js|ts|sh)"
)

# The first form has a password that may not be percent-encoded. Digits in its place are a port.
_USER_INFO = r"[^\s/?#:\[\"<>]*+:(?!\d+[/?#])[^\s@\"<>]{0,256}+(?:@[^\s/?#@\"<>]*+(?=@))*|[^\s/?#\"<>]*"
_URL = re.compile(rf"(?<![\w+.-])([A-Za-z][\w+.-]*+://)(?:({_USER_INFO})@)?([^\s/?#\"'<>]*)([^\s\"'<>]*)")
_WEBHOOK = re.compile(r"\bhooks\.|webhook", re.I)
_QUOTED = r""""((?:\\.|[^"\\\n])*+)"|'([^'\n]*+)'|`([^`$\n]*+)`"""
_PAIR = re.compile(rf"""(?<![\w-])(?=([\w-]++)(?:["']?[ \t]*+[:=][ \t]*+| )(?:{_QUOTED}|([^\s"',;&]{{1,4096}})))""")
# A line of a .env file, which may stand inside JSON.
_VARIABLE_LINE = re.compile(r"(?<![A-Z0-9_])([A-Z][A-Z0-9_]*+)[ \t]*+=[ \t]*+(?=((?:(?!\\[nr]).){1,4096}))")
_SCHEME = re.compile(r"\b(Bearer|Basic|Token) ([\w.~+/=-]+)", re.I)
_KNOWN_SHAPE = re.compile(
    r"(?<![\w-])(?:(?:sk-|sk_live_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|hf_)(?=[\w-]*\d)[\w-]{16,}"
    r"|eyJ[\w-]++\.[\w-]++\.[\w-]++)|(?<=PRIVATE KEY-----)[\w\s+/=]{32,}"
)
_LONG_WORD = re.compile(r"[\w+=-]{20,}", re.ASCII)


class Credentials:
    """Gathers values that may be credentials, and masks them as they are, escaped, in base64 and in hex."""

    def __init__(self) -> None:
        self._forms: set[str] = set()
        self._mask: Mask | None = None
        # A file may name another, or itself.
        self._files_read: set[str] = set()

    def mask(self, secret_names: Collection[str] = ()) -> Mask:
        """Give a mask for the values so far, and for the members that have these names."""
        return Mask(secret_names, dict.fromkeys(self._forms, 0))

    def masked(self, message: str) -> str:
        """Mask the known values in an error's text, and whatever else looks like a credential."""
        self._mask = self._mask or self.mask()
        return without_lookalikes(self._mask.text(to_valid_unicode(message)))

    def add_secret(self, value: str, shortest: int = _MIN_SECRET) -> None:
        """Add a value that is known to be secret, and each of its lines."""
        lines = (line for line in map(str.strip, value.splitlines()) if len(line) >= _MIN_OTHER)
        for one in (value.strip(), *lines):
            if len(one) >= shortest and one not in MASK:
                self._forms.update(_encodings(to_valid_unicode(one)))
                self._mask = None

    def add_setting(self, name: str, value: Any) -> None:
        """Add a configured value, or all those inside it, with the parts that a program may take out of each."""
        if isinstance(value, dict):
            for key, member in value.items():
                self.add_setting(name if name == "security" else str(key), member)
        elif isinstance(value, list):
            for before, item in zip(["", *value], value, strict=False):
                # After these stands a module or a package, which an error about it must be able to name.
                if before not in ("-m", "-y") or not re.fullmatch(r"[a-z_.-]+", str(item)):
                    self.add_setting(before if str(before).startswith("-") else name, item)
        elif type(value) in (str, int):
            self._add_whole(name, str(value))
            self._add_parts(str(value))

    def add_found_in(self, data: Any, name: str = "") -> None:
        """Add what a conversation's data shows to be a credential, by its name or its shape."""
        if isinstance(data, dict):
            for key, member in data.items():
                self.add_found_in(member, key)
        elif isinstance(data, list):
            for item in data:
                self.add_found_in(item)
        else:
            if type(data) in (str, int) and _SECRET_MEMBER.search(name):
                self.add_secret(str(data))
            if isinstance(data, str):
                self._add_marked(data)

    def add_assigned_in(self, text: str, secret_names: Collection[str]) -> None:
        """Add the values that a text gives to these names, or to any name such as `password`."""
        for name, *quoted, bare in _PAIR.findall(text):
            if name in secret_names or _SECRET_MEMBER.search(name):
                # Without quotes or a digit, it is more likely a variable, a type or the next word.
                self.add_secret("".join(quoted) or (bare.rstrip(".)}") if re.search(r"\d", bare) else ""))
        for name, value in _VARIABLE_LINE.findall(text):
            if _SECRET_SETTING.search(name) and not _PLAIN_VARIABLE.fullmatch(name) and not _is_path(value):
                # Whole, and without the quotes or the comment that it may have.
                for form in (value, *re.split(r"""\\?["']|\s#""", value.lstrip("\\\"'"))[:1]):
                    if not _PLAIN_VALUE.fullmatch(form.strip()):
                        self.add_secret(form)

    def add_machine(self) -> None:
        """Add what is in the environment, in the files of PostgreSQL and Temporal, and among the stored tokens."""
        for name, value in os.environ.items():
            if not _PLAIN_VARIABLE.fullmatch(name):
                self.add_setting(name, value)
        self._add_password_file(os.environ.get("PGPASSFILE") or "~/.pgpass")
        for path in (
            os.environ.get("PGSERVICEFILE") or "~/.pg_service.conf",
            os.environ.get("PGSYSCONFDIR", "") + "/pg_service.conf",
        ):
            for password in re.findall(r"^\s*\w*password\s*=(.*)", _text_of(path), re.M):
                self.add_secret(password)
        self._add_stored_tokens()

    def add_database(self, location: str) -> None:
        """Add the passwords of a database's URL, which may be malformed."""
        self._add_marked(location)
        with suppress(UsageError):
            url = read_url(location)
            for secret in url.secrets:
                self.add_secret(secret, 3)
            self._add_password_file(dict(url.parameters).get("passfile", ""))

    def add_server_file(self, path: Path, workspace: Path) -> None:
        """Add what a file of servers holds and refers to, even if it cannot be parsed. No command of it runs."""
        if not (text := _text_of(path)):
            return
        # A comment may hold an earlier token.
        self._add_marked(text)
        try:
            # The file may be one that is not being checked.
            with warnings.catch_warnings(action="ignore"):
                entries = servers_in(ConfigFile(parse(text.encode(), path), path)).entries
            for entry in entries.values():
                self.add_entry(entry)
                for file in (*names(members(entry).get("envFile")), *re.findall(r"\$\{file:([^{}]*)\}", str(entry))):
                    file = file.replace("${workspaceFolder}", str(workspace)).replace("${userHome}", "~")
                    self._add_file(os.path.expandvars(file))
        except (UsageError, RecursionError):
            self._add_unparsed(text)

    def add_entry(self, entry: Any) -> None:
        """Add the values of a server's entry, as it is written or once it is expanded."""
        for key, value in entry.items() if isinstance(entry, dict) else [("", entry)]:
            if key == "command" and isinstance(value, str):
                # Its arguments may have been pasted into it.
                self._add_parts(value.partition(" ")[2])
            elif key == "oauth":
                self.add_setting(
                    "", {name: one for name, one in members(value).items() if name not in _PLAIN_OAUTH_KEYS}
                )
            elif key not in _PLAIN_KEYS:
                self.add_setting(key, value)

    def _add_whole(self, name: str, value: str) -> None:
        is_secret = bool(_SECRET_SETTING.search(name))
        if _is_path(value):
            if is_secret:
                self._add_file(value)
        elif is_secret and not (len(value) < _MIN_OTHER and _PLAIN_VALUE.fullmatch(value)):
            self.add_secret(value)
        elif not (_PLAIN_VALUE.fullmatch(value) or _URL.fullmatch(value)):
            self.add_secret(value, _MIN_OTHER)

    def _add_parts(self, text: str) -> None:
        """Add the pieces of a configured text: of a command line, a header, a URL or a variable's default."""
        self._add_marked(text)
        for _, user, _, rest in _URL.findall(text):
            self.add_secret(unquote(user.partition(":")[0]), _MIN_OTHER)
            for piece in re.split(r"[/?#&;]", rest):
                self.add_secret(unquote(piece.partition("=")[2] or piece), _MIN_OTHER)
        for name, *values in _PAIR.findall(_URL.sub("", text)):
            if _SECRET_SETTING.search(name) and not _SCHEME.match(f"{''.join(values)} x"):
                self._add_whole(name, "".join(values))
        for word in re.split(r"""[\s"',;={}]+|:-""", _URL.sub("", re.sub(r"\$\{[\w:]+\}", " ", text))):
            if not word.isalpha() or f":-{word}" in text or f"={word}" in text:
                self._add_whole("", word)

    def _add_marked(self, text: str) -> None:
        """Add what any text marks as a credential: a URL's password, a bearer's token, a key of a known shape."""
        self.add_assigned_in(text, ())
        for _, user, host, rest in _URL.findall(text):
            if ":" in user:
                for secret in (user, user.partition(":")[2]):
                    self.add_secret(secret)
                    self.add_secret(unquote(secret))
            for name, value in re.findall(r"[?&#]([\w-]+)=([^&#]+)", rest):
                if _SECRET_SETTING.search(name):
                    self.add_secret(unquote(value))
            if _WEBHOOK.search(host + rest):
                for word in _LONG_WORD.findall(rest):
                    self.add_secret(word)
        for scheme, token in _SCHEME.findall(text):
            if not (token.rstrip(".").isalpha() and token[1:].islower()):
                self.add_secret(token.rstrip("."), _MIN_OTHER)
            if scheme.lower() == "basic":
                with suppress(ValueError):
                    self.add_secret(b64decode(token, validate=True).decode().partition(":")[2])
        for key in _KNOWN_SHAPE.findall(text):
            self.add_secret(key)

    def _add_file(self, path: str) -> None:
        """Add a file that is one secret, or that has lines of NAME=value, or is JSON."""
        if path in self._files_read:
            return
        self._files_read.add(path)
        text = _text_of(path)
        if text.lstrip().startswith("{"):
            self._add_unparsed(text)
            return
        for line in text.splitlines():
            if variable := re.fullmatch(r"\s*(?:export\s+)?(\w+)\s*=\s*([^=].*)", line):
                self.add_setting(variable[1], re.sub(r"\s+#.*", "", variable[2]).strip("\"' "))
            elif not line.startswith(("#", "-----")):
                self.add_secret(line, _MIN_SECRET if line == text.strip() else _MIN_OTHER)

    def _add_unparsed(self, text: str) -> None:
        self._add_marked(text)
        for *quoted, is_key in re.findall(rf"(?:{_QUOTED})(\s*:)?", text):
            if not (is_key or _is_path(value := "".join(quoted))):
                self.add_setting("", value)

    def _add_password_file(self, path: str) -> None:
        for password in re.findall(r"^(?:(?:\\.|[^:\\\n])*+:){4}(.*)", _text_of(path), re.M):
            self.add_secret(password)

    def _add_stored_tokens(self) -> None:
        # A user with no home has neither.
        with suppress(RuntimeError):
            temporal = platformdirs.user_config_path("temporalio", appauthor=False, roaming=True) / "temporal.toml"
            self._add_unparsed(_text_of(os.environ.get("TEMPORAL_CONFIG_FILE") or temporal))
            # The SDK's store can list nothing, and makes its file when it is asked.
            store = f"{(credentials_folder() / 'oauth.sqlite3').absolute().as_uri()}?mode=ro"
            with suppress(sqlite3.Error), closing(sqlite3.connect(store, uri=True)) as database:
                for (value,) in database.execute("SELECT value FROM entries"):
                    with suppress(ValueError):
                        self.add_found_in(json.loads(value))


def without_lookalikes(text: str) -> str:
    """Mask what could be a credential that we do not know: all of a URL but its host, and long words with digits."""
    text = _URL.sub(lambda url: f"{url[1]}{url[3]}{'/…' if url[4].strip('/.,:)') else url[4]}", text)
    text = re.sub(r"\b(Bearer|Basic) [\w.~+/=-]{8,}", rf"\1 {MASK}", text)
    return _LONG_WORD.sub(lambda word: MASK if re.search(r"\d", word[0]) else word[0], text)


def _encodings(secret: str) -> Iterator[str]:
    """Give a secret, its hex, and its base64 wherever it may stand in a longer text. `Mask` undoes escapes itself."""
    yield secret
    content = secret.encode()
    if len(content) >= _MIN_OTHER:
        yield from (content.hex(), content.hex().upper())
    for before in range(3):
        # Only the digits that depend on no neighbouring byte.
        digits = b64encode(bytes(before) + content).decode()[(before * 4 + 2) // 3 : (before + len(content)) * 4 // 3]
        if len(digits) >= _MIN_OTHER:
            yield from (digits, digits.replace("+", "-").replace("/", "_"))


def _is_path(value: str) -> bool:
    """Say whether a value is the path of something that exists, or that would lie in a folder that does."""
    if not (Path(value).anchor or value.replace(os.sep, "/").startswith(("~/", "./"))) or re.search(r"[\s=\0]", value):
        return False
    path = os.path.expanduser(value)  # noqa: PTH111 (pathlib raises for a long name, and with no home)
    folder = Path(path).parent
    return os.path.exists(path) or (str(folder) != folder.anchor and os.path.isdir(folder))  # noqa: PTH110, PTH112


def _text_of(path: str | Path) -> str:
    """Read an ordinary file, or give no text. A pipe would block."""
    file = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for a long name, and with no home)
    with suppress(UsageError):
        if os.path.isfile(file):  # noqa: PTH113
            # Without its NULs, the ASCII of a UTF-16 file can be read too.
            return read_bytes(Path(file)).replace(b"\0", b"").decode("utf-8-sig", errors="ignore")
    return ""
