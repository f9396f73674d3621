"""A worker process: it runs one script at a time, each in a VM that was made while it was idle."""

import os
import re
import select
import signal
import socket
import threading
import time
from typing import NoReturn

import wasmtime

from toolweave_sandbox.process.module import THREAD_STACK
from toolweave_sandbox.process.vm import OUTPUT, REPORT, REQUESTS, VALUE, Vm
from toolweave_sandbox.process.walls import apply_process_walls, apply_thread_walls
from toolweave_sandbox.wire import (
    ALLOTMENT,
    HEADER,
    LATE_REQUEST_BYTES,
    MAX_VALUE_BYTES,
    Command,
    Notice,
    State,
    Wall,
    frame,
    split_frames,
)

_OUTPUT_FRAME_BYTES = 1 << 18
_LINE_END = re.compile(b"\n")
_JOINED_BYTES = 1 << 16
_DONE = frame(Notice.DONE)
_AWAKE_SECONDS = 0.0004


class WorkerProcess:
    """The worker's main loop: it reads the host's commands, runs each step in the VM, and sends back its frames."""

    def __init__(self, channel: socket.socket, engine: wasmtime.Engine, module: wasmtime.Module) -> None:
        self._channel, self._engine, self._module = channel, engine, module
        self._incoming = channel.makefile("rb")
        self._arrivals = select.poll()
        self._arrivals.register(channel, select.POLLIN)
        self._preload = b""
        self._vm = Vm(engine, module)
        self._in_step = self._has_quick_answers = self._last_run_could_fetch = False
        self._sending = threading.Lock()

    def run(self, supervisor_pipe: int, walls: Wall) -> NoReturn:
        """Serve the host on a thread with a large stack, until the supervisor dies or stops this worker.

        The main thread stays free, so the worker can end whatever the script does.
        """
        signal.signal(signal.SIGTERM, lambda *_: self._send_output_and_exit())
        threading.stack_size(THREAD_STACK)
        apply_thread_walls(walls)
        threading.Thread(target=self._serve, args=(walls,)).start()
        os.read(supervisor_pipe, 1)
        os._exit(0)

    def _serve(self, walls: Wall) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            apply_process_walls(walls)
            self._warm()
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
                    self._preload = self._incoming.read(length)
                    self._renew_vm()
                elif kind == Command.ABANDON:
                    self._renew_vm()
                    self._warm()
        finally:
            os._exit(0)

    def _renew_vm(self) -> None:
        """Replace the VM with a fresh one, and load into it the data that the host sent ahead."""
        self._vm.close()
        self._vm = Vm(self._engine, self._module)
        inbox = self._vm.open_inbox(len(self._preload))
        assert isinstance(inbox, memoryview)
        inbox[:] = self._preload
        self._vm.step()
        if self._last_run_could_fetch:
            self._vm.prepare_fetching()

    def _warm(self) -> None:
        """Touch the VM's pages ahead of the next script, until the host sends something."""
        for _ in self._vm.warm():
            if self._arrivals.poll(0):
                return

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
        if state is State.WAITING:
            self._await_answer()
        else:
            self._renew_vm()
            self._warm()

    def _fetch(self, name: bytes) -> bytes:
        """Get a blob from the host, in the middle of a step."""
        with self._sending:
            self._channel.sendall(frame(Notice.FETCH, 0, name))
        _, _, length = HEADER.unpack(self._incoming.read(HEADER.size))
        return self._incoming.read(length)

    def _await_answer(self) -> None:
        """Wait for the host's next command, without sleeping for as long as answers are quick.

        Waking from sleep takes about as long as a quick tool.
        """
        deadline = time.perf_counter() + _AWAKE_SECONDS
        while self._has_quick_answers and time.perf_counter() < deadline:
            if self._arrivals.poll(0):
                return
            os.sched_yield()
        self._arrivals.poll()
        self._has_quick_answers = time.perf_counter() < deadline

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
        try:
            with self._sending:
                if self._in_step:
                    output = self._vm.copy_while_running(OUTPUT)
                    summary = frame(Notice.SUMMARY, State.STOPPED, ALLOTMENT.pack(0, self._vm.peak_memory))
                    self._send([summary, *_output_frames(output), _DONE])
                os._exit(0)
        finally:
            os._exit(1)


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
