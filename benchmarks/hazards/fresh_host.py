"""Take a measurement in a new process, since a peak of memory lasts as long as its process."""

import asyncio
import multiprocessing
import traceback
from collections.abc import Callable, Coroutine
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any, TypeVar, cast

from hazards.meters import resident_bytes

Finding = TypeVar("Finding")

# A host past either has failed already, and is stopped to spare the machine.
_LONGEST_SECONDS = 120
_MOST_RESIDENT_BYTES = 2 * 10**9
_POLL_SECONDS = 0.05


class HostError(Exception):
    """The host raised, died or had to be stopped."""


def in_fresh_host(measure: Callable[[], Coroutine[Any, Any, Finding]]) -> Finding:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    host = context.Process(target=_serve, args=(measure, sender))
    with sender:
        host.start()
    give_up_at = monotonic() + _LONGEST_SECONDS
    try:
        while not receiver.poll(_POLL_SECONDS):
            if monotonic() > give_up_at:
                raise HostError(f"the host gave no answer in {_LONGEST_SECONDS} s")
            if resident_bytes(host.pid) > _MOST_RESIDENT_BYTES:
                raise HostError(f"the host was stopped on passing {_MOST_RESIDENT_BYTES // 10**6} MB")
        answer = receiver.recv()
    except EOFError:
        raise HostError("the host died") from None
    finally:
        host.kill()
        host.join()
        receiver.close()
    if isinstance(answer, HostError):
        raise answer
    return cast(Finding, answer)


def _serve(measure: Callable[[], Coroutine[Any, Any, object]], sender: Connection) -> None:
    try:
        sender.send(asyncio.run(measure()))
    except Exception as error:
        traceback.print_exc()
        sender.send(HostError(f"{type(error).__name__}: {error}"))
