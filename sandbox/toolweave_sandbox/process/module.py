"""Compile the guest for this machine once, and load it from a private cache after that."""

import hashlib
import os
import stat
import zlib
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import multiprocess
import wasmtime
from wasmtime import _ffi

from toolweave_sandbox.paths import GUEST

# QuickJS's guard watches only the stack in linear memory. These are large enough that it trips first.
WASM_STACK = 32 << 20
THREAD_STACK = 40 << 20


def load_guest(cache: Path) -> tuple[wasmtime.Engine, wasmtime.Module]:
    """Give the compiled guest. If the cache is not private or cannot be used, compile it in a temporary folder."""
    with ExitStack() as stack:
        with suppress(OSError):
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Checked and used from inside, so that whoever may write above it cannot swap it in between.
            stack.enter_context(chdir(cache))
            if _is_private(Path()) and not cache.is_symlink():
                return _load_from_here()
        stack.enter_context(chdir(stack.enter_context(TemporaryDirectory())))
        return _load_from_here()


def _is_private(path: Path) -> bool:
    """Say whether only this user can write to a path. Loading a compiled module runs its machine code."""
    status = path.lstat()
    return status.st_uid == os.geteuid() and not stat.S_IMODE(status.st_mode) & 0o022 and os.access(path, os.W_OK)


def _load_from_here() -> tuple[wasmtime.Engine, wasmtime.Module]:
    """Load the compiled guest from the working directory, first compiling it if it is missing or damaged."""
    engine = _new_engine()
    compiled = Path(f"{hashlib.sha256(GUEST.read_bytes()).hexdigest()[:32]}.cwasm")
    # Wasmtime refuses a file from another version or processor, but does not notice damaged code.
    with suppress(OSError, wasmtime.WasmtimeError):
        if _is_private(compiled) and compiled.with_suffix(".crc").read_bytes() == _checksum(compiled.read_bytes()):
            return engine, wasmtime.Module.deserialize_file(engine, str(compiled))
    # The compiler starts threads, and a process that forks must have none.
    compiler = multiprocess.get_context("fork").Process(target=_compile, args=(compiled,))
    compiler.start()
    compiler.join()
    compiler.close()
    return engine, wasmtime.Module.deserialize_file(engine, str(compiled))


def _new_engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.consume_fuel = True
    config.max_wasm_stack = WASM_STACK
    # Wasmtime aborts unless this is the larger, and its Python package has no public setter.
    _ffi.wasmtime_config_async_stack_size_set(config.ptr(), WASM_STACK + (1 << 20))
    # The worker keeps one view of the VM's memory.
    config.memory_may_move = False
    # With Mach ports, wasmtime panics when a forked child calls wasm. Other systems ignore this.
    config.macos_use_mach_ports = False
    return wasmtime.Engine(config)


def _compile(target: Path) -> None:
    machine_code = wasmtime.Module(_new_engine(), GUEST.read_bytes()).serialize()
    partial = target.with_suffix(f".{os.getpid()}")
    with partial.open("wb") as file:
        partial.chmod(0o600)
        file.write(machine_code)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(target)
    target.with_suffix(".crc").write_bytes(_checksum(machine_code))


def _checksum(machine_code: bytes | bytearray) -> bytes:
    return b"%08x" % zlib.crc32(machine_code)
