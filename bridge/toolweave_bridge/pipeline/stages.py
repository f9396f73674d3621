"""The stages of a call, in order. `_pass_through` is the pipeline.

Each stage takes the call's state, and fills in some of it or raises `CallFailed`. What differs between kinds of tool is
asked of the tool's backend. The policy's stages are in `authorization.py`, `asking.py` and `trusting.py`, and those
for calls that an earlier attempt or run made are in `recovery.py`.
"""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager
from typing import Any

from toolweave_bridge.hooks import Call, run_hooks
from toolweave_bridge.limits import LimitExceeded
from toolweave_bridge.pipeline import asking, authorization, failures, recovery, trusting
from toolweave_bridge.pipeline.calls import CallFailed, CallHeld, CallState, Found
from toolweave_bridge.pipeline.shapes import leave_sample
from toolweave_bridge.pipeline.turns import Turn, Turns
from toolweave_bridge.records import bounded_arguments
from toolweave_bridge.slicing import sliced, sliced_once
from toolweave_bridge.toolbox import Unavailable
from toolweave_bridge.tools.rounding import LARGE_DOUBLE_MARK
from toolweave_bridge.tools.secrecy import remember_prefixes, secret_values
from toolweave_bridge.tools.tool import AnswerLost, ConcurrencyLimit, Tool, ToolBackend, backend_of
from toolweave_bridge.tools.validation import NOT_AN_OBJECT, InvalidArguments, is_large
from toolweave_bridge.values.encoding import TOO_SHORT_TO_BE_DEEP, NotJson, check_depth, decode, encode
from toolweave_bridge.values.memory import decode_untrusted
from toolweave_bridge.values.results import encode_result

_Admission = AbstractAsyncContextManager[Any]

_logger = logging.getLogger("toolweave")


async def run_stages(call: CallState) -> None:
    """Take a call through the pipeline, and end it with what comes out. It has a task of its own once it waits."""
    call.task = asyncio.current_task(call.pipeline.loop)
    if call.pipeline.trace:
        call.pipeline.trace.enter_call(call.record)
    try:
        try:
            json = await _pass_through(call)
        finally:
            call.release_slot()
        reported_error = call.reported_error and await call.mask(call.reported_error)
    except CallHeld:
        call.hold()
    except CallFailed as failure:
        call.fail(failure.status, await call.mask(failure.message))
    except LimitExceeded as exceeded:
        await _end_run(call, exceeded)
    except Exception as error:
        call.fail("error", await call.mask(await failures.report(call, error)))
    else:
        if isinstance(call.found, ToolBackend) and call.found.has_unknown_result:
            leave_sample(call, call.found, json)
        call.succeed(json, reported_error)
    finally:
        call.release()


async def _pass_through(call: CallState) -> bytes:
    """Give the call's result as JSON. `CallGroup.start` has counted and recorded the call, and resolved its name."""
    pipeline = call.pipeline
    if not call.found:
        await _wait_for_server(call)
    if call.in_doubt and (resolved := await recovery.follow_decision(call)):
        return resolved

    backend = call.found
    if not isinstance(backend, ToolBackend) or (call.group.read_only and not backend.tool.read_only):
        raise await _refusal(backend)
    await _validate(call, backend)
    if backend.runs_script and pipeline.scripts and not backend.delegates:
        await pipeline.scripts.pin(backend)
    # Taken before the hooks, which may add something that differs each time.
    digest = recovery.digest_for_reuse(call, backend) if pipeline.reusable.count else None
    if pipeline.hooks.before_call or pipeline.hooks.after_call or call.earlier:
        await _before_call(call, backend)
    await authorization.judge_call(call, backend)
    if root_id := call.group.root_id:
        pipeline.called_beneath.setdefault(root_id, set()).update(backend.names_for(call.validated))
    if digest and (reused := await recovery.reuse_write(call, backend, digest)):
        return reused
    if pipeline.is_dry_run and (planned := await authorization.plan(call, backend)):
        return planned
    if pipeline.plan:
        asking.match_plan(call, backend)
    if call.verdict and call.verdict.action == "ask" and not call.is_planned:
        await asking.obtain_approval(call, backend, call.verdict)

    try:
        admission = turn = None
        try:
            if pipeline.take_subagent_slot:
                await pipeline.take_subagent_slot()
            if limits := backend.turn_limits():
                turn = await _take_turn(call, backend, limits)
            admission, admitted = await _admit(call, needed) if (needed := backend.admit()) else (None, None)
            if pipeline.policy.live.rules is not call.judged_under:
                await asking.judge_again(call, backend)
            _count_execution(call, backend)
            if call.cost is not None or call.caps:
                await authorization.charge(call)
            if pipeline.recorder and not (backend.tool.read_only or backend.runs_script):
                # On disk before the write, so that no crash can lead to its being repeated.
                await pipeline.recorder.intend(
                    call.record, idempotent=backend.tool.idempotent, is_hinted_read=backend.is_hinted_read
                )
            trusted = trusting.trusts_in(call, backend) if pipeline.policy.has_trusts else None
            await _execute(call, backend, admitted)
        finally:
            if turn:
                turn.end()
            if admission:
                await _end_admission(call, admission)
        if spent := backend.spent_on(call.result):
            await authorization.correct_cost(call, spent)
        call.reported_error = backend.error_in(call.result)
        call.record.ran = call.is_open and not call.reported_error
        original = call.result if trusted and not (backend.declared and call.settings.drop_undeclared) else None
        json = await _take_result(call, backend)
        if trusted and call.record.ran and not pipeline.hooks.after_call:
            await trusting.learn_from(call, backend, trusted, json, original)
    except CallFailed as failure:
        await _after_failure(call, failure)
        raise
    finally:
        if pipeline.policy.tracks_taint:
            await _taint(call, backend)
    if call.for_hooks and pipeline.hooks.after_call:
        json = await _after_call(call, backend, call.for_hooks, json)
        if trusted and call.record.ran:
            await trusting.learn_from(call, backend, trusted, json)
    return json


async def _wait_for_server(call: CallState) -> None:
    """Resolve a name that may belong to a server which is still connecting, and then queue for a slot."""
    found = await call.pipeline.toolbox.find(call.record.tool)
    call.stop_if_ended()
    if isinstance(found, Tool):
        call.found, call.record.tool, call.record.read_only = backend_of(found), found.name, found.read_only
        if call.pipeline.recorder:
            call.pipeline.recorder.bound(call.record)
    else:
        call.found = found
    await call.wait_for_slot()
    # All the calls that waited for one server go on at once.
    if call.pipeline.pacer.must_wait:
        await call.pipeline.pacer.wait()


async def _refusal(found: Found) -> CallFailed:
    """Say why a name does not stand for a tool that this caller may use."""
    if isinstance(found, ToolBackend):
        return CallFailed("denied", f"{found.tool.name} may write, and nothing beneath a read-only tool may")
    # The message suggests similar names, and the first one has to index them all.
    return CallFailed("error" if isinstance(found, Unavailable) else "invalid", await sliced_once(str, found))


async def _validate(call: CallState, backend: ToolBackend) -> None:
    """Decode the arguments, and check them against the tool's schema or signature."""
    is_short = len(call.json) <= TOO_SHORT_TO_BE_DEEP
    are_large, may_be_rounded = not is_short and is_large(call.json), call.json.find(LARGE_DOUBLE_MARK) >= 0
    try:
        call.arguments = decode_untrusted(call.json) if is_short else await _decode_long_arguments(call)
    except NotJson as error:
        raise _invalid(call, error) from None
    await _check_arguments(call, backend, are_large=are_large, may_be_rounded=may_be_rounded)


async def _decode_long_arguments(call: CallState) -> Any:
    if not call.group.serves_script:
        check_depth(call.json)
    # What a tool passes on is already in the host, and waiting for room beneath a holder could deadlock.
    if call.group.depth:
        return decode_untrusted(call.json)
    with call.pipeline.waits.in_queue(call.record.id):
        arguments, reservation = await call.pipeline.memory.decode(call.json)
    if call.reservation:
        call.reservation.release()
    call.json, call.reservation = b"", reservation
    return arguments


async def _check_arguments(call: CallState, backend: ToolBackend, *, are_large: bool, may_be_rounded: bool) -> None:
    arguments, lock = call.arguments, call.group.check_lock
    if not lock.try_acquire():
        await lock.acquire()
    try:
        if backend.secret_names:
            values = await sliced(secret_values, arguments, backend.secret_names)
            call.secrets = values.union(call.secrets)
            remember_prefixes(call.pipeline.secrets, values)
        if not isinstance(arguments, dict):
            raise InvalidArguments(NOT_AN_OBJECT)
        call.validated = await backend.validator.validate(arguments, is_large=are_large)
        if may_be_rounded:
            await backend.validator.refuse_rounded(arguments, is_large=are_large)
    except InvalidArguments as error:
        raise _invalid(call, error) from None
    finally:
        lock.release()


def _invalid(call: CallState, error: Exception) -> CallFailed:
    return CallFailed("invalid", f"Invalid arguments for {call.record.tool}: {error}")


async def _before_call(call: CallState, backend: ToolBackend) -> None:
    """Run the `before_call` hooks, and validate the arguments again if they changed them.

    If a person was shown the arguments in an earlier attempt, hooks may still deny the call, but those arguments hold.
    """
    pipeline, hooks = call.pipeline, call.pipeline.hooks
    final = call.earlier.shown_arguments if call.earlier else None
    if hooks.before_call or hooks.after_call:
        call.for_hooks = Call(
            id=call.record.id,
            parent_id=call.record.parent_id,
            tool=backend.tool,
            arguments=call.arguments,
            principal=pipeline.principal,
            deps=pipeline.deps,
        )
    if call.for_hooks and hooks.before_call:
        final = await _run_before_hooks(call, backend, call.for_hooks, final)
    if final is not None:
        call.arguments = decode(final)
        await _check_arguments(call, backend, are_large=is_large(final), may_be_rounded=False)


async def _run_before_hooks(
    call: CallState, backend: ToolBackend, for_hooks: Call, shown: bytes | None
) -> bytes | None:
    """Give the final arguments as JSON, or None if they are those that were validated."""
    given = encode(for_hooks.arguments)
    # A copy, since the validated arguments may share their parts with these.
    for_hooks.arguments = decode(given)
    try:
        await run_hooks(call.pipeline.hooks.before_call, for_hooks)
        json = encode(for_hooks.arguments)
    except Exception as error:
        cause = await failures.of_hook(call, error)
        raise CallFailed("denied", f"{for_hooks.tool.name} was denied: {cause}") from None
    if shown:
        for_hooks.arguments = decode(shown)
        return shown
    if json != given or call.earlier:
        call.record.arguments = bounded_arguments(json, backend.secret_names.union(call.passed_secrets))
        if call.pipeline.recorder:
            call.pipeline.recorder.rewritten(call.record, json)
    return None if json == given else json


async def _take_turn(call: CallState, backend: ToolBackend, limits: tuple[ConcurrencyLimit, ...]) -> Turn:
    """Wait until the call may execute under each of these limits."""
    turns = call.pipeline.turns = call.pipeline.turns or Turns()
    holders = call.group.turn_holders or {}
    if backend.runs_script and call.group.depth and call.group.parent_id:
        # The scripts that have the run's turns may all be waiting for the tool that calls this one.
        holders = {limit.name: call.group.parent_id for limit in limits}
    turn = turns.ask(limits, holders)
    if not turn.has_begun:
        with call.pipeline.waits.in_queue(call.record.id):
            await turn.wait()
    call.turns = limits
    return turn


async def _admit(call: CallState, admission: _Admission) -> tuple[_Admission, Any]:
    """Wait for what the backend needs for the call, such as a connection. Give the admission, and that."""
    with call.pipeline.waits.in_queue(call.record.id):
        return admission, await admission.__aenter__()


async def _end_admission(call: CallState, admission: _Admission) -> None:
    """Give back what the backend held for the call."""
    try:
        await admission.__aexit__(None, None, None)
    except Exception:
        # The tool may have run, so this must not take the place of its result.
        _logger.exception("What the call of %s held could not be released", call.record.tool)


def _count_execution(call: CallState, backend: ToolBackend) -> None:
    """Count the execution against the run's limits."""
    pipeline = call.pipeline
    call.stop_if_ended()
    # A tool's own calls still run, so that the write which the run waits for can finish.
    if (exceeded := pipeline.exceeded or (pipeline.outer and pipeline.exceeded_above)) and not call.group.depth:
        raise exceeded
    pipeline.budget.count_execution()
    if call.task and backend.must_finish:
        pipeline.must_finish.add(call.task)


async def _execute(call: CallState, backend: ToolBackend, admitted: Any) -> None:
    """Have the backend run the tool, under the tool's timeout."""
    tool, is_read = backend.tool, backend.seems_to_read
    call.stop_if_ended()
    call.started, call.is_executing, call.in_doubt = time.perf_counter(), True, False
    call.if_interrupted = "cancelled" if is_read or backend.runs_script else "uncertain"
    timer = asyncio.get_running_loop().call_later(tool.timeout, _time_out, call, tool) if tool.timeout else None
    try:
        call.result = await backend.invoke(call.validated, call, admitted)
    except AnswerLost as lost:
        if is_read:
            raise CallFailed("error", str(lost)) from None
        raise CallFailed("uncertain", f"{lost}, so {tool.name} may have taken effect") from None
    except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit, CallHeld):
        raise
    except BaseException as error:
        # It is charged as it goes, so it may meet a cap or a limit.
        if backend.delegates and isinstance(error, CallFailed | LimitExceeded):
            raise
        raise CallFailed("error", await failures.report(call, error)) from None
    finally:
        if timer:
            timer.cancel()
        call.stop_executing()


def _time_out(call: CallState, tool: Tool) -> None:
    call.if_interrupted = "error" if backend_of(tool).seems_to_read else "uncertain"
    call.cancel(f"timed out at {tool.timeout:g} s")


async def _take_result(call: CallState, backend: ToolBackend, *, is_own: bool = True) -> bytes:
    """Give `call.result` as JSON, and drop the Python value. It `is_own` unless a hook has had it."""
    result, call.result = call.result, None
    try:
        json = await encode_result(result, call.pipeline.tool_settings.encoder)
        if not call.group.serves_script:
            # Not sliced, since a write that is stopped here counts as uncertain.
            check_depth(json)
        if is_own and backend.declared and backend.declared.has_members:
            json = await backend.declared.enforce(backend.tool.name, json, drop=call.settings.drop_undeclared)
    except Exception as error:
        cause = await failures.of_result(call, error)
        raise CallFailed("error", f"{backend.tool.name} ran, but its result cannot be sent: {cause}") from None
    return json


async def _taint(call: CallState, backend: ToolBackend) -> None:
    """Record that the branch receives from a tool that ran, however it ended. An error's message is data too."""
    if call.started and call.is_open:
        await call.pipeline.policy.taint(backend.names_for(call.validated))


async def _after_call(call: CallState, backend: ToolBackend, for_hooks: Call, json: bytes) -> bytes:
    """Run the `after_call` hooks, and give the result as they leave it."""
    for_hooks.result, for_hooks.error = decode(json), call.reported_error
    await _run_after_hooks(call, for_hooks)
    call.result = for_hooks.result
    if call.reported_error:
        call.reported_error = backend.error_after_hooks(call.result, call.reported_error)
    return await _take_result(call, backend, is_own=False)


async def _after_failure(call: CallState, failure: CallFailed) -> None:
    """Show the `after_call` hooks the error of a tool that ran."""
    if call.started and call.for_hooks and call.pipeline.hooks.after_call:
        call.for_hooks.error = failure.message
        await _run_after_hooks(call, call.for_hooks)


async def _run_after_hooks(call: CallState, for_hooks: Call) -> None:
    try:
        await run_hooks(call.pipeline.hooks.after_call, for_hooks)
    except Exception as error:
        message = f"{for_hooks.tool.name} ran, but its result was withheld: {await failures.of_hook(call, error)}"
        raise CallFailed("denied", message) from None


async def _end_run(call: CallState, exceeded: LimitExceeded) -> None:
    """End the run, or the saved script whose limit it is, once the calls that must finish have."""
    pipeline = call.pipeline.held_to(exceeded.limits)
    pipeline.exceeded = pipeline.exceeded or exceeded
    # The calls above this one wait for it, so they never would finish.
    pipeline.must_finish -= {call.task, *call.group.callers}
    if pipeline.must_finish:
        await asyncio.wait(pipeline.must_finish)
    pipeline.on_limit(pipeline.exceeded)
