"""What a VM asks of the machine beneath it: a name for its kind, its processor, and its pages of memory."""

import ctypes
import mmap
import os
import sys
import time
from functools import partial

_DONT_NEED, _HUGE_PAGES = 4, 14

# Lets another process have the processor, if one is waiting for it.
if sys.platform == "win32":
    yield_processor = partial(time.sleep, 0)
else:
    yield_processor = os.sched_yield

if sys.platform == "linux":
    _libc = ctypes.CDLL(None)
    _libc.madvise.argtypes = _libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def target_triple() -> str:
    """Name this kind of machine as a compiler does."""
    import platform

    processor = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")
    system = {"darwin": "apple-darwin", "win32": "pc-windows-msvc"}.get(sys.platform, "unknown-linux-gnu")
    return f"{processor}-{system}"


def make_read_only(address: int, size: int) -> bool:
    """Forbid writing to some pages, and say whether that was done. Only where it is can `drop_pages` be used."""
    return sys.platform == "linux" and not _libc.mprotect(address, size, mmap.PROT_READ)


def drop_pages(address: int, size: int) -> bool:
    """Hand pages back, so that they read as they did when they were mapped. Say whether that was done."""
    return sys.platform == "linux" and not _libc.madvise(address, size, _DONT_NEED)


def prefer_huge_pages(address: int, size: int) -> None:
    if sys.platform == "linux":
        _libc.madvise(address, size, _HUGE_PAGES)
