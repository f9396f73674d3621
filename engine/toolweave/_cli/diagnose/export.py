"""The ZIP of `toolweave diagnose --export`.

It is built from facts that are listed here, so no configured value and no text of a server is in it. Only a session
cannot be built that way, and is masked.
"""

import json
import os
import platform
import re
import time
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from toolweave._audit.masking import Mask
from toolweave._cli.address import Address
from toolweave._cli.diagnose.checks import Check
from toolweave._cli.diagnose.credentials import Credentials, without_lookalikes
from toolweave._cli.setup import Setup
from toolweave._storage.interface import is_run
from toolweave._storage.locations import storage_at
from toolweave._storage.subagents import run_of_subagent
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.policy.knowledge import scalars_in
from toolweave_bridge.tools.secrecy import MASK, PATTERN_PREFIX, masked, secret_values
from toolweave_bridge.values.encoding import NotJson, decode_start, encode, to_valid_unicode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_mcp.config.entries import ApiEntry
from toolweave_mcp.config.loading import ConfiguredServer
from toolweave_mcp.config.reading import members, names
from toolweave_sandbox.paths import guest_fingerprint
from toolweave_system.files import is_root, open_file

_PACKAGES = (
    *("toolweave", "wasmtime", "pyseccomp", "py-landlock", "mcp", "anyio", "click", "httpx", "httpx2", "msgspec"),
    *("pydantic", "asyncpg", "temporalio", "pydantic-ai-slim", "pillow"),
    *("langchain-core", "langgraph", "openai-agents", "onnxruntime"),
)
# Of these, the export tells only which are set.
_VARIABLES = (
    *("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR", "LD_LIBRARY_PATH"),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "TOOLWEAVE_MODEL"),
    *("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENROUTER_API_KEY", "LLAMA_BASE_URL"),
    *("PGHOST", "PGPASSWORD", "PGPASSFILE", "PGSERVICE", "PGSSLMODE", "TEMPORAL_ADDRESS", "TEMPORAL_API_KEY"),
)
_PROGRAMS = re.compile(r"npx|node|bunx?|deno|uvx?|pipx|python[\d.]{0,4}|docker|podman|(?:ba)?sh|java|dotnet")
# An entry's settings that validation has held to a number, a switch or one of our own words.
_PLAIN_SETTINGS = ("type", "protocol", "exposure", "timeout", "startup_timeout", "concurrency", "trust_hints")

# With a line's hashes, a short secret could be guessed. The seed gives what a script drew at random.
_REVEALING_MEMBERS = ("hash", "digest", "seed")
_PERSON_MEMBERS = ("principal", "reviewer")
# Masking keeps an offset for each character of a text.
_MAX_TEXT_CHARACTERS = 1 << 18
_LEFT_OUT = "[left out]"


@dataclass(frozen=True)
class Member:
    """A file in the export, and what its listing says that it holds."""

    name: str
    holds: str
    content: bytes


def fact_members(
    checks: Sequence[Check], walls: list[str] | None, setup: Setup, servers: Sequence[ConfiguredServer]
) -> list[Member]:
    """Give the members that every export has."""
    results = [{"name": c.name, "status": c.status, "summary": c.summary, "remedy": c.remedy} for c in checks]
    options = {field.name: _outline(getattr(setup, field.name)) for field in fields(setup)}
    configuration = {
        "options": options | {"mcp_errors": setup.mcp_errors},
        "servers": list(map(_server_facts, servers)),
    }
    return [
        Member("checks.json", "the results, without the text that they quote", _as_json(results)),
        Member("system.json", "versions, the platform and the walls", _as_json(_system_facts(walls))),
        Member("configuration.json", "which options and settings are used, without values", _as_json(configuration)),
    ]


def _as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _system_facts(walls: list[str] | None) -> dict[str, Any]:
    guest, packages = None, dict[str, str | None].fromkeys(_PACKAGES)
    with suppress(OSError):
        guest = guest_fingerprint()
    for name in packages:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "platform": platform.platform(),
        "processors": os.cpu_count(),
        "is_root": is_root(),
        "guest": guest,
        "walls": walls,
        "packages": packages,
        "variables_set": [name for name in _VARIABLES if os.environ.get(name) or os.environ.get(name.lower())],
    }


def _outline(value: object) -> int | bool:
    """Give how many items a value has, or else whether there is one."""
    return len(value) if isinstance(value, tuple | list | dict) else bool(value)


def _server_facts(server: ConfiguredServer) -> dict[str, Any]:
    written, entry = members(server.written), server.entry
    keys = [field.alias for field in ApiEntry.model_fields.values() if field.alias in written]
    facts: dict[str, Any] = {"name": without_lookalikes(server.name), "scope": server.scope}
    facts["keys"] = {key: _outline(written[key]) for key in keys if key}
    facts["unknown_keys"] = len(written) - len(keys)
    if entry:
        facts |= {name: getattr(entry, name) for name in _PLAIN_SETTINGS}
        if entry.command:
            facts["program"] = name if _PROGRAMS.fullmatch(name := Path(entry.command).name) else "other"
        with suppress(ValueError):
            if (scheme := urlsplit(entry.url or "").scheme) in ("http", "https"):
                facts["scheme"] = scheme
    return facts


async def session_members(address: Address, credentials: Credentials, secret_names: Collection[str]) -> list[Member]:
    """Give a session, its subagents' conversations and its runs' journals, masked. Damage in them does no harm."""
    storage, own = storage_at(*address.parts), list[bytes]()
    await storage.read(own.extend)
    header = _decoded(own[0]) if own else {}
    if header.get("type") != "session":
        raise StorageError("There is no session there")
    if "parentCall" in header:
        # Only the parent's journals tell which values are secret.
        raise StorageError("It is a subagent's session. Name its parent, whose export includes it")
    files = {"session/session.jsonl": ("THE WHOLE CONVERSATION", list(map(_decoded, own)))}
    for name in sorted(await storage.journals()):
        if is_run(name):
            member, holds = f"session/runs/{name}.jsonl", "a run's script, inputs, calls and results"
        elif run_of_subagent(name):
            member, holds = f"session/{name}.jsonl", "A SUBAGENT'S WHOLE CONVERSATION"
        else:
            continue
        content = await storage.read_journal(name) or b""
        files[member] = holds, [_decoded(line) for line in content.split(b"\n") if line]
    # One mask for all, since a conversation or a later run may repeat what only one call shows to be secret.
    mask = _mask_for([line for _, lines in files.values() for line in lines], credentials, secret_names)
    return [
        Member(to_valid_unicode(name), holds, b"".join(encode(_masked_line(line, mask)) + b"\n" for line in lines))
        for name, (holds, lines) in files.items()
    ]


def _decoded(line: bytes) -> dict[str, Any]:
    """Decode a line. One that is damaged is left out, since its secret arguments cannot be found."""
    with suppress(NotJson):
        if isinstance(value := decode_untrusted(line), dict):
            return value
    return {"damaged": _LEFT_OUT, "bytes": len(line)}


def _mask_for(lines: Sequence[dict[str, Any]], credentials: Credentials, of_tools: Collection[str]) -> Mask:
    """Give a mask for the machine's credentials, and for all that a session's lines show to be secret."""
    starts = [members(line, "data") for line in lines if line.get("type") == "start"]
    declared = {name for part in (*lines, *starts) for name in names(part.get("secret"))}.union(of_tools)
    # A pattern is for the keys of one tool's arguments, and could match every key of other data.
    plain = {name for name in declared if not name.startswith(PATTERN_PREFIX)}
    of_call: dict[str, list[str]] = {}
    for line in lines:
        if line.get("type") == "call":
            of_call[str(line.get("call"))] = names(line.get("secret"))
        if line.get("type") in ("call", "rewrite"):
            own, arguments = of_call.get(str(line.get("call")), []), line.get("data")
            # The guest cuts short the arguments of a call that a script makes as it ends, and those are kept as text.
            arguments = decode_start(arguments.encode()) if isinstance(arguments, str) else arguments
            for secret in secret_values(arguments, own):
                credentials.add_secret(secret, 3)
            line["data"] = masked(arguments, own) if own else line.get("data")
        for part in _objects_in(line):
            for secret in secret_values([part.get("arguments"), part.get("inputs")], plain):
                credentials.add_secret(secret, 3)
            for key in _PERSON_MEMBERS:
                credentials.add_setting("", _person_in(part.get(key)))
        credentials.add_found_in(line)
        for text in scalars_in(line) if plain else ():
            credentials.add_assigned_in(str(text), plain)
    return credentials.mask(plain).with_parts([start.get("inputs") for start in starts])


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _objects_in(inner)


def _person_in(value: Any) -> dict[str, Any]:
    """Give a principal or a reviewer, which some lines have as JSON text."""
    return _decoded(value.encode()) if isinstance(value, str) and value.startswith("{") else members(value)


def _masked_line(line: dict[str, Any], mask: Mask) -> Any:
    line = line | {key: _LEFT_OUT for key in _REVEALING_MEMBERS if key in line}
    if line.get("type") == "start":
        data = members(line, "data")
        line["data"] = data | {key: _LEFT_OUT for key in ("command", "plan") if key in data}
    return mask.data(_reduced(line, mask))


def _reduced(value: Any, mask: Mask, key: str = "") -> Any:
    """Copy a value without what cannot be masked by looking: principals, media, files and very long texts."""
    if key in _PERSON_MEMBERS and (person := _person_in(value)):
        return dict.fromkeys(person, MASK)
    if isinstance(value, dict):
        is_media = "mimeType" in value or "mime_type" in value or "blob" in value
        hidden = {name: _LEFT_OUT for name in ("data", "blob") if is_media and value.get(name)}
        return {name: _reduced(member, mask, name) for name, member in (value | hidden).items()}
    if isinstance(value, list):
        return [_reduced(item, mask) for item in value]
    if isinstance(value, str) and len(value) > _MAX_TEXT_CHARACTERS:
        return f"[left out: {len(value):,} characters]"
    return "\n".join(mask.script(value)) if isinstance(value, str) and key in ("source", "code") else value


def write_export(path: Path, contents: Sequence[Member]) -> None:
    """Write a new ZIP that only its owner can read, or raise `UsageError` and leave no part of it."""
    try:
        descriptor = open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            with os.fdopen(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
                for member in contents:
                    about = zipfile.ZipInfo(member.name, time.localtime()[:6])
                    about.external_attr = 0o100600 << 16
                    archive.writestr(about, member.content, zipfile.ZIP_DEFLATED)
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}") from None
