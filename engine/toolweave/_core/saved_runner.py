"""Running a saved script inside its caller's run.

It has a VM and a `Runner` of its own, and shares the run's journal, policy and totals. Its lines in the journal name
its call, so a later attempt replays it as it does the run's own script. When it can go no further without a decision,
its VM is given up and its call is held.
"""

from collections import deque
from collections.abc import Callable
from hashlib import sha256
from typing import Any, cast

import msgspec

from toolweave._core.fetching import placements_of
from toolweave._core.modules import may_import
from toolweave._core.replay import ResumeRunner
from toolweave._core.runner import ABANDONED, Attempt, Runner, ignore
from toolweave._core.saved_scripts import SavedScript, SavedScriptBackend
from toolweave._core.saved_work import SavedWork
from toolweave._core.script import LIMIT_BY_STATE, ScriptRunner
from toolweave._core.services import BadRequest, Options
from toolweave._core.spec import Job, ToolList, may_list_tools
from toolweave._journal import lines
from toolweave._journal.history import History, PastScript
from toolweave._journal.recovery import calls_beneath, count_calls, open_requests
from toolweave._model_text.code_reading import location_in
from toolweave._results import RunEnd, RunError
from toolweave._sessions.store import Store
from toolweave_bridge.errors import StorageError, ToolError
from toolweave_bridge.limits import LimitExceeded, Limits, ScriptLimits
from toolweave_bridge.pipeline.calls import CallHeld, CallState
from toolweave_bridge.pipeline.nesting import group_for_script
from toolweave_bridge.slicing import sliced
from toolweave_bridge.tools.context import Note, RunningCall
from toolweave_bridge.tools.secrecy import secret_values
from toolweave_bridge.tools.tool import Tool, ToolBackend
from toolweave_bridge.values.encoding import decode, digest_of, encode
from toolweave_bridge.values.results import Encoded
from toolweave_sandbox.host.messages import OutputItem, VmExit

# Each level takes a worker process.
_MAX_DEPTH = 4
_TOO_MUCH_OUTPUT = "The run's saved scripts passed the limit of 16 Mi characters, 100,000 items or 64 MiB of files."


def host_saved_scripts(runner: Runner[Any]) -> None:
    """Let the calls of a run's attempt run saved scripts."""
    runner.pipeline.scripts = _Host(runner)


class _Host:
    """The `ScriptHost` of one attempt."""

    def __init__(self, root: Runner[Any]) -> None:
        self.root = root
        self.work = root.saved = root.saved or SavedWork()
        # The saved scripts that are running, by the ids of their calls.
        self._running: dict[str, _SavedRunner] = {}
        calls = root.attempt.history.calls.values() if root.attempt.history else ()
        self._seeds = {bytes.fromhex(call.script.seed) for call in calls if call.script}
        # The store after so many saved scripts have stored something.
        self._store: tuple[int, Store] | None = None
        root.pipeline.waits.on_change = self._also_for_each(root.review_clock_soon, _SavedRunner.review_clock_soon)
        if root.journal:
            root.journal.on_idle = self._also_for_each(root.journal.on_idle or ignore, _SavedRunner.deliver)

    def _also_for_each(self, first: Callable[[], None], method: Callable[["_SavedRunner"], None]) -> Callable[[], None]:
        def tell_all() -> None:
            first()
            for runner in list(self._running.values()):
                method(runner)

        return tell_all

    async def pin(self, backend: ToolBackend) -> None:
        script, root = cast(SavedScriptBackend, backend).script, self.root
        if script.name in self.work.scripts:
            return
        toolbox = root.spec.toolbox.narrowed((script.header.tools,))
        if may_list_tools(script.code):
            await toolbox.wait_for_tools()
        if root.claimed and may_import(script.code):
            for name, source in root.spec.modules.sources.items():
                await root.claimed.session.blobs.keep(name, source)
        if script.name not in self.work.scripts and not root.ending.done():
            tools = msgspec.Raw(toolbox.catalog.all_tools_json)
            data = lines.SavedData(text=script.text, tools=tools, names_like_mcp=toolbox.names_like_mcp)
            self.work.scripts[script.name] = data
            self.write(lines.Saved(tool=script.name), data)

    def write(self, line: lines.Line, data: object = None) -> None:
        if journal := self.root.journal:
            journal.write(line, None if data is None else msgspec.json.encode(data))
            journal.flush_if_long()

    async def run(self, backend: ToolBackend, inputs: dict[str, Any], call: RunningCall) -> Any:
        script, state = cast(SavedScriptBackend, backend).script, cast(CallState, call)
        if _depth_of(state) >= _MAX_DEPTH:
            raise ToolError(f"Saved scripts call each other more than {_MAX_DEPTH} levels deep")
        if backend.secret_names:
            # A default may be one too.
            state.secrets = (await sliced(secret_values, inputs, backend.secret_names)).union(state.secrets)
        first_record = 0 if state.earlier else len(state.pipeline.records)
        try:
            runner = await self._runner_for(script, inputs, state)
        except StorageError as error:
            # The caller must not catch this, or an attempt that finds the storage would go another way.
            self.root.fail("aborted", str(error))
            raise
        self._running[call.id] = runner
        try:
            end = await runner.execute()
        finally:
            del self._running[call.id]
        if end.error and end.error.kind in ("aborted", "sandbox"):
            self.root.end(RunEnd(end.error))
        # A script that was stopped in its step sends its last output late.
        runner.printed(runner.output)
        state.stop_if_ended()
        if end.is_paused:
            state.waiting_beneath = runner.suspended
            raise CallHeld
        self._leave(runner, end)
        if end.error:
            raise ToolError(_failure_of(script, end.error) + _on_unlisted_tool(runner))
        for message in dict.fromkeys(end.unhandled):
            call.add_note(Note(f"Unhandled rejection in {script.name}: {await call.mask(message[:300])}"))
        _name_sources(state, first_record)
        return Encoded(bytes(end.json or b"null"))

    async def _runner_for(self, script: SavedScript, inputs: dict[str, Any], call: CallState) -> "_SavedRunner":
        """Record that a script begins or goes on, and give its runner."""
        root, history, kept = self.root, self.root.attempt.history, self.work.scripts[script.name]
        past = history.calls[call.id].script if history and call.earlier else None
        stored_before = past.stored_before if past else None
        requests = deque(await open_requests(past)) if past else None
        given = await past.inputs.load() if past else encode(inputs)
        store = await self._store_after(stored_before)
        call.stop_if_ended()
        seed = bytes.fromhex(past.seed) if past else self._next_seed(script.name, inputs)
        line = lines.Enter(call=call.id, verdict=call.record.verdict, rule=call.record.rule, seed=seed.hex())
        self.write(line, None if past else msgspec.Raw(given))
        spec = msgspec.structs.replace(
            root.spec,
            job=Job(code=script.code, inputs=given),
            seed=seed,
            toolbox=call.pipeline.toolbox.narrowed((script.header.tools,)),
            limits=self._limits_for(script, call),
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
        return (_ResumedSavedRunner if past else _SavedRunner)(self, call, attempt, store)

    def _next_seed(self, name: str, inputs: dict[str, Any]) -> bytes:
        """Derive a seed from the run's and the call, so that a corrected or an applied run draws the same numbers."""
        of_run = self.root.seed if isinstance(self.root, ScriptRunner) else self.root.spec.seed
        seed = bytes.fromhex(digest_of([of_run.hex(), name, inputs]))
        while seed in self._seeds:
            seed = sha256(seed).digest()
        self._seeds.add(seed)
        return seed

    async def _store_after(self, count: int | None) -> Store | None:
        """Give the store once so many saved scripts, or all so far, have stored. Give None if it is as it began."""
        if not (len(self.work.stored) if count is None else count):
            return None
        if not self._store or (count is not None and count < self._store[0]):
            claimed = self.root.claimed
            data = claimed and claimed.start_data
            outside = await placements_of(data, claimed.session, claimed.run_id) if claimed and data else {}
            self._store = 0, Store(decode(self.root.attempt.store or b"{}"), outside)
        (done, store), count = self._store, len(self.work.stored) if count is None else count
        for stored in self.work.stored[done:count]:
            store = store.changed(stored.changes, stored.outside)
        self._store = count, store
        return store

    def _limits_for(self, script: SavedScript, call: CallState) -> Limits:
        """Give the lowest of the run's limits, which its `@options` may have lowered, its caller's and its own."""
        bounds = (self.root.limits, call.pipeline.budget.limits)
        lowest = {name: min(getattr(one, name) for one in bounds) for name in Limits.model_fields}
        own = {name: min(lowest[name], getattr(script.limits, name)) for name in script.limits.model_fields_set}
        return ScriptLimits.model_construct(**lowest | own)

    def _leave(self, runner: "_SavedRunner", end: RunEnd) -> None:
        """Record what a script that has ended used and stored."""
        past = runner.attempt.past_script or PastScript()
        stored = lines.Stored(end.store_changes, end.stored_outside) if end.store_changes else None
        if past.has_stored:
            stored = None
        self.write(lines.Leave(script=runner.call.id, fuel=runner.usage.fuel), stored)
        self.work.fuel += runner.usage.fuel - past.fuel
        self.work.stored += [stored] if stored else []
        runner.call.pipeline.planned_bytes = max(runner.call.pipeline.planned_bytes, runner.pipeline.planned_bytes)


class _SavedRunner(ScriptRunner):
    """Runs the saved script of one call."""

    def __init__(self, host: _Host, call: CallState, attempt: Attempt, store: Store | None) -> None:
        self.call, self.script_id, self._host, self._store = call, call.id, host, store
        self._printed = attempt.past_script.printed if attempt.past_script else 0
        super().__init__(host.root.runtime, attempt)

    def connect(self, parent_id: str | None) -> None:
        self.calls = group_for_script(
            self.call,
            self.spec.toolbox,
            self.limits,
            on_limit=lambda exceeded: self.fail("budget", str(exceeded)),
            on_hold=self.pause_if_stuck,
        )
        # The script must not be told of the calls that are cancelled with its own, since those may go on later.
        self.calls.on_close = lambda: self.end(ABANDONED)
        self.pipeline = self.calls.pipeline

    def disconnect(self) -> None:
        self.pipeline.on_limit = self.pipeline.on_hold = ignore
        self.pipeline.scripts = None

    def begin_trace(self) -> None:
        """Begin none, since its call has a span."""

    async def borrow_worker(self) -> None:
        holds_one = isinstance(self._host.root, ScriptRunner) or _depth_of(self.call) > 0
        self.worker = await self.runtime.pool.borrow(holds_one=holds_one)

    @property
    def start_data(self) -> lines.StartData | None:
        data = super().start_data
        if not (data and self._store):
            return data
        return msgspec.structs.replace(data, outside=msgspec.Raw(self._store.outside_json), outside_in=None)

    def apply_options(self, options: Options) -> None:
        if options.reuse is not None:
            raise BadRequest("A saved script cannot reuse a run. Its caller can")
        super().apply_options(options)

    def printed(self, output: list[OutputItem]) -> None:
        host, items = self._host, output[self._printed :]
        if not (items and self.call.is_open):
            return
        self._printed, after = len(output), host.work.joined_count
        if host.work.add_output(items, after):
            host.write(lines.Printed(script=self.call.id, count=len(items), after=after), items)
            host.root.announce_output(host.work.own_output)
        else:
            host.root.fail("budget", _TOO_MUCH_OUTPUT)

    async def end_from_exit(self, vm_exit: VmExit) -> RunEnd:
        if name := LIMIT_BY_STATE.get(vm_exit.state):
            # If the limit is a caller's, that caller ends. A run can then go on with a higher one.
            setter = self.pipeline.setter_of(name)
            setter.on_limit(LimitExceeded(setter.budget.limits, name))
            self.count_fuel()
        return await super().end_from_exit(vm_exit)


class _ResumedSavedRunner(_SavedRunner, ResumeRunner):
    """Replays a saved script that an earlier attempt began, and goes on with it."""

    def continue_from(self, history: History) -> None:
        past = self.attempt.past_script
        assert past
        count_calls(calls_beneath(history.calls[self.call.id]), self.pipeline.budget)
        self.began = self.loop.time() - past.spent_ms / 1000
        self.set_deadline(self.limits.timeout)


def _depth_of(call: CallState) -> int:
    """Count the saved scripts above a call."""
    depth, pipeline = 0, call.pipeline
    while pipeline.outer:
        depth, pipeline = depth + 1, pipeline.outer
    return depth


def _failure_of(script: SavedScript, error: RunError) -> str:
    location = location_in(error.stack, script.code)
    where = f" at its line {location.number}" if location else ""
    return f"{script.name} failed{where}: {error.message}"


def _on_unlisted_tool(runner: _SavedRunner) -> str:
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
