"""Approvals and servers' questions, as elicitation. The client's user answers, and the model has no part in it."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from mcp import types

from toolweave._evidence import evidence_lines, script_lines, spelt, visible
from toolweave._gateway.background_run import BackgroundRun
from toolweave._results import RunResult
from toolweave_bridge.decisions import ApprovalRequest, Decision, PendingCall, for_requester
from toolweave_bridge.principals import Principal
from toolweave_bridge.values.encoding import digest_of, encode
from toolweave_mcp.callbacks import Question

_CALLS_PER_FORM = 20
# Added to a client's modes if its answer may reach another gateway. Its runs then pause before they ask.
ANY_GATEWAY = "any_gateway"


def modes_of(capabilities: types.ClientCapabilities | None) -> frozenset[str]:
    """Give the kinds of elicitation that a client has. One that has elicitation and names no kind has forms."""
    if not (capabilities and capabilities.elicitation):
        return frozenset()
    declared = {"form": capabilities.elicitation.form, "url": capabilities.elicitation.url}
    return frozenset(mode for mode, settings in declared.items() if settings is not None) or frozenset(["form"])


async def approve(run: BackgroundRun, request: ApprovalRequest) -> dict[str, Decision]:
    """Ask the client's user to approve calls.

    Only a ticked box approves. A form that is dismissed leaves its calls undecided.
    """
    decisions: dict[str, Decision] = {}
    asked = for_requester(request.calls)
    for start in range(0, len(asked), _CALLS_PER_FORM):
        calls = _calls_by_checkbox(asked[start:])
        answer = await run.ask(_form(calls, request.session_id, request.script), is_approval=True)
        if not (decided := _decisions(calls, answer, request.principal)):
            break
        decisions |= decided
    return decisions


class PausedRunForm:
    """The approval form for a paused run. Any gateway can build it from the journal, and so take its answer."""

    def __init__(self, result: RunResult) -> None:
        self._run_id = result.run_id
        self.calls = _calls_by_checkbox(for_requester(result.pending))
        self._key = digest_of([call.id for call in self.calls.values()])

    def question(self, session_id: str, script: str | None) -> types.InputRequiredResult:
        """Give the response that shows the form to a stateless client."""
        questions: types.InputRequests = {self._key: types.ElicitRequest(params=_form(self.calls, session_id, script))}
        return types.InputRequiredResult(input_requests=questions, request_state=self._run_id)

    def decisions(self, responses: types.InputResponses, principal: Principal) -> dict[str, Decision] | None:
        """Read the user's decisions from the responses. Give None if this form is not among those answered."""
        answer = responses.get(self._key)
        return _decisions(self.calls, answer, principal) if isinstance(answer, types.ElicitResult) else None


def _calls_by_checkbox(calls: Sequence[PendingCall]) -> dict[str, PendingCall]:
    """Give as many calls as fit in one form, each under the name of its checkbox."""
    return {f"call_{number}": call for number, call in enumerate(calls[:_CALLS_PER_FORM], 1)}


def _decisions(
    calls: Mapping[str, PendingCall], answer: types.ElicitResult, principal: Principal
) -> dict[str, Decision]:
    if answer.action == "cancel":
        return {}
    by = "the client's user" + (f", as {encode(principal).decode()}" if principal else "")
    ticked = (answer.content or {}) if answer.action == "accept" else {}
    decisions = {}
    for name, call in calls.items():
        known = call.unknown if ticked.get(f"{name}_known") is True else ()
        is_approved = ticked.get(name) is True
        decisions[call.id] = Decision("approve", by=by, known=known) if is_approved else Decision("deny", by=by)
    return decisions


def _form(
    calls: Mapping[str, PendingCall], session_id: str | None, script: str | None
) -> types.ElicitRequestFormParams:
    lines = ["These calls need your approval:"]
    boxes = {}
    for number, (name, call) in enumerate(calls.items(), 1):
        lines.append(
            f"{number}. {call.tool} {encode(call.arguments).decode()}" + (f" ({call.rule})" if call.rule else "")
        )
        lines += (f"   {line}" for line in evidence_lines(call))
        boxes[name] = {"type": "boolean", "title": f"Approve {number}. {call.tool}", "default": False}
        if values := ", ".join(map(spelt, call.unknown)):
            title = visible(f"If approved, every tool may take these as your words from now on: {values}")
            boxes[f"{name}_known"] = {"type": "boolean", "title": title, "default": False}
    lines += ["", f"Session {session_id}"]
    lines += ["The script, which the model wrote:", *script_lines(script)] if script else ()
    schema = {"type": "object", "properties": boxes}
    return types.ElicitRequestFormParams(message="\n".join(map(visible, lines)), requested_schema=schema)


async def forward_question(run: BackgroundRun, question: Question) -> Mapping[str, Any] | None:
    """Put an MCP server's question to the client's user. Give the answer, or None if there is none."""
    # Named, so that a server's question cannot pass for an approval.
    message = f"The server {question.server} asks: {question.message}"
    params: types.ElicitRequestParams = (
        types.ElicitRequestURLParams(message=message, url=question.url, elicitation_id=secrets.token_hex(8))
        if question.url
        else types.ElicitRequestFormParams(message=message, requested_schema=dict(question.schema or {}))
    )
    answer = await run.ask(params)
    return (answer.content or {}) if answer.action == "accept" else None
