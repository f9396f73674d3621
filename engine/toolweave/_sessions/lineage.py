"""What is known along a branch: the values that its runs learned, and what its user wrote."""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from toolweave._sessions.entries import KNOWN_TYPE, USER_TEXT, Entry
from toolweave._sessions.tree import Tree
from toolweave_bridge.decisions import Scalar
from toolweave_bridge.policy.knowledge import BranchKnowledge
from toolweave_bridge.policy.words import Words
from toolweave_bridge.slicing import checkpoint


class _Message(NamedTuple):
    """A user's message, with the places on the branch of its entry and of each edit. An edit to None removes it."""

    position: int
    words: Words
    edits: list[tuple[int, Words | None]]


class Lineage:
    """An index of one branch from its root. It only grows, so one index answers for each of its entries."""

    def __init__(self) -> None:
        self.positions: dict[str | None, int] = {None: 0}
        # By authority and fingerprint, the position at which a value became known.
        self.values: dict[str, dict[str, int]] = {}
        self.messages: list[_Message] = []
        self._messages_by_id: dict[str, _Message] = {}

    def extend_to(self, tree: Tree, entry_id: str | None) -> bool:
        """Index the entries down to this one. Give False, and change nothing, if it is on another branch."""
        new: list[Entry] = []
        while entry_id not in self.positions:
            new.append(tree.by_id[entry_id or ""])
            entry_id = new[-1].parent_id
        if new and self.positions[entry_id] != len(self.positions) - 1:
            return False
        for entry in reversed(new):
            position = self.positions[entry.id] = len(self.positions)
            # An entry that cannot be read makes nothing known.
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                self._index(entry, position)
        return True

    def at(self, entry_id: str | None) -> "KnownAt":
        return KnownAt(self, self.positions[entry_id])

    def _index(self, entry: Entry, position: int) -> None:
        if entry.is_custom(KNOWN_TYPE):
            for authority, fingerprints in msgspec.convert(
                entry.fields()["data"]["values"], dict[str, list[str]]
            ).items():
                known = self.values.setdefault(authority, {})
                known.update((fingerprint, position) for fingerprint in fingerprints if fingerprint not in known)
        elif entry.type == "message" and b'"user"' in entry.line:
            if (message := entry.fields()["message"])["role"] == "user":
                self.messages.append(_Message(position, _words_in(message.get(USER_TEXT, message["content"])), []))
                self._messages_by_id[entry.id] = self.messages[-1]
        elif entry.type == "context_edit" and (edited := self._messages_by_id.get(entry.fields()["targetId"])):
            replacement = entry.fields().get("replacement")
            edited.edits.append((position, _words_in(replacement.get("content")) if replacement else None))


class KnownAt(BranchKnowledge):
    """What is known at one entry of a lineage."""

    def __init__(self, lineage: Lineage, position: int) -> None:
        self._lineage, self._position = lineage, position

    def has(self, authority: str, fingerprint: str) -> bool:
        known = self._lineage.values.get(authority)
        return known is not None and fingerprint in known and known[fingerprint] <= self._position

    def includes(self, entry_id: str) -> bool:
        """Say whether an entry is on the branch."""
        return self._lineage.positions.get(entry_id, self._position + 1) <= self._position

    def user_said(self, value: Scalar) -> bool:
        """Say whether a value stands in a user's message. An edit can take a value away, and adds none."""
        for position, words, edits in self._lineage.messages:
            checkpoint()
            if position <= self._position and words.hold(value):
                edited = [edit for at, edit in edits if at <= self._position]
                if not edited or (edited[-1] and edited[-1].hold(value)):
                    return True
        return False

    def user_texts(self) -> set[str]:
        """Give the user's messages, as they were written."""
        return {message.words.text for message in self._lineage.messages if message.position <= self._position}


def _words_in(content: Any) -> Words:
    """Give a message's own text. Some providers put a tool's result in a block of a user's message."""
    if isinstance(content, list):
        content = "\n".join(one["text"] for one in content if isinstance(one, dict) and one.get("type") == "text")
    return Words(content if isinstance(content, str) else "")
