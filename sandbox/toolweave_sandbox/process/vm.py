"""One QuickJS instance, driven through the mailbox in its memory.

The mailbox is a C struct with the script's state and six buffers, or boxes: the inbox, which takes a step's events,
and `OUTPUT`, `REQUESTS`, `VALUE`, `REPORT` and the attachments, which the step fills.
"""

import ctypes
import mmap
import struct
from collections.abc import Callable
from typing import Any

import wasmtime
from wasmtime import _ffi  # For the unchecked calls, which cost far less than its public ones.

from toolweave_sandbox.wire import MAX_BLOB_NAME_BYTES, ProtocolError, State
from toolweave_system.machine import drop_pages, make_read_only, prefer_huge_pages

_WORD = struct.Struct("<I")
_BUFFER = struct.Struct("<III")  # address, length, capacity
# Offsets in guest/c/mailbox.c.
_STATE = 0
_PEAK_MEMORY = 4
_INBOX = 8
OUTPUT = 20
REQUESTS = 32
VALUE = 44
REPORT = 56
_ATTACHMENTS = 68
_FETCH = 80
_FETCH_ASK, _NO_BLOB = 0, -1

# Between these lie the guest's tables, which are only read, and by few scripts.
_STACK_TOP, _DATA_START = 2 << 20, 4 << 20
_ADDRESS_SPACE = 1 << 32
# The guest's allocator enforces the limit on the heap. Wasmtime's cap backs it up, leaving room for the stack,
# the tables, the static data and the guest's reserves.
_MEMORY_OVERHEAD = 14 << 20

_AMPLE_FUEL = 1 << 40
# So much of the stack is cleared in place at a reset. The rest is seldom used, and is handed back to the system.
_USUAL_STACK = 64 << 10

_STATES = list(State)
_TRAP_POINTER = ctypes.POINTER(_ffi.wasm_trap_t)
_TRAP_STATES = {wasmtime.TrapCode.OUT_OF_FUEL: State.OVER_FUEL, wasmtime.TrapCode.STACK_OVERFLOW: State.OVER_STACK}


def _raw(function: wasmtime.Func) -> Any:
    return ctypes.byref(function._func)  # noqa: SLF001 (the unchecked call takes the raw function)


def _wrapped(kind: Any, pointer: Any) -> Any:
    return kind._from_ptr(pointer)  # noqa: SLF001 (the unchecked call gives raw errors and traps)


class Vm:
    """A fresh VM. It serves one script, and another only once it has been reset."""

    def __init__(self, engine: wasmtime.Engine, module: wasmtime.Module) -> None:
        self._store = wasmtime.Store(engine)
        self._context = self._store._context()  # noqa: SLF001 (the unchecked calls take the raw store)
        # Where its memory cannot be mapped from the module, filling it takes fuel.
        self._store.set_fuel(_AMPLE_FUEL)
        exports: Any = wasmtime.Instance(self._store, module, []).exports(self._store)
        self._step, self._reserve = _raw(exports["step"]), _raw(exports["reserve"])
        self._memory, self._exports = exports["memory"], exports
        self._stack_pointer = exports["__stack_pointer"]
        self._size: int = self._memory.data_len(self._store)
        self._first_size = self._size
        self._base = ctypes.addressof(self._memory.data_ptr(self._store).contents)
        self._bytes = memoryview((ctypes.c_ubyte * _ADDRESS_SPACE).from_address(self._base)).cast("B")
        self._fuel, self._memory_limit = _AMPLE_FUEL, 0
        self._fuel_left, self._trap = ctypes.c_uint64(), _TRAP_POINTER()
        self._fuel_left_pointer, self._trap_pointer = ctypes.byref(self._fuel_left), ctypes.byref(self._trap)
        self._mailbox: int = exports["mailbox"](self._store)
        self._peak_memory_at = self._word(self._mailbox + _PEAK_MEMORY)
        self._first_peak = self.peak_memory
        self._fetch: Callable[[bytes], bytes] | None = None
        self._can_fetch, self._blob = False, b""
        # A reset leaves the tables alone, so nothing may write to them.
        self._can_reset = make_read_only(self._base + _STACK_TOP, _DATA_START - _STACK_TOP)
        prefer_huge_pages(self._base + self._size, _ADDRESS_SPACE - self._size)

    def close(self) -> None:
        self._store.close()

    def take_image(self) -> bytes:
        """Copy the static data and the heap of a VM that has not run. All that follows them is zero."""
        return bytes(self._bytes[_DATA_START : self._size]).rstrip(b"\0")

    def reset(self, image: bytes) -> bool:
        """Put every byte of the VM back as it began, and say whether that could be done.

        It costs far less than a new VM, whose pages must each be mapped again. A script can change only the VM's memory
        and stack pointer, and nothing here depends on what the guest says. The limits are set anew for each script, and
        the function that fetches stays in its table but finds nothing.
        """
        if not self._can_reset or self._memory.data_len(self._store) != self._first_size:
            return False
        if self._stack_pointer.value(self._store) != _STACK_TOP:
            return False
        image_end, stack_start = _DATA_START + len(image), _STACK_TOP - _USUAL_STACK
        # Only a guess at how far the next script will go. Those pages are cleared, and the rest are dropped.
        used_end = min(image_end + max(self.peak_memory - self._first_peak, 0), self._size - 1)
        used_end += mmap.PAGESIZE - used_end % mmap.PAGESIZE
        self._bytes[_DATA_START:image_end] = image
        ctypes.memset(self._base + image_end, 0, used_end - image_end)
        ctypes.memset(self._base + stack_start, 0, _USUAL_STACK)
        self._fetch, self._blob = None, b""
        self._set_fuel(_AMPLE_FUEL)
        return drop_pages(self._base, stack_start) and drop_pages(self._base + used_end, self._size - used_end)

    def set_limits(self, fuel: int, memory: int) -> None:
        self._set_fuel(fuel)
        if memory != self._memory_limit:
            self._memory_limit = memory
            self._store.set_limits(memory_size=memory + _MEMORY_OVERHEAD)

    def _set_fuel(self, fuel: int) -> None:
        self._fuel = fuel
        self._store.set_fuel(fuel)

    def allow_fetching(self, fetch: Callable[[bytes], bytes]) -> None:
        """Give the guest its only function: one that gets a blob by its name. See guest/c/mailbox.c."""
        self._fetch = fetch
        self.prepare_fetching()

    def prepare_fetching(self) -> None:
        """Put that function in place, which is best done ahead of a script. It finds nothing until it is allowed."""
        if self._can_fetch:
            return
        self._can_fetch = True

        def call(phase: int, address: int, length: int) -> int:
            if not self._fetch:
                return _NO_BLOB
            view = self._view(address % _ADDRESS_SPACE, length % _ADDRESS_SPACE)
            if phase == _FETCH_ASK:
                self._blob = self._fetch(bytes(view[:MAX_BLOB_NAME_BYTES]))
            else:
                view[:], self._blob = self._blob, b""
            return len(self._blob)

        word = wasmtime.ValType.i32
        function = wasmtime.Func(self._store, wasmtime.FuncType([word(), word(), word()], [word()]), call)
        self._exports["__indirect_function_table"].set(self._store, self._word(self._mailbox + _FETCH), function)

    def open_inbox(self, length: int) -> memoryview | State:
        """Give the place for the next batch of events, or the state in which the VM ended for lack of one."""
        _WORD.pack_into(self._bytes, self._mailbox + _INBOX + 4, length)
        if length > self._word(self._mailbox + _INBOX + 8) and (state := self._call(self._reserve)):
            return state
        return self.read(_INBOX)

    def step(self) -> State:
        """Run the guest on the events in the inbox, until the script waits or ends."""
        return self._call(self._step)

    def read(self, box: int) -> memoryview:
        """Give a view of what a box holds, without copying it."""
        address, length, _ = _BUFFER.unpack_from(self._bytes, self._mailbox + box)
        return self._view(address, length)

    def attachments(self) -> list[memoryview]:
        """Give a view of each large value that the script stored."""
        return [self._view(address, length) for address, length, _ in _BUFFER.iter_unpack(self.read(_ATTACHMENTS))]

    def clear(self, box: int) -> None:
        _WORD.pack_into(self._bytes, self._mailbox + box + 4, 0)

    def copy_while_running(self, box: int) -> bytes:
        """Copy a box from another thread. The guest only appends to it, but may move it to do so."""
        while True:
            address, length, _ = _BUFFER.unpack_from(self._bytes, self._mailbox + box)
            # The store belongs to the running thread, so the kernel checks these bounds: this process is ending.
            content = bytes(self._bytes[address : address + length])
            if _WORD.unpack_from(self._bytes, self._mailbox + box)[0] == address:
                return content

    @property
    def fuel_used(self) -> int:
        _ffi.wasmtime_context_get_fuel(self._context, self._fuel_left_pointer)
        return self._fuel - self._fuel_left.value

    @property
    def peak_memory(self) -> int:
        return self._word(self._peak_memory_at)

    def _word(self, address: int) -> int:
        """Read a word at an address that was known before any script ran."""
        word: int = _WORD.unpack_from(self._bytes, address)[0]
        return word

    def _view(self, address: int, length: int) -> memoryview:
        """Give a view of the guest's memory. Every address that the guest gives is checked here."""
        if address + length > self._size:
            self._size = self._memory.data_len(self._store)
            if address + length > self._size:
                raise ProtocolError("the guest points outside its memory")
        return self._bytes[address : address + length]

    def _call(self, function: Any) -> State:
        """Call a function of the guest, and give the state that it leaves the script in."""
        # `Func.__call__` looks up and checks types each time, which costs more than a short step.
        if error := _ffi.wasmtime_func_call_unchecked(self._context, function, None, 0, self._trap_pointer):
            raise _wrapped(wasmtime.WasmtimeError, error)
        state = _STATES[self._word(self._mailbox + _STATE)]
        if self._trap:
            self._can_reset = False
            trap_code = _wrapped(wasmtime.Trap, self._trap).trap_code
            # The guest traps on purpose to end at once, and sets its state first.
            if not state:
                return _TRAP_STATES.get(trap_code, State.TRAPPED)
        return state
