"""`Execution`: the host's side of one script on one worker. Nothing that the worker sends is trusted."""

import asyncio
import struct
from collections.abc import Sequence
from time import perf_counter
from typing import Protocol

import msgspec

from toolweave_sandbox.host.memory import Reservation, RunQuota
from toolweave_sandbox.host.messages import Answer, ExitReport, OutputItem, Program, Request, VmExit
from toolweave_sandbox.host.output import MAX_OUTPUT_FRAME_BYTES, OutputReader
from toolweave_sandbox.host.pool import Worker
from toolweave_sandbox.wire import (
    ALLOTMENT,
    CLOCK,
    HEADER,
    LINE,
    MAX_BLOB_NAME_BYTES,
    MAX_VALUE_BYTES,
    SETTINGS,
    Command,
    Event,
    FrameReader,
    Notice,
    ProtocolError,
    State,
    frame,
)

_MAX_NAME_BYTES = 1500
_MAX_FRAME_BYTES = {
    Notice.SUMMARY: ALLOTMENT.size,
    Notice.OUTPUT: MAX_OUTPUT_FRAME_BYTES,
    Notice.REQUEST: LINE.size + _MAX_NAME_BYTES + 1 + MAX_VALUE_BYTES,
    Notice.UNREADABLE: 0,
    Notice.REPORT: 32 << 20,
    Notice.VALUE: MAX_VALUE_BYTES,
    Notice.DONE: 0,
    Notice.FETCH: MAX_BLOB_NAME_BYTES,
}
# Smaller frames are bounded well enough by their count, and never wait behind another run's large ones.
_UNRESERVED_BYTES = 1 << 14
# How long a stopped worker has to send the output so far.
_SALVAGE_SECONDS = 0.04
# One step may make thousands of requests. They are taken in bursts, so that the event loop goes on.
_BURST_SECONDS = 0.01
_PAUSE_SECONDS = 0.001

_read_report = msgspec.json.Decoder(ExitReport).decode


class Listener(Protocol):
    """What an `Execution` reports to. Each method is called on the event loop, as the worker's frames are read."""

    def requested(self, request: Request) -> None:
        """The script made a request. Its answer goes into a later `Execution.deliver`."""

    def printed(self, output: list[OutputItem]) -> None:
        """The step added to the script's output, all of which is given."""

    def could_not_read(self, request_id: int) -> None:
        """The VM could not take an answer: it was too deep, too large for its memory, or had a key twice."""

    def needs_blob(self, name: str) -> None:
        """The script stands still in its step, until `Execution.give_blob`."""

    def waiting(self) -> None:
        """The step is over, and the script needs answers."""

    def ended(self, vm_exit: VmExit) -> None:
        """The step is over, and so is the script."""

    def lost(self, reason: str, *, never_began: bool) -> None:
        """The worker died or broke the protocol. With `never_began`, the script can safely start on another."""


class Execution:
    """Runs one script on one worker, a step at a time.

    In a step, the script computes until it can go no further without an answer. Host and worker alternate:

    1. The host sends one STEP frame, which holds a batch of events. The first batch has the code (`begin`), and each
       later one has answers to earlier requests (`deliver`). Each also sets the script's clock.
    2. The worker runs the VM on that batch, until the script waits or ends. Meanwhile it sends only a FETCH, if the
       script loads a large value or a module. The listener is told `needs_blob`, and calls `give_blob`.
    3. The worker sends a SUMMARY, the step's OUTPUT, and a REQUEST for each request that the script made. `_receive`
       reads them, and passes each request to `Listener.requested`. If the script has ended, its REPORT and VALUE
       follow, and that step's requests never start: they go into `VmExit.late_requests`.
    4. The worker sends DONE, which ends the step. The listener is told `waiting`, and calls `deliver` once it has
       answers, or it is told `ended`.

    Answers that become ready during a step must wait for the next. However the script ends, call `close` last.
    """

    def __init__(self, worker: Worker, quota: RunQuota, listener: Listener) -> None:
        # What the script has printed and used so far.
        self.output: list[OutputItem] = []
        self.fuel = self.peak_memory = 0
        # True from sending a STEP until reading its DONE.
        self.in_step = False
        self._worker, self._channel, self._quota = worker, worker.channel, quota
        # None once it is to be told nothing more.
        self._listener: Listener | None = listener
        self._frames = FrameReader()
        self._output_reader: OutputReader | None = None
        self._steps = self._max_open_requests = self._max_attached_bytes = 0
        self._last_request_id = -1
        # Made at the last step's SUMMARY, and filled in by the frames after it.
        self._exit: VmExit | None = None
        self._has_ended = self._is_broken = self._is_fetching = False
        # For the frame that is being read, and for all frames so far.
        self._reservation: Reservation | None = None
        self._reservations: list[Reservation] = []
        self._salvaged: asyncio.Event | None = None
        self._channel.on_data, self._channel.on_lost = self._receive, self._on_lost

    # What the run does.

    def begin(self, program: Program, clock_ms: float) -> None:
        """Start the first step, which gives the VM its limits, its data and the code."""
        commands = [frame(Command.BEGIN, program.may_fetch, ALLOTMENT.pack(program.fuel, program.memory))]
        if (preloaded := program.data[0]) != self._worker.preloaded:
            self._worker.preloaded = preloaded
            commands.insert(0, frame(Command.PRELOAD, 0, frame(Event.DATA, 0, preloaded)))
        self._max_open_requests = program.open_requests
        self._max_attached_bytes = program.memory
        settings = SETTINGS.pack(program.seed, program.memory, program.open_requests, program.transfer)
        events = [
            frame(Event.SETTINGS, 0, settings),
            *(frame(Event.DATA, index, json) for index, json in enumerate(program.data[1:], 1) if json),
            frame(Event.CLOCK, 0, CLOCK.pack(clock_ms)),
            frame(Event.SCRIPT, 0, program.code),
        ]
        self._send_step(commands, events)

    def deliver(self, answers: Sequence[Answer], clock_ms: float) -> None:
        """Start the next step, which gives the script these answers. The script must be waiting."""
        events = [frame(Event.CLOCK, 0, CLOCK.pack(clock_ms))]
        for answer in answers:
            kind = Event.ANSWER if answer.ok else Event.REJECTION
            events += HEADER.pack(kind, answer.id, len(answer.json)), answer.json
        self._send_step([], events)

    async def give_blob(self, blob: bytes | memoryview) -> None:
        """Answer the FETCH that the script waits on, and return once the blob has left this process."""
        self._is_fetching = False
        self._channel.send([HEADER.pack(Command.BLOB, 0, len(blob)), blob], len(blob))
        await self._channel.drain()

    async def salvage(self) -> None:
        """Stop a script that is still computing, and briefly wait for its output."""
        self._listener = None
        if self.in_step and not self._is_broken:
            self._is_broken = True
            self._salvaged = asyncio.Event()
            self._worker.stop()
            timer = asyncio.get_running_loop().call_later(_SALVAGE_SECONDS, self._salvaged.set)
            await self._salvaged.wait()
            timer.cancel()

    def close(self) -> bool:
        """Let go of the worker, and say whether it can serve another script."""
        self._listener = None
        for reservation in self._reservations:
            reservation.release()
        reusable = self._frames.is_empty() and not (self.in_step or self._is_broken)
        if reusable and self._steps and not self._has_ended:
            self._channel.send([frame(Command.ABANDON)], 0)
        self._is_broken = True
        self._frames = FrameReader()
        return reusable

    def _send_step(self, commands: list[bytes], events: list[bytes]) -> None:
        self.in_step = True
        self._steps += 1
        size = sum(map(len, events))
        self._channel.send([*commands, HEADER.pack(Command.STEP, 0, size), *events], size)

    # What the worker sends.

    def _receive(self, data: bytes | memoryview) -> None:
        """Handle each frame that has arrived whole. Reading pauses after a long burst, or to wait for memory."""
        self._frames.feed(data)
        until = perf_counter() + _BURST_SECONDS
        try:
            while header := self._frames.header():
                kind, number, length = header
                attached = self._max_attached_bytes if kind == Notice.VALUE else 0
                if length > _MAX_FRAME_BYTES.get(kind, -1) + attached or not self.in_step:
                    raise ProtocolError(f"a frame of kind {kind} and {length} bytes")
                if kind == Notice.REQUEST and perf_counter() > until:
                    self._channel.pause_reading()
                    asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._resume_reading)
                    return
                if length > _UNRESERVED_BYTES and not self._reserve_memory(length):
                    return
                if (payload := self._frames.take(length)) is None:
                    return
                reservation, self._reservation = self._reservation, None
                self._handle(kind, number, payload, reservation)
        except (ProtocolError, ValueError, RecursionError, struct.error) as error:
            self._channel.close()
            self._fail(f"The worker broke the protocol: {error}", never_began=False)

    def _reserve_memory(self, length: int) -> bool:
        """Reserve host memory for a frame, and say whether it is ready. Until then the rest stays in the worker."""
        if not self._reservation:
            self._reservation = self._quota.reserve(length)
            self._reservations.append(self._reservation)
            if not self._reservation.ready.done():
                self._channel.pause_reading()
                self._reservation.ready.add_done_callback(self._on_memory_ready)
        return self._reservation.ready.done()

    def _on_memory_ready(self, ready: "asyncio.Future[None]") -> None:
        if not ready.cancelled():
            self._resume_reading()

    def _resume_reading(self) -> None:
        if not self._channel.closed:
            self._channel.resume_reading()
            self._receive(b"")

    def _handle(self, kind: int, number: int, payload: bytearray, reservation: Reservation | None) -> None:
        """Act on one frame. `number` is a request's id, or in a SUMMARY the script's `State`."""
        if kind == Notice.REQUEST:
            self._take_request(number, payload, reservation)
            return
        if kind == Notice.SUMMARY:
            fuel, self.peak_memory = ALLOTMENT.unpack(payload)
            self.fuel = max(self.fuel, fuel)
            self._exit = VmExit(State(number)) if number else None
        elif kind == Notice.DONE:
            self._finish_step()
        elif kind == Notice.OUTPUT:
            self._output_reader = self._output_reader or OutputReader(self.output)
            self._output_reader.read(payload)
            if self._listener:
                self._listener.printed(self.output)
        elif kind == Notice.FETCH:
            self._take_fetch(payload)
        elif kind == Notice.UNREADABLE:
            if self._listener:
                self._listener.could_not_read(number)
        elif not self._exit or self._exit.value is not None or self._exit.attachments:
            raise ProtocolError("a report or value is out of place")
        elif kind == Notice.REPORT:
            self._exit.report = _read_report(payload)
        else:
            # The value keeps its reservation until `close`.
            self._take_value(self._exit, number, payload)
            return
        if reservation:
            reservation.release()

    def _take_request(self, number: int, payload: bytearray, reservation: Reservation | None) -> None:
        """Pass on a request, whose payload is its line, its name, a zero byte and its JSON."""
        # A tool's name may hold a zero byte, and JSON cannot.
        name_end = payload.rindex(0, LINE.size, LINE.size + _MAX_NAME_BYTES + 1)
        if number != self._last_request_id + 1:
            raise ProtocolError("a request is out of order")
        self._last_request_id = number
        name = payload[LINE.size : name_end].decode(errors="replace")
        request = Request(number, name, payload, reservation, *LINE.unpack_from(payload))
        del payload[: name_end + 1]
        if self._exit and len(self._exit.late_requests) < self._max_open_requests:
            self._exit.late_requests.append(request)
        elif self._listener and not self._exit:
            self._listener.requested(request)
        elif reservation:
            reservation.release()

    def _take_fetch(self, name: bytearray) -> None:
        if self._is_fetching or self._exit:
            raise ProtocolError("a fetch is out of place")
        self._is_fetching = True
        if self._listener:
            self._listener.needs_blob(name.decode())

    def _take_value(self, vm_exit: VmExit, size: int, payload: bytearray) -> None:
        """Part the returned value, which is the first `size` bytes, from the attachments that the report lists."""
        sizes = [length for _, length in vm_exit.report.attached]
        if not sizes and len(payload) <= MAX_VALUE_BYTES:
            vm_exit.value = payload
            return
        if size + sum(sizes) != len(payload) or not all(0 < one <= MAX_VALUE_BYTES for one in (size or 1, *sizes)):
            raise ProtocolError("a value or its attachments have the wrong size")
        if payload.find(b"\n", size) >= 0:
            raise ProtocolError("an attachment has a line break")
        vm_exit.value, view = payload[:size] or None, memoryview(payload)
        for key, length in vm_exit.report.attached:
            vm_exit.attachments[key] = view[size : size + length]
            size += length

    def _finish_step(self) -> None:
        # A BLOB may still be on its way, which the worker would take for a command.
        self._is_broken = self._is_broken or self._is_fetching
        self.in_step = False
        self._has_ended = self._exit is not None
        if self._salvaged:
            self._salvaged.set()
        elif self._listener and self._exit:
            self._is_broken |= self._exit.state in (State.TRAPPED, State.STOPPED)
            self._listener.ended(self._exit)
        elif self._listener:
            self._listener.waiting()

    def _on_lost(self, unread: bool) -> None:
        """Report that the worker is gone. `unread` says that it left some of our bytes unread."""
        # A worker that died while idle, or with its supervisor, says nothing about this script.
        has_asked_nothing = self._steps == 1 and self.in_step and self._last_request_id < 0
        never_began = has_asked_nothing and (unread or not self._worker.group.alive)
        self._fail("The worker process died", never_began=never_began)

    def _fail(self, reason: str, *, never_began: bool) -> None:
        self._is_broken = True
        if self._salvaged:
            self._salvaged.set()
        if listener := self._listener:
            self._listener = None
            listener.lost(reason, never_began=never_began)
