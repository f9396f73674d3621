"""A worker process: it runs one script at a time, each in a VM that was made fresh while it was idle."""

import _thread
import re
import sys
import time
from pathlib import Path
from typing import NoReturn

import wasmtime

from toolweave_sandbox.process.module import THREAD_STACK, load_guest
from toolweave_sandbox.process.vm import OUTPUT, REPORT, REQUESTS, VALUE, Vm
from toolweave_sandbox.wire import (
    ALLOTMENT,
    HEADER,
    LATE_REQUEST_BYTES,
    MAX_VALUE_BYTES,
    Command,
    Notice,
    State,
    frame,
    split_frames,
)
from toolweave_system.interfaces import AWAKE_SECONDS, HostLink
from toolweave_system.machine import yield_processor
from toolweave_system.worker_process import serve

_OUTPUT_FRAME_BYTES = 1 << 18
_LINE_END = re.compile(b"\n")
_JOINED_BYTES = 1 << 16
_DONE = frame(Notice.DONE)


class WorkerProcess:
    """The worker's main loop: it reads the host's commands, runs each step in the VM, and sends back its frames.

    A supervisor makes one, with its first VM, and never runs it. Each worker is forked with a copy, and shares every
    page of it that it does not write to.
    """

    def __init__(self, engine: wasmtime.Engine, module: wasmtime.Module, host: HostLink) -> None:
        self._host, self._channel, self._incoming = host, host.socket, host.incoming
        self._engine, self._module, self._vm = engine, module, Vm(engine, module)
        self._image = self._vm.take_image()
        self._preload = b""
        self._in_step = self._last_run_could_fetch = False
        # Whether the last answer came quickly, and whether the last script did.
        self._has_quick_answers = self._has_quick_scripts = False
        self._sending = _thread.allocate_lock()

    def run(self) -> NoReturn:
        """Serve the host on a thread with a large stack, until the host dies or stops this worker."""
        self._host.run(self._serve, self._send_output_and_exit, THREAD_STACK)

    def _serve(self) -> None:
        while header := self._incoming.read(HEADER.size):
            kind, number, length = HEADER.unpack(header)
            if kind == Command.STEP:
                self._step(length)
            elif kind == Command.BEGIN:
                self._vm.set_limits(*ALLOTMENT.unpack(self._incoming.read(length)))
                if number:
                    self._vm.allow_fetching(self._fetch)
                self._last_run_could_fetch = bool(number)
            elif kind == Command.PRELOAD:
                if self._preload:
                    self._renew_vm()
                self._preload = self._incoming.read(length)
                self._load_ahead()
            elif kind == Command.ABANDON:
                self._renew_vm()
                self._load_ahead()

    def _renew_vm(self) -> None:
        if not self._vm.reset(self._image):
            self._vm.close()
            self._vm = Vm(self._engine, self._module)

    def _load_ahead(self) -> None:
        """Give a fresh VM the data that the host sent ahead."""
        inbox = self._vm.open_inbox(len(self._preload))
        assert isinstance(inbox, memoryview)
        inbox[:] = self._preload
        self._vm.step()
        if self._last_run_could_fetch:
            self._vm.prepare_fetching()

    def _step(self, length: int) -> None:
        """Read `length` bytes of events into the VM, run it, and send the step's frames."""
        inbox = self._vm.open_inbox(length)
        if isinstance(inbox, State):
            state = inbox
            # The VM has no room for the events, so they are read and dropped.
            while length and (dropped := self._incoming.read(min(length, _JOINED_BYTES))):
                length -= len(dropped)
        else:
            self._incoming.readinto(inbox)
            self._in_step = True
            state = self._vm.step()
        with self._sending:
            self._in_step = False
            self._send(self._describe_step(state))
            self._vm.clear(OUTPUT)
            self._vm.clear(REQUESTS)
        if state:
            self._renew_vm()
            self._load_ahead()
            self._has_quick_scripts = self._await_command(self._has_quick_scripts)
        else:
            self._has_quick_answers = self._await_command(self._has_quick_answers)

    def _fetch(self, name: bytes) -> bytes:
        """Get a blob from the host, in the middle of a step."""
        with self._sending:
            self._channel.sendall(frame(Notice.FETCH, 0, name))
        _, _, length = HEADER.unpack(self._incoming.read(HEADER.size))
        return self._incoming.read(length)

    def _await_command(self, expects_it_soon: bool) -> bool:
        """Wait for the host's next command, and say whether it came soon. If that is expected, wait without sleeping.

        Waking from sleep takes about as long as a quick tool.
        """
        deadline = time.perf_counter() + AWAKE_SECONDS
        while expects_it_soon and time.perf_counter() < deadline:
            if self._host.has_input(wait=False):
                return True
            yield_processor()
        self._host.has_input(wait=True)
        return time.perf_counter() < deadline

    def _describe_step(self, state: State) -> list[bytes | memoryview]:
        """Give the frames that tell the host what a step did, from SUMMARY to DONE."""
        vm = self._vm
        value = vm.read(VALUE) if state is State.RETURNED else b""
        if len(value) > MAX_VALUE_BYTES:
            state, value = State.OVER_VALUE, b""
        parts: list[bytes | memoryview] = [frame(Notice.SUMMARY, state, ALLOTMENT.pack(vm.fuel_used, vm.peak_memory))]
        if output := vm.read(OUTPUT):
            parts += _output_frames(output)
        if state is State.WAITING:
            return [*parts, vm.read(REQUESTS), _DONE]
        late = split_frames(vm.read(REQUESTS))
        parts.append(b"".join(frame(kind, number, payload[:LATE_REQUEST_BYTES]) for kind, number, payload in late))
        if state in (State.RETURNED, State.THREW) and (report := vm.read(REPORT)):
            parts += HEADER.pack(Notice.REPORT, 0, len(report)), report
        attachments = vm.attachments() if state is State.RETURNED else []
        if value or attachments:
            size = len(value) + sum(map(len, attachments))
            parts += HEADER.pack(Notice.VALUE, len(value), size), value, *attachments
        return [*parts, _DONE]

    def _send(self, parts: list[bytes | memoryview]) -> None:
        if sum(map(len, parts)) < _JOINED_BYTES:
            parts = [b"".join(parts)]
        for part in parts:
            self._channel.sendall(part)

    def _send_output_and_exit(self) -> NoReturn:
        with self._sending:
            try:
                if self._in_step:
                    output = self._vm.copy_while_running(OUTPUT)
                    summary = frame(Notice.SUMMARY, State.STOPPED, ALLOTMENT.pack(0, self._vm.peak_memory))
                    self._send([summary, *_output_frames(output), _DONE])
            finally:
                self._host.exit()


def _output_frames(lines: bytes | memoryview) -> list[bytes | memoryview]:
    """Frame lines of output in parts, so that the host reads a flood over many turns of its event loop."""
    parts: list[bytes | memoryview] = []
    rest = memoryview(lines)
    while rest:
        line_end = _LINE_END.search(rest, _OUTPUT_FRAME_BYTES)
        size = line_end.end() if line_end else len(rest)
        parts += HEADER.pack(Notice.OUTPUT, 0, size), rest[:size]
        rest = rest[size:]
    return parts


def main() -> NoReturn:
    """Begin the process that `launching.launch` started. Its second argument is the cache's folder."""
    serve(lambda host: WorkerProcess(*load_guest(Path(sys.argv[2])), host).run)
