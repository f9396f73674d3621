"""`Workspace`, and its tools as a model sees them. Their names and arguments are Pi's."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import anyio
from pydantic import BaseModel, Field

from toolweave._workspace.access import Access
from toolweave._workspace.keys import erase_keys_from_proc
from toolweave._workspace.listing import find_paths, list_folder
from toolweave._workspace.namespace import NAMESPACE
from toolweave._workspace.protection import Protection
from toolweave._workspace.reading import read_file
from toolweave._workspace.searching import search
from toolweave._workspace.shell import run_command
from toolweave._workspace.writing import Replacement, edit_file, write_file
from toolweave_bridge.errors import ToolError, UsageError
from toolweave_bridge.tools.decorator import tool
from toolweave_bridge.tools.tool import Tool

_Result = TypeVar("_Result")
_Count = Annotated[int, Field(ge=0)]


def _object_schema(**properties: dict[str, str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


_STRING = {"type": "string"}
_READ_RESULT = {"anyOf": [_STRING, _object_schema(type={"const": "image"}, data=_STRING, mimeType=_STRING)]}
_BASH_RESULT = _object_schema(
    output=_STRING, truncated={"type": "boolean"}, exit_code={"type": "integer"}, wall_time_seconds={"type": "number"}
)


# One item of `edits`. It has no docstring, since that would go into the schema that a model sees.
class Edit(BaseModel, extra="forbid", defer_build=True):
    oldText: str
    newText: str


class Workspace:
    """A folder that scripts may work in, less its protected paths."""

    def __init__(self, root: str | os.PathLike[str], *, protect: Iterable[str | os.PathLike[str]] = ()) -> None:
        self.root = Path(os.path.realpath(root))
        if not os.fspath(root) or not self.root.is_dir():
            raise UsageError(f"The workspace {os.fspath(root)!r} is not a folder")
        if isinstance(protect, str | os.PathLike):
            raise UsageError("`protect` takes a list of paths, not one path")
        self._protection, self._hides_keys = Protection(), False
        for path in protect:
            self.protect(path)
        # Each thread for files may hold a whole file. Searches have their own, so that long ones hold up no read.
        self._file_threads = anyio.CapacityLimiter(4)
        self._search_threads = anyio.CapacityLimiter(8)

    def protect(self, path: str | os.PathLike[str]) -> None:
        """Put a file or a whole folder, which need not exist yet, out of the file tools' reach."""
        self._protection.add(path)

    def tools(self, *, shell: bool, hide_keys: bool = False) -> list[Tool]:
        """Make the file tools, and with `shell` also `bash`, which with `hide_keys` gets no provider's key."""
        self._hides_keys = hide_keys
        if shell and hide_keys:
            erase_keys_from_proc()
        tools = [
            replace(tool(self._read, name="read", read_only=True), output_schema=_READ_RESULT),
            tool(self._write, name="write", idempotent=True),
            tool(self._edit, name="edit"),
            tool(self._grep, name="grep", read_only=True),
            tool(self._find, name="find", read_only=True),
            tool(self._ls, name="ls", read_only=True),
        ]
        if shell:
            tools.append(replace(tool(self._bash, name="bash"), output_schema=_BASH_RESULT))
        return [replace(each, namespace=NAMESPACE, description=" ".join(each.description.split())) for each in tools]

    # The tools. A model reads their docstrings.

    async def _read(
        self, path: str, offset: _Count = 1, limit: _Count | None = None, encoding: str | None = None
    ) -> Any:
        """Give a file's whole text, or `limit` lines from line `offset` (1 is the first). Lines may end in CRLF.
        `encoding` is UTF-8 unless named, and "base64" gives the bytes. With none, a PNG, JPEG, GIF or WebP file gives
        an image for `image()`.
        """
        return await self._in_thread(
            self._file_threads, lambda access: read_file(access, path, offset or 1, limit, encoding)
        )

    async def _write(self, path: str, content: str, encoding: str | None = None) -> str:
        """Create or replace a file, and any folders it needs. `encoding` is UTF-8 unless named, and "base64" writes
        bytes. Gives a confirmation.
        """
        return await self._in_thread(
            self._file_threads,
            lambda access: write_file(access, path, content, "utf-8" if encoding is None else encoding),
        )

    async def _edit(
        self, path: str, edits: list[Edit] | None = None, oldText: str | None = None, newText: str | None = None
    ) -> str:
        """Replace exact text in a file: pass `edits`, or one `oldText` and `newText`. Each `oldText` must occur once
        in the original file and overlap no other, or nothing changes. Gives a confirmation.
        """
        changes = [Replacement(f"edits[{n}].oldText", edit.oldText, edit.newText) for n, edit in enumerate(edits or ())]
        if oldText is not None and newText is not None:
            changes.append(Replacement("oldText", oldText, newText))
        if not changes or (oldText is None) != (newText is None):
            raise ToolError("edit needs at least one item in `edits`, or both `oldText` and `newText`")
        return await self._in_thread(self._file_threads, lambda access: edit_file(access, path, changes))

    async def _grep(
        self,
        pattern: str,
        path: str = ".",
        glob: str = "",
        ignoreCase: bool = False,
        literal: bool = False,
        # Lines of context are held until a match comes.
        context: Annotated[int, Field(ge=0, le=10_000)] = 0,
        limit: _Count = 100,
    ) -> str:
        """Search text files for a regular expression (RE2: no lookaround or backreferences), respecting .gitignore.
        Gives lines of `file:line: text` (`file-line- text` for context) with files relative to `path`, or
        `No matches found`. If anything was cut, as by `limit` (100), a blank line and a [notice] follow.
        """
        return await self._in_thread(
            self._search_threads,
            lambda access: search(
                access, pattern, path, glob=glob, ignore_case=ignoreCase, literal=literal, context=context, limit=limit
            ),
        )

    async def _find(self, pattern: str, path: str = ".", limit: _Count = 1000) -> str:
        """Find paths by glob, such as `src/**/*.{js,ts}`, or `*.md` at any depth, respecting .gitignore.
        Gives one per line, relative to `path`, folders ending in `/`, or `No files found matching pattern`.
        If anything was cut, as by `limit` (1000), a blank line and a [notice] follow.
        """
        return await self._in_thread(self._search_threads, lambda access: find_paths(access, pattern, path, limit))

    async def _ls(self, path: str = ".", limit: _Count = 500) -> str:
        """List a folder. Gives one name per line, folders ending in `/`, or `(empty directory)`.
        If `limit` (500) cut the list, a blank line and a [notice] follow.
        """
        return await self._in_thread(self._file_threads, lambda access: list_folder(access, path, limit))

    async def _bash(self, command: str, timeout: Annotated[float, Field(gt=0)] | None = None) -> Any:
        """Run a bash command in the workspace. A non-zero exit is a result too; passing `timeout` (seconds) is an
        error. `output` is stdout and stderr together, without its middle when over 1 MiB.
        """
        return await run_command(self.root, command, timeout, hide_keys=self._hides_keys)

    async def _in_thread(self, threads: anyio.CapacityLimiter, work: Callable[[Access], _Result]) -> _Result:
        """Run file work in a thread, which cannot be killed and so is told when nobody waits for it."""
        cancelled = threading.Event()
        try:
            return await anyio.to_thread.run_sync(
                lambda: work(Access(self.root, self._protection, cancelled)), abandon_on_cancel=True, limiter=threads
            )
        finally:
            cancelled.set()
