import os
import random
import socket
import time
from contextlib import suppress

_PORTS_PER_WORKER = 500
# Shuffled, so that two test runs on one machine seldom want the same port.
_unused = iter(random.sample(range(_PORTS_PER_WORKER), _PORTS_PER_WORKER))


def free_port():
    """Find a port that stays free: the kernel hands out only higher ones, and each test worker has its own range."""
    first = 11000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) * _PORTS_PER_WORKER
    for port in _unused:
        with suppress(OSError), socket.create_server(("127.0.0.1", first + port)):
            return first + port
    raise OSError("This worker has used all its ports")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The wait ran out"
        time.sleep(0.02)
