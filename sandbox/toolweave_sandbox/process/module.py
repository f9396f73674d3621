"""Turning the guest into machine code, and loading that. Loading runs it, so each source is checked first.

There are three sources, tried in this order: the copy that `toolweave compile` put in the package, the user's private
cache, and a compilation that is not kept.
"""

import fcntl
import hashlib
import os
import platform
import stat
import sys
import zlib
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import wasmtime
from wasmtime import _ffi

from toolweave_sandbox.paths import GUEST

# QuickJS's guard watches only the stack in linear memory. These are large enough that it trips first.
WASM_STACK = 32 << 20
THREAD_STACK = 40 << 20

# The workspace tools write as this same user, but no file that they write or replace has the sticky bit.
_INSTALLED_MODE = stat.S_ISVTX | 0o444
_DESCRIPTORS = Path("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")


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
    _require_trusted(target.parent.lstat(), target.parent)
    # Those of an earlier release, which its uninstaller did not know of.
    for stale in target.parent.iterdir():
        if stale.stem != target.stem:
            stale.unlink()
    _save(target, _INSTALLED_MODE, is_portable=True)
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
        _require_trusted(path.parent.lstat(), path.parent)
        # Checked and loaded by its descriptor, so that nobody can swap the file in between.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            _require_trusted(status, path)
            if not (stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_ISVTX):
                raise GuestUnavailable(f"{path} lacks the sticky bit, which shows that no script wrote it")
            if path.with_suffix(".crc").read_bytes() != _checksum(file.read()):
                raise GuestUnavailable(f"{path} is damaged")
            return _load_open_file(engine, file)
    except FileNotFoundError:
        raise GuestUnavailable("there is none for this release") from None
    except (OSError, wasmtime.WasmtimeError) as error:
        raise GuestUnavailable(" ".join(str(error).split())) from error


def _require_trusted(status: os.stat_result, path: Path) -> None:
    """Refuse what someone could write who could not change the package's own code."""
    if stat.S_ISLNK(status.st_mode):
        raise GuestUnavailable(f"{path} is a link")
    if status.st_uid not in (0, os.geteuid(), GUEST.parent.stat().st_uid):
        raise GuestUnavailable(f"{path} belongs to neither root, this user nor the package's owner")
    if status.st_mode & 0o022:
        raise GuestUnavailable(f"{path} can be written by others than its owner")


def _load_cached(engine: wasmtime.Engine, cache: Path) -> wasmtime.Module:
    """Load the guest from the cache, first compiling it if it is missing or damaged."""
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Checked and used from inside, so that whoever may write above it cannot swap it in between.
    with chdir(cache):
        if cache.is_symlink() or not _is_private(Path()) or os.statvfs(".").f_flag & getattr(os, "ST_NOEXEC", 0):
            raise GuestUnavailable(f"{cache} is not private, or cannot hold code")
        compiled = Path(_file_name())
        # Wasmtime refuses a file from another version or processor, but does not notice damaged code.
        with suppress(OSError, wasmtime.WasmtimeError):
            if _is_private(compiled) and compiled.with_suffix(".crc").read_bytes() == _checksum(compiled.read_bytes()):
                return wasmtime.Module.deserialize_file(engine, str(compiled))
        _save(compiled, 0o600)
        return wasmtime.Module.deserialize_file(engine, str(compiled))


def _is_private(path: Path) -> bool:
    """Say whether only this user can write to a path."""
    status = path.lstat()
    return status.st_uid == os.geteuid() and not stat.S_IMODE(status.st_mode) & 0o022 and os.access(path, os.W_OK)


def _load_afresh(engine: wasmtime.Engine) -> wasmtime.Module:
    """Compile the guest for this start alone. In a container, no folder may be both writable and executable."""
    if not (hasattr(os, "memfd_create") and _DESCRIPTORS.exists()):
        with TemporaryDirectory() as folder:
            return _load_cached(engine, Path(folder))
    with os.fdopen(os.memfd_create("guest.cwasm", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb") as file:
        _compile_into(file, is_portable=False)
        # Every worker maps it, so none may ever change it.
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        return _load_open_file(engine, file)


def _load_open_file(engine: wasmtime.Engine, file: BinaryIO) -> wasmtime.Module:
    """Load a file by its descriptor, and leave no free descriptor below the one that wasmtime keeps.

    A worker closes all that lie above the supervisor's next one.
    """
    # Moved up, so that wasmtime opens it under the number that it had.
    with os.fdopen(os.dup(file.fileno()), "rb") as moved:
        file.close()
        return wasmtime.Module.deserialize_file(engine, str(_DESCRIPTORS / str(moved.fileno())))


def _new_engine(*, is_portable: bool = False) -> wasmtime.Engine:
    config = wasmtime.Config()
    if is_portable:
        # With a named target, wasmtime uses none of the optional instructions that this processor has.
        system = "apple-darwin" if sys.platform == "darwin" else "unknown-linux-gnu"
        config.target = f"{platform.machine().replace('arm64', 'aarch64')}-{system}"
    config.consume_fuel = True
    config.max_wasm_stack = WASM_STACK
    # Wasmtime aborts unless this is the larger, and its Python package has no public setter.
    _ffi.wasmtime_config_async_stack_size_set(config.ptr(), WASM_STACK + (1 << 20))
    # The worker keeps one view of the VM's memory.
    config.memory_may_move = False
    # With Mach ports, wasmtime panics when a forked child calls wasm. Other systems ignore this.
    config.macos_use_mach_ports = False
    return wasmtime.Engine(config)


def _save(target: Path, mode: int, *, is_portable: bool = False) -> None:
    """Compile the guest into a file, and put its checksum beside it. A reader never finds a part of the file."""
    partial = target.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
            _compile_into(file, is_portable=is_portable)
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
            file.seek(0)
            checksum = _checksum(file.read())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    target.with_suffix(".crc").write_bytes(checksum)
    target.with_suffix(".crc").chmod(0o644)


def _compile_into(file: BinaryIO, *, is_portable: bool) -> None:
    """Compile in a child process. The compiler starts threads, and a process that forks must have none."""
    import multiprocessing

    def write() -> None:
        machine_code = wasmtime.Module(_new_engine(is_portable=is_portable), GUEST.read_bytes()).serialize()
        file.write(machine_code)
        file.flush()

    compiler = multiprocessing.get_context("fork").Process(target=write)
    compiler.start()
    compiler.join()
    status = compiler.exitcode
    compiler.close()
    if status:
        cause = f"was killed by signal {-status}, perhaps for lack of memory" if status < 0 else "failed"
        raise GuestUnavailable(f"the guest's compiler {cause}")


def _checksum(machine_code: bytes | bytearray) -> bytes:
    return b"%08x" % zlib.crc32(machine_code)
