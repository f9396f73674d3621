"""Between a file's bytes and its text. Nothing is guessed: a file is UTF-8 unless its byte order mark differs."""

import re
from dataclasses import dataclass
from io import BufferedReader, TextIOWrapper

from toolweave._workspace.access import Refusal

# The size of one result, and so of the most text that a call holds in memory.
MAX_TEXT_BYTES = 64 * 2**20

_BOM = "\ufeff"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKED_CODECS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_SNIFFED_BYTES = 4096
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Binary(Refusal):
    def __init__(self) -> None:
        super().__init__("it holds NUL bytes, so it is binary data, or UTF-16 with no byte order mark")


@dataclass(frozen=True)
class Encoding:
    codec: str = "utf-8"
    mark: bytes = b""

    def encode(self, text: str) -> bytes:
        return self.mark + (text.removeprefix(_BOM) if self.mark else text).encode(self.codec)


def encoding_of(file: BufferedReader) -> Encoding:
    head = file.peek(4)
    marked = (Encoding(codec, _BOM.encode(codec)) for codec in _MARKED_CODECS)
    return next((encoding for encoding in marked if head.startswith(encoding.mark)), Encoding())


def open_text(file: BufferedReader, errors: str = "surrogateescape") -> TextIOWrapper:
    """Give a file's text without its mark and with its line endings untouched, or raise `Binary`."""
    encoding = encoding_of(file)
    file.read(len(encoding.mark))
    if "\0" in file.peek(_SNIFFED_BYTES)[:_SNIFFED_BYTES].decode(encoding.codec, "replace"):
        raise Binary
    return TextIOWrapper(file, encoding.codec, errors, newline="\n")


def read_text(stream: TextIOWrapper, size: int) -> str:
    try:
        return stream.read(size)
    except UnicodeDecodeError as error:
        raise Refusal(f"it is not valid {stream.encoding.upper()}: {error.reason}") from error


def require_decoded(text: str, codec: str, first_line: int = 1) -> None:
    """Refuse text from `open_text` that holds a byte which did not decode."""
    if not text.isascii() and (found := _ESCAPED_BYTE.search(text)):
        line = first_line + text.count("\n", 0, found.start())
        byte = ord(found[0]) - 0xDC00
        raise Refusal(f"line {line} is not valid {codec.upper()} (byte 0x{byte:02X}). Convert the file to UTF-8")
