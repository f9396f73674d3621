"""One script on one worker. Nothing that the worker sends is trusted."""

import asyncio
import struct
from collections.abc import Sequence
from time import perf_counter
from typing import Protocol

import msgspec

from toolweave_sandbox.host.memory import Reservation, RunQuota
from toolweave_sandbox.host.messages import Answer, OutputItem, Program, Report, Request, VmExit
from toolweave_sandbox.host.pool import Worker
from toolweave_sandbox.wire import (
    ALLOTMENT,
    CLOCK,
    HEADER,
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

MAX_OUTPUT_CHARACTERS = 16 << 20
MAX_OUTPUT_ITEMS = 100_000

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MAX_NAME_BYTES = 1500
_MAX_FRAME_BYTES = {
    Notice.SUMMARY: ALLOTMENT.size,
    # A character takes at most six bytes of JSON.
    Notice.OUTPUT: 6 * MAX_OUTPUT_CHARACTERS + 64 * MAX_OUTPUT_ITEMS,
    Notice.REQUEST: _MAX_NAME_BYTES + 1 + MAX_VALUE_BYTES,
    Notice.UNREADABLE: 0,
    Notice.REPORT: 16 << 20,
    Notice.VALUE: MAX_VALUE_BYTES,
    Notice.DONE: 0,
}
# Smaller frames are bounded well enough by their count, and never wait behind another run's large ones.
_UNMETERED_BYTES = 1 << 14
# How long a stopped worker has to send the output so far.
_SALVAGE_SECONDS = 0.04
# One step may make thousands of requests. They are taken in bursts, so that the event loop goes on.
_BURST_SECONDS, _REST_SECONDS = 0.01, 0.001

_read_item = msgspec.json.Decoder(OutputItem).decode
_read_report = msgspec.json.Decoder(Report).decode


def _size_of(item: OutputItem) -> int:
    if item.type == "image":
        if item.data is not None and item.mime_type in IMAGE_TYPES and item.text is None:
            return len(item.data)
    elif item.text is not None and item.data is None and item.mime_type is None:
        return len(item.text)
    raise ProtocolError(f"a malformed {item.type} item")


class Listener(Protocol):
    def requested(self, request: Request) -> None: ...

    def could_not_read(self, request_id: int) -> None:
        """The answer was too deep, too large for the VM's memory, or had a key twice."""

    def waiting(self) -> None:
        """The step is over, and the script needs answers."""

    def ended(self, vm_exit: VmExit) -> None: ...

    def lost(self, reason: str, *, never_began: bool) -> None: ...


class Execution:
    def __init__(self, worker: Worker, quota: RunQuota, listener: Listener) -> None:
        self.output: list[OutputItem] = []
        self.fuel = self.peak_memory = 0
        self.in_step = False
        self._worker, self._channel, self._quota = worker, worker.channel, quota
        self._listener: Listener | None = listener
        self._frames = FrameReader()
        self._steps = self._characters = self._open_requests = self._last_request = 0
        self._exit: VmExit | None = None
        self._has_ended = self._is_broken = False
        self._reservation: Reservation | None = None
        self._reservations: list[Reservation] = []
        self._salvaged: asyncio.Event | None = None
        self._channel.on_data, self._channel.on_lost = self._receive, self._lose

    def begin(self, program: Program, clock_ms: float) -> None:
        commands = [frame(Command.BEGIN, 0, ALLOTMENT.pack(program.fuel, program.memory))]
        if program.data[0] != self._worker.preloaded:
            self._worker.preloaded = program.data[0]
            commands.insert(0, frame(Command.PRELOAD, 0, frame(Event.DATA, 0, program.data[0])))
        self._open_requests, self._last_request = program.open_requests, -1
        settings = SETTINGS.pack(program.seed, program.memory, program.open_requests, program.transfer)
        events = [
            frame(Event.SETTINGS, 0, settings),
            *(frame(Event.DATA, slot, json) for slot, json in enumerate(program.data) if slot and json),
            frame(Event.CLOCK, 0, CLOCK.pack(clock_ms)),
            frame(Event.SCRIPT, 0, program.code),
        ]
        self._step(commands, events)

    def deliver(self, answers: Sequence[Answer], clock_ms: float) -> None:
        """Take the next step. The script must be waiting."""
        events = [frame(Event.CLOCK, 0, CLOCK.pack(clock_ms))]
        for answer in answers:
            kind = Event.ANSWER if answer.ok else Event.REJECTION
            events += HEADER.pack(kind, answer.id, len(answer.json)), answer.json
        self._step([], events)

    async def salvage(self) -> None:
        """Stop a script that is still computing, and briefly wait for its output."""
        self._listener = None
        if self.in_step and not self._is_broken:
            self._is_broken, self._salvaged = True, asyncio.Event()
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
        self._is_broken, self._frames = True, FrameReader()
        return reusable

    def _step(self, commands: list[bytes], events: list[bytes]) -> None:
        self.in_step = True
        self._steps += 1
        size = sum(map(len, events))
        self._channel.send([*commands, HEADER.pack(Command.STEP, 0, size), *events], size)

    def _receive(self, data: bytes | memoryview) -> None:
        self._frames.feed(data)
        until = perf_counter() + _BURST_SECONDS
        try:
            while header := self._frames.header():
                kind, number, length = header
                if length > _MAX_FRAME_BYTES.get(kind, -1) or not self.in_step:
                    raise ProtocolError(f"a frame of kind {kind} and {length} bytes")
                if kind == Notice.REQUEST and perf_counter() > until:
                    self._channel.pause_reading()
                    asyncio.get_running_loop().call_later(_REST_SECONDS, self._read_on)
                    return
                if length > _UNMETERED_BYTES and not self._admit(length):
                    return
                if (payload := self._frames.take(length)) is None:
                    return
                reservation, self._reservation = self._reservation, None
                self._handle(kind, number, payload, reservation)
        except (ProtocolError, ValueError, RecursionError, struct.error) as error:
            self._channel.close()
            self._fail(f"The worker broke the protocol: {error}", never_began=False)

    def _admit(self, length: int) -> bool:
        """Claim memory for a frame. Until it is granted, the rest stays in the worker."""
        if not self._reservation:
            self._reservation = self._quota.reserve(length)
            self._reservations.append(self._reservation)
            if not self._reservation.ready.done():
                self._channel.pause_reading()
                self._reservation.ready.add_done_callback(lambda ready: None if ready.cancelled() else self._read_on())
        return self._reservation.ready.done()

    def _read_on(self) -> None:
        if not self._channel.closed:
            self._channel.resume_reading()
            self._receive(b"")

    def _handle(self, kind: int, number: int, payload: bytearray, reservation: Reservation | None) -> None:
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
            self._take_output(payload)
        elif kind == Notice.UNREADABLE:
            if self._listener:
                self._listener.could_not_read(number)
        elif not self._exit or self._exit.value is not None:
            raise ProtocolError("a report or value is out of place")
        elif kind == Notice.REPORT:
            self._exit.report = _read_report(payload)
        else:
            self._exit.value, reservation = payload, None
        if reservation:
            reservation.release()

    def _take_request(self, number: int, payload: bytearray, reservation: Reservation | None) -> None:
        # A tool's name may hold a zero byte, and JSON cannot.
        name_end = payload.rindex(0, 0, _MAX_NAME_BYTES + 1)
        if number != self._last_request + 1:
            raise ProtocolError("a request is out of order")
        self._last_request = number
        request = Request(number, payload[:name_end].decode(errors="replace"), payload, reservation)
        del payload[: name_end + 1]
        if self._exit and len(self._exit.late_requests) < self._open_requests:
            self._exit.late_requests.append(request)
        elif self._listener and not self._exit:
            self._listener.requested(request)
        elif reservation:
            reservation.release()

    def _take_output(self, lines: bytearray) -> None:
        if len(self.output) + lines.count(b"\n") > MAX_OUTPUT_ITEMS:
            raise ProtocolError("too many items of output")
        items = list(map(_read_item, lines.split(b"\n")[:-1]))
        self._characters += sum(map(_size_of, items))
        if self._characters > MAX_OUTPUT_CHARACTERS:
            raise ProtocolError("too much output")
        self.output += items

    def _finish_step(self) -> None:
        self.in_step, self._has_ended = False, self._exit is not None
        if self._salvaged:
            self._salvaged.set()
        elif self._listener and self._exit:
            self._is_broken = self._exit.state in (State.TRAPPED, State.STOPPED)
            self._listener.ended(self._exit)
        elif self._listener:
            self._listener.waiting()

    def _lose(self, unread: bool) -> None:
        # A worker that died while idle, or with its supervisor, says nothing about this script.
        untouched = self._steps == 1 and self.in_step and self._last_request < 0
        self._fail("The worker process died", never_began=untouched and (unread or not self._worker.supervision.alive))

    def _fail(self, reason: str, *, never_began: bool) -> None:
        self._is_broken = True
        if self._salvaged:
            self._salvaged.set()
        if listener := self._listener:
            self._listener = None
            listener.lost(reason, never_began=never_began)
