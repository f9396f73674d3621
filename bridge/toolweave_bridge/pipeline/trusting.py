"""The stages that make values known: from a trusted tool's result, and on an approver's word."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from toolweave_bridge.decisions import Decision
from toolweave_bridge.pipeline.calls import CallState
from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.judging import Verdict
from toolweave_bridge.policy.rules import Trust
from toolweave_bridge.slicing import LONG_JSON_BYTES, sliced
from toolweave_bridge.tools.tool import ToolBackend
from toolweave_bridge.values.encoding import NotJson, encode
from toolweave_bridge.values.memory import decode_in_slices, decode_untrusted

# Such a result is encoded and searched in one go.
_SHORT_JSON_BYTES = 1 << 16

_logger = logging.getLogger("toolweave")


class Trusted(NamedTuple):
    """The trusts that name a call's tool, and its arguments as JSON, which the tool cannot change."""

    trusts: Collection[Trust]
    arguments: bytes


def trusts_in(call: CallState, backend: ToolBackend) -> Trusted | None:
    """Give what it takes to learn from a call that is about to run, or None if no trust names its tool."""
    names = backend.names_for(call.validated)
    trusts = {one.authority: one for rules in call.pipeline.policy.rule_sets for one in rules.trusts_for(names)}
    if not trusts or backend.delegates:
        return None
    forms = [encode(call.arguments)]
    # Validation may respell a value, as it does a URL or a path, and the tool then repeats that form.
    for value in call.validated.values() if backend.typed_validator else ():
        if not isinstance(value, Iterator):
            with suppress(NotJson):
                forms.append(encode(value))
    return Trusted(trusts.values(), b"[%b]" % b",".join(forms))


async def learn_from(
    call: CallState, backend: ToolBackend, trusted: Trusted, json: bytes, original: Any = None
) -> None:
    """Make known what the trusts take from the result of a call that succeeded.

    `original` is the value that the JSON has just been encoded from, if nothing was left out. It may spare decoding.
    """
    # A run with no trust does not pay for importing it.
    from toolweave_bridge.policy.trusted_values import quick_values, values_from, without_echoes

    knowledge, quick = call.pipeline.policy.knowledge, {}
    if original is not None and len(json) <= _SHORT_JSON_BYTES:
        # Before any wait, in which the tool could change its value.
        quick = {trust: quick_values(trust, backend.with_data(original)) for trust in trusted.trusts}
    for trust in trusted.trusts:
        seen = knowledge.seen.setdefault(trust.authority, set())
        try:
            if (values := quick.get(trust)) is None:
                values = await sliced(values_from, trust, backend.with_data(await _decoded(json)))
            if values := values - seen:
                fingerprints = await sliced(without_echoes, values, await _decoded(trusted.arguments))
                call.stop_if_ended()
                _add(call, trust.authority, fingerprints.values())
                seen.update(fingerprints)
        except Unevaluable as error:
            call.stop_if_ended()
            if trust.authority not in knowledge.failures:
                _logger.warning("The trust %r cannot be evaluated on %s, since %s", trust.name, call.record.id, error)
                knowledge.failures[trust.authority] = str(error)
                if call.pipeline.recorder:
                    call.pipeline.recorder.learned(call.record, trust.authority, (), str(error))


def take_word(call: CallState, approval: Decision, verdict: Verdict) -> None:
    """Make known the values that an approval lists."""
    from toolweave_bridge.policy.knowledge import vouched_for

    for authority, fingerprints in vouched_for(approval.known, verdict.unknown, verdict.reviewers).items():
        try:
            _add(call, authority, fingerprints)
        except Unevaluable as error:
            _logger.warning("An approver's values were not made known, since %s", error)


def _add(call: CallState, authority: str, fingerprints: Iterable[str]) -> None:
    if (new := call.pipeline.policy.knowledge.add(authority, fingerprints)) and call.pipeline.recorder:
        call.pipeline.recorder.learned(call.record, authority, new, None)


async def _decoded(json: bytes) -> Any:
    try:
        return await decode_in_slices(json) if len(json) > LONG_JSON_BYTES else decode_untrusted(json)
    except NotJson:
        raise Unevaluable("its JSON cannot be decoded") from None
