"""Approvals and servers' questions, as elicitation. The client's user answers, and the model has no part in it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from mcp import types

from toolweave._conversations import Principal
from toolweave._gateway.flight import Flight
from toolweave._results import RunResult
from toolweave_bridge.decisions import ApprovalRequest, Decision, PendingCall
from toolweave_bridge.values.encoding import digest_of, encode
from toolweave_mcp.callbacks import Question

# These could make the arguments look other than they are.
_DISGUISES = re.compile(r"[\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2066-\u2069]")
_CALLS_PER_FORM = 20
# Joins a client's modes where its answer may reach another gateway. Its runs pause before they ask.
ROAMING = "roaming"


def modes_of(capabilities: types.ClientCapabilities | None) -> frozenset[str]:
    if not (capabilities and (elicitation := capabilities.elicitation)):
        return frozenset()
    declared = {"form": elicitation.form, "url": elicitation.url}
    return frozenset(mode for mode, settings in declared.items() if settings is not None) or frozenset(["form"])


async def approve(flight: Flight, request: ApprovalRequest) -> dict[str, Decision]:
    """Only a ticked box approves. A form that is dismissed leaves its calls undecided."""
    decisions: dict[str, Decision] = {}
    for start in range(0, len(request.calls), _CALLS_PER_FORM):
        calls = _boxes(request.calls[start:])
        if not (decided := _decisions(calls, await flight.ask(_form(calls)), request.principal)):
            break
        decisions |= decided
    return decisions


class PausedForm:
    """The form for a paused run. Any gateway can build it from the journal, and so take its answer."""

    def __init__(self, result: RunResult) -> None:
        self._run_id = result.run_id
        self.calls = _boxes([call for call in result.pending if call.reason == "approval"])
        self._key = digest_of([call.id for call in self.calls.values()])

    def question(self) -> types.InputRequiredResult:
        questions: types.InputRequests = {self._key: types.ElicitRequest(params=_form(self.calls))}
        return types.InputRequiredResult(input_requests=questions, request_state=self._run_id)

    def decisions(self, responses: types.InputResponses, principal: Principal) -> dict[str, Decision] | None:
        """Give None if this form is not among those answered."""
        answer = responses.get(self._key)
        return _decisions(self.calls, answer, principal) if isinstance(answer, types.ElicitResult) else None


def _boxes(calls: Sequence[PendingCall]) -> dict[str, PendingCall]:
    return {f"call_{number}": call for number, call in enumerate(calls[:_CALLS_PER_FORM], 1)}


def _decisions(
    calls: Mapping[str, PendingCall], answer: types.ElicitResult, principal: Principal
) -> dict[str, Decision]:
    if answer.action == "cancel":
        return {}
    by = "the client's user" + (f", as {encode(principal).decode()}" if principal else "")
    ticked = (answer.content or {}) if answer.action == "accept" else {}
    return {call.id: Decision("approve" if ticked.get(name) is True else "deny", by=by) for name, call in calls.items()}


def _form(calls: Mapping[str, PendingCall]) -> types.ElicitRequestFormParams:
    lines, boxes = ["These calls need your approval:"], {}
    for number, (name, call) in enumerate(calls.items(), 1):
        line = f"{number}. {call.tool} {encode(call.arguments).decode()}" + (f" ({call.rule})" if call.rule else "")
        lines.append(_DISGUISES.sub(lambda found: f"\\u{ord(found[0]):04x}", line))
        boxes[name] = {"type": "boolean", "title": f"Approve {number}. {call.tool}", "default": False}
    schema = {"type": "object", "properties": boxes}
    return types.ElicitRequestFormParams(message="\n".join(lines), requested_schema=schema)


async def pass_on(flight: Flight, question: Question) -> Mapping[str, Any] | None:
    # Named, so that a server's question cannot pass for an approval.
    message = f"The server {question.server} asks: {question.message}"
    params: types.ElicitRequestParams = (
        types.ElicitRequestURLParams(message=message, url=question.url, elicitation_id=secrets.token_hex(8))
        if question.url
        else types.ElicitRequestFormParams(message=message, requested_schema=dict(question.schema or {}))
    )
    answer = await flight.ask(params)
    return (answer.content or {}) if answer.action == "accept" else None
