"""A VM that is reset cannot be told from a new one, whatever its last script did to it."""

import sys
from pathlib import Path

import pytest

from toolweave import Engine
from toolweave_sandbox.host.launching import cache_folder
from toolweave_sandbox.process.module import load_guest
from toolweave_sandbox.process.vm import Vm
from toolweave_sandbox.wire import SETTINGS, Event, State, frame

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each script gets a new VM")

TABLES = slice(2 << 20, 4 << 20)


@pytest.fixture
async def guest():
    # An engine compiles it, in a process with no threads.
    async with Engine():
        return load_guest(cache_folder())


def run(vm, code):
    settings = frame(Event.SETTINGS, 0, SETTINGS.pack(bytes(32), 64 << 20, 10, 1 << 20))
    events = settings + frame(Event.SCRIPT, 0, code.encode())
    vm.open_inbox(len(events))[:] = events
    return vm.step()


def memory_of(vm):
    return vm._bytes[: vm._size]


@pytest.mark.parametrize("byte", [0x00, 0x01, 0xFF])
async def test_every_byte_is_put_back(guest, byte):
    vm = Vm(*guest)
    image, memory = vm.take_image(), memory_of(vm)
    assert run(vm, "'x'.repeat(1e4).split('')") is State.RETURNED
    # As a guest would that had got the better of QuickJS. It also lies about how much it has used.
    for part in memory[: TABLES.start], memory[TABLES.stop :]:
        part[:] = bytes([byte]) * len(part)
    assert vm.reset(image)
    new = Vm(*guest)
    assert bytes(memory) == bytes(memory_of(new))


async def test_the_tables_cannot_be_written(guest):
    vm = Vm(*guest)
    spans = [line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines()]
    assert [f"{vm._base + TABLES.start:x}-{vm._base + TABLES.stop:x}", "r--p"] in spans


@pytest.mark.parametrize("code", ["new Uint8Array(2e7).length", "exit()"])
async def test_one_that_has_grown_or_trapped_is_not_reset(guest, code):
    vm = Vm(*guest)
    image = vm.take_image()
    assert run(vm, code) is State.RETURNED
    assert not vm.reset(image)


async def test_a_script_uses_the_same_fuel_and_memory_after_any_other():
    code = "return Array.from({length: 3000}, (_, n) => ({n, text: `${n / 7}`})).length"
    async with Engine(max_workers=1) as engine:
        used = set()
        for before in "1", "'x'.repeat(1e6)", "new Uint8Array(2e7).length", "exit()", "(function f() { f() })()":
            usage = (await engine.run(code)).usage
            used.add((usage.fuel, usage.peak_memory))
            await engine.run(before)
    assert len(used) == 1
