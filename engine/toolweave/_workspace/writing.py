"""`edit` and `write`, and the atomic replacement of a file's contents that they share."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from toolweave._workspace.access import Access, Refusal
from toolweave._workspace.encodings import BASE64, TextEncoding, decode_base64
from toolweave._workspace.protection import fold_name, identity, is_session_content
from toolweave._workspace.text import MAX_TEXT_BYTES, decode, head_of, read_bom, require_text

# Shared by every workspace in the process. A fixed set, so that nothing is kept for each file.
_LOCKS = [threading.Lock() for _ in range(256)]


class Replacement(NamedTuple):
    """One edit to make. `label` names its argument in an error."""

    label: str
    old: str
    new: str


class _Match(NamedTuple):
    """A range of the text as it reads with every CRLF as LF."""

    start: int
    end: int
    label: str
    new: str


def edit_file(access: Access, path: str, replacements: Sequence[Replacement]) -> str:
    """Replace exact pieces of a file, and leave every other byte as it was."""
    with (
        access.locate(path, "edit", writing=True) as real,
        access.folder(real.parent) as folder,
        _change_lock(folder, real.name),
    ):
        with access.file_in(folder, real.name) as file:
            previous = os.fstat(file.fileno())
            if previous.st_size > MAX_TEXT_BYTES:
                raise Refusal(f"it is larger than {MAX_TEXT_BYTES // 2**20} MiB")
            require_text(file)
            bom = read_bom(file)
            original = decode(file.read())
        edited = "".join(_splice(access, original, _match_all(access, original, replacements)))
        if edited == original:
            raise Refusal("the edits would change nothing")
        _replace_contents(access, folder, real.name, bom + edited.encode(), previous)
    return f"Edited {access.name_of(path)}"


def _match_all(access: Access, original: str, replacements: Sequence[Replacement]) -> list[_Match]:
    """Find where each replacement goes, in the file's order. Refuse two that overlap."""
    text = original.replace("\r\n", "\n")
    matches = []
    for replacement in replacements:
        access.stop_if_cancelled()
        matches.append(_match(text, replacement))
    matches.sort()
    for first, second in pairwise(matches):
        if second.start < first.end:
            raise Refusal(f"{first.label} and {second.label} overlap. Make them one edit")
    return matches


def _match(text: str, replacement: Replacement) -> _Match:
    """Find the one place where a replacement's old text occurs."""
    label = replacement.label
    old, new = replacement.old.replace("\r\n", "\n"), replacement.new.replace("\r\n", "\n")
    if not old:
        raise Refusal(f"{label} is empty")
    if old.endswith("\r") and old not in text:
        # A line from `text.split("\n")` ends in half of its CRLF.
        old, new = old.removesuffix("\r") + "\n", new.removesuffix("\r") + "\n"
    start = text.find(old)
    if start < 0:
        raise Refusal(f"{label} is not in the file. It must match exactly, white space included")
    if (again := text.find(old, start + 1)) >= 0:
        first, second = (text.count("\n", 0, position) + 1 for position in (start, again))
        raise Refusal(f"{label} occurs more than once (lines {first} and {second}). Include more of the text around it")
    return _Match(start, start + len(old), label, new)


def _splice(access: Access, original: str, matches: list[_Match]) -> Iterator[str]:
    """Give the pieces of the edited text. New text takes the line ending of the line where it goes."""
    position = matched_until = 0
    for match in matches:
        access.stop_if_cancelled()
        start = _advance(original, position, match.start - matched_until)
        yield original[position:start]
        yield match.new.replace("\n", _line_ending_at(original, start))
        position = _advance(original, start, match.end - match.start)
        matched_until = match.end
    yield original[position:]


def _advance(text: str, position: int, count: int) -> int:
    """Move on by `count` characters, a CRLF being one."""
    while count:
        end = position + count
        # Each CRLF on the way was counted as two, and so leaves one more to go.
        count = text.count("\r\n", position, end + 1)
        position = end
    return position


def _line_ending_at(text: str, position: int) -> str:
    """Give the ending of the line at a position; a last line with none follows the line before."""
    newline = text.find("\n", position)
    if newline < 0:
        newline = text.rfind("\n")
    return "\r\n" if newline > 0 and text[newline - 1] == "\r" else "\n"


def write_file(access: Access, path: str, content: str, encoding: str) -> str:
    """Create or replace a file, and any folders that it needs."""
    with access.locate(path, "write", writing=True) as real:
        encode = _encoder_of(content, encoding)
        with access.folder(real.parent, create=True) as folder, _change_lock(folder, real.name):
            try:
                with access.file_in(folder, real.name) as file:
                    head, previous = head_of(file), os.fstat(file.fileno())
            except FileNotFoundError:
                head, previous = b"", None
            _replace_contents(access, folder, real.name, encode(head), previous)
    return f"Wrote {access.name_of(path)}"


def _encoder_of(content: str, encoding: str) -> Callable[[bytes], bytes]:
    """Check the content, and give a function from the old file's first bytes to the new file's bytes.

    `read` hides a byte order mark, so a read followed by a write must not lose it.
    """
    if encoding.lower() == BASE64:
        data = decode_base64(content)
        return lambda head: data
    text_encoding = TextEncoding(encoding)
    text_encoding.check_holds(content)
    return partial(text_encoding.encode, content)


@contextmanager
def _change_lock(folder: int, name: str) -> Iterator[None]:
    """Keep other calls from changing this file, however they spell its path."""
    with _LOCKS[hash((identity(os.fstat(folder)), fold_name(name))) % len(_LOCKS)]:
        yield


def _replace_contents(access: Access, folder: int, name: str, data: bytes, previous: os.stat_result | None) -> None:
    """Give a file new contents, so that a reader or a crash finds the old or the new and never a part."""
    if is_session_content(data):
        raise Refusal("it would pass for a session or a journal")
    # A rename asks only the folder's permission.
    if previous and not os.access(name, os.W_OK, dir_fd=folder):
        raise Refusal("it is read-only")
    draft = f".toolweave-{os.urandom(8).hex()}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if previous else 0o666, dir_fd=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if previous:
                _copy_permissions(previous, descriptor)
            os.fsync(descriptor)
        access.stop_if_cancelled()
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(draft, dir_fd=folder)
        raise
    os.fsync(folder)


def _copy_permissions(previous: os.stat_result, descriptor: int) -> None:
    # Apart, because a user who may not give a file away may still choose its group.
    for owner, group in ((-1, previous.st_gid), (previous.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    # New contents never inherit set-user-ID or set-group-ID.
    os.fchmod(descriptor, previous.st_mode & 0o777)
