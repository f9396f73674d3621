"""Recognising sessions and journals by what they hold, since any process may keep one in the workspace."""

import codecs
import os
import re
import stat
from contextlib import suppress

import msgspec

from toolweave._sessions.entries import VERSION, Header
from toolweave._storage.disk import TORN_SUFFIX
from toolweave._storage.files import RUNS_SUFFIX, SUFFIX
from toolweave._workspace.protection import fold

_HEAD_BYTES = 4096
# As Toolweave and Pi write them. This also knows a first line that is longer than the head.
_OPENING = re.compile(rb'\{"type":"session","version":\d+,"id":"|\{"hash":"[0-9a-f]{64}","type":"start"')
_FIRST_OBJECT = re.compile(rb"(?:\s|%b)*+(\{[^\n]*)" % codecs.BOM_UTF8)


def is_session_content(data: bytes) -> bool:
    if not (first := _FIRST_OBJECT.match(data)):
        return False
    if _OPENING.match(first[1]):
        return True
    try:
        header = msgspec.json.decode(first[1], type=Header)
    except (ValueError, RecursionError):
        return False
    return header.type == "session" and header.version >= VERSION


def is_session_file(descriptor: int) -> bool:
    return is_session_content(os.pread(descriptor, _HEAD_BYTES, 0))


def lies_beside_session(folder: int, name: str) -> bool:
    """Whether this name is that of a session's journals or torn lines."""
    owner, dot, extension = name.rpartition(".")
    if fold(dot + extension) not in (RUNS_SUFFIX, TORN_SUFFIX):
        return False
    if fold(owner).endswith(SUFFIX):
        return True
    with suppress(OSError):
        if stat.S_ISREG(os.stat(owner, dir_fd=folder, follow_symlinks=False).st_mode):
            descriptor = os.open(owner, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                return is_session_file(descriptor)
            finally:
                os.close(descriptor)
    return False
