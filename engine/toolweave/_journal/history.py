"""A journal, read back: what each request was, and where each call stands.

It keeps every call, but of the other requests only those still open, and of long data only its place.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec

from toolweave._journal import codec, lines
from toolweave._journal.codec import check_syntax
from toolweave._journal.past import NO_DATA, PastCall, PastReply, PastRequest, PastScript, reply_in, was_answered
from toolweave._journal.reading import CheckedLine, Data, Reader
from toolweave._results import RunStatus
from toolweave._storage.interface import Storage
from toolweave_bridge.charges import Totals, add_amounts
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.pipeline.interfaces import PastWrite
from toolweave_bridge.records import MAX_ERROR_CHARACTERS, CallRecord, bounded_arguments
from toolweave_bridge.tools.context import Note
from toolweave_bridge.values.encoding import decode

# As much of a request as a message about it quotes.
QUOTED_BYTES = 1500


class RecordedOutcome(NamedTuple):
    """An outcome in a journal, with the journal's hash and size once it was written."""

    line: lines.Outcome
    status: RunStatus
    hash: str
    size: int
    data: Data = NO_DATA


async def read_history(
    storage: Storage, name: str, end: int | None = None, kind: "type[History] | None" = None
) -> "History | None":
    """Read a journal, up to the byte `end` if there is one. Give None if it has no whole line."""
    reader, history = Reader(storage, name, end), (kind or History)(storage, name)
    while read := await reader.next():
        if read.data is not None and isinstance(read.line, lines.Start | lines.Decided | lines.Charged | lines.Known):
            read.beginning = await read.data.load()
        try:
            history.add(read)
        except (ValueError, KeyError, RecursionError, UsageError) as error:
            raise StorageError(f"{reader.location} is damaged: line {reader.count} does not fit: {error}") from None
    return history if history.size else None


class History:
    """What a run's journal says of it. `read_history` builds one by adding each line in turn."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.location = storage.journal_location(name)
        self.hash, self.size = b"", 0
        self.calls: dict[str, PastCall] = {}
        self.script = PastScript()
        # The `SavedData` of each of its saved scripts, by name.
        self.saved: dict[str, Data] = {}
        # Whether it has called a saved script or a subagent.
        self.has_nested = False
        self.nested_seeds: set[str] = set()
        # The bytes of the service requests that were answered.
        self.bytes_in = self.bytes_out = 0
        self.outcomes: list[RecordedOutcome] = []
        # How many calls it had made at the last of those.
        self.calls_at_outcome = 0
        # What the run took from the one that it reuses.
        self.inherited: list[PastWrite] = []
        self.reused_run: str | None = None
        # By an earlier call's id, the call that took its place.
        self.taken: dict[str, PastCall] = {}
        self.spent_ms = 0.0
        self.totals: Totals = {}
        self.inherited_taint: list[str] = []
        # The tools whose learned shapes the run was shown.
        self.shown: set[str] = set()
        # The fingerprints that it made known, and why an authority could not be evaluated.
        self.learned: dict[str, set[str]] = {}
        self.trust_failures: dict[str, str] = {}
        # The latest policy that it came under, if that is not its first. `policy_file` is the latest that had a file.
        self.later_policy: Data | None = None
        # Whether its last line is the decision of a reviewer or an operator, which no attempt has acted on.
        self.is_decided = False
        # Inherited writes that no `Reuse` line has confirmed yet.
        self._offered: list[PastWrite] = []
        self._storage, self._name = storage, name

    @property
    def outcome(self) -> RecordedOutcome | None:
        """The last outcome, if nothing has happened since."""
        return self.outcomes[-1] if self.outcomes and self.outcomes[-1].size == self.size else None

    @property
    def status(self) -> RunStatus:
        return self.outcome.status if self.outcome else RunStatus.IN_PROGRESS

    @property
    def is_unfinished(self) -> bool:
        """Whether someone must resume or cancel the run, unless it is running."""
        return not self.outcome or self.outcome.line.unfinished

    def answered_tools(self) -> set[str]:
        """Name the tools whose data the run may have received."""
        ended = (call.record for call in self.calls.values() if call.has_ended)
        return {record.tool for record in ended if was_answered(record)}

    def add(self, read: CheckedLine) -> None:
        """Take in the next line. Raise `ValueError` or `KeyError` if it does not fit those before it."""
        if self.size:
            self._apply(read)
        else:
            self._begin(read)
        self.hash, self.size = read.hash, read.end

    def script_of(self, line: lines.Line) -> PastScript | None:
        """Give the script whose step, request or answer a line is, or None if it is no such line."""
        match line:
            case lines.Step() | lines.Request() | lines.Answer():
                return self._script_named(line.script)
            case lines.Call() | lines.Result() if call := self.calls.get(line.call):
                return call.made_by
        return None

    async def saved_data(self, name: str) -> lines.SavedData:
        """Load a saved script as the run has it."""
        with self.decoding():
            return msgspec.json.decode(await self.saved[name].load(), type=lines.SavedData)

    async def subagent_script(self, script: PastScript) -> lines.SubagentScript:
        """Load a script that a subagent wrote."""
        with self.decoding():
            return msgspec.json.decode(await script.inputs.load(), type=lines.SubagentScript)

    def read_again(self) -> Reader:
        """Give a reader of the same lines, from the first."""
        return Reader(self._storage, self._name, self.size)

    async def outcome_data(self, recorded: RecordedOutcome) -> lines.OutcomeData:
        """Load the long parts of an outcome."""
        with self.decoding():
            return await codec.decode_outcome_data(codec.read_raw_outcome_data(await recorded.data.load()))

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Report data that cannot be decoded as damage. Long data is not looked into until it is needed."""
        try:
            yield
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{self.location} is damaged: {error}") from None

    def _begin(self, read: CheckedLine) -> None:
        if not isinstance(read.line, lines.Start):
            raise ValueError("a journal begins with `start`")
        self.start, self.start_data = read.line, msgspec.json.decode(read.beginning, type=lines.StartData)
        self.seed, self.policy_file = self.start.seed, self.start_data.policy_file
        self._begin_attempt(self.start)

    def _begin_attempt(self, line: lines.Start | lines.Resume) -> None:
        self.guest, self.limits, self._clock = line.guest, Limits(**line.limits), line.time

    def _apply(self, read: CheckedLine) -> None:
        line, data, json = read.line, read.data or NO_DATA, read.beginning
        is_whole = len(json) == len(data)
        self.is_decided = isinstance(line, lines.Decided) and bool(line.reviewer or line.by_operator)
        if read.data is None:
            if isinstance(line, lines.Call | lines.Rewrite | lines.Request):
                raise ValueError("it has no data")
        elif is_whole:
            # A result that is too deep failed only its call.
            with suppress(RecursionError):
                check_syntax(json)
        if isinstance(line, lines.Judged):
            record = self.calls[line.call].record
            record.verdict, record.rule = line.verdict, line.rule
        if isinstance(line, lines.Resume | lines.PolicyChange) and line.policy:
            self.later_policy, self.policy_file = read.data, line.policy_file or self.policy_file
        match line:
            case lines.Step():
                self._add_step(line)
            case lines.Request():
                self._script_named(line.script).add_request(line.request, PastRequest(line.name, data))
            case lines.Answer():
                request = self._script_named(line.script).open_requests[line.request]
                request.reply = reply_in(line, read.data)
                self.bytes_in, self.bytes_out = self.bytes_in + len(data), self.bytes_out + len(request.json)
            case lines.Call():
                self._add_call(line, data, json)
            case lines.Result():
                self._end_call(self.calls[line.call], line, read.data)
            case lines.Intent():
                call = self.calls[line.call]
                call.idempotent, call.in_doubt, call.intents = line.idempotent, True, call.intents + 1
                call.record.status, call.record.ran, call.is_hinted_read = "uncertain", False, line.hinted_read
                call.held = call.decision = call.expires = None
                self._set_reply(call, None)
            case lines.Hold():
                call = self.calls[line.call]
                call.held, call.expires, call.hold, call.evidence = line.reason, line.expires, line, read.data
                if line.reviewers:
                    # Any earlier decision was not theirs.
                    call.decision = None
                self._set_reply(call, None)
                call.in_doubt = call.in_doubt or line.reason == "uncertain"
                call.record.status = "uncertain" if call.in_doubt else "pending"
                self._note_taken(line.reused_from, call)
            case lines.Decided():
                call = self.calls[line.call]
                call.decide(line, decode(json) if json else None)
                call.calls_when_decided = call.calls_when_decided or len(self.calls)
                # Waiting for a person does not count.
                self._clock = max(self._clock, line.time)
            case lines.InPlan():
                self.calls[line.call].planned = line.digest
            case lines.Known():
                self.learned.setdefault(line.authority, set()).update(msgspec.json.decode(json, type=list[str]))
                if line.failure:
                    self.trust_failures[line.authority] = line.failure
            case lines.Charged():
                call, own = self.calls[line.call], msgspec.json.decode(json, type=Totals)
                call.amounts = call.amounts or {}
                add_amounts(call.amounts, own | dict(line.lasting))
                add_amounts(self.totals, own)
            case lines.Noted():
                self._owner_of(self.calls[line.call]).notes[Note(line.text, line.members)] = None
            case lines.Shown():
                self.shown.update(line.tools)
            case lines.Bound():
                record = self.calls[line.call].record
                record.tool, record.read_only = line.tool, line.read_only
            case lines.Rewrite():
                call = self.calls[line.call]
                call.final_arguments, call.record.arguments = data, bounded_arguments(json, call.secret)
            case lines.Inherited():
                write = PastWrite(line.call, line.tool, line.digest, read.data, line.beneath, line.ran)
                self._offered.append(write._replace(is_subagent=line.is_subagent, part_of=line.part_of))
            case lines.Reuse():
                self.reused_run, self.seed, self.inherited_taint = line.run_id, line.seed, line.tainted_by
                self.inherited = self._offered[len(self._offered) - line.count :]
            case lines.Resume():
                self._begin_attempt(line)
                self.calls = {call_id: call for call_id, call in self.calls.items() if not call.is_late}
            case lines.Outcome():
                if is_whole:
                    codec.check_outcome_data(json)
                status = RunStatus.after(line.status, line.error, for_good=line.final)
                self.outcomes.append(RecordedOutcome(line, status, read.hash.decode(), read.end, data))
                self.spent_ms, self.calls_at_outcome = line.usage.wall_ms, len(self.calls)
            case lines.Saved():
                self.saved[line.tool], self.has_nested = data, True
            case lines.Delegate():
                call = self.calls[line.call]
                call.subagent, self.has_nested = line.session, True
                call.took_workspace = read.end if line.writes_workspace else 0
                self._go_on_with(call)
            case lines.Enter():
                self._enter(self.calls[line.call], line, data)
            case lines.Printed():
                self._script_named(line.script).printed += line.count
                owner = self._owner_of(self.calls[line.script]) if line.for_subagent else self.script
                owner.printed_beneath.append((line, data))
            case lines.Leave():
                self._leave(self.calls[line.script], line, read.data)
            case lines.Start():
                raise ValueError("a journal has one `start`")
        if self.has_nested and (script := self.script_of(line)) and script.kept_lines is not None:
            script.kept_lines.append(msgspec.structs.replace(read, beginning=json[:QUOTED_BYTES]))

    def _script_named(self, call_id: str | None) -> PastScript:
        if not (script := self.script if call_id is None else self.calls[call_id].script):
            raise ValueError(f"call {call_id} runs no script")
        return script

    def _owner_of(self, call: PastCall) -> PastScript:
        """Give the script that gets a call's notes and stored values: a subagent's above it, or else the run's own."""
        above = call.parent
        while above and not above.subagent:
            above = above.parent
        return self._script_named(above.record.id if above else None)

    def _enter(self, call: PastCall, line: lines.Enter, inputs: Data) -> None:
        if not (call.subagent if line.model_call else call.record.tool in self.saved):
            raise ValueError(f"it lacks the script {call.record.tool}")
        if not call.script or call.script.model_call != line.model_call:
            call.script = PastScript(kept_lines=[], seed=line.seed, inputs=inputs, model_call=line.model_call)
            call.script.stored_before = len(self._owner_of(call).stored_beneath)
        call.script.run_ms = self.spent_ms
        self.nested_seeds.add(line.seed)
        self._go_on_with(call)

    def _go_on_with(self, call: PastCall) -> None:
        call.record.status, call.record.error = "pending", None
        call.held = call.decision = call.expires = None
        self._set_reply(call, None)

    def _leave(self, call: PastCall, line: lines.Leave, stored: Data | None) -> None:
        script = self._script_named(line.script)
        # A saved script ends again if its host crashed before its call had the result.
        call.fuel, script.fuel = call.fuel + line.fuel - script.fuel, line.fuel
        if call.subagent:
            script.has_left, script.kept_lines = True, None
            script.open_requests.clear()
        if stored is not None:
            self._owner_of(call).stored_beneath.append(stored)
            script.has_stored = True

    def _add_call(self, line: lines.Call, arguments: Data, beginning: bytes) -> None:
        record = CallRecord(
            id=line.call,
            parent_id=line.parent,
            tool=line.tool,
            read_only=line.read_only,
            status="cancelled",
            arguments=bounded_arguments(beginning, line.secret),
        )
        call = self.calls[line.call] = PastCall(record, arguments, self.calls.get(line.parent or ""))
        call.secret, call.time, call.line = line.secret or (), self._clock, line.line
        if call.parent:
            call.parent.add_child(call)
        if line.request is None:
            call.is_late = not call.parent
        else:
            call.made_by, call.request = self._script_named(line.parent if call.parent else None), line.request
            call.made_by.add_request(line.request, PastRequest(line.name or "", arguments, call))

    def _set_reply(self, call: PastCall, reply: PastReply | None) -> None:
        call.has_ended, call.result = reply is not None, reply.data if reply else None
        if call.made_by and call.request in call.made_by.open_requests:
            call.made_by.open_requests[call.request].reply = reply

    def _end_call(self, call: PastCall, line: lines.Result, data: Data | None) -> None:
        record = call.record
        record.status, record.duration_ms, record.ran = line.status, line.ms, line.ran
        record.error = line.error and line.error[:MAX_ERROR_CHARACTERS]
        self._set_reply(call, reply_in(line, data))
        call.held, call.time = None, line.time or call.time
        call.in_doubt = line.status == "uncertain" or (line.ran and data is None and not record.read_only)
        # A hint is not enough to send a call again.
        call.in_doubt |= call.is_hinted_read and line.status == "cancelled"
        self._note_taken(line.reused_from, call)
        if call.script and line.status != "cancelled":
            call.script.kept_lines, call.in_doubt = None, False

    def _add_step(self, line: lines.Step) -> None:
        self.spent_ms += max(0, line.clock - self._clock)
        self._clock = line.clock
        self._script_named(line.script).add_step(line, self.spent_ms)

    def _note_taken(self, reused_from: str | None, call: PastCall) -> None:
        if reused_from:
            self.taken[reused_from] = call


class Outline(History):
    """A history that keeps no calls or requests, so its memory does not grow with them.

    It knows how the run began and ended, and which tools answered it.
    """

    def __init__(self, storage: Storage, name: str) -> None:
        super().__init__(storage, name)
        # By call, for those that may still get a result.
        self._open_tools: dict[str, str] = {}
        self._answered: set[str] = set()

    def answered_tools(self) -> set[str]:
        return self._answered

    def _apply(self, read: CheckedLine) -> None:
        match line := read.line:
            case lines.Call() | lines.Bound():
                self._open_tools[line.call] = line.tool
            case lines.Result():
                if (tool := self._open_tools.get(line.call)) and was_answered(line):
                    self._answered.add(tool)
                if line.status not in ("cancelled", "uncertain"):
                    self._open_tools.pop(line.call, None)
            case lines.Outcome() | lines.Reuse() | lines.Shown() | lines.Start():
                super()._apply(read)
