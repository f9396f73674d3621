"""The public `Session`: whose it is, which tools it allows, and its branching history."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from toolweave._sessions import projection
from toolweave._sessions.branch import carry_taint
from toolweave._sessions.entries import OWN_TYPE_PREFIX, STORE_TYPE, now
from toolweave._sessions.projection import Message
from toolweave._sessions.state import Fields, SessionState
from toolweave._sessions.store import blobs_named_in
from toolweave._storage.interface import is_run
from toolweave._storage.locations import StrPath, storage_at
from toolweave_bridge.catalog import AllowedTools
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.values.checked import json_object

_PLACE_FIELDS = ("id", "parentId")
_METHOD_BY_TYPE = {
    "message": "add_message",
    "compaction": "compact",
    "context_edit": "edit",
    "branch_summary": "branch",
}


class SessionAccess(NamedTuple):
    """A session as one caller has opened it: as whom, with which tools, and under which limits."""

    state: SessionState
    principal: Mapping[str, Any] | None
    allowed_tools: AllowedTools = ()
    limits: Limits | None = None


class BaseSession:
    """What `Session` and `BlockingSession` share. An engine's methods take either."""

    def __init__(self, access: SessionAccess) -> None:
        self._access = access
        self._state, self._tree = access.state, access.state.tree

    @property
    def id(self) -> str:
        return self._state.header.id

    @property
    def principal(self) -> Mapping[str, Any] | None:
        return self._access.principal

    @property
    def leaf(self) -> str | None:
        """The entry that the next one goes beneath, or None before the first."""
        return self._state.leaf


class Session(BaseSession):
    """A conversation's branching history, with its runs and stored values. `Engine.session` makes one."""

    async def store(self) -> dict[str, Any]:
        """Give a copy of the values that scripts have stored on this branch."""
        await self._state.refresh()
        return await self._tree.store_at(self.leaf).values(self._state.blobs)

    async def context(self) -> list[Message]:
        """Give the messages that a model sees on this branch."""
        await self._state.refresh()
        return self._context()

    async def entries(self) -> list[dict[str, Any]]:
        """Give the raw history of every branch, oldest first."""
        await self._state.refresh()
        return [entry.fields() for entry in self._tree.entries]

    async def branch(self, entry_id: str | None, *, summary: str | None = None) -> None:
        """Go on from another entry, or from nothing. A `summary` tells the model of the branch that was left."""
        await self._state.refresh()
        fields = {
            "type": "branch_summary",
            "fromId": self.leaf or "root",
            "summary": _require_text(summary or "", "summary"),
        }
        left = self._tree.tainted_by.get(self.leaf, frozenset())
        self._state.move(entry_id)
        if summary:
            # A summary carries data across.
            await carry_taint(self._state, left)
            await self._add(lambda _: fields)

    async def add_message(self, message: Mapping[str, Any]) -> str:
        """Append a message in Pi's shape, and give its entry's id."""
        checked = json_object(message, "message")
        if not isinstance(checked.get("role"), str):
            raise UsageError("A message needs a `role`, such as user, assistant or toolResult")
        if checked["role"] == "system":
            for name in ("toolsAdded", "toolsRemoved"):
                _check_prompt(checked.get("sections", {}), checked.get(name, []))
        if "content" in checked:
            checked["content"] = projection.as_content(checked["role"], checked["content"])
        return await self._add(lambda _: message_entry(checked))

    async def set_prompt(
        self, *, sections: Mapping[str, str | None] | None = None, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> str | None:
        """Record a change to the prompt's named sections, or to the list of tools. Give None if nothing differs."""
        given = json_object({"sections": sections or {}, "tools": tools}, "prompt")
        _check_prompt(given["sections"], given["tools"] or [])
        declared = None if tools is None else [_in_pi_shape(tool) for tool in given["tools"]]

        def build(_: str) -> Fields | None:
            change = projection.prompt_change(projection.current_prompt(self._context()), given["sections"], declared)
            return message_entry(change) if change else None

        return await self._state.add(build)

    async def compact(
        self,
        summary: str,
        *,
        keep_from: str | None = None,
        tokens_before: int = 0,
        usage: Mapping[str, Any] | None = None,
    ) -> str:
        """Let a summary stand for the messages before the entry `keep_from`, or for all of them."""
        if not isinstance(tokens_before, int):
            raise UsageError("`tokens_before` takes a whole number")
        extra = json_object({"tokensBefore": tokens_before} | ({"usage": usage} if usage else {}), "usage")

        def build(entry_id: str) -> Fields:
            if keep_from is not None:
                self._check_on_branch(keep_from)
            fields = {"type": "compaction", "timestamp": now(), "summary": _require_text(summary, "summary")}
            fields |= {"firstKeptEntryId": keep_from or entry_id} | extra
            if prompt := projection.current_prompt(self._context()):
                return fields | {"systemMessage": prompt | {"timestamp": _clock_ms()}}
            return fields

        return await self._add(build)

    async def edit(self, entry_id: str, content: str | Sequence[Mapping[str, Any]] | None) -> str:
        """From here on, show the model other content for a message, or with None leave it out."""
        content = json_object({"content": content}, "content")["content"]
        if not isinstance(content, str | list | None):
            raise UsageError("An edit's `content` is text, a list of blocks, or None")

        def build(_: str) -> Fields:
            self._check_on_branch(entry_id)
            role = (projection.message_of(self._tree.by_id[entry_id]) or {}).get("role")
            if role not in projection.EDITABLE_ROLES:
                raise UsageError(f"Entry {entry_id} is not a user, assistant, tool result or custom message")
            replacement = None if content is None else {"content": projection.as_content(role, content)}
            return {"type": "context_edit", "targetId": entry_id, "replacement": replacement}

        return await self._add(build)

    async def add_entry(self, entry: Mapping[str, Any]) -> str:
        """Append an entry of any other type, such as `custom`, `usage` or `label`."""
        fields = json_object(entry, "entry")
        kind, custom_type = fields.get("type"), str(fields.get("customType"))
        if not isinstance(kind, str) or kind == "session" or any(name in fields for name in _PLACE_FIELDS):
            raise UsageError("An entry needs a `type`, and gets its `id` and `parentId` from the session")
        if kind in _METHOD_BY_TYPE:
            raise UsageError(f"Add a {kind} entry with session.{_METHOD_BY_TYPE[kind]}()")
        if custom_type.startswith(OWN_TYPE_PREFIX):
            raise UsageError(f"Only the engine adds {custom_type} entries. Those of {STORE_TYPE} are open to you")
        return await self._add(lambda _: fields)

    async def fork(self, location: StrPath | None = None, *, id: str | None = None) -> "Session":
        """Copy this branch, with its stored values, into a new session of the same principal. Journals stay behind."""
        await self._state.refresh()
        state = SessionState(storage_at(location, id))
        header, storage = self._state.header, self._state.storage
        unended = [name for name in await storage.journals() if is_run(name) and name not in self._tree.runs]
        parent_runs = header.parent_runs + unended
        members = {"parentSession": storage.location, "principal": header.principal, "parentRuns": parent_runs or None}
        entries = self._tree.path(self.leaf)
        lines, blobs = [entry.line for entry in entries], blobs_named_in(entries)
        # A blob needs its session to exist, and an entry must never come before its blob.
        if not await state.create(id, members, () if blobs else lines):
            raise UsageError(f"Cannot fork into {state.storage.location}: a session is there already")
        if blobs:
            try:
                await self._copy_blobs(blobs, state)
                await state.add_copies(lines)
            except BaseException:
                await state.storage.delete()
                raise
        # The change may be on another branch.
        await state.record_principal(self._state.principal)
        return Session(self._access._replace(state=state))

    async def _copy_blobs(self, names: list[str], target: SessionState) -> None:
        """Copy these blobs. One that is lost fails the copy only if this branch's store still has its values."""
        needed = self._tree.store_at(self.leaf).blob_names
        present = await self._state.storage.journals()
        for name in names:
            if name in needed or name in present:
                await target.blobs.keep(name, await self._state.blobs.read(name))

    async def delete(self) -> None:
        """Remove the session, its journals and its stored values for good."""
        await self._state.delete()

    def _context(self) -> list[Message]:
        return [message for _, message in projection.project(self._tree.path(self.leaf))]

    async def _add(self, build: Callable[[str], Fields]) -> str:
        entry_id = await self._state.add(build)
        assert entry_id
        return entry_id

    def _check_on_branch(self, entry_id: str) -> None:
        if not any(entry.id == entry_id for entry in self._tree.ancestry(self.leaf)):
            raise UsageError(f"There is no entry {entry_id!r} on this branch")


def access_of(session: object) -> SessionAccess:
    """Give the inside of a session, or raise `UsageError` if a caller passed something else."""
    if not isinstance(session, BaseSession):
        raise UsageError(f"`session` takes what `await engine.session()` gives, not a {type(session).__name__}")
    return session._access  # noqa: SLF001 (a public member would be promised for good)


def session_state(session: BaseSession) -> SessionState:
    """Give a session's tree and storage."""
    return access_of(session).state


def _clock_ms() -> int:
    return time.time_ns() // 1_000_000


def message_entry(message: Message) -> Fields:
    """Make the fields of an entry that holds a message, which gets the time if it has none."""
    return {"type": "message", "message": {**message, "timestamp": message.get("timestamp", _clock_ms())}}


def _require_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"`{name}` takes text, not a {type(value).__name__}")
    return value


def _check_prompt(sections: Any, tools: Any) -> None:
    if not (isinstance(sections, dict) and all(isinstance(text, str | None) for text in sections.values())):
        raise UsageError("A prompt's `sections` maps names to text, or to None for one that is removed")
    if not (isinstance(tools, list) and all(isinstance(t, dict) and isinstance(t.get("name"), str) for t in tools)):
        raise UsageError("A prompt's tools are a list of declarations, each with a `name`")


def _in_pi_shape(tool: dict[str, Any]) -> dict[str, Any]:
    return {"parameters" if name == "input_schema" else name: value for name, value in tool.items()}
