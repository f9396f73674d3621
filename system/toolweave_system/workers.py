"""The host's side of worker processes: forked by a supervisor, or on Windows each spawned into a job object."""

import sys
from collections.abc import Callable

from toolweave_system.interfaces import Launched, WorkerGroup

if sys.platform == "win32":
    from toolweave_system.windows.workers import SpawnedWorkers as _Workers
else:
    from toolweave_system.posix.workers import ForkedWorkers as _Workers


def start_workers(launch: Callable[[], Launched]) -> WorkerGroup:
    """Begin a group of workers. `launch` starts a process that calls `worker_process.serve`."""
    return _Workers(launch)
