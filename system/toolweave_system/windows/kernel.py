"""The calls into Windows that Python does not offer: job objects, file locks and access lists."""

import ctypes
import msvcrt
import subprocess
import sys
import weakref
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p, sizeof
from ctypes.wintypes import BOOL, BYTE, DWORD, HANDLE, LPCWSTR, LPWSTR, WORD
from functools import cache
from typing import Any

assert sys.platform == "win32"

_kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
_INVALID_HANDLE = HANDLE(-1).value


def _bind(function: Any, result: Any, *arguments: Any) -> Any:
    """Declare a function that fails by giving zero or an invalid handle, so that it raises `OSError`."""

    def check(returned: int | None, *_: object) -> int:
        if not returned or returned == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        return returned

    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_close = _bind(_kernel.CloseHandle, BOOL, HANDLE)

# Job objects.

_create_job = _bind(_kernel.CreateJobObjectW, HANDLE, c_void_p, LPCWSTR)
_set_job = _bind(_kernel.SetInformationJobObject, BOOL, HANDLE, ctypes.c_int, c_void_p, DWORD)
_assign_to_job = _bind(_kernel.AssignProcessToJobObject, BOOL, HANDLE, HANDLE)
_terminate_job = _bind(_kernel.TerminateJobObject, BOOL, HANDLE, DWORD)
_open_process = _bind(_kernel.OpenProcess, HANDLE, DWORD, BOOL, DWORD)
_allocate = _bind(_kernel.VirtualAlloc, c_void_p, c_void_p, c_size_t, DWORD, DWORD)
_free = _bind(_kernel.VirtualFree, BOOL, c_void_p, c_size_t, DWORD)

CREATE_SUSPENDED = 0x4
_LIMIT_ACTIVE_PROCESS, _LIMIT_PROCESS_MEMORY, _DIE_ON_EXCEPTION, _KILL_ON_CLOSE = 0x8, 0x100, 0x400, 0x2000
_EXTENDED_LIMITS = 9
# PROCESS_TERMINATE, PROCESS_SET_QUOTA and PROCESS_SUSPEND_RESUME.
_PROCESS_RIGHTS = 0x1 | 0x100 | 0x800
_RESERVE_AND_COMMIT, _RELEASE, _READ_WRITE = 0x3000, 0x8000, 0x4


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("scheduling", DWORD * 2),
        ("transfers", ctypes.c_uint64 * 6),
        ("process_memory", c_size_t),
        ("other_memory", c_size_t * 3),
    )


class Job:
    """A job object: a process and all that it starts. Windows can kill them when this process ends, however it does."""

    def __init__(self, *, memory: int | None = None, ends_with_host: bool = True) -> None:
        """With `memory`, the job takes a single process, which may commit so many bytes."""
        self._handle = _create_job(None, None)
        # Only once nothing refers to it, so that no thread can use a handle that has become another's.
        weakref.finalize(self, _close, self._handle).atexit = False
        limits = _JobLimits(flags=_KILL_ON_CLOSE if ends_with_host else 0)
        if memory:
            limits.flags |= _LIMIT_ACTIVE_PROCESS | _LIMIT_PROCESS_MEMORY | _DIE_ON_EXCEPTION
            limits.processes, limits.process_memory = 1, memory
        _set_job(self._handle, _EXTENDED_LIMITS, byref(limits), sizeof(limits))

    def start(
        self, command: str | list[str], flags: int, *, waits: bool = False, **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Start a process with three pipes. It is in the job before it runs, so nothing that it starts is outside.

        One that `waits` for its input by itself is not suspended meanwhile, so it ends if this process dies just then.
        """
        pipe, flags = subprocess.PIPE, flags | (0 if waits else CREATE_SUSPENDED)
        process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=pipe, creationflags=flags, **options)
        try:
            handle = _open_process(_PROCESS_RIGHTS, False, process.pid)
            try:
                _assign_to_job(self._handle, handle)
                # `Popen` has closed the handle of the thread, which the documented way would need.
                if not waits and ctypes.windll.ntdll.NtResumeProcess(HANDLE(handle)):
                    raise OSError(0, "the process cannot be resumed")
            finally:
                _close(handle)
        except BaseException:
            with process:
                process.kill()
            raise
        return process

    def kill(self) -> None:
        _terminate_job(self._handle, 1)


def can_commit(size: int) -> bool:
    """Say whether this process may have so much more memory. None of it is touched."""
    try:
        _free(_allocate(None, size, _RESERVE_AND_COMMIT, _READ_WRITE), 0, _RELEASE)
    except OSError:
        return False
    return True


# Files.

_create_file = _bind(_kernel.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
_lock_file = _bind(_kernel.LockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, c_void_p)
_unlock_file = _bind(_kernel.UnlockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, c_void_p)

_FAIL_AT_ONCE, _EXCLUSIVE = 0x1, 0x2


class _Position(ctypes.Structure):
    """OVERLAPPED."""

    _fields_ = (("internal", c_size_t * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


class _Attributes(ctypes.Structure):
    """SECURITY_ATTRIBUTES."""

    _fields_ = (("length", DWORD), ("descriptor", c_void_p), ("inherits", BOOL))


def create_file(path: str, access: int, sharing: int, disposition: int, options: int, *, is_private: bool) -> int:
    """Call CreateFile, and give the handle. A private file is only for this user, administrators and the system."""
    attributes = _Attributes(sizeof(_Attributes), _private_descriptor() if is_private else None, False)
    handle: int = _create_file(path, access, sharing, byref(attributes), disposition, options, None)
    return handle


def lock_byte(file: int, offset: int, *, shared: bool) -> None:
    flags = _FAIL_AT_ONCE | (0 if shared else _EXCLUSIVE)
    _lock_file(msvcrt.get_osfhandle(file), flags, 0, 1, 0, byref(_Position(offset=offset)))


def unlock_byte(file: int, offset: int) -> None:
    _unlock_file(msvcrt.get_osfhandle(file), 0, 1, 0, byref(_Position(offset=offset)))


# Users and access lists. A user or group is known by the text of its security identifier.

_open_token = _bind(_security.OpenProcessToken, BOOL, HANDLE, DWORD, c_void_p)
_read_token = _bind(_security.GetTokenInformation, BOOL, HANDLE, ctypes.c_int, c_void_p, DWORD, c_void_p)
_spell_identifier = _bind(_security.ConvertSidToStringSidW, BOOL, c_void_p, c_void_p)
_parse_descriptor = _bind(
    _security.ConvertStringSecurityDescriptorToSecurityDescriptorW, BOOL, LPCWSTR, DWORD, c_void_p, c_void_p
)
_get_entry = _bind(_security.GetAce, BOOL, c_void_p, DWORD, c_void_p)
_get_user_name = _bind(_security.GetUserNameW, BOOL, LPWSTR, c_void_p)

_THIS_PROCESS, _TOKEN_QUERY, _TOKEN_USER = -1, 0x8, 1
_FILE_OBJECT, _OWNER_AND_LIST = 1, 0x1 | 0x4
_ALLOWS, _INHERIT_ONLY = 0, 0x8
_EVERYONE, _ALL_RIGHTS = "S-1-1-0", 0xFFFFFFFF


class _AccessList(ctypes.Structure):
    """ACL."""

    _fields_ = (("revision", WORD), ("size", WORD), ("count", WORD))


class _AccessEntry(ctypes.Structure):
    """ACCESS_ALLOWED_ACE, which the identifier follows."""

    _fields_ = (("kind", BYTE), ("flags", BYTE), ("size", WORD), ("rights", DWORD))


def user_name() -> str:
    name = ctypes.create_unicode_buffer(257)
    _get_user_name(name, byref(DWORD(len(name))))
    return name.value


@cache
def this_user() -> str:
    token, found = HANDLE(), (c_size_t * 32)()
    _open_token(_THIS_PROCESS, _TOKEN_QUERY, byref(token))
    try:
        _read_token(token, _TOKEN_USER, found, sizeof(found), byref(DWORD()))
    finally:
        _close(token)
    return _identifier_at(found[0])


def owner_and_grants(path: str) -> tuple[str, list[tuple[str, int]]]:
    """Give a file's owner, and each user or group that has rights on it, with those rights."""
    owner, entries, descriptor = c_void_p(), c_void_p(), c_void_p()
    if failure := _security.GetNamedSecurityInfoW(
        path, _FILE_OBJECT, _OWNER_AND_LIST, byref(owner), None, byref(entries), None, byref(descriptor)
    ):
        raise ctypes.WinError(failure)
    try:
        # A file system such as FAT knows of neither.
        grants = list(_grants_at(entries.value)) if entries.value else [(_EVERYONE, _ALL_RIGHTS)]
        return _identifier_at(owner.value) if owner.value else _EVERYONE, grants
    finally:
        _kernel.LocalFree(descriptor)


def _grants_at(entries: int) -> Iterator[tuple[str, int]]:
    for number in range(_AccessList.from_address(entries).count):
        _get_entry(entries, number, byref(address := c_size_t()))
        entry = _AccessEntry.from_address(address.value)
        if entry.kind == _ALLOWS and not entry.flags & _INHERIT_ONLY:
            yield _identifier_at(address.value + sizeof(entry)), entry.rights


def _identifier_at(address: int) -> str:
    _spell_identifier(address, byref(text := LPWSTR()))
    try:
        return text.value or ""
    finally:
        _kernel.LocalFree(text)


@cache
def _private_descriptor() -> c_void_p:
    rights = f"D:P(A;;FA;;;SY)(A;;FA;;;BA)(A;;FA;;;{this_user()})"
    _parse_descriptor(rights, 1, byref(descriptor := c_void_p()), None)
    return descriptor


def is_console(descriptor: int) -> bool:
    try:
        return bool(_kernel.GetConsoleMode(HANDLE(msvcrt.get_osfhandle(descriptor)), byref(DWORD())))
    except OSError:
        return False
