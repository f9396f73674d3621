"""Reading what a worker says that its script printed or handed over. The guest's limits are checked again here."""

import re
import string
import unicodedata

import msgspec

from toolweave_sandbox.host.messages import OutputItem
from toolweave_sandbox.wire import ProtocolError

MAX_OUTPUT_CHARACTERS = 16 << 20
MAX_OUTPUT_ITEMS = 100_000
# A character takes at most six bytes of JSON.
MAX_OUTPUT_FRAME_BYTES = 6 * MAX_OUTPUT_CHARACTERS + 64 * MAX_OUTPUT_ITEMS
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

# As in guest/prelude/file.js.
MAX_FILE_BYTES = 64 << 20
_MAX_FILES = 1000
_MAX_NAME_BYTES = 255
_FILE_NAME = re.compile(r"(?![\s.]*\Z)[^/\\\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]+")
_MIME_TYPE = re.compile(r"[\w!#$&^.+-]{1,127}/[\w!#$&^.+-]{1,127}(?: *;[ -~]{0,200})?", re.ASCII)
_BASE64_DIGITS = (string.ascii_letters + string.digits + "+/").encode()

_read_item = msgspec.json.Decoder(OutputItem).decode


def folded_name(name: str) -> str:
    """Give what a file's name has in common with those that some file systems take for the same."""
    return unicodedata.normalize("NFC", name.upper().lower())


class OutputReader:
    """Adds to one script's `items` from lines of output, as guest/c/output.c writes them."""

    def __init__(self, items: list[OutputItem]) -> None:
        self._items = items
        self._characters = self._file_bytes = 0
        self._file_names: set[str] = set()
        # The base64 of the file whose item is still to come.
        self._pieces: list[str] = []

    def read(self, lines: bytearray) -> None:
        """Take whole lines. Raise `ProtocolError` or `ValueError` if one is malformed or past a limit."""
        if lines.count(b"\n") > MAX_OUTPUT_ITEMS:
            raise ProtocolError("too many items of output")
        for line in lines.split(b"\n")[:-1]:
            if line.startswith(b"{"):
                self._add(_read_item(line))
            else:
                self._add_piece(line)

    def _add(self, item: OutputItem) -> None:
        if item.type == "file":
            self._complete_file(item)
        else:
            self._characters += _size_of(item)
        if self._characters > MAX_OUTPUT_CHARACTERS or len(self._items) == MAX_OUTPUT_ITEMS:
            raise ProtocolError("too much output")
        self._items.append(item)

    def _add_piece(self, line: bytearray) -> None:
        padding = line.translate(None, _BASE64_DIGITS)
        is_whole = line and not len(line) % 4 and b"==".startswith(padding) and line.endswith(padding)
        # Only a file's last piece may be short, or a flood of tiny ones would take far more memory than their bytes.
        is_after_last = self._pieces and (self._pieces[-1].endswith("=") or len(self._pieces[-1]) < 1024)
        if not is_whole or is_after_last:
            raise ProtocolError("a file's data is not base64")
        self._file_bytes += len(line) // 4 * 3 - len(padding)
        if self._file_bytes > MAX_FILE_BYTES:
            raise ProtocolError("too many bytes of files")
        self._pieces.append(line.decode("ascii"))

    def _complete_file(self, item: OutputItem) -> None:
        name = item.name or ""
        is_sound = len(name.encode()) <= _MAX_NAME_BYTES and _FILE_NAME.fullmatch(name)
        if not (is_sound and _MIME_TYPE.fullmatch(item.mime_type or "") and item.text is item.data is None):
            raise ProtocolError("a malformed file item")
        folded = folded_name(name)
        if folded in self._file_names or len(self._file_names) == _MAX_FILES:
            raise ProtocolError("too many files, or two of one name")
        self._file_names.add(folded)
        item.data, self._pieces = "".join(self._pieces), []


def _size_of(item: OutputItem) -> int:
    """Give the characters that a text or an image counts against the limit on output, or raise if it is malformed."""
    if item.name is None:
        if item.type == "image":
            if item.data is not None and item.mime_type in IMAGE_TYPES and item.text is None:
                return len(item.data)
        elif item.text is not None and item.data is None and item.mime_type is None:
            return len(item.text)
    raise ProtocolError(f"a malformed {item.type} item")
