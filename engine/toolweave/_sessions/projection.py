"""From a branch's entries to the messages that a model sees, by the rules of Pi's session format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from toolweave._sessions.entries import Entry, milliseconds

Message = dict[str, Any]

EDITABLE_ROLES = ("user", "assistant", "toolResult", "custom")
_BLOCK_ROLES = ("assistant", "toolResult")
_SHOWN_TYPES = ("message", "custom_message", "branch_summary")


def project(path: Sequence[Entry], read: Callable[[Entry], Message | None] | None = None) -> list[tuple[str, Message]]:
    """Give the messages that a model sees on a branch, each with the id of the entry that it comes from.

    The last compaction stands for the entries before those that it keeps, and the last edit of a message counts.
    `read` takes the place of `message_of`.
    """
    cut = next((at for at in reversed(range(len(path))) if path[at].type == "compaction"), None)
    shown: list[tuple[str, Message]] = []
    kept: Sequence[Entry] = ()
    if cut is not None:
        fields = path[cut].fields()
        shown = [(path[cut].id, message) for message in _checkpoint(fields)]
        start = next((at for at in range(cut) if path[at].id == fields.get("firstKeptEntryId")), cut)
        kept, path = path[start:cut], path[cut + 1 :]
    # The checkpoint stands for the system messages before it.
    shown += [(entry_id, message) for entry_id, message in _messages(kept, read) if message.get("role") != "system"]
    shown += _messages(path, read)
    edits = (entry.fields() for entry in (*kept, *path) if entry.type == "context_edit")
    replacements = {str(edit.get("targetId")): edit.get("replacement") for edit in edits}
    messages = []
    for entry_id, message in shown:
        if entry_id not in replacements:
            messages.append((entry_id, message))
        elif replacements[entry_id] is not None:
            messages.append((entry_id, _edited(message, replacements[entry_id])))
    return messages


def message_of(entry: Entry) -> Message | None:
    """Give the message that an entry holds or stands for, if a model sees one."""
    if entry.type not in _SHOWN_TYPES:
        return None
    fields = entry.fields()
    if entry.type == "custom_message":
        return _message_from("custom", fields, "customType", "display", "details") | {
            "content": _field_or(fields, "content", [])
        }
    if entry.type == "branch_summary":
        return _message_from("branchSummary", fields, "summary", "fromId") if fields.get("summary") else None
    if not isinstance(message := fields.get("message"), dict):
        return None
    if message.get("role") in ("system", "user", *_BLOCK_ROLES):
        message["content"] = _field_or(message, "content", "" if message["role"] == "system" else [])
    return message


def selected_model(path: Sequence[Entry]) -> dict[str, Any] | None:
    """Give the `provider`, `modelId` and any `contextWindow` and `takesImages` that were last selected on a branch."""
    change = next((entry.fields() for entry in reversed(path) if entry.type == "model_change"), None)
    if change is None:
        return None
    return {name: change[name] for name in ("provider", "modelId", "contextWindow", "takesImages") if name in change}


def as_content(role: str, content: Any) -> Any:
    """Wrap plain text in a block, for the roles whose content must be a list of blocks."""
    return [{"type": "text", "text": content}] if role in _BLOCK_ROLES and isinstance(content, str) else content


def text_of(content: Any) -> str:
    """Give the text in a message's content, without its other blocks."""
    if isinstance(content, list):
        return "\n".join(str(block["text"]) for block in content if isinstance(block, dict) and "text" in block)
    return content if isinstance(content, str) else ""


def current_prompt(messages: Iterable[Message]) -> Message | None:
    """Fold the system messages into one that holds the whole prompt and every tool."""
    changes = [message for message in messages if message.get("role") == "system"]
    sections: dict[str, str] = {}
    tools: dict[str, Any] = {}
    for change in changes:
        sections = {
            name: text for name, text in (sections | _field_or(change, "sections", {})).items() if text is not None
        }
        for tool in _field_or(change, "toolsRemoved", ()):
            tools.pop(tool["name"], None)
        tools |= {tool["name"]: tool for tool in _field_or(change, "toolsAdded", ())}
    content = "\n\n".join(filter(None, (text_of(change.get("content")) for change in changes)))
    return _system(content, sections=sections, toolsAdded=list(tools.values())) if changes else None


def prompt_change(
    current: Message | None, sections: Mapping[str, str | None], tools: Sequence[Mapping[str, Any]] | None
) -> Message | None:
    """Give the system message that brings about these sections and tools, or None if nothing differs."""
    current = current or {}
    old_sections = current.get("sections", {})
    old_tools = current.get("toolsAdded", [])
    new_tools = old_tools if tools is None else tools
    new_names = {tool["name"] for tool in new_tools}
    old_by_name = {tool["name"]: tool for tool in old_tools}
    change = _system(
        "",
        sections={name: text for name, text in sections.items() if old_sections.get(name) != text},
        toolsAdded=[tool for tool in new_tools if old_by_name.get(tool["name"]) != tool],
        toolsRemoved=[{"name": name} for name in old_by_name if name not in new_names],
    )
    return None if change == _system("") else change


def _system(content: str, **members: Any) -> Message:
    return {"role": "system", "content": content} | {name: value for name, value in members.items() if value}


def _messages(entries: Iterable[Entry], read: Callable[[Entry], Message | None] | None) -> list[tuple[str, Message]]:
    return [(entry.id, message) for entry in entries if (message := (read or message_of)(entry))]


def _checkpoint(compaction: Message) -> list[Message]:
    """Give the messages that stand for what was compacted: the prompt as it then was, and the summary."""
    summary = _message_from("compactionSummary", compaction, "summary", "tokensBefore")
    return [compaction["systemMessage"], summary] if compaction.get("systemMessage") else [summary]


def _message_from(role: str, fields: Message, *names: str) -> Message:
    """Make a message of an entry's named fields and its time."""
    members = {name: fields[name] for name in names if name in fields}
    return {"role": role, **members, "timestamp": milliseconds(fields.get("timestamp"))}


def _edited(message: Message, replacement: Any) -> Message:
    if message.get("role") not in EDITABLE_ROLES or not isinstance(replacement, dict):
        return message
    return message | {"content": as_content(message["role"], replacement.get("content"))}


def _field_or(fields: Message, name: str, default: Any) -> Any:
    """Give a field, or the default if it is missing or null."""
    return default if fields.get(name) is None else fields[name]
