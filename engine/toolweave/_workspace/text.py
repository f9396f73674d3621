"""Text is UTF-8. A file that holds anything else is refused, with the cause."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE
from io import BufferedReader

from toolweave._workspace.access import Refusal

# The size of one result, and so of the most text that a call holds in memory.
MAX_TEXT_BYTES = 64 * 2**20

_CHECKED_BYTES = 4096


class BinaryFile(Refusal):
    """The refusal of a file that is not text."""

    def __init__(self) -> None:
        super().__init__("it holds NUL bytes, so it is binary data or UTF-16. Only UTF-8 text is supported")


def require_text(file: BufferedReader) -> None:
    """Raise `Refusal` if a file begins as binary data, UTF-16 or UTF-32 does. The position does not move."""
    head = file.peek(_CHECKED_BYTES)[:_CHECKED_BYTES]
    # Told apart from binary data, which `grep` passes over in silence.
    if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE, BOM_UTF32_BE)):
        raise Refusal("it is UTF-16 or UTF-32, not UTF-8")
    if b"\0" in head:
        raise BinaryFile


def read_bom(file: BufferedReader) -> bytes:
    """Read past the byte order mark, if there is one, and give it so that a change can keep it."""
    return file.read(len(BOM_UTF8)) if file.peek(len(BOM_UTF8)).startswith(BOM_UTF8) else b""


def decode(data: bytes | bytearray, first_line: int = 1) -> str:
    """Decode UTF-8, or raise a `Refusal` that names the line at fault."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise Refusal(f"line {line} is not UTF-8 (byte 0x{data[error.start]:02X}). Convert the file") from error
