"""What the model reads of a run: its output, and notes that let it correct a script in one turn."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, islice

from toolweave._model_text.attachments import describe_files
from toolweave._model_text.call_hints import on_unawaited
from toolweave._model_text.code_reading import Script, location_in
from toolweave._model_text.hints import Failure, hint_for
from toolweave._model_text.shapes import describe_sample
from toolweave._model_text.truncate import Item, cut, fit
from toolweave._results import RunEnd, RunError
from toolweave_bridge.catalog import SUBAGENT
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.records import MAX_ERROR_CHARACTERS, CallRecord
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.context import Note
from toolweave_bridge.tools.secrecy import masked_text
from toolweave_bridge.tools.tool import Tool, ToolBackend
from toolweave_bridge.values.encoding import encode
from toolweave_sandbox.host.messages import OutputItem
from toolweave_sandbox.wire import MAX_VALUE_BYTES

_SIGNATURES, _SIGNATURE_CHARACTERS = 3, 2000
# Seeking more would hold up the event loop, so the line is left out.
_MAX_SOUGHT_SECRETS = 100
_SAMPLE_BYTES, _SAMPLED_TOOLS = 1 << 18, 3
_LISTED_CALLS, _LISTED_PLANS, _COUNTED_TOOLS = 10, 200, 50
_LINE = 300
_NAMED_TOOLS = 3
# What reading a member that is not there tends to leave.
_EMPTY = ("", "undefined", "{}", "[]")
# A script that goes through an MCP result's blocks need not be told of them.
_READS_BLOCKS, _POINTS_TO_BLOCKS = r"(?<!\.data)\.content\.(?:find|filter|map|flatMap|forEach)\(", "in `.content`."
_PAUSED = "The run is paused until the host resumes it. Do not start it again."
_REUSED = "These calls were not made again, and gave their earlier results:"
_PLANNED = (
    "This was a dry run, so nothing was written or stored. Each write gave an empty result, "
    "and a real run may differ where the script reads one. It planned:"
)


class _NotShown(str):
    """What a model reads in place of a call's arguments."""


_TASK = _NotShown("{…}")


class LatestResults:
    """Keeps the start of the last result of each of the last few tools, to describe to a model that misread one."""

    def __init__(self) -> None:
        self._samples: dict[str, bytes] = {}

    def keep(self, tool: str, json: bytes) -> None:
        self._samples.pop(tool, None)
        self._samples[tool] = json[:_SAMPLE_BYTES]
        if len(self._samples) > _SAMPLED_TOOLS:
            del self._samples[next(iter(self._samples))]

    @property
    def tools(self) -> list[str]:
        return list(self._samples)

    def describe(self, toolbox: Toolbox) -> list[str]:
        lines = [
            f"- {tool}: {describe_sample(sample, toolbox.backend_named(tool), is_cut=len(sample) == _SAMPLE_BYTES)}"
            for tool, sample in reversed(self._samples.items())
            # The keys of its answer are a model's text, which may come from what it read.
            if not _is_subagent(tool, toolbox)
        ]
        return ["The latest results had these shapes:", *lines] if lines else []


@dataclass(slots=True, kw_only=True)
class Diagnosis:
    """Works out, from a script and its calls, the notes that help a model correct it."""

    code: str
    toolbox: Toolbox
    calls: Sequence[CallRecord]
    results: LatestResults = field(default_factory=LatestResults)
    result_notes: Collection[Note] = ()
    secrets: Collection[str] = ()
    has_timers: bool = False
    module_names: Sequence[str] = ()

    def notes_on_results(self) -> list[str]:
        """Give what the tools' backends noted of their results, where the script may have read what a note is about."""
        if not self.result_notes:
            return []
        most_general_first = sorted(self.result_notes, key=lambda note: bool(note.members))
        script = Script(self.code)
        may_read = cache(script.may_read)
        told = [note.text for note in most_general_first if not note.members or any(map(may_read, note.members))]
        if script.has(_READS_BLOCKS):
            told = [text for text in told if not text.endswith(_POINTS_TO_BLOCKS)]
        return told[:_LISTED_CALLS]

    def notes_on_error(self, error: RunError) -> Iterator[str]:
        location = location_in(error.stack, self.code)
        if location and not self._may_show_secret(location.before + location.after):
            yield location.excerpt
        if error.stack:
            yield error.stack
        failure = Failure(
            error=error,
            script=Script(self.code),
            location=location,
            catalog=self.toolbox.catalog,
            has_timers=self.has_timers,
            module_names=self.module_names,
            answered_tools=self.results.tools,
        )
        # A hint may quote a call's arguments.
        if (hint := hint_for(failure)) and not self._has_secret_value(hint):
            yield hint
        if error.message.startswith(("TypeError", "SyntaxError")) and failure.was_running:
            yield from self.results.describe(self.toolbox)

    def notes_on_silence(self) -> Iterator[str]:
        yield "The script gave no output. Use `return` or text() to see a value."
        script = Script(self.code)
        if not self.calls and script.has(r"\bfunction\b|=>") and script.has(r"\btools\b|\breturn\b"):
            yield "It called no tool. A function runs only if the script calls it."
        yield from self.notes_on_empty_output()

    def notes_on_empty_output(self) -> Iterator[str]:
        if any(call.status == "cancelled" for call in self.calls) and (hint := on_unawaited(Script(self.code))):
            yield hint
        yield from self.results.describe(self.toolbox)

    def declare_misused_tools(self) -> Iterator[str]:
        """Give the declarations of the first few tools that were called with invalid arguments."""
        names = dict.fromkeys(
            call.tool for call in _as_caller_sees(self.calls, self.toolbox) if call.status == "invalid"
        )
        found = [tool for tool in map(self.toolbox.resolve, list(names)[:_SIGNATURES]) if isinstance(tool, Tool)]
        identifiers = self.toolbox.catalog.identifiers
        if tools := {identifiers[tool.name]: tool for tool in found if tool.name in identifiers}:
            yield cut(declare_tools(tools), _SIGNATURE_CHARACTERS * len(tools))

    def _may_show_secret(self, line: str) -> bool:
        """Say whether a line of the script may hold a secret, and so must not be quoted.

        A secret argument's value is known only once its call has been read, so its name counts too.
        """
        return self._has_secret_value(line) or any(name in line for name in self.toolbox.secret_names)

    def _has_secret_value(self, text: str) -> bool:
        return len(self.secrets) > _MAX_SOUGHT_SECRETS or masked_text(text, self.secrets) != text


def script_text(
    end: RunEnd,
    output: Sequence[OutputItem],
    diagnosis: Diagnosis,
    tokens: int,
    *,
    run_id: str | None,
    has_store: bool = False,
    can_be_reused: bool = False,
    unreached: int = 0,
) -> str:
    """Give the text of a script's run, in at most so many tokens.

    `run_id` is given if a session keeps the run. Without it, what it stored is kept only if it `has_store`. `unreached`
    counts the reusable writes that the script did not make.
    """
    calls, has_store = _as_caller_sees(diagnosis.calls, diagnosis.toolbox), has_store or bool(run_id)
    notes: list[str] = []
    files = [item for item in output if item.type == "file"]
    shown = [item for item in output if item.type != "file"]
    items = [Item(item.text if item.text is not None else f"[image: {item.mime_type}]") for item in shown]
    if end.json is not None:
        items.append(_value_item(end))
    if error := end.error:
        notes += f"Script error: {error.message}", *diagnosis.notes_on_error(error)
        if has_store and calls and Script(diagnosis.code).has(r"(?<![\w$.])store\("):
            notes.append("A script that fails stores nothing.")
    elif end.is_paused:
        notes.append(_PAUSED)
    elif not (items or files or end.store_changes):
        notes += diagnosis.notes_on_silence()
    elif len(items) == 1 and items[0].text.strip() in _EMPTY:
        notes += diagnosis.notes_on_empty_output()
    if end.store_changes and not (has_store and items):
        notes.append(_on_store(end.store_changes, has_session=has_store))
    if files:
        notes += describe_files(files)
    # Once a script has completed, nothing is said of the calls that went well.
    notable = [call for call in calls if call.status != "ok"] if end.status == "completed" else calls
    failed = _failed_calls(end, notable, diagnosis.toolbox) if notable else []
    if notable:
        notes += _notes_on_calls(end, notable, failed, diagnosis.toolbox)
    notes += _notes_of_guest(end)
    notes += diagnosis.notes_on_results()
    if unreached and not end.is_paused:
        notes.append(f"Writes of the earlier run that this script did not make again, and which stand: {unreached}")
    has_answers = bool(error) and any(_starts_subagent(call) and call.status in ("ok", "reused") for call in calls)
    if error and can_be_reused and (unreached or has_answers or _has_reusable(calls, diagnosis.toolbox)):
        skipped = "finished subagents and writes" if has_answers else "writes"
        notes.append(
            f"To skip the {skipped} whose arguments stay the same, begin the corrected script with\n"
            f'// @options: {{"reuse": "{run_id}"}}'
        )
    latest = [*(item.text for item in items[-_LISTED_CALLS:]), *(str(call.arguments) for call in calls[-3:])]
    if any("[object Promise]" in text for text in latest):
        notes.append("[object Promise] in output or arguments means that an `await` is missing.")
    if notable:
        notes += diagnosis.declare_misused_tools()
    can_be_read = len(end.json or b"") + sum(len(item.text or "") for item in shown) < MAX_VALUE_BYTES
    return fit(_heading(end, notable, failed), items, "\n".join(notes), tokens, run_id if can_be_read else None)


def call_text(
    end: RunEnd,
    calls: Sequence[CallRecord],
    tokens: int,
    run_id: str | None,
    toolbox: Toolbox | None = None,
    result_notes: Iterable[Note] = (),
) -> str:
    """Give the text of a direct call, in at most so many tokens. `run_id` is given if a session keeps the run."""
    on_calls, calls = [], _as_caller_sees(calls, toolbox)
    if _needs_notes(end, calls):
        on_calls = _notes_on_calls(end, calls, _failed_calls(end, calls, toolbox), toolbox)
    notes = "\n".join([*on_calls, *(note.text for note in result_notes if not note.members)])
    if end.error:
        return fit("", [Item(f"Error: {end.error.message}")], notes, tokens, None)
    if end.is_paused:
        return fit("", [Item(_PAUSED)], notes, tokens, None)
    return fit("", [_value_item(end)], notes, tokens, run_id)


def _on_store(keys: Collection[str], *, has_session: bool) -> str:
    if not has_session:
        return "This run has no session, so what it stored is not kept."
    named = [encode(cut(key, 100)).decode() for key in islice(keys, _LISTED_CALLS)]
    return f"Changed in the store: {', '.join(named + ['…'] * (len(keys) > len(named)))}"


def _heading(end: RunEnd, calls: Sequence[CallRecord], failed: Sequence[CallRecord]) -> str:
    """Give the first line. A model may read no further, so it does not say only "completed" if calls went wrong."""
    uncertain = [call for call in calls if call.status == "uncertain" and end.status == "completed"]
    counts = [
        f"{len(some):,} call{'s' if len(some) > 1 else ''} {fate}"
        for some, fate in [(failed, "failed"), (uncertain, "may or may not have happened")]
        if some
    ]
    if not counts:
        return f"Script {end.status}"
    tools = list(dict.fromkeys(call.tool for call in [*failed, *uncertain]))
    named = [cut(" ".join(tool.split()), 100) for tool in tools[:_NAMED_TOOLS]] + ["…"] * (len(tools) > _NAMED_TOOLS)
    return f"Script {end.status}, {'and' if end.error else 'but'} {' and '.join(counts)}: {', '.join(named)}"


def _backends_of(calls: Iterable[CallRecord], toolbox: Toolbox | None) -> dict[str, ToolBackend]:
    """Give the backends of these calls' tools by name, without any tool that is not there now."""
    names = {call.tool for call in calls}
    return {name: backend for name in names if toolbox and (backend := toolbox.backend_named(name))}


def _finished_writes(calls: Sequence[CallRecord], toolbox: Toolbox | None) -> list[CallRecord]:
    finished = [call for call in calls if not call.read_only and (call.ran or call.status in ("ok", "reused"))]
    backends = _backends_of(finished, toolbox)
    harmless = {name for name, backend in backends.items() if backend.is_hinted_read or backend.runs_script}
    return [call for call in finished if call.tool not in harmless]


def _has_reusable(calls: Sequence[CallRecord], toolbox: Toolbox) -> bool:
    return any(call.status == "uncertain" for call in calls) or bool(_finished_writes(calls, toolbox))


def _is_subagent(tool: str, toolbox: Toolbox | None) -> bool:
    """Say whether a tool is ours of that name. A run that is read from its journal has no tools to tell by."""
    backend = toolbox.backend_named(tool) if toolbox and tool == SUBAGENT else None
    return backend.delegates if backend else tool == SUBAGENT


def subagents_by_call(calls: Sequence[CallRecord], toolbox: Toolbox | None = None) -> dict[str, str]:
    """Map the id of each call that starts a subagent, and of each call beneath it, to the id of the former."""
    found: dict[str, str] = {}
    if any(call.tool == SUBAGENT and call.read_only for call in calls) and _is_subagent(SUBAGENT, toolbox):
        for call in calls:
            checkpoint()
            if call.parent_id in found:
                found[call.id] = found[call.parent_id]
            elif call.tool == SUBAGENT:
                found[call.id] = call.id
    return found


def _as_caller_sees(calls: Sequence[CallRecord], toolbox: Toolbox | None) -> Sequence[CallRecord]:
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
            shown = _NotShown(f"(by the subagent of call {subagent.partition('/')[2] or '1'})")
            seen.append(replace(call, arguments=shown, error=call.error and f"its status is {call.status}"))
    return seen


def _starts_subagent(call: CallRecord) -> bool:
    """Say whether a call that `_as_caller_sees` gave is one that starts a subagent."""
    return call.arguments is _TASK


def _shown_arguments(call: CallRecord) -> str:
    return call.arguments if isinstance(call.arguments, _NotShown) else encode(call.arguments).decode()


def _failed_calls(end: RunEnd, calls: Sequence[CallRecord], toolbox: Toolbox | None) -> list[CallRecord]:
    """List the failures that a model may miss. A script cannot have missed the error of a tool that always throws."""
    erring = _backends_of((call for call in calls if call.status == "error"), toolbox)
    throwing = {name for name, backend in erring.items() if not backend.errors_are_results}
    failed = [c for c in calls if c.status in ("denied", "invalid") or (c.status == "error" and c.tool not in throwing)]
    checkpoint()
    # Each call's error is sought in it, so a long one is cut.
    shown = end.error.message[: 2 * MAX_ERROR_CHARACTERS] if end.error else ""
    # Another tool's failure may have had the same words as the one that ended the script.
    thrown_by = next((call.tool for call in reversed(failed) if (call.error or "") in shown), None)
    return [call for call in failed if call.tool != thrown_by or (call.error or "") not in shown]


def _needs_notes(end: RunEnd, calls: Sequence[CallRecord]) -> bool:
    if len(calls) > 1 or any(call.status == "planned" for call in calls):
        return True
    return end.is_paused or (end.error is not None and end.error.kind != "script")


def _value_item(end: RunEnd) -> Item:
    if isinstance(text := end.value if end.text is None else end.text, str):
        return Item(text, is_returned=True)
    return Item((end.json or b"").decode(), end.value, is_returned=True)


def _notes_on_calls(
    end: RunEnd, calls: Sequence[CallRecord], failed: Sequence[CallRecord], toolbox: Toolbox | None
) -> list[str]:
    """Say what the model must know before it tries again, most important first."""
    uncertain = [call for call in calls if call.status == "uncertain" and not call.ran]
    planned = [call for call in calls if call.status == "planned"]
    notes = _list_calls(_PLANNED, planned, with_verdicts=True, most=_LISTED_PLANS)
    if end.is_paused:
        # A saved script's call is open while its own calls wait.
        parents = {call.parent_id for call in calls}
        held = [call for call in calls if call.status == "pending" and call.id not in parents]
        # A subagent may only wait for its turn at the workspace.
        held = [call for call in held if not _starts_subagent(call) or call.verdict == "ask"]
        notes += _list_calls("These calls wait for approval:", held)
    notes += _list_calls("These writes may or may not have happened; check before you repeat them:", uncertain)
    is_complete = end.status == "completed"
    checkpoint()
    made = [call for call in calls if call.status != "reused" and not (is_complete and call.status == "ok")]
    notes += _list_calls("These writes finished, and are not undone:", _finished_writes(made, toolbox))
    checkpoint()
    notes += _list_calls("These calls failed:", failed, with_errors=True)
    notes += _list_calls(_REUSED, [call for call in calls if call.status == "reused"])
    if is_complete:
        cancelled = [call for call in calls if call.status == "cancelled"]
        erring = {call.id for call in calls if call.status == "error"}
        unawaited = [call for call in cancelled if call.parent_id not in erring]
        notes += _list_calls("These calls were cancelled because nothing awaited them:", unawaited)
        cut_off = [call for call in cancelled if call.parent_id in erring]
        notes += _list_calls("These calls were cancelled because the tool that made them failed:", cut_off)
    return notes


def _notes_of_guest(end: RunEnd) -> list[str]:
    notes = [cut(note, _LINE) for note in end.notes]
    return notes + [f"Unhandled rejection: {cut(message, _LINE)}" for message in dict.fromkeys(end.unhandled)]


def _failure_of(call: CallRecord) -> object:
    return call.tool, call.error, call.arguments


def _list_calls(
    heading: str,
    chosen: Sequence[CallRecord],
    *,
    with_errors: bool = False,
    with_verdicts: bool = False,
    most: int = _LISTED_CALLS,
) -> list[str]:
    """Give a heading with a line for each of the first calls and a count of the rest, or nothing if there are none."""
    lines: list[str] = []
    listed = 0
    # A script that polls or retries fails in the same way many times over.
    for _, alike in islice(groupby(chosen, _failure_of if with_errors else id), most):
        call, *repeats = alike
        listed += 1 + len(repeats)
        line = f"- {call.tool} {cut(_shown_arguments(call), _LINE if with_verdicts else 120)}"
        if repeats:
            line += f", {1 + len(repeats):,} times"
        if with_verdicts and call.verdict:
            line += f": {call.verdict} ({call.rule or 'default'})"
        lines.append(f"{line}: {cut(' '.join((call.error or '').split()), _LINE)}" if with_errors else line)
    if rest := Counter(call.tool for call in chosen[listed:]):
        counts = [f"{count} more of {tool}" for tool, count in islice(rest.items(), _COUNTED_TOOLS)]
        if others := sum(islice(rest.values(), _COUNTED_TOOLS, None)):
            counts.append(f"{others} more of others")
        lines.append("- and " + ", ".join(counts))
    return [heading, *lines] if lines else []
