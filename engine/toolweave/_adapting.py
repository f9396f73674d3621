"""What the adapters share: a model's call that may pause, and that its framework then makes again."""

import base64
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from toolweave._core.recorded import RecordedRuns
from toolweave._core.spec import run_id_of
from toolweave._engine import Engine, engine_state
from toolweave._results import RunResult, RunStatus
from toolweave._run_files import files_in
from toolweave._sessions.session import Session, session_state
from toolweave_bridge.decisions import Decision, PendingCall, for_requester
from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.encoding import to_valid_unicode

# What the model is told when an approval comes for a run that is gone. Starting it again would repeat its writes.
RUN_LOST = "The paused run is no longer there, so nothing more was done. Its earlier writes stand."


@dataclass(frozen=True)
class AdapterCall:
    """A model's call that a framework passes to the engine. Its `call_id` leads each repeat to the same run."""

    engine: Engine
    session: Session
    call_id: str
    deps: Any

    async def run(self, name: str, arguments: Mapping[str, Any]) -> RunResult:
        """Start the call's run, or go on with it if it has begun."""
        return await self.engine.call(name, arguments, session=self.session, call_id=self.call_id, deps=self.deps)

    async def decide(self, paused: RunResult, decisions: Mapping[str, Decision]) -> RunResult:
        """Resume the paused run with these decisions."""
        return await self.engine.resume(paused.run_id, session=self.session, decisions=decisions, deps=self.deps)

    async def cancel(self) -> RunResult:
        return await self.engine.cancel(run_id_of(self.call_id), session=self.session)

    async def pause_count(self) -> int | None:
        """Count how often the run has paused. Give None if the session has no such run."""
        try:
            history = await RecordedRuns(session_state(self.session)).history(run_id_of(self.call_id))
        except UsageError:
            return None
        return sum(1 for outcome in history.outcomes if outcome.status is RunStatus.PAUSED)

    @staticmethod
    def to_approve(result: RunResult) -> list[PendingCall]:
        """List the calls that the agent's user is asked about. The others are for reviewers or the operator."""
        return for_requester(result.pending)


async def record_user_words(engine: Engine, session: Session, find_texts: Callable[[], Iterable[str]]) -> None:
    """Add to a session those of the user's messages that it lacks, if the policy could use them."""
    rules, state = engine_state(engine).rules, session_state(session)
    if rules and (rules.calls_known or rules.may_ask):
        texts = find_texts()
        await state.refresh()
        recorded = state.known_at(state.leaf).user_texts()
        for text in dict.fromkeys(map(to_valid_unicode, [texts] if isinstance(texts, str) else texts)):
            if text and text not in recorded:
                await session.add_message({"role": "user", "content": text})


def images_of(result: RunResult) -> list[tuple[bytes, str]]:
    """Give the bytes and media type of each image in a run's output."""
    images = (item for item in result.output if item.type == "image")
    return [(base64.b64decode(image.data), image.mime_type) for image in images if image.data and image.mime_type]


def files_for_application(result: RunResult) -> dict[str, Any] | None:
    """Give a run's files as JSON, for the part of a framework's message that no model sees."""
    files = files_in(result.output)
    return {"files": list(map(asdict, files))} if files else None
