"""Long work in the host takes turns with the event loop."""

import asyncio
import threading
from contextvars import ContextVar

import pytest

from toolweave_bridge.slicing import Pacer, checkpoint, sliced, sliced_once


class Spinner:
    """Work that goes on until it is told to stop."""

    def __init__(self):
        self.steps, self.should_stop, self.has_unwound = 0, False, threading.Event()

    def __call__(self):
        try:
            while not self.should_stop:
                checkpoint()
                self.steps += 1
            return "stopped"
        finally:
            self.has_unwound.set()


async def test_short_work_needs_no_thread():
    assert await sliced(threading.current_thread) is threading.current_thread()


@pytest.mark.parametrize("start", [sliced, sliced_once])
async def test_the_loop_goes_on_beside_long_work(start):
    work = Spinner()
    asyncio.get_running_loop().call_later(0.05, setattr, work, "should_stop", True)
    assert await start(work) == "stopped"


async def test_cancelled_work_stops():
    work = Spinner()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(sliced_once(work), 0.05)
    assert work.has_unwound.wait(30)


async def test_work_that_is_cancelled_before_its_turn_never_begins():
    work = Spinner()
    task = asyncio.create_task(sliced_once(work))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.sleep(0.05)
    assert work.steps == 0


async def test_many_pieces_of_work_share_the_turns_of_the_loop():
    works, turns = [Spinner() for _ in range(20)], 0
    running = asyncio.gather(*map(sliced_once, works))
    while not all(work.steps for work in works):
        await asyncio.sleep(0)
        turns += 1
    for work in works:
        work.should_stop = True
    assert await running == ["stopped"] * len(works)
    assert turns >= len(works)


async def test_work_that_blocks_holds_up_neither_the_loop_nor_other_work():
    released = threading.Event()
    assert await asyncio.gather(sliced_once(released.wait, 30), sliced_once(released.set)) == [True, None]


async def test_the_loop_may_take_a_lock_that_paused_work_holds():
    lock, work = threading.Lock(), Spinner()

    def under_lock():
        with lock:
            return work()

    running = asyncio.create_task(sliced_once(under_lock))
    while not work.steps:
        await asyncio.sleep(0)
    work.should_stop = True
    assert lock.acquire(timeout=30)
    assert await running == "stopped"


async def test_work_has_its_callers_context_and_raises_to_it():
    variable = ContextVar("variable")
    with pytest.raises(LookupError):
        await sliced_once(variable.get)
    variable.set(1)
    assert await sliced_once(variable.get) == 1


async def test_paced_jobs_keep_their_order():
    pacer, begun = Pacer(), []

    async def job(number):
        if pacer.must_wait:
            await pacer.wait()
        begun.append(number)
        threading.Event().wait(0.001)

    await asyncio.gather(*map(job, range(50)))
    assert begun == list(range(50))
