"""`read`: a file's text, some of its lines, or an image."""

import base64
import os
import re
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper

from toolweave._workspace.access import Access, Refusal
from toolweave._workspace.text import MAX_TEXT_BYTES, open_text, read_text, require_decoded

_CHUNK_LENGTH = 2**18
# Base64 adds a third, and the result's other fields need a little room.
_MAX_IMAGE_BYTES = MAX_TEXT_BYTES // 4 * 3 - 100
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF.{4}WEBP",
}
_TOO_LARGE = f"a result holds at most {MAX_TEXT_BYTES // 2**20} MiB"


def read_file(access: Access, path: str, offset: int, limit: int | None) -> str | dict[str, str]:
    with access.locate(path, "read") as real, access.file(real) as file:
        size = os.fstat(file.fileno()).st_size
        if mime_type := _image_type(file):
            if size > _MAX_IMAGE_BYTES:
                raise Refusal(f"the image has {size:,} bytes before base64, and {_TOO_LARGE}")
            data = base64.b64encode(file.read(size)).decode()
            return {"type": "image", "data": data, "mimeType": mime_type}
        with open_text(file) as stream:
            if size > MAX_TEXT_BYTES and offset == 1 and limit is None:
                raise Refusal(f"it has {size:,} bytes, and {_TOO_LARGE}. Read it in parts with offset and limit")
            return _join(_select_lines(access, stream, offset, limit))


def _image_type(file: BufferedReader) -> str | None:
    head = file.peek(12)
    return next((mime_type for mime_type, signature in _IMAGE_SIGNATURES.items() if re.match(signature, head)), None)


def _select_lines(access: Access, stream: TextIOWrapper, offset: int, limit: int | None) -> Iterator[str]:
    """Yield the pieces of `text.split("\\n")[offset - 1:][:limit]`, joined, without ever holding the whole text."""
    line = 1
    while chunk := read_text(stream, _CHUNK_LENGTH):
        access.stop_if_cancelled()
        first_line, line = line, line + chunk.count("\n")
        if line < offset:
            continue
        if first_line < offset:
            chunk, first_line = chunk.split("\n", offset - first_line)[-1], offset
        is_last = False
        if limit is not None and line >= offset + limit:
            chunk, is_last = "\n".join(chunk.split("\n")[: offset + limit - first_line]), True
        require_decoded(chunk, stream.encoding, first_line)
        yield chunk
        if is_last:
            return
    if line < offset:
        raise Refusal(f"offset {offset} is past its end, which is on line {line}")


def _join(pieces: Iterator[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        length += len(piece)
        if length > MAX_TEXT_BYTES:
            raise Refusal(f"those lines are too long, since {_TOO_LARGE}. Lower the limit")
        kept.append(piece)
    return "".join(kept)
