"""What a framework's tool needs beyond a Python tool: its arguments as sent, and outputs beside its result."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from toolweave._adapting import AdapterCall, files_for_application
from toolweave._results import RunResult
from toolweave_bridge.tools.context import RunningCall
from toolweave_bridge.tools.tool import PythonBackend

# A paused run that nobody answers would otherwise keep its outputs for good.
_MAX_PAUSED_RUNS = 1024


class Checked(dict[str, Any]):
    """Validated arguments. As a dict they are what the policy judges, under the names in the tool's schema."""

    def __init__(self, judged: Mapping[str, Any], *, keywords: dict[str, Any], sent: dict[str, Any]) -> None:
        """`keywords` has the same values as the tool takes them, and `sent` is the JSON that they were made from."""
        super().__init__(judged)
        self.keywords, self.sent = keywords, sent


class FrameworkBackend(PythonBackend):
    """Also gives the handler `_sent`: the JSON that its arguments were made from, or None if they are that JSON."""

    async def invoke(self, arguments: dict[str, Any], call: RunningCall, admitted: Any) -> Any:
        keywords, sent = (arguments.keywords, arguments.sent) if isinstance(arguments, Checked) else (arguments, None)
        return await super().invoke({**keywords, "_sent": sent}, call, admitted)


@dataclass
class SideOutputs:
    """What the tools of one run gave beside their results. No script sees it, and no journal holds it."""

    artifacts: list[dict[str, Any]] = field(default_factory=list)
    # By the id of each call, in the framework's own form.
    for_model: dict[str, Any] = field(default_factory=dict)

    def add_artifact(self, call_id: str, tool: str, value: Any) -> None:
        """Keep a value for the application, unless it is None."""
        if value is not None:
            self.artifacts.append({"call_id": call_id, "tool": tool, "value": value})

    def artifacts_so_far(self) -> dict[str, Any]:
        """Give the member `artifacts`, if there are any."""
        return {"artifacts": list(self.artifacts)} if self.artifacts else {}

    def for_application(self, result: RunResult) -> dict[str, Any] | None:
        """Give the run's files and artifacts, for the part of a framework's message that no model sees."""
        return {**(files_for_application(result) or {}), **self.artifacts_so_far()} or None


_collecting: ContextVar[SideOutputs] = ContextVar("side_outputs")


def side_outputs() -> SideOutputs:
    """Give the outputs of the model's call that is being served. Outside an adapter, nobody reads them."""
    return _collecting.get(None) or SideOutputs()


class Collector:
    """Collects each run's side outputs, and keeps them in memory while the run is paused."""

    def __init__(self) -> None:
        self._paused: dict[tuple[str, str], SideOutputs] = {}

    @contextmanager
    def collect(self, model_call: AdapterCall) -> Iterator[SideOutputs]:
        """Collect from the tools that run in this block. If it raises, as a pause does, the next block goes on."""
        key = model_call.session.id, model_call.call_id
        outputs = self._paused.pop(key, None) or SideOutputs()
        token = _collecting.set(outputs)
        try:
            yield outputs
        except BaseException:
            if outputs.artifacts or outputs.for_model:
                self._paused[key] = outputs
            if len(self._paused) > _MAX_PAUSED_RUNS:
                del self._paused[next(iter(self._paused))]
            raise
        finally:
            _collecting.reset(token)
