"""What a history means for the next attempt: which calls go on, which wait, and which writes must not repeat."""

from collections.abc import Iterator

from toolweave._journal.history import History, PastCall, PastRequest
from toolweave_bridge.pipeline.budget import Budget
from toolweave_bridge.pipeline.decisions import PendingCall, Reason, as_time
from toolweave_bridge.pipeline.ledger import Effect, Unfinished, digest_of
from toolweave_bridge.tools.secrecy import masked
from toolweave_bridge.tools.tool import as_identifier
from toolweave_bridge.values.encoding import decode

_SUCCEEDED = ("ok", "reused")


def unfinished_call(request: PastRequest) -> Unfinished | None:
    """Give None if the request has an answer that stands."""
    call = request.call
    if not call or request.delivered or (call.reply and call.record.status not in ("cancelled", "uncertain")):
        return None
    return Unfinished(
        record=call.record,
        in_doubt=call.in_doubt,
        idempotent=_is_safe_to_repeat(call),
        decision=call.decision,
        children=len(call.children),
        shown_arguments=(call.final_arguments or call.arguments) if call.held or call.decisions else None,
        # Whoever has a call retried has seen its arguments too.
        is_approved=any(decided.action in ("approve", "retry") for decided in call.decisions),
        expires=call.expires,
        is_counted=call.is_counted,
    )


def pending_calls(history: History) -> list[PendingCall]:
    waiting = ((request.call, _reason_to_wait(request)) for request in history.requests.values() if request.call)
    return [
        PendingCall(
            id=call.record.id,
            tool=call.record.tool,
            arguments=masked(decode(call.final_arguments or call.arguments), call.secret),
            reason=reason,
            rule=call.record.rule,
            expires_at=as_time(call.expires),
        )
        for call, reason in waiting
        if reason
    ]


def effects_for_resume(history: History) -> list[Effect]:
    """A call that runs again must not repeat the writes that it had finished through its context."""
    effects = list(_still_inherited(history))
    for request in history.requests.values():
        if (call := request.call) and unfinished_call(request):
            beneath = (effect for child in call.children for effect in _effects(child, history, call.record.id))
            effects += (effect for effect in beneath if effect.result is not None)
    return effects


def effects_for_reuse(history: History) -> list[Effect]:
    """With those that the run inherited and never reached, so that a chain of corrections loses none."""
    own = [effect for call in history.calls.values() if not call.parent for effect in _effects(call, history, None)]
    return [*own, *_still_inherited(history)]


def tools_heard_from(history: History) -> list[str]:
    """Those whose data the run may have received."""
    answered = (call.record for call in history.calls.values() if call.reply)
    heard = {
        record.tool for record in answered if record.ran or record.status in ("ok", "reused", "error", "uncertain")
    }
    return sorted({*heard, *map(as_identifier, heard), *history.inherited_sources})


def restore_budget(history: History, budget: Budget) -> None:
    for call in history.calls.values():
        if not call.is_late:
            budget.calls += call.record.status != "reused"
            budget.executed += call.record.ran and call.record.status == "ok"
            budget.bytes_out += len(call.arguments)
            budget.bytes_in += len(call.reply.json) if call.reply and call.reply.error is None else 0
    for request in history.requests.values():
        if request.answer:
            budget.bytes_out += len(request.json)
            budget.bytes_in += len(request.answer.json)


def _reason_to_wait(request: PastRequest) -> Reason | None:
    unfinished = unfinished_call(request)
    if not (request.call and unfinished) or unfinished.decision:
        return None
    if request.call.held == "approval":
        return "approval"
    return "uncertain" if unfinished.in_doubt and not unfinished.idempotent else None


def _is_safe_to_repeat(call: PastCall) -> bool:
    return call.idempotent and not _hides_doubt(call)


def _hides_doubt(call: PastCall) -> bool:
    return any((child.in_doubt and not child.idempotent) or _hides_doubt(child) for child in call.children)


def _needs_decision(call: PastCall) -> bool:
    return (call.in_doubt and not call.idempotent) or _hides_doubt(call)


def _has_succeeded(call: PastCall) -> bool:
    return call.reply is not None and call.record.status in _SUCCEEDED


def _effects(call: PastCall, history: History, beneath: str | None) -> Iterator[Effect]:
    """What an uncertain call wrote through its context stays beneath it, and shares its fate."""
    record = call.record
    if record.read_only or record.id in history.taken:
        return
    if call.reply and _has_succeeded(call):
        yield Effect(record.id, record.tool, digest_of(decode(call.arguments)), call.reply.json, beneath)
        return
    if _needs_decision(call):
        yield Effect(record.id, record.tool, digest_of(decode(call.arguments)), None, beneath)
        beneath = beneath or record.id
    for child in call.children:
        yield from _effects(child, history, beneath)


def _still_inherited(history: History) -> Iterator[Effect]:
    for effect in history.inherited:
        if effect.call_id in history.taken:
            continue
        if not (heir := history.taken.get(effect.beneath or "")):
            yield effect
        elif not _has_succeeded(heir):
            yield effect._replace(beneath=heir.record.id if _needs_decision(heir) else None)
