"""What a running tool knows about its call."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolweave_bridge.pipeline.records import CallRecord
    from toolweave_bridge.pipeline.scope import Pipeline


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """Given to a tool that has a parameter annotated with this class."""

    call_id: str
    principal: Mapping[str, Any] | None
    deps: Any
    _call: Callable[[str, Mapping[str, Any]], Awaitable[Any]] = field(repr=False)
    _pipeline: "Pipeline" = field(repr=False)
    _record: "CallRecord" = field(repr=False)
    # Hides this call's secret arguments in a message.
    _mask: Callable[[str], Awaitable[str]] = field(repr=False)

    async def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call another tool through the pipeline. Return its JSON result, or raise `ToolError`."""
        return await self._call(name, arguments or {})
