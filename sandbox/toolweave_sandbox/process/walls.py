"""What the operating system holds a worker to, should a script ever get out of wasm."""

import errno
import mmap
import os
import resource
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from toolweave_sandbox.wire import Wall

# Memory, waiting, signals to itself, and the descriptors that it already has.
_SYSTEM_CALLS = """
    brk munmap mremap futex poll ppoll sched_yield restart_syscall clock_gettime gettimeofday getrandom getpid gettid
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack read recvfrom sendto close exit exit_group
"""
# DONTNEED, FREE, HUGEPAGE and POPULATE_WRITE. Some others act on the whole machine, for root.
_MEMORY_ADVICE = (4, 8, 14, 23)
_LIMITS = {
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_FSIZE: 0,
    resource.RLIMIT_MEMLOCK: 0,
    resource.RLIMIT_NPROC: 0,
    # `poll` refuses more descriptors than this.
    resource.RLIMIT_NOFILE: 1,
}
# macOS refuses a limit below the address space already mapped, which on Arm starts at hundreds of GiB.
if sys.platform != "darwin":
    # The largest VM, with room for Python and for what crosses the socket.
    _LIMITS[resource.RLIMIT_DATA] = 3 << 30


def apply_thread_walls(walls: Wall) -> None:
    """Apply the walls that hold only for this thread and those that it starts. Call it while there is no other."""
    if Wall.NO_NEW_PRIVS in walls:
        from py_landlock.prctl import set_no_new_privs

        set_no_new_privs()
    if Wall.LANDLOCK in walls:
        from py_landlock import Landlock

        # With no rule, it denies all that this kernel lets it: files, TCP, and signals to other processes.
        Landlock(strict=False).apply()


def apply_process_walls(walls: Wall) -> None:
    """Apply the walls that hold for every thread. After this, no more threads can start."""
    if Wall.RLIMITS in walls:
        for name, most in _LIMITS.items():
            _, hard = resource.getrlimit(name)
            limit = most if hard == resource.RLIM_INFINITY else min(most, hard)
            resource.setrlimit(name, (limit, limit))
    if Wall.SECCOMP in walls:
        _seccomp_filter().load()


def find_walls() -> Wall:
    """Find the walls that work on this machine, by trying each in a process that is thrown away.

    A worker that then fails to apply one ends, and runs no script.
    """
    if sys.platform == "linux":
        # Loaded here, so that no worker has to.
        with suppress(Exception):
            _seccomp_filter()
        with suppress(Exception):
            from py_landlock import get_abi_version

            get_abi_version()
    if not (trial := os.fork()):
        found = Wall(0)
        for wall in Wall if sys.platform == "linux" else [Wall.RLIMITS]:
            with suppress(Exception):
                apply_thread_walls(wall)
                apply_process_walls(wall)
                found |= wall
        os._exit(found)
    status = os.waitstatus_to_exitcode(os.waitpid(trial, 0)[1])
    return Wall(max(status, 0))


@cache
def _seccomp_filter() -> Any:
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    rules.set_attr(seccomp.Attr.CTL_TSYNC, 1)
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    for name in _SYSTEM_CALLS.split():
        rules.add_rule(seccomp.ALLOW, name)
    # The guest's machine code is already mapped, so no more is ever needed.
    for name in ("mmap", "mprotect"):
        rules.add_rule(seccomp.ALLOW, name, seccomp.Arg(2, seccomp.MASKED_EQ, mmap.PROT_EXEC, 0))
    for advice in _MEMORY_ADVICE:
        rules.add_rule(seccomp.ALLOW, "madvise", seccomp.Arg(2, seccomp.EQ, advice))
    return rules
