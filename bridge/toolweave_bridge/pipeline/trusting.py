"""The stages that make values known: from a trusted tool's result, and on an approver's word."""

import logging
from collections.abc import Collection

from toolweave_bridge.decisions import Decision
from toolweave_bridge.pipeline.calls import CallState
from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.judging import Verdict
from toolweave_bridge.slicing import LONG_JSON_BYTES, sliced
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.memory import decode_in_slices, decode_untrusted

_logger = logging.getLogger("toolweave")


async def learn_from(call: CallState, backend: ToolBackend, json: bytes) -> None:
    """Make known what the policy's trusts take from the result of a call that succeeded."""
    policy, names = call.pipeline.policy, backend.names_for(call.validated)
    if not (trusts := {one.source: one for rules in policy.rule_sets for one in rules.trusts_for(names)}):
        return
    from toolweave_bridge.policy.trusted_values import new_values

    for source, trust in trusts.items():
        try:
            decoded = await decode_in_slices(json) if len(json) > LONG_JSON_BYTES else decode_untrusted(json)
            values, marks = await sliced(
                new_values, trust, backend.with_data(decoded), call.arguments, policy.knowledge
            )
            call.stop_if_ended()
            _add(call, source, marks)
            policy.knowledge.seen.setdefault(source, set()).update(values)
        except (Unevaluable, NotJson) as error:
            call.stop_if_ended()
            cause = str(error) if isinstance(error, Unevaluable) else "it cannot be decoded"
            if source not in policy.knowledge.failures:
                _logger.warning("The trust %r cannot be evaluated on %s, since %s", trust.name, names[0], cause)
                policy.knowledge.failures[source] = cause
                if call.pipeline.recorder:
                    call.pipeline.recorder.learned(call.record, source, (), cause)


def take_word(call: CallState, approval: Decision, verdict: Verdict) -> None:
    """Make known the values that an approval lists."""
    from toolweave_bridge.policy.knowledge import vouched_for

    knowledge = call.pipeline.policy.knowledge
    for source, marks in vouched_for(approval.known, verdict.unknown, verdict.reviewers).items():
        try:
            _add(call, source, [mark for mark in marks if not knowledge.has(source, mark)])
        except Unevaluable as error:
            _logger.warning("An approver's values were not made known, since %s", error)


def _add(call: CallState, source: str, marks: Collection[str]) -> None:
    if marks:
        call.pipeline.policy.knowledge.add(source, marks)
        if call.pipeline.recorder:
            call.pipeline.recorder.learned(call.record, source, marks, None)
