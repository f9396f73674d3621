"""`read`: a file's text, some of its lines, or an image."""

import base64
import os
import re
from io import BufferedReader

from toolweave._workspace.access import Access, Refusal
from toolweave._workspace.text import MAX_TEXT_BYTES, decode, read_bom, require_text

_CHUNK_BYTES = 2**18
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
    """Give `limit` lines of a text file from line `offset`, or an image as a content block."""
    with access.locate(path, "read") as real, access.file(real) as file:
        size = os.fstat(file.fileno()).st_size
        if mime_type := _image_type(file):
            if size > _MAX_IMAGE_BYTES:
                raise Refusal(f"the image has {size:,} bytes before base64, and {_TOO_LARGE}")
            data = base64.b64encode(file.read(size)).decode()
            return {"type": "image", "data": data, "mimeType": mime_type}
        require_text(file)
        read_bom(file)
        return decode(_select_lines(access, file, offset, limit), offset)


def _image_type(file: BufferedReader) -> str | None:
    head = file.peek(12)
    return next((mime_type for mime_type, signature in _IMAGE_SIGNATURES.items() if re.match(signature, head)), None)


def _select_lines(access: Access, file: BufferedReader, offset: int, limit: int | None) -> bytearray:
    """Give `text.split("\\n")[offset - 1:][:limit]`, joined, without ever holding the rest of the text."""
    selected = bytearray()
    line = 1
    while chunk := file.read(_CHUNK_BYTES):
        access.stop_if_cancelled()
        first_line, line = line, line + chunk.count(b"\n")
        if line < offset:
            continue
        if first_line < offset:
            chunk, first_line = chunk.split(b"\n", offset - first_line)[-1], offset
        if limit is not None and line >= offset + limit:
            return selected + b"\n".join(chunk.split(b"\n")[: offset + limit - first_line])
        selected += chunk
        if len(selected) > MAX_TEXT_BYTES:
            raise Refusal(f"{_TOO_LARGE}. Read fewer lines, with offset and limit")
    if line < offset:
        raise Refusal(f"offset {offset} is past its end, which is on line {line}")
    return selected
