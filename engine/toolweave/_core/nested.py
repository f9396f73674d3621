"""Running a script inside another's run: a saved script, or one that a subagent wrote.

It has a VM and a `Runner` of its own, and shares the run's journal, policy and totals. Its lines in the journal name
its call, so a later attempt replays it as it does the run's own script. When it can go no further without a decision,
its VM is given up and its call is held.
"""

import asyncio
from collections.abc import Callable
from hashlib import sha256
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from toolweave._core.modules import may_import
from toolweave._core.replay import ResumeRunner
from toolweave._core.runner import ABANDONED, Attempt, Runner, ignore
from toolweave._core.saved_work import SavedWork
from toolweave._core.script import LIMIT_BY_STATE, ScriptRunner
from toolweave._core.services import BadRequest, Options
from toolweave._core.spec import RunSpec, ToolList, may_list_tools
from toolweave._journal import lines
from toolweave._journal.history import History
from toolweave._journal.recovery import calls_beneath, count_calls, paused_writer
from toolweave._results import RunEnd
from toolweave._sessions.store import Store
from toolweave_bridge.limits import LimitExceeded, Limits
from toolweave_bridge.pipeline.calls import CallHeld, CallState
from toolweave_bridge.pipeline.nesting import group_for_script
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.values.encoding import digest_of
from toolweave_sandbox.host.messages import OutputItem, VmExit

_TOO_MUCH_OUTPUT = (
    "The run's saved scripts and subagents passed the limit of 16 Mi characters, 100,000 items or 64 MiB of files."
)


class Owner(NamedTuple):
    """A subagent's script, as the saved scripts beneath it have it. It gets their text and what they store."""

    spec: RunSpec
    # The store that it began with.
    store: Store
    work: SavedWork


class NestedScripts:
    """The scripts that run inside one attempt."""

    def __init__(self, root: Runner[Any]) -> None:
        self.root = root
        self.work = root.saved = root.saved or SavedWork()
        # Held by a subagent from getting its slot to its first request, so that they begin in order.
        self.starting = asyncio.Lock()
        # One for each subagent's request that has been charged only its estimate. It is done once that is corrected.
        self.estimates: set[asyncio.Future[None]] = set()
        # Held while an estimate is charged, until it is among those.
        self.charging = asyncio.Lock()
        history = root.attempt.history
        # The call of a subagent that has the workspace and is not at work: it is held, or has yet to go on.
        self.paused_writer = paused_writer(history) if history else None
        # The scripts that are running, by the ids of their calls.
        self._running: dict[str, NestedRunner] = {}
        # Those of them that subagents wrote.
        self._owners: dict[str, Owner] = {}
        self._seeds = set(map(bytes.fromhex, history.nested_seeds if history else ()))
        root.pipeline.waits.on_change = self._also_for_each(root.review_clock_soon, lambda one: one.review_clock_soon())
        if root.journal:
            root.journal.on_idle = self._also_for_each(root.journal.on_idle or ignore, NestedRunner.deliver)

    def _also_for_each(self, first: Callable[[], None], method: Callable[["NestedRunner"], None]) -> Callable[[], None]:
        def tell_all() -> None:
            first()
            for runner in list(self._running.values()):
                method(runner)

        return tell_all

    def owner_of(self, call: CallState) -> Owner | None:
        """Give the subagent's script that a call is beneath, if there is one."""
        return next((owner for above, owner in self._owners.items() if call.id.startswith(f"{above}/")), None)

    def write(self, line: lines.Line, data: object = None) -> None:
        if journal := self.root.journal:
            journal.write(line, None if data is None else msgspec.json.encode(data))
            journal.flush_if_long()

    async def prepare(self, code: str, toolbox: Toolbox) -> ToolList:
        """Keep the modules that a script may import, and give the tools that it can list."""
        if may_list_tools(code):
            await toolbox.wait_for_tools()
        if self.root.claimed and may_import(code):
            for name, source in self.root.spec.modules.sources.items():
                await self.root.claimed.session.blobs.keep(name, source)
        return ToolList(toolbox.catalog.all_tools_json, toolbox.names_like_mcp)

    def next_seed(self, name: str, inputs: object) -> bytes:
        """Derive a seed from the run's and the call, so that a corrected or an applied run draws the same numbers."""
        of_run = self.root.seed if isinstance(self.root, ScriptRunner) else self.root.spec.seed
        seed = bytes.fromhex(digest_of([of_run.hex(), name, inputs]))
        while seed in self._seeds:
            seed = sha256(seed).digest()
        self._seeds.add(seed)
        return seed

    def limits_beneath(self, call: CallState, own: Limits) -> dict[str, Any]:
        """Give the lowest of the run's limits, which its `@options` may have lowered, a call's, and those set here."""
        bounds = (self.root.limits, call.limits)
        lowest = {name: min(getattr(one, name) for one in bounds) for name in Limits.model_fields}
        return lowest | {name: min(lowest[name], getattr(own, name)) for name in own.model_fields_set}

    async def execute(self, runner: "NestedRunner", as_owner: Owner | None = None) -> RunEnd:
        """Run a script to its end. Raise `CallHeld` if it pauses. A subagent's script runs `as_owner`."""
        call = runner.call
        self._running[call.id] = runner
        if as_owner:
            self._owners[call.id] = as_owner
        try:
            end = await runner.execute()
        finally:
            del self._running[call.id]
            self._owners.pop(call.id, None)
        if end.error and end.error.kind in ("aborted", "sandbox"):
            self.root.end(RunEnd(end.error))
        # A script that was stopped in its step sends its last output late.
        runner.printed(runner.output)
        call.stop_if_ended()
        if end.is_paused:
            call.waiting_beneath = runner.suspended
            raise CallHeld
        call.pipeline.planned_bytes = max(call.pipeline.planned_bytes, runner.pipeline.planned_bytes)
        return end


class NestedRunner(ScriptRunner):
    """Runs the script of one call. `store` is given unless it is the one that the run began with."""

    def __init__(self, host: NestedScripts, call: CallState, attempt: Attempt, store: Store | None) -> None:
        self.call, self.script_id, self._host, self.store = call, call.id, host, store
        self.owner = host.owner_of(call)
        # None of its calls lies before this place among the run's records.
        self.first_record = 0 if attempt.past_script else len(call.pipeline.records)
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
        holds_one = isinstance(self._host.root, ScriptRunner) or self.call.pipeline.outer is not None
        self.worker = await self.runtime.pool.borrow(holds_one=holds_one)

    @property
    def start_data(self) -> lines.StartData | None:
        data = super().start_data
        if not self.store:
            return data
        data = data or lines.StartData(inputs=lines.NOTHING)
        return msgspec.structs.replace(data, outside=msgspec.Raw(self.store.outside_json), outside_in=None)

    def apply_options(self, options: Options) -> None:
        if options.reuse is not None:
            raise BadRequest("A saved script or a subagent cannot reuse a run. Its caller can")
        super().apply_options(options)

    @property
    def keeps_values(self) -> bool:
        return bool(self.claimed or self.owner)

    def printed(self, output: list[OutputItem]) -> None:
        host, new = self._host, output[self._printed :]
        if not (new and self.call.is_open):
            return
        self._printed = len(output)
        for is_text, group in groupby(new, lambda item: bool(self.owner) and item.type != "file"):
            work, items = self.owner.work if is_text and self.owner else host.work, list(group)
            if not work.add_output(items, after := work.joined_count):
                host.root.fail("budget", _TOO_MUCH_OUTPUT)
                return
            host.write(lines.Printed(script=self.call.id, count=len(items), after=after, for_subagent=is_text), items)
        host.root.announce_output(host.work.own_output)

    async def end_from_exit(self, vm_exit: VmExit) -> RunEnd:
        if (name := LIMIT_BY_STATE.get(vm_exit.state)) and self.shares_limit(name):
            # If the limit is a caller's, that caller ends. A run can then go on with a higher one.
            setter = self.pipeline.setter_of(name)
            setter.on_limit(LimitExceeded(setter.budget.limits, name))
        if name:
            self.count_fuel()
        return await super().end_from_exit(vm_exit)

    def shares_limit(self, name: str) -> bool:
        """Say whether meeting a limit that it has from a caller ends that caller."""
        return True


class ResumedNestedRunner(NestedRunner, ResumeRunner):
    """Replays a script that an earlier attempt began, and goes on with it."""

    def continue_from(self, history: History) -> None:
        past = self.attempt.past_script
        assert past
        count_calls(calls_beneath(history.calls[self.call.id]), self.pipeline.budget)
        self.pipeline.notes |= past.notes
        self.began = self.loop.time() - past.spent_ms / 1000
        self.set_deadline(self.limits.timeout)
