"""What a history means for the next attempt: which calls go on, which wait, and which writes must not repeat."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from toolweave._journal.history import History
from toolweave._journal.past import PastCall, PastRequest, PastScript
from toolweave._journal.reading import Data, InMemory
from toolweave_bridge.decisions import PendingCall, Reason, as_time
from toolweave_bridge.pipeline.interfaces import Evidence, PastWrite, UnfinishedCall
from toolweave_bridge.pipeline.state import Budget
from toolweave_bridge.records import Reply
from toolweave_bridge.slicing import Pacer
from toolweave_bridge.tools.secrecy import masked
from toolweave_bridge.tools.tool import as_identifier
from toolweave_bridge.values.encoding import decode, digest_of

_SUCCEEDED = ("ok", "reused")


class OpenRequest(NamedTuple):
    """A request whose answer no attempt delivered. It has a `reply` that stands, or `json` to go on with."""

    number: int
    name: str
    reply: Reply | None = None
    json: bytes = b""
    call: UnfinishedCall | None = None


class _Write(NamedTuple):
    """A `PastWrite`, before its arguments have been read for their digest."""

    call: PastCall
    result: Data | None
    beneath: str | None
    part_of: str | None = None


async def open_requests(script: PastScript) -> list[OpenRequest]:
    """List the requests of a script that the next attempt must answer or start again."""
    found, pacer = [], Pacer()
    for number, request in script.open_requests.items():
        if pacer.must_wait:
            await pacer.wait()
        call = _unfinished_call(request)
        if request.reply and not call:
            found.append(OpenRequest(number, request.name, await request.reply.load()))
        else:
            json = await request.json.load()
            unfinished = await _as_unfinished(call, json) if call else None
            found.append(OpenRequest(number, request.name, None, json, unfinished))
    return found


def unfinished_calls(script: PastScript) -> Iterator[PastCall]:
    """Give the calls that the next attempt goes on with: a script's, and those of the scripts that these run."""
    for call in filter(None, map(_unfinished_call, script.open_requests.values())):
        yield call
        if call.script:
            yield from unfinished_calls(call.script)


def waiting_calls(history: History) -> dict[str, Reason]:
    """Give why each call that needs a decision does, by its id."""
    return {call.record.id: reason for call in unfinished_calls(history.script) if (reason := _reason_to_wait(call))}


def paused_writer(history: History) -> str | None:
    """Give the call of the unfinished subagent that had the workspace last, if there is one."""
    writers = {call.took_workspace: call.record.id for call in unfinished_calls(history.script) if call.took_workspace}
    return writers[max(writers)] if writers else None


async def pending_calls(history: History) -> list[PendingCall]:
    """List the calls that wait for a decision, with their whole arguments."""
    pending, pacer = [], Pacer()
    for call_id, reason in waiting_calls(history).items():
        if pacer.must_wait:
            await pacer.wait()
        call = history.calls[call_id]
        with history.decoding():
            arguments = decode(await call.latest_arguments.load())
        evidence = await evidence_of(history, call)
        pending.append(
            PendingCall(
                id=call_id,
                tool=call.record.tool,
                arguments=masked(arguments, call.secret),
                reason=reason,
                rule=call.record.rule,
                expires_at=as_time(call.expires),
                rule_reason=evidence.rule_reason,
                reviewers=list(call.hold.reviewers) if call.hold else [],
                origins=evidence.origins,
                unknown=evidence.unknown,
            )
        )
    return pending


async def evidence_of(history: History, call: PastCall) -> Evidence:
    """Load what a person is shown beside the arguments of a call that waits."""
    with history.decoding():
        return msgspec.json.decode(await call.evidence.load(), type=Evidence) if call.evidence else Evidence()


async def writes_for_resume(history: History) -> list[PastWrite]:
    """List the writes that the next attempt must not repeat.

    Those are the inherited ones that are left, and those that a call which runs again had finished through its context.
    None is left of a subagent that this run has reused.
    """
    calls = (call for call in unfinished_calls(history.script) if not call.script)
    beneath = (write for call in calls for child in call.children for write in _writes(child, history, call.record.id))
    finished = await _with_digests((write for write in beneath if write.result is not None), history)
    return [*(write for write in _still_inherited(history) if write.part_of not in history.calls), *finished]


async def writes_for_reuse(history: History) -> list[PastWrite]:
    """List the writes that a successor must not repeat.

    They include those that this run inherited and never reached, so that a chain of corrections loses none. A call
    that its server says only reads is left out, so that the successor reads afresh.
    """
    own = (write for call in history.calls.values() if not call.parent for write in _writes(call, history, None))
    writes = await _with_digests((write for write in own if not write.call.is_hinted_read), history)
    return [*writes, *_still_inherited(history)]


def tools_heard_from(history: History) -> list[str]:
    """Name the tools whose data the run may have received, in every spelling."""
    heard = history.answered_tools()
    return sorted({*heard, *map(as_identifier, heard), *history.inherited_taint, *history.shown})


def restore_budget(history: History, budget: Budget) -> None:
    """Add to a budget what earlier attempts used."""
    count_calls(history.calls.values(), budget)
    budget.bytes_out += history.bytes_out
    budget.bytes_in += history.bytes_in


def count_calls(calls: Iterable[PastCall], budget: Budget) -> None:
    """Add to a budget what these calls used."""
    for call in calls:
        if call.is_late:
            continue
        if call.record.status != "reused":
            budget.calls += 1
        if call.record.ran and call.record.status == "ok":
            budget.executed += 1
        budget.fuel += call.fuel
        budget.bytes_out += len(call.arguments)
        budget.bytes_in += len(call.result or b"")


def calls_beneath(call: PastCall) -> Iterator[PastCall]:
    """Give the calls that a call's tool made, at any depth."""
    for child in call.children:
        yield child
        yield from calls_beneath(child)


def _unfinished_call(request: PastRequest) -> PastCall | None:
    """Give the request's call, unless it has an answer that stands."""
    call = request.call
    return None if call and call.has_ended and call.record.status not in ("cancelled", "uncertain") else call


async def _as_unfinished(call: PastCall, arguments: bytes) -> UnfinishedCall:
    shown = None
    if call.held or call.decisions:
        shown = await call.final_arguments.load() if call.final_arguments else arguments
    return UnfinishedCall(
        record=call.record,
        in_doubt=call.in_doubt,
        idempotent=_is_safe_to_repeat(call),
        decision=call.decision,
        children=len(call.children),
        shown_arguments=shown,
        approval=call.approval,
        is_in_plan=call.planned is not None,
        expires=call.expires,
        is_counted=call.amounts is not None,
        secret=call.secret,
        is_under_way=bool(call.script or call.subagent),
        waiting_beneath=[one.record for one in calls_beneath(call) if not one.has_ended] if call.script else (),
    )


def _reason_to_wait(call: PastCall) -> Reason | None:
    if call.decision:
        return None
    if call.held == "approval":
        return "approval"
    return "uncertain" if call.in_doubt and not _is_safe_to_repeat(call) else None


def _is_safe_to_repeat(call: PastCall) -> bool:
    return call.idempotent and not _has_doubt_beneath(call)


def _has_doubt_beneath(call: PastCall) -> bool:
    """Say whether the call made a write, at any depth, that is in doubt and not safe to repeat."""
    return any((child.in_doubt and not child.idempotent) or _has_doubt_beneath(child) for child in call.children)


def _needs_decision(call: PastCall) -> bool:
    return (call.in_doubt and not call.idempotent) or _has_doubt_beneath(call)


def _has_succeeded(call: PastCall) -> bool:
    return call.has_ended and call.record.status in _SUCCEEDED


def _writes(call: PastCall, history: History, beneath: str | None) -> Iterator[_Write]:
    """Give a call's write, or its children's. What an uncertain call wrote stays beneath it, and shares its fate.

    A saved script runs again, as its caller does, so its writes count as that caller's. So do a subagent's, whose task
    may be reworded. One that has finished is given too, with its writes as its parts.
    """
    record = call.record
    if (record.read_only and not (call.subagent or record.status == "reused")) or record.id in history.taken:
        return
    if _has_succeeded(call) and (call.subagent or not call.script):
        yield _Write(call, call.result or InMemory(b"null"), beneath)
        for child in call.children if call.subagent else ():
            yield from (write._replace(part_of=record.id) for write in _writes(child, history, beneath))
        return
    if _needs_decision(call) and not call.script:
        yield _Write(call, None, beneath)
        beneath = beneath or record.id
    for child in call.children:
        yield from _writes(child, history, beneath)


async def _with_digests(writes: Iterable[_Write], history: History) -> list[PastWrite]:
    past_writes, pacer = [], Pacer()
    for call, result, beneath, part_of in writes:
        if pacer.must_wait:
            await pacer.wait()
        with history.decoding():
            digest = digest_of(decode(await call.arguments.load()))
        write = PastWrite(call.record.id, call.record.tool, digest, result, beneath, call.record.ran)
        # No other read is reused.
        past_writes.append(write._replace(is_subagent=call.record.read_only, part_of=part_of))
    return past_writes


def _still_inherited(history: History) -> Iterator[PastWrite]:
    """Give the inherited writes that no call of this run has taken."""
    for write in history.inherited:
        if write.call_id in history.taken:
            continue
        if subagent := history.taken.get(write.part_of or ""):
            write = write._replace(part_of=subagent.record.id)
        if not (successor := history.taken.get(write.beneath or "")):
            yield write
        elif not _has_succeeded(successor):
            yield write._replace(beneath=successor.record.id if _needs_decision(successor) else None)
