"""Turning the guest into machine code, and loading that. Loading runs it, so each source is checked first.

There are three sources, tried in this order: the copy that `toolweave compile` put in the package, the user's private
cache, and a compilation that is not kept.
"""

import hashlib
import os
import zlib
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, BinaryIO

import wasmtime
from wasmtime import _ffi

from toolweave_sandbox.paths import GUEST
from toolweave_system import files
from toolweave_system.machine import target_triple
from toolweave_system.worker_process import run_apart

# QuickJS's guard watches only the stack in linear memory. These are large enough that it trips first.
WASM_STACK = 32 << 20
THREAD_STACK = 40 << 20


class GuestUnavailable(Exception):
    """The guest cannot be compiled, or a compiled copy cannot be used. The message says why."""


def load_guest(cache: Path) -> tuple[wasmtime.Engine, wasmtime.Module]:
    """Give the compiled guest, from the first source that can be used."""
    engine = _new_engine()
    with suppress(GuestUnavailable):
        return engine, _load_installed(engine)
    with suppress(OSError, GuestUnavailable, wasmtime.WasmtimeError):
        return engine, _load_cached(engine, cache)
    return engine, _load_afresh(engine)


def install_guest() -> Path:
    """Compile the guest into the package, for every user and every processor of this architecture. Give its path."""
    target = _installed_path()
    target.parent.mkdir(exist_ok=True)
    if not target.parent.is_symlink():
        target.parent.chmod(0o755)
    _require_trusted(target.parent)
    # Those of an earlier release, which its uninstaller did not know of.
    for stale in target.parent.iterdir():
        if stale.stem != target.stem:
            stale.unlink()
    _save(target, is_for_all=True)
    return target


def check_installed_guest() -> Path:
    """Give the path of the copy in the package. Raise `GuestUnavailable` if this user here would not load it."""
    _load_installed(_new_engine())
    return _installed_path()


def _file_name() -> str:
    return f"{hashlib.sha256(GUEST.read_bytes()).hexdigest()[:32]}.cwasm"


def _installed_path() -> Path:
    return GUEST.with_name("compiled") / _file_name()


def _load_installed(engine: wasmtime.Engine) -> wasmtime.Module:
    if not os.path.lexists(GUEST.with_name("compiled")):
        raise GuestUnavailable("there is none")
    path = _installed_path()
    try:
        _require_trusted(path.parent)
        # Checked and loaded by its descriptor, so that nobody can swap the file in between.
        with open(path, "rb", opener=partial(files.open_file, follow_link=False)) as file:
            _require_trusted(path, file.fileno())
            if not files.is_sealed(file.fileno()):
                raise GuestUnavailable(f"{path} lacks the sticky bit, which shows that no script wrote it")
            if path.with_suffix(".crc").read_bytes() != _checksum(file.read()):
                raise GuestUnavailable(f"{path} is damaged")
            return _load(engine, file)
    except FileNotFoundError:
        raise GuestUnavailable("there is none for this release") from None
    except (OSError, wasmtime.WasmtimeError) as error:
        raise GuestUnavailable(" ".join(str(error).split())) from error


def _require_trusted(path: Path, file: int | None = None) -> None:
    """Refuse what someone could write who could not change the package's own code."""
    if (found := files.permissions_of(path, file)).is_link:
        raise GuestUnavailable(f"{path} is a link")
    if not (found.is_own or found.is_systems or found.owner == files.permissions_of(GUEST.parent.resolve()).owner):
        raise GuestUnavailable(f"{path} belongs to neither root, this user nor the package's owner")
    if found.others_can_write:
        raise GuestUnavailable(f"{path} can be written by others than its owner")


def _load_cached(engine: wasmtime.Engine, cache: Path) -> wasmtime.Module:
    """Load the guest from the cache, first compiling it if it is missing or damaged."""
    cache.mkdir(files.PRIVATE_FOLDER, parents=True, exist_ok=True)
    # Checked and used from inside, so that whoever may write above it cannot swap it in between.
    with chdir(cache):
        if files.permissions_of(cache).is_link or not (_is_private(Path()) and files.can_hold_code(Path())):
            raise GuestUnavailable(f"{cache} is not private, or cannot hold code")
        compiled = Path(_file_name())
        # Wasmtime refuses a file from another version or processor, but does not notice damaged code.
        with suppress(OSError, wasmtime.WasmtimeError):
            if _is_private(compiled) and compiled.with_suffix(".crc").read_bytes() == _checksum(compiled.read_bytes()):
                return _load(engine, compiled)
        _save(compiled, is_for_all=False)
        return _load(engine, compiled)


def _is_private(path: Path) -> bool:
    """Say whether only this user can write to a path."""
    found = files.permissions_of(path)
    return found.is_own and not (found.is_link or found.others_can_write) and os.access(path, os.W_OK)


def _load_afresh(engine: wasmtime.Engine) -> wasmtime.Module:
    """Compile the guest for this start alone. In a container, no folder may be both writable and executable."""
    # Every worker maps it, so none may ever change it.
    if file := files.unchangeable_file(partial(_compile_into, is_portable=False)):
        return _load(engine, file)
    with TemporaryFile() as scratch:
        _compile_into(scratch, is_portable=False)
        scratch.seek(0)
        return wasmtime.Module.deserialize(engine, scratch.read())


def _load(engine: wasmtime.Engine, file: Path | BinaryIO) -> wasmtime.Module:
    def deserialize(source: str | bytes) -> wasmtime.Module:
        if isinstance(source, bytes):
            return wasmtime.Module.deserialize(engine, source)
        return wasmtime.Module.deserialize_file(engine, source)

    return files.load_code(file, deserialize)


def _new_engine(*, is_portable: bool = False) -> wasmtime.Engine:
    config = wasmtime.Config()
    if is_portable:
        # With a named target, wasmtime uses none of the optional instructions that this processor has.
        config.target = target_triple()
    config.consume_fuel = True
    config.max_wasm_stack = WASM_STACK
    # Wasmtime aborts unless this is the larger, and its Python package has no public setter.
    _ffi.wasmtime_config_async_stack_size_set(config.ptr(), WASM_STACK + (1 << 20))
    # The worker keeps one view of the VM's memory.
    config.memory_may_move = False
    # With Mach ports, wasmtime panics when a forked child calls wasm. Other systems ignore this.
    config.macos_use_mach_ports = False
    return wasmtime.Engine(config)


def _save(target: Path, *, is_for_all: bool) -> None:
    """Compile the guest into a file, and put its checksum beside it. A reader never finds a part of the file."""
    draft, mode = target.with_suffix(f".{os.urandom(8).hex()}"), 0o644 if is_for_all else files.PRIVATE_FILE
    try:
        with open(draft, "x+b", opener=partial(files.open_file, mode=mode)) as file:
            _compile_into(file, is_portable=is_for_all)
            if is_for_all:
                files.seal(file.fileno())
            os.fsync(file.fileno())
            file.seek(0)
            checksum = _checksum(file.read())
        files.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    target.with_suffix(".crc").write_bytes(checksum)
    target.with_suffix(".crc").chmod(0o644)


def _compile_into(file: IO[bytes], *, is_portable: bool) -> None:
    def write() -> None:
        machine_code = wasmtime.Module(_new_engine(is_portable=is_portable), GUEST.read_bytes()).serialize()
        file.write(machine_code)
        file.flush()

    if status := run_apart(write):
        cause = f"was killed by signal {-status}, perhaps for lack of memory" if status < 0 else "failed"
        raise GuestUnavailable(f"the guest's compiler {cause}")


def _checksum(machine_code: bytes | bytearray) -> bytes:
    return b"%08x" % zlib.crc32(machine_code)
