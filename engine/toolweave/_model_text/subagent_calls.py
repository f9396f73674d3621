"""Which calls of a run are subagents', and what the model that started those may see of them."""

from collections.abc import Sequence
from dataclasses import replace

from toolweave_bridge.catalog import SUBAGENT
from toolweave_bridge.records import CallRecord
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.toolbox import Toolbox


class NotShown(str):
    """What a model reads in place of a call's arguments."""


_TASK = NotShown("{…}")


def is_subagent(tool: str, toolbox: Toolbox | None) -> bool:
    """Say whether a tool is ours of that name. A run that is read from its journal has no tools to tell by."""
    backend = toolbox.backend_named(tool) if toolbox and tool == SUBAGENT else None
    return backend.delegates if backend else tool == SUBAGENT


def subagents_by_call(calls: Sequence[CallRecord], toolbox: Toolbox | None = None) -> dict[str, str]:
    """Map the id of each call that starts a subagent, and of each call beneath it, to the id of the former."""
    found: dict[str, str] = {}
    if any(call.tool == SUBAGENT and call.read_only for call in calls) and is_subagent(SUBAGENT, toolbox):
        for call in calls:
            checkpoint()
            if call.parent_id in found:
                found[call.id] = found[call.parent_id]
            elif call.tool == SUBAGENT:
                found[call.id] = call.id
    return found


def as_caller_sees(calls: Sequence[CallRecord], toolbox: Toolbox | None) -> Sequence[CallRecord]:
    """Leave out all that a subagent was told or wrote, which may be text that its caller is not meant to read.

    Its calls keep only their tool and status, and those that failed by its own mistake go.
    """
    if not (subagents := subagents_by_call(calls, toolbox)):
        return calls
    seen = []
    for call in calls:
        checkpoint()
        if not (subagent := subagents.get(call.id)):
            seen.append(call)
        elif subagent == call.id:
            seen.append(replace(call, arguments=_TASK))
        elif call.ran or call.status not in ("invalid", "error", "cancelled"):
            shown = NotShown(f"(by the subagent of call {subagent.partition('/')[2] or '1'})")
            seen.append(replace(call, arguments=shown, error=call.error and f"its status is {call.status}"))
    return seen


def starts_subagent(call: CallRecord) -> bool:
    """Say whether a call that `as_caller_sees` gave is one that starts a subagent."""
    return call.arguments is _TASK
