"""What the operating system holds a worker to, should a script ever get out of wasm."""

import errno
import mmap
import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from toolweave_system.interfaces import POSSIBLE_WALLS, WORKER_MEMORY, Wall

assert sys.platform != "win32"

# Memory, waiting, signals to itself, and the descriptors that it already has.
_SYSTEM_CALLS = """
    brk munmap mremap futex poll ppoll sched_yield restart_syscall clock_gettime gettimeofday getrandom getpid gettid
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack read recvfrom sendto close exit exit_group
"""
# DONTNEED, FREE and HUGEPAGE. Some others act on the whole machine, for root.
_MEMORY_ADVICE = (4, 8, 14)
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
    _LIMITS[resource.RLIMIT_DATA] = WORKER_MEMORY


class Walls:
    """Some walls, made ready so that a forked worker has little to do. Each page that it touches is copied for it."""

    def __init__(self, walls: Wall) -> None:
        self._of_thread: list[Callable[[], object]] = []
        self._of_process: list[Callable[[], object]] = []
        if walls & (Wall.NO_NEW_PRIVS | Wall.LANDLOCK):
            from py_landlock.prctl import set_no_new_privs

            self._of_thread.append(set_no_new_privs)
        if Wall.LANDLOCK in walls:
            from py_landlock import restrict_self

            # Closed at once, since a rule that was added to it would hold for later workers.
            ruleset = _landlock_ruleset()
            self._of_thread += partial(restrict_self, ruleset, None), partial(os.close, ruleset)
        if Wall.RLIMITS in walls:
            for name, most in _LIMITS.items():
                _, hard = resource.getrlimit(name)
                limit = most if hard == resource.RLIM_INFINITY else min(most, hard)
                self._of_process.append(partial(resource.setrlimit, name, (limit, limit)))
        if Wall.SECCOMP in walls:
            self._of_process.append(_seccomp_filter().load)

    def apply_to_thread(self) -> None:
        """Apply those that hold only for this thread and the ones that it starts. Call it while there is no other."""
        for apply in self._of_thread:
            apply()

    def apply_to_process(self) -> None:
        """Apply those that hold for every thread. After this, no more threads can start."""
        for apply in self._of_process:
            apply()


def find_walls() -> Wall:
    """Find the walls that work on this machine, by trying each in a process that is thrown away.

    A worker that then fails to apply one ends, and runs no script.
    """
    if sys.platform == "linux":
        # Loaded here, so that they are loaded only once.
        with suppress(Exception):
            _seccomp_filter()
        with suppress(Exception):
            from py_landlock import get_abi_version

            get_abi_version()
    if not (trial := os.fork()):
        found = Wall(0)
        for wall in POSSIBLE_WALLS:
            with suppress(Exception):
                one = Walls(wall)
                one.apply_to_thread()
                one.apply_to_process()
                found |= wall
        os._exit(found)
    status = os.waitstatus_to_exitcode(os.waitpid(trial, 0)[1])
    return Wall(max(status, 0))


def _landlock_ruleset() -> Any:
    """Make a ruleset with no rule, which denies all that this kernel lets it: files, TCP and signals to others."""
    from py_landlock import RulesetAttr, abi, create_ruleset, get_abi_version

    version, handled = get_abi_version(), RulesetAttr()
    handled.handled_access_fs = abi.get_supported_fs(version)
    handled.handled_access_net, handled.scoped = abi.get_supported_net(version), abi.get_supported_scope(version)
    return create_ruleset(handled)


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
