"""Text is UTF-8 unless a call names its encoding. A file that holds anything else is refused, with the cause."""

import codecs
import re
from io import BufferedReader

from toolweave._workspace.access import Refusal

# The size of one result, and so of the most text that a call holds in memory.
MAX_TEXT_BYTES = 64 * 2**20
# Each encoding's byte order mark. That of UTF-32 comes first, since it begins as that of UTF-16 does.
MARKS = {codec: "\ufeff".encode(codec) for codec in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")}

_CHECKED_BYTES = 4096
# All but white space and the escape that begins a colour.
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# Most bytes decode as some UTF-16, so text must also have a space or a line break, or be all in Latin letters.
_SIGN_OF_TEXT = re.compile(r"[ \n]|\A[\t-\xff]+\Z")


class WrongEncoding(Refusal):
    """The refusal of a file that `read` could give with another `encoding`. `remedy` says with which."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. Read it with {remedy}")
        self.cause = cause


class BinaryFile(WrongEncoding):
    """The refusal of a file that is not text."""

    def __init__(self) -> None:
        super().__init__("it holds NUL bytes, so it is binary data", 'encoding "base64"')


def head_of(file: BufferedReader) -> bytes:
    """Give the first bytes of a file that has not been read yet. The position does not move."""
    return file.peek(_CHECKED_BYTES)[:_CHECKED_BYTES]


def marked_encoding(head: bytes) -> str | None:
    """Name the encoding whose byte order mark a file begins with."""
    return next((codec for codec, mark in MARKS.items() if head.startswith(mark)), None)


def require_text(file: BufferedReader) -> None:
    """Raise `WrongEncoding` if a file begins as binary data, UTF-16 or UTF-32 does. The position does not move."""
    head = head_of(file)
    # These are told apart from binary data, which `grep` passes over in silence.
    if (marked := marked_encoding(head)) not in (None, "utf-8"):
        raise WrongEncoding("it is UTF-16 or UTF-32, not UTF-8", f'encoding "{marked}"')
    if b"\0" not in head:
        return
    if wide := wide_encoding(head):
        raise WrongEncoding("it seems to be UTF-16 or UTF-32, not UTF-8", f'encoding "{wide}"')
    if b"\n" in head and not _CONTROLS.search(head.replace(b"\0", b"").decode("latin-1")):
        raise WrongEncoding("it has NUL bytes among its text", 'encoding "utf-8"')
    raise BinaryFile


def wide_encoding(head: bytes) -> str | None:
    """Name the form of UTF-16 or UTF-32 in which the start of a file with no mark reads as text, if there is one."""
    for codec in MARKS:
        try:
            text = codecs.getincrementaldecoder(codec)().decode(head)
        except UnicodeError:
            continue
        if _SIGN_OF_TEXT.search(text) and not _CONTROLS.search(text):
            return codec
    return None


def read_bom(file: BufferedReader) -> bytes:
    """Read past UTF-8's byte order mark, if there is one, and give it so that a change can keep it."""
    return file.read(len(codecs.BOM_UTF8)) if head_of(file).startswith(codecs.BOM_UTF8) else b""


def decode(data: bytes | bytearray, first_line: int = 1) -> str:
    """Decode UTF-8, or raise a `Refusal` that names the line at fault."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise WrongEncoding(
            f"line {line} is not UTF-8 (byte 0x{data[error.start]:02X})",
            'its own encoding, such as "windows-1252", or "base64" for bytes',
        ) from error
