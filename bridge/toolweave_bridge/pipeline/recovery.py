"""The stages that keep a write from happening twice, after a crash or in a corrected script."""

from contextlib import suppress

from toolweave_bridge.decisions import denial_message
from toolweave_bridge.errors import StorageError
from toolweave_bridge.pipeline import authorization, trusting
from toolweave_bridge.pipeline.calls import CallFailed, CallHeld, CallState
from toolweave_bridge.pipeline.interfaces import Hold
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import digest_of, encode


async def follow_decision(call: CallState) -> bytes | None:
    """Deal with a call that an earlier attempt may have carried out.

    Give the result that someone supplied, or None if the call is to run again. Raise `CallHeld` if nobody has decided.
    """
    assert call.earlier
    decision = call.earlier.decision
    if not decision and not call.earlier.idempotent:
        raise CallHeld
    if decision and decision.action == "deny":
        raise CallFailed(
            "denied", f"{denial_message(call.record.tool, decision)}. Its earlier attempt may have taken effect"
        )
    if not decision or decision.action != "resolve":
        return None
    result = encode(decision.value)
    await call.pipeline.policy.taint(
        call.found.names_for({}) if isinstance(call.found, ToolBackend) else [call.record.tool]
    )
    return result


def digest_for_reuse(call: CallState, backend: ToolBackend) -> str | None:
    """Give the digest by which a call is matched with past writes, or None if it cannot reuse one."""
    if backend.delegates:
        return None if call.earlier and call.earlier.is_under_way else digest_of(call.arguments)
    return None if backend.tool.read_only or backend.runs_script or call.in_doubt else digest_of(call.arguments)


async def reuse_write(call: CallState, backend: ToolBackend, digest: str) -> bytes | None:
    """Give the result of the past write that this call repeats, or None if the call is to run.

    Raise `CallHeld` if that write may or may not have happened.
    """
    pipeline, group, name = call.pipeline, call.group, backend.tool.name
    call.stop_if_ended()
    if not (write := pipeline.reusable.take(group.root_id or call.record.id, name, digest)):
        return None
    result = None
    if write.result is not None:
        # A write whose result cannot be read any more needs a decision, like one that had none.
        with suppress(StorageError):
            result = await write.result.load()
    # Only now, so that a call cancelled during the read leaves the write to the next attempt.
    call.reused_from = write.call_id
    if result is not None:
        await authorization.count_as_reused(call)
        if write.ran and (trusted := trusting.trusts_in(call, backend)):
            await trusting.learn_from(call, backend, trusted, result)
        return result
    if write.result is None and (group.is_retried or pipeline.is_dry_run):
        return None
    call.in_doubt = True
    if not group.can_hold:
        raise CallFailed("denied", f"{name} was not called: an earlier run's call may have taken effect")
    if pipeline.recorder:
        reviewers = call.verdict.reviewers if call.verdict else ()
        pipeline.recorder.held(call.record, Hold("uncertain", reviewers, pipeline.identity, reused_from=write.call_id))
    raise CallHeld
