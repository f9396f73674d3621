"""The host's own code around each call."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from toolweave_bridge.callbacks import call_short
from toolweave_bridge.errors import UsageError
from toolweave_bridge.tools.tool import Tool


@dataclass(slots=True, kw_only=True)
class Call:
    """What a hook sees. It may change `arguments` before the call, and `result` after it."""

    id: str
    parent_id: str | None
    tool: Tool
    arguments: dict[str, Any]
    principal: Mapping[str, Any] | None
    deps: Any
    result: Any = None
    error: str | None = None
    # What the tool raised, unless that was a `ToolError`.
    exception: BaseException | None = None


Hook = Callable[[Call], Any]


class Hooks:
    """Functions, plain or async, that run in order around every call. One that raises denies the call."""

    def __init__(self, *, before_call: Hook | Iterable[Hook] = (), after_call: Hook | Iterable[Hook] = ()) -> None:
        self.before_call, self.after_call = _as_hook_tuple(before_call), _as_hook_tuple(after_call)


def _as_hook_tuple(hooks: Hook | Iterable[Hook]) -> tuple[Hook, ...]:
    given = tuple(hooks) if isinstance(hooks, Iterable) else (hooks,)
    if not all(map(callable, given)):
        raise UsageError("A hook is a function that takes one Call")
    return given


async def run_hooks(hooks: tuple[Hook, ...], call: Call) -> None:
    """Call each hook in order, and await those that are async."""
    for hook in hooks:
        await call_short(hook, call)
