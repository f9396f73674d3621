"""The JavaScript modules that a host grants to its scripts."""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

import msgspec

from toolweave._storage.blobs import blob_name
from toolweave_bridge.errors import UsageError

_MAX_MODULE_BYTES = 8 << 20
# As npm has them, with a scope or a path, and "node:" names.
_NAME = re.compile(r"[\w@][\w@./:-]{0,213}", re.ASCII)


class Modules(msgspec.Struct, frozen=True):
    """The modules that a run may import."""

    # The name of each one's blob, by the name that a script imports.
    blobs: dict[str, str] = {}
    # By blob, the source as a JSON string. A run that goes on from its journal may find it only in its session.
    sources: dict[str, bytes] = {}
    paths: tuple[Path, ...] = ()


NO_MODULES = Modules()


def may_import(code: str) -> bool:
    """Say whether a script looks as if it imports. A wrong yes costs only a copy of each module in its session."""
    return bool(re.search(r"\b(?:import|require)\b", code))


def read_modules(granted: object) -> Modules:
    """Read the files of `Engine(modules=)`. Raise `UsageError` for one that cannot be a module."""
    if granted is None:
        return NO_MODULES
    if not (isinstance(granted, Mapping) and all(isinstance(path, str | os.PathLike) for path in granted.values())):
        raise UsageError('`modules` maps names to files, such as {"yaml": "js-yaml.mjs"}')
    blobs, sources, paths = {}, {}, []
    for name, given in granted.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(
                f'A module\'s name is what a script imports, such as "yaml" or "@scope/name", not {name!r}'
            )
        paths.append(Path(os.path.expanduser(given)).absolute())  # noqa: PTH111 (pathlib's raises for an unknown user)
        source = msgspec.json.encode(_read_source(name, paths[-1]))
        blobs[name] = blob_name("module", source)
        sources[blobs[name]] = source
    return Modules(blobs, sources, tuple(paths))


def _read_source(name: str, path: Path) -> str:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            cause = "it is not a file. Name a package's bundle, which is one ES or UMD file"
        elif status.st_size > _MAX_MODULE_BYTES:
            cause = f"it takes {status.st_size:,} bytes, and a module may take 8 MiB"
        elif (source := path.read_text("utf-8-sig")).strip():
            return source
        else:
            cause = "it is empty"
    except OSError as error:
        cause = error.strerror or str(error)
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except ValueError as error:
        cause = str(error)
    raise UsageError(f"Cannot grant the module {name} from {path}: {cause}")
