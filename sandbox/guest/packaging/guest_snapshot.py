"""Run the prelude once, and write the memory that it leaves back into the module."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wasmtime
from guest_compiler import DATA_START, TABLES_START
from guest_tables import pack_tables

_PREAMBLE = 8
_MEMORY_SECTION, _DATA_SECTION, _DATA_COUNT_SECTION = 5, 11, 12
_I32_CONST, _END = b"\x41", b"\x0b"
# Most scripts stay within these 8 MiB. A VM whose memory has not grown is reset, which costs less than a new one.
_LEAST_PAGES = 128
# Offsets in c/mailbox.c.
_INBOX, _REPORT = 8, 56


def take_snapshot(module: bytes, prelude: Path) -> bytes:
    """Return a module that starts where the prelude ended, and has its tables."""
    image, pages = _run_prelude(module, prelude)
    tables = pack_tables()
    if TABLES_START + len(tables) > DATA_START:
        raise RuntimeError("The tables have outgrown their room")
    # The stack holds nothing between calls.
    replaced = {
        _MEMORY_SECTION: b"\x01\x00" + _leb128(max(pages, _LEAST_PAGES)),
        _DATA_COUNT_SECTION: b"\x02",
        _DATA_SECTION: b"\x02" + _segment(TABLES_START, tables) + _segment(DATA_START, image),
    }
    sections = ((kind, replaced.get(kind, body)) for kind, body in _sections(module))
    return module[:_PREAMBLE] + b"".join(bytes([kind]) + _leb128(len(body)) + body for kind, body in sections)


def _segment(address: int, content: bytes) -> bytes:
    return b"\x00" + _I32_CONST + _leb128(address) + _END + _leb128(len(content)) + content


def _run_prelude(module: bytes, prelude: Path) -> tuple[bytes, int]:
    store = wasmtime.Store()
    # Instantiating with no imports is also the check that the module needs none.
    exports: Any = wasmtime.Instance(store, wasmtime.Module(store.engine, module), []).exports(store)
    memory = exports["memory"]
    exports["_initialize"](store)
    exports["open_inbox"](store)
    mailbox = exports["mailbox"](store)

    def buffer(offset: int) -> tuple[int, ...]:
        return struct.unpack("<III", memory.read(store, mailbox + offset, mailbox + offset + 12))

    paths = sorted(prelude.rglob("*.js"))
    files = "".join(f"{path.relative_to(prelude.parent).as_posix()}\0{path.read_text('utf-8')}\0" for path in paths)
    memory.write(store, struct.pack("<I", len(files.encode())), mailbox + _INBOX + 4)
    if len(files.encode()) > buffer(_INBOX)[2]:
        exports["reserve"](store)
    memory.write(store, files.encode(), buffer(_INBOX)[0])
    end = exports["setup"](store)
    address, length, _ = buffer(_REPORT)
    if length:
        raise RuntimeError(f"The prelude failed: {memory.read(store, address, address + length).decode()}")
    return bytes(memory.read(store, DATA_START, end)), memory.size(store)


def _sections(module: bytes) -> Iterator[tuple[int, bytes]]:
    at = _PREAMBLE
    while at < len(module):
        kind, size, shift = module[at], 0, 0
        while True:
            at += 1
            size |= (module[at] & 0x7F) << shift
            shift += 7
            if module[at] < 0x80:
                break
        yield kind, module[at + 1 : at + 1 + size]
        at += 1 + size


def _leb128(number: int) -> bytes:
    """Always five bytes, a form that is valid both signed and unsigned."""
    return bytes((number >> shift) & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))
