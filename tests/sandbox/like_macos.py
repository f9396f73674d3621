"""A supervisor that meets what macOS is documented or reported to do differently. It is no substitute for a Mac."""

import multiprocessing.connection  # noqa: F401
import os
import resource
import sys

import wasmtime
from wasmtime import _ffi

_set_limit, _new_instance = resource.setrlimit, wasmtime.Instance
_supervisor, _uses_mach_ports = os.getpid(), True


def _refuse_data_limit(name, limits):
    if name == resource.RLIMIT_DATA:
        raise ValueError("current limit exceeds maximum limit")
    _set_limit(name, limits)


def _note_mach_ports(config, is_enabled):
    global _uses_mach_ports
    _uses_mach_ports = is_enabled


def _panic_after_fork(*arguments):
    if _uses_mach_ports and os.getpid() != _supervisor:
        os._exit(1)
    return _new_instance(*arguments)


def main():
    sys.platform = "darwin"
    # As after `ulimit -n unlimited`.
    os.sysconf = lambda name: 2**63 - 1
    resource.setrlimit = _refuse_data_limit
    _ffi.wasmtime_config_macos_use_mach_ports_set = _note_mach_ports
    wasmtime.Instance = _panic_after_fork

    from toolweave_sandbox.process import worker

    worker.main()
