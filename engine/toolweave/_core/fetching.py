"""Answering a script that stands still in its step for a blob: a stored value that is outside, or a module."""

import msgspec

from toolweave._core.spec import RunSpec
from toolweave._journal.lines import StartData
from toolweave._sessions.state import SessionState
from toolweave._sessions.store import Placement, Placements, ValueReader
from toolweave_bridge.errors import StorageError
from toolweave_sandbox.host.execution import Execution
from toolweave_sandbox.host.memory import RunQuota


async def placements_of(data: StartData, session: SessionState, run_id: str) -> Placements:
    """Give where the large stored values lay as a run began."""
    json = await session.blobs.read(data.outside_in) if data.outside_in else data.outside
    try:
        return msgspec.json.decode(json or b"{}", type=Placements)
    except ValueError as error:
        raise StorageError(f"The list of stored values of run {run_id} is damaged: {error}") from None


class Fetches:
    """Serves the fetches of one attempt. All that it gives is fixed as the run begins, so no journal records it.

    The prelude asks for `keys`, which lists the values that are outside, and then for `value N` or `module N`.
    """

    def __init__(self, spec: RunSpec, start_data: StartData | None, quota: RunQuota) -> None:
        self._spec, self._start_data, self._quota = spec, start_data, quota
        self._reader = ValueReader(spec.session.blobs) if spec.session else None
        self._outside: list[tuple[str, Placement]] = []

    async def serve(self, name: str, execution: Execution) -> None:
        """Give the script a blob. Raise `StorageError` if it is lost, and `LookupError` if the run has no such one."""
        kind, _, digits = name.partition(" ")
        number = int(digits) if digits.isascii() and digits.isdecimal() else None
        if name == "keys":
            await execution.give_blob(await self._keys())
        elif kind == "module" and number is not None:
            await execution.give_blob(await self._module(list(self._spec.modules.blobs)[number]))
        elif kind == "value" and number is not None and self._reader:
            key, placement = self._outside[number]
            reservation = self._quota.reserve(placement.bytes)
            try:
                await reservation.ready
                await execution.give_blob(await self._reader.read(key, placement))
            finally:
                reservation.release()
        else:
            raise LookupError(name)

    async def _keys(self) -> bytes:
        if not (self._start_data and self._spec.session):
            raise LookupError("keys")
        self._outside = list((await placements_of(self._start_data, self._spec.session, self._spec.run_id)).items())
        return msgspec.json.encode([(key, placement.bytes) for key, placement in self._outside])

    async def _module(self, name: str) -> bytes:
        modules, session = self._spec.modules, self._spec.session
        blob = modules.blobs[name]
        source: bytes | bytearray | None = modules.sources.get(blob)
        try:
            if session and source:
                await session.blobs.keep(blob, source)
            elif session:
                source = await session.blobs.read(blob)
        except StorageError as error:
            raise StorageError(f"Cannot import {name} as it was when the run began: {error}") from None
        assert source
        return msgspec.json.decode(source, type=str).encode()
