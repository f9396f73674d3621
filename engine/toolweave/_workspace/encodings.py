"""The `encoding` of `read` and `write`: text in another encoding than UTF-8, and bytes as base64."""

import base64
import codecs
from collections.abc import Iterable, Iterator

from toolweave._workspace.access import Refusal
from toolweave._workspace.text import MARKS, WrongEncoding, marked_encoding, wide_encoding

BASE64 = "base64"

# Names from Node and the web that Python lacks.
_ALIASES = {
    **{f"utf{bits}{order}": f"utf-{bits}-{order}" for bits in (16, 32) for order in ("le", "be")},
    "ucs2": "utf-16-le",
    "utf8bom": "utf-8-sig",
    "windows31j": "cp932",
    "windows874": "cp874",
    "windows949": "cp949",
}
# Python's codecs that are no encoding of a text file.
_NOT_FOR_FILES = {
    *("base64", "bz2", "hex", "quopri", "rot-13", "uu", "zlib"),
    *("charmap", "idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape", "utf-7"),
}
# These always have a byte order mark. Each is the first encoding beside it, unless the mark says otherwise.
_ALWAYS_MARKED = {"utf-8-sig": ("utf-8",), "utf-16": ("utf-16-le", "utf-16-be"), "utf-32": ("utf-32-le", "utf-32-be")}
# Windows and Excel call these by the older name, and add characters to them.
_ON_WINDOWS = {"shift_jis": "cp932", "gb2312": "gbk", "euc_kr": "cp949", "big5": "cp950"}
_MAX_NAME_LENGTH = 40


class TextEncoding:
    """An encoding of text, by one of its usual names."""

    def __init__(self, name: str) -> None:
        self._name = name[:_MAX_NAME_LENGTH]
        plain = self._name.lower().replace("-", "").replace("_", "")
        try:
            self._codec = codecs.lookup(_ALIASES.get(plain, self._name)).name
        except (LookupError, ValueError):
            self._codec = "undefined"
        if self._codec in _NOT_FOR_FILES:
            raise Refusal(
                f'there is no encoding {self._name!r}. Use one such as "utf-8", "utf-16le", "windows-1252" or '
                f'"shift_jis", or "{BASE64}" for bytes'
            )
        self._variants = _ALWAYS_MARKED.get(self._codec, (self._codec,))

    def to_utf8(self, head: bytes, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Convert the chunks of a file that begins with `head`, and leave out its byte order mark."""
        codec = self._codec_for_reading(head)
        if "\0" in head.decode(codec, "replace") and (wide := wide_encoding(head)):
            raise WrongEncoding(f"it seems to be UTF-16 or UTF-32, not {self._name}", f'encoding "{wide}"')
        decoder = codecs.getincrementaldecoder(codec)()
        line, mark = 1, MARKS.get(codec, b"")
        try:
            for chunk in chunks:
                text, mark = decoder.decode(chunk.removeprefix(mark)), b""
                line += text.count("\n")
                yield text.encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(codec, "replace").count("\n")
            advice = f'. Windows writes it as "{_ON_WINDOWS[codec]}"' if codec in _ON_WINDOWS else ""
            raise Refusal(f"line {line} is not {self._name} (byte 0x{error.object[error.start]:02X}){advice}") from None

    def encode(self, text: str, head: bytes) -> bytes:
        """Encode text that replaces a file which begins with `head`. If that has this encoding's mark, it stays."""
        marked = marked_encoding(head)
        codec = marked if marked in self._variants else self._variants[0]
        if codec == marked or self._codec in _ALWAYS_MARKED:
            text = "\ufeff" + text.removeprefix("\ufeff")
        return text.encode(codec)

    def check_holds(self, text: str) -> None:
        """Refuse text with a character that the encoding lacks, or would turn into another."""
        codec = self._variants[0]
        if text.encode(codec, "replace").decode(codec, "replace") == text:
            return
        lacking = {one for one in set(text) if one.encode(codec, "replace").decode(codec, "replace") != one}
        at = next((at for at, one in enumerate(text) if one in lacking), 0)
        line = text.count("\n", 0, at) + 1
        raise Refusal(f"{self._name} cannot hold {text[at]!r} (U+{ord(text[at]):04X}), which is on line {line}")

    def _codec_for_reading(self, head: bytes) -> str:
        marked = marked_encoding(head)
        if marked and marked not in self._variants:
            raise WrongEncoding(f"its byte order mark says that it is not {self._name}", f'encoding "{marked}"')
        if not marked and head and len(self._variants) > 1:
            raise WrongEncoding("it has no byte order mark", 'encoding "{}" or "{}"'.format(*self._variants))
        return marked or self._variants[0]


def decode_base64(content: str) -> bytes:
    """Give the bytes of base64 text, which may be broken into lines and lack its padding."""
    joined = "".join(content.split())
    try:
        return base64.b64decode(joined + "=" * (-len(joined) % 4), validate=True)
    except ValueError as error:
        raise Refusal(f"the content is not base64 ({str(error).lower()})") from None
