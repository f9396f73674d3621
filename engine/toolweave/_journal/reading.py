"""Reading a journal in pieces, so that neither its size nor its count of lines costs memory or stalls the loop."""

import io
from collections.abc import Iterator
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec

from toolweave._journal import codec
from toolweave._journal.lines import AnyLine
from toolweave._storage.interface import Storage
from toolweave._storage.pieces import PIECE_BYTES, pieces_of
from toolweave_bridge.errors import StorageError
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.values.encoding import Json

if TYPE_CHECKING:
    from hashlib import _Hash

# A reader hands out so much data in memory, and the rest by its place in the journal.
_IN_MEMORY_BYTES = 4 << 20
# Data this short always stays in memory, since saying where it lies would take as much.
_SHORT_BYTES = 256


class InMemory(msgspec.Struct, gc=False):
    """A line's data, in memory."""

    content: bytes

    def __len__(self) -> int:
        return len(self.content)

    def equals(self, json: Json) -> bool:
        return self.content == json

    async def load(self) -> bytes:
        return self.content


class InJournal(msgspec.Struct, gc=False):
    """A line's data, left in its journal."""

    storage: Storage
    name: str
    start: int
    size: int
    # The line's hash as far as its data, and as a whole.
    hasher: "_Hash"
    hash: bytes

    def __len__(self) -> int:
        return self.size

    def equals(self, json: Json) -> bool:
        """Compare the data with other JSON by their hashes, without fetching it."""
        if len(json) != self.size:
            return False
        (hasher := self.hasher.copy()).update(json)
        return codec.hash_after_data(hasher) == self.hash

    async def load(self) -> bytes:
        """Fetch the data, and check it against the hash that the chain had."""
        hasher, content = self.hasher.copy(), io.BytesIO()
        async for piece in pieces_of(self.storage, self.name, self.start, self.start + self.size):
            hasher.update(piece)
            content.write(piece)
        if codec.hash_after_data(hasher) != self.hash:
            raise StorageError(f"{self.storage.journal_location(self.name)} was changed or removed while it was in use")
        return content.getvalue()


Data = InMemory | InJournal


class CheckedLine(msgspec.Struct, gc=False):
    """A line whose hash has been checked."""

    line: AnyLine
    data: Data | None
    # The data, or the start of it if the line is longer than a piece.
    beginning: bytes
    hash: bytes
    end: int


class Reader:
    """Gives each whole line of a journal, up to the byte `end` if there is one."""

    def __init__(self, storage: Storage, name: str, end: int | None = None) -> None:
        self.location = storage.journal_location(name)
        self.count = 0
        self._storage, self._name, self._end = storage, name, end
        self._hash, self._position, self._bytes_in_memory = b"", 0, 0
        self._in_hand: Iterator[CheckedLine] = iter(())
        self._is_at_end = False
        self._pacer = Pacer()

    def renew(self) -> None:
        """Let the reader hold data in memory again, now that the caller has dropped what it was given."""
        self._bytes_in_memory = 0

    async def next(self) -> CheckedLine | None:
        """Give the next line, or None at the end. Raise `StorageError` if it is damaged."""
        if self._pacer.must_wait:
            await self._pacer.wait()
        try:
            return next(self._in_hand, None) or await self._read_on()
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{self.location} is damaged: line {self.count + 1}: {error}") from None

    async def _read_on(self) -> CheckedLine | None:
        size = PIECE_BYTES
        while not self._is_at_end:
            wanted = size if self._end is None else min(size, self._end - self._position)
            piece = (wanted and await self._storage.read_journal(self._name, self._position, wanted)) or b""
            self._is_at_end = len(piece) < size
            if b"\n" in piece:
                self._in_hand = self._whole_lines(piece)
                return next(self._in_hand)
            if codec.DATA in piece and not self._is_at_end:
                return await self._long_line(piece)
            size *= 2
        return None

    def _whole_lines(self, piece: bytes) -> Iterator[CheckedLine]:
        start = 0
        while (end := piece.find(b"\n", start)) >= 0:
            head, mark, rest = piece[start:end].partition(codec.DATA)
            hasher = sha256(self._hash + head[codec.REST_AT :] + mark)
            content, size = rest[:-1], end + 1 - start
            stays_in_memory = len(content) <= _SHORT_BYTES or self._bytes_in_memory + len(content) <= _IN_MEMORY_BYTES
            before_data = hasher if stays_in_memory else hasher.copy()
            hasher.update(rest)
            line = self._checked(head, hasher, has_data=bool(mark))
            data: Data | None = None
            if not stays_in_memory:
                data = self._in_journal(head, size, before_data)
            elif mark:
                data, self._bytes_in_memory = InMemory(content), self._bytes_in_memory + len(content)
            start, self._position = end + 1, self._position + size
            yield CheckedLine(line, data, content, self._hash, self._position)

    async def _long_line(self, first: bytes) -> CheckedLine | None:
        head, mark, beginning = first.partition(codec.DATA)
        before_data, size = sha256(self._hash + head[codec.REST_AT :] + mark), len(first)
        (hasher := before_data.copy()).update(beginning)
        async for piece in pieces_of(self._storage, self._name, self._position + size, self._end):
            part, line_break, _ = piece.partition(b"\n")
            hasher.update(part)
            size += len(part) + len(line_break)
            if line_break:
                line, data = self._checked(head, hasher, has_data=True), self._in_journal(head, size, before_data)
                self._position += size
                return CheckedLine(line, data, beginning[: data.size], self._hash, self._position)
        self._is_at_end = True
        return None

    def _checked(self, head: bytes, hasher: "_Hash", *, has_data: bool) -> AnyLine:
        members = head + b"}" if has_data else head
        if not self.count:
            codec.check_version(members, self.location)
        self._hash = hasher.hexdigest().encode()
        line = codec.decode_line(members, self._hash)
        self.count += 1
        return line

    def _in_journal(self, head: bytes, line_size: int, hasher: "_Hash") -> InJournal:
        before = len(head) + len(codec.DATA)
        size = line_size - before - len(codec.LINE_END)
        return InJournal(self._storage, self._name, self._position + before, size, hasher, self._hash)
