"""`read`: a file's text, some of its lines, its bytes, or an image."""

import base64
import os
import re
from collections.abc import Iterable
from functools import partial
from io import BufferedReader

from toolweave._workspace.access import Access, Refusal
from toolweave._workspace.encodings import BASE64, TextEncoding
from toolweave._workspace.text import MAX_TEXT_BYTES, decode, head_of, read_bom, require_text

_CHUNK_BYTES = 2**18
# Base64 adds a third, and the result's other fields need a little room.
_MAX_BINARY_BYTES = MAX_TEXT_BYTES // 4 * 3 - 100
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF.{4}WEBP",
}
_TOO_LARGE = f"a result holds at most {MAX_TEXT_BYTES // 2**20} MiB"


def read_file(access: Access, path: str, offset: int, limit: int | None, encoding: str | None) -> str | dict[str, str]:
    """Give `limit` lines of a text file from line `offset`, any file as base64, or an image as a content block."""
    with access.locate(path, "read") as real, access.file(real) as file:
        chunks: Iterable[bytes] = iter(partial(file.read, _CHUNK_BYTES), b"")
        if encoding is None:
            if mime_type := _image_type(file):
                return {"type": "image", "data": _as_base64(file, "the image"), "mimeType": mime_type}
            require_text(file)
            read_bom(file)
        elif encoding.lower() == BASE64:
            if offset > 1 or limit is not None:
                raise Refusal(f"offset and limit count lines, so they do not go with {BASE64}")
            return _as_base64(file, "it")
        else:
            chunks = TextEncoding(encoding).to_utf8(head_of(file), chunks)
        return decode(_select_lines(access, chunks, offset, limit), offset)


def _as_base64(file: BufferedReader, subject: str) -> str:
    size = os.fstat(file.fileno()).st_size
    if size > _MAX_BINARY_BYTES:
        raise Refusal(f"{subject} has {size:,} bytes before base64, and {_TOO_LARGE}")
    return base64.b64encode(file.read(size)).decode()


def _image_type(file: BufferedReader) -> str | None:
    head = file.peek(12)
    return next((mime_type for mime_type, signature in _IMAGE_SIGNATURES.items() if re.match(signature, head)), None)


def _select_lines(access: Access, chunks: Iterable[bytes], offset: int, limit: int | None) -> bytearray:
    """Give `text.split("\\n")[offset - 1:][:limit]`, joined, without ever holding the rest of the text."""
    selected = bytearray()
    line = 1
    for chunk in chunks:
        access.stop_if_cancelled()
        first_line, line = line, line + chunk.count(b"\n")
        if line < offset:
            continue
        rest = chunk
        if first_line < offset:
            rest, first_line = chunk.split(b"\n", offset - first_line)[-1], offset
        if limit is not None and line >= offset + limit:
            return selected + b"\n".join(rest.split(b"\n")[: offset + limit - first_line])
        selected += rest
        if len(selected) > MAX_TEXT_BYTES:
            raise Refusal(f"{_TOO_LARGE}. Read fewer lines, with offset and limit")
    if line < offset:
        raise Refusal(f"offset {offset} is past its end, which is on line {line}")
    return selected
