"""A recording: what one script asked and was answered in a run, kept as a saved script's test."""

import re
from typing import Any, Literal

import msgspec
from msgspec import UNSET

from toolweave._core.claimed_run import recorded_tool_list
from toolweave._core.fetching import placements_of
from toolweave._core.spec import ToolList
from toolweave._journal import lines
from toolweave._journal.history import History
from toolweave._journal.past import PastCall, reply_in
from toolweave._sessions.state import SessionState
from toolweave._sessions.store import Store
from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.encoding import decode, encode
from toolweave_bridge.values.memory import decode_untrusted

VERSION = 1
_NOTICE = "This file holds real data: the inputs, stored values, arguments and results of a run."
# With the key, if that is written out.
_LOAD = re.compile(r"""(?<![\w$.])load\b(?:\s*\(\s*(["'])([^\\\n]*?)\1\s*\))?""")


class Exchange(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """A call of a `tool`, or a request for a `service`, with its `result` or its `error` if it got one."""

    tool: str | None = None
    service: str | None = None
    arguments: Any = None
    # The names of the arguments that are masked.
    secret: list[str] = []
    result: Any = UNSET
    error: str | None = None
    # Whether the tool itself gave the result.
    ran: bool = False


class Step(msgspec.Struct, forbid_unknown_fields=True):
    """The script's clock in one step, and the exchanges whose answers it got then, counted from 0."""

    clock: lines.Time
    answers: list[int]


class Recording(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    """All that a script needs to run as it did. docs/formats.md describes its file."""

    notice: str
    version: int
    run_id: str
    inputs: dict[str, Any]
    store: dict[str, Any] = {}
    exchanges: list[Exchange]
    value: Any = None
    seed: lines.Seed
    steps: list[Step]
    all_tools: list[dict[str, str]] = []
    names_like_mcp: list[str] = []
    timers: bool = False
    mcp_errors: Literal["resolve", "throw"] = "resolve"

    def as_text(self) -> str:
        return msgspec.json.format(encode(msgspec.to_builtins(self))).decode() + "\n"


def parse_recording(text: str) -> Recording:
    """Read a recording's file. Raise `ValueError` with what is wrong."""
    given = decode_untrusted(text.encode())
    if isinstance(given, dict) and isinstance(given.get("version"), int) and given["version"] != VERSION:
        raise ValueError(f"it has format version {given['version']}, not {VERSION}. Upgrade Toolweave")
    recording = msgspec.convert(given, Recording)
    answered = [number for step in recording.steps for number in step.answers]
    if not recording.steps or not all(0 <= number < len(recording.exchanges) for number in answered):
        raise ValueError("its steps do not fit its exchanges")
    return recording


async def record(session: SessionState, history: History, code: str, call: PastCall | None) -> Recording:
    """Make a recording of a completed run's own script, or of the saved script that `call` ran. `code` is its text."""
    first, script = history.start_data, call.script if call else history.script
    if not (script and history.outcome):
        raise UsageError(f"Run {history.start.run_id} has no script that has ended")
    if call:
        saved = await history.saved_data(call.record.tool)
        tools, inputs = ToolList(bytes(saved.tools), saved.names_like_mcp), await script.inputs.load()
        value = await call.result.load() if call.result else b"null"
    else:
        tools, inputs = await recorded_tool_list(session, first), bytes(first.inputs)
        value = bytes((await history.outcome_data(history.outcome)).value) or b"null"
    exchanges: dict[int, Exchange] = {}
    steps, reader = [], history.read_again()
    while read := await reader.next():
        if history.script_of(line := read.line) is not script:
            continue
        past = history.calls[line.call] if isinstance(line, lines.Call | lines.Result) else None
        number = past.request if past else getattr(line, "request", None)
        if isinstance(line, lines.Step):
            steps.append(Step(line.clock, line.answers))
        elif isinstance(line, lines.Call | lines.Request) and number is not None:
            exchanges[number] = one = Exchange(arguments=decode(await read.data.load()) if read.data else None)
            if past:
                one.tool, one.secret, one.ran = past.record.tool, list(past.secret), past.record.ran
            else:
                one.service = line.name
        elif isinstance(line, lines.Result | lines.Answer) and number is not None:
            reply, one = await reply_in(line, read.data).load(), exchanges[number]
            one.result, one.error = decode(reply.json) if reply.error is None else UNSET, reply.error
    called = {one.tool for one in exchanges.values()}
    return Recording(
        notice=_NOTICE,
        version=VERSION,
        run_id=history.start.run_id,
        inputs=decode(inputs),
        store=await _loaded_values(session, history, code),
        exchanges=[exchanges[number] for number in sorted(exchanges)],
        value=decode(value),
        seed=script.seed or history.seed,
        steps=steps,
        all_tools=[one for one in decode(tools.json) if one["name"] in called or "ALL_TOOLS" in code],
        names_like_mcp=list(tools.names_like_mcp),
        timers=first.timers,
        mcp_errors=first.mcp_errors,
    )


async def _loaded_values(session: SessionState, history: History, code: str) -> dict[str, Any]:
    """Give the stored values that a script may load, and as few others as its text allows."""
    if not (loads := _LOAD.findall(code)):
        return {}
    first = history.start_data
    inline, outside = decode(bytes(first.store)), await placements_of(first, session, history.start.run_id)
    if all(quote for quote, _ in loads):
        keys = {key for _, key in loads}
        inline, outside = ({key: one[key] for key in one if key in keys} for one in (inline, outside))
    return await Store(inline, outside).values(session.blobs)
