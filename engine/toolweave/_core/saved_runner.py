"""Running a saved script inside its caller's run: its source, inputs, limits and stored values."""

from collections import deque
from typing import Any, cast

import msgspec

from toolweave._core.fetching import placements_of
from toolweave._core.nested import NestedRunner, NestedScripts, ResumedNestedRunner
from toolweave._core.runner import Attempt, Runner
from toolweave._core.saved_scripts import SavedScript, SavedScriptBackend
from toolweave._core.spec import Job, ToolList
from toolweave._journal import lines
from toolweave._journal.past import PastScript
from toolweave._journal.recovery import open_requests
from toolweave._model_text.code_reading import location_in
from toolweave._results import RunEnd, RunError
from toolweave._sessions.store import Store
from toolweave_bridge.errors import StorageError, ToolError
from toolweave_bridge.limits import ScriptLimits
from toolweave_bridge.pipeline.calls import CallState
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.context import Note, RunningCall
from toolweave_bridge.tools.secrecy import secret_values
from toolweave_bridge.tools.tool import Tool, ToolBackend
from toolweave_bridge.values.encoding import decode, encode
from toolweave_bridge.values.results import Encoded

# Each level takes a worker process.
_MAX_DEPTH = 4


def host_nested_scripts(runner: Runner[Any]) -> None:
    """Let the calls of a run's attempt run saved scripts and subagents."""
    runner.pipeline.scripts = _Host(runner)


class _Host(NestedScripts):
    """The `ScriptHost` of one attempt."""

    # The store that the run began with. It is decoded only once a saved script has stored something.
    _first_store: Store | None = None

    async def pin(self, backend: ToolBackend) -> None:
        script, root = cast(SavedScriptBackend, backend).script, self.root
        if script.name in self.work.scripts:
            return
        tools = await self.prepare(script.code, root.spec.toolbox.narrowed((script.header.tools,)))
        if script.name not in self.work.scripts and not root.ending.done():
            like_mcp = list(tools.names_like_mcp)
            data = lines.SavedData(text=script.text, tools=msgspec.Raw(tools.json), names_like_mcp=like_mcp)
            self.work.scripts[script.name] = data
            self.write(lines.Saved(tool=script.name), data)

    async def run(self, backend: ToolBackend, inputs: dict[str, Any], call: RunningCall) -> Any:
        script, state = cast(SavedScriptBackend, backend).script, cast(CallState, call)
        if _depth_of(state) >= _MAX_DEPTH:
            raise ToolError(f"Saved scripts call each other more than {_MAX_DEPTH} levels deep")
        if backend.secret_names:
            # A default may be one too.
            state.secrets = (await sliced(secret_values, inputs, backend.secret_names)).union(state.secrets)
        try:
            runner = await self._runner_for(script, inputs, state)
        except StorageError as error:
            # The caller must not catch this, or an attempt that finds the storage would go another way.
            self.root.fail("aborted", str(error))
            raise
        end = await self.execute(runner)
        self._leave(runner, end)
        if end.error:
            raise ToolError(_failure_of(script, end.error) + _on_unlisted_tool(runner))
        for message in dict.fromkeys(end.unhandled):
            call.add_note(Note(f"Unhandled rejection in {script.name}: {await call.mask(message[:300])}"))
        _name_sources(state, runner.first_record)
        return Encoded(bytes(end.json or b"null"))

    async def _runner_for(self, script: SavedScript, inputs: dict[str, Any], call: CallState) -> NestedRunner:
        """Record that a script begins or goes on, and give its runner."""
        root, history, kept = self.root, self.root.attempt.history, self.work.scripts[script.name]
        past = history.calls[call.id].script if history and call.earlier else None
        stored_before = past.stored_before if past else None
        requests = deque(await open_requests(past)) if past else None
        given = await past.inputs.load() if past else encode(inputs)
        owner = self.owner_of(call)
        store = owner.work.store_after(owner.store, stored_before) if owner else await self._store_after(stored_before)
        call.stop_if_ended()
        seed = bytes.fromhex(past.seed) if past else self.next_seed(script.name, inputs)
        line = lines.Enter(call=call.id, verdict=call.record.verdict, rule=call.record.rule, seed=seed.hex())
        self.write(line, None if past else msgspec.Raw(given))
        spec = msgspec.structs.replace(
            (owner or root).spec,
            job=Job(code=script.code, inputs=given),
            seed=seed,
            toolbox=call.pipeline.toolbox.narrowed((script.header.tools,)),
            limits=ScriptLimits.model_construct(**self.limits_beneath(call, script.limits)),
            on_output=None,
        )
        attempt = Attempt(
            spec=spec,
            tool_list=ToolList(bytes(kept.tools), kept.names_like_mcp),
            store=store.json if store else root.attempt.store,
            branch=root.attempt.branch,
            claimed=root.claimed,
            history=history,
            open_requests=requests,
            past_script=past,
        )
        return (ResumedNestedRunner if past else NestedRunner)(self, call, attempt, store)

    async def _store_after(self, count: int | None) -> Store | None:
        """Give the store once so many saved scripts, or all so far, have stored. Give None if it is as it began."""
        if not (len(self.work.stored) if count is None else count):
            return None
        if not self._first_store:
            claimed = self.root.claimed
            data = claimed and claimed.start_data
            outside = await placements_of(data, claimed.session, claimed.run_id) if claimed and data else {}
            self._first_store = Store(decode(self.root.attempt.store or b"{}"), outside)
        return self.work.store_after(self._first_store, count)

    def _leave(self, runner: NestedRunner, end: RunEnd) -> None:
        """Record what a script that has ended used and stored."""
        past = runner.attempt.past_script or PastScript()
        stored = lines.Stored(end.store_changes, end.stored_outside) if end.store_changes else None
        if past.has_stored:
            stored = None
        self.write(lines.Leave(script=runner.call.id, fuel=runner.usage.fuel), stored)
        self.work.fuel += runner.usage.fuel - past.fuel
        if stored:
            (runner.owner.work if runner.owner else self.work).stored.append(stored)


def _depth_of(call: CallState) -> int:
    """Count the scripts above a call, beside the run's own."""
    depth, pipeline = 0, call.pipeline
    while pipeline.outer:
        depth, pipeline = depth + 1, pipeline.outer
    return depth


def _failure_of(script: SavedScript, error: RunError) -> str:
    location = location_in(error.stack, script.code)
    where = f" at its line {location.number}" if location else ""
    return f"{script.name} failed{where}: {error.message}"


def _on_unlisted_tool(runner: NestedRunner) -> str:
    """Explain why a script did not find a tool, if its caller has that one."""
    own, callers = runner.spec.toolbox, runner.call.pipeline.toolbox
    last = next((record for record in reversed(runner.records_by_request.values()) if record.status == "invalid"), None)
    if last and isinstance(callers.resolve(last.tool), Tool) and not isinstance(own.resolve(last.tool), Tool):
        return f"\nThe `tools` of its @tool line do not have {last.tool}."
    return ""


def _name_sources(call: CallState, first_record: int) -> None:
    """Note whose data a script's value may hold, since being shown its shape is receiving from those tools."""
    pipeline, prefix = call.pipeline, f"{call.id}/"
    called = {record.tool for record in pipeline.records[first_record:] if record.id.startswith(prefix)}
    backends = filter(None, map(pipeline.toolbox.backend_named, called))
    names = {name for backend in backends for name in backend.names_for({})}
    pipeline.called_beneath[call.id] = names | pipeline.policy.branch.tainted_by
