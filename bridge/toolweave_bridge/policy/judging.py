"""The verdict of one or more policies on a call."""

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from toolweave_bridge.policy.charges import Charge, exactly
from toolweave_bridge.policy.conditions import Expression, Unevaluable, plain
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.policy.rules import Action, Rule, matches
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.encoding import NotJson

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class Verdict(NamedTuple):
    action: Action
    # None for a policy's default.
    rule: str | None = None
    reason: str | None = None
    expires: float | None = None
    charges: tuple[Charge, ...] = ()


_DEFAULTS = {action: Verdict(action) for action in ("allow", "ask", "deny")}


class _Subject:
    def __init__(self, keywords: Mapping[str, Any], principal: Mapping[str, Any] | None) -> None:
        self._keywords, self._principal = keywords, principal

    @cached_property
    def _variables(self) -> dict[str, Any]:
        try:
            return {"args": plain(self._keywords), "principal": plain(self._principal or {})}
        except (NotJson, RecursionError):
            raise Unevaluable("an argument has no form in JSON") from None

    def value_of(self, expression: Expression) -> Any:
        try:
            return expression.evaluate(self._variables)
        except Unevaluable as error:
            raise Unevaluable(f"`{expression.source}` cannot be evaluated, since {error}") from None


def judge(
    policies: Sequence[Policy],
    tool: Tool,
    keywords: Mapping[str, Any],
    principal: Mapping[str, Any] | None,
    sources: Collection[str],
) -> Verdict:
    """The strictest counts, with the charges of all."""
    names, subject, verdicts = tool._names_for(keywords), None, []
    for policy in policies:
        verdict = None
        if rules := policy._rules_for(names, not tool.read_only):
            subject = subject or _Subject(keywords, principal)
            verdict = _by_first_match(rules, subject, sources)
        verdicts.append(verdict or _DEFAULTS[policy._default])
    if len(verdicts) == 1:
        return verdicts[0]
    expiries = [verdict.expires for verdict in verdicts if verdict.expires]
    charges = tuple(charge for verdict in verdicts for charge in verdict.charges)
    strictest = max(verdicts, key=lambda verdict: _STRICTNESS[verdict.action])
    return strictest._replace(expires=min(expiries, default=None), charges=charges)


def _by_first_match(rules: Sequence[Rule], subject: _Subject, sources: Collection[str]) -> Verdict | None:
    for rule in rules:
        try:
            if (not rule.after or matches(sources, rule.after)) and (not rule.when or subject.value_of(rule.when)):
                return Verdict(rule.action, rule.label, rule.reason, rule.expires, _charges(rule, subject))
        except Unevaluable as error:
            return Verdict("deny", rule.label, str(error))
    return None


def _charges(rule: Rule, subject: _Subject) -> tuple[Charge, ...]:
    counted = [] if rule.max_calls is None else [("calls", Decimal(1), rule.max_calls)]
    for expression, cap in rule.max_sum:
        amount = exactly(subject.value_of(expression))
        if not amount.is_finite() or amount < 0:
            # It would make room for more.
            raise Unevaluable(f"`{expression.source}` is negative or not a number")
        counted.append((expression.source, amount, cap))
    per = "session" if rule.is_per_session else "run"
    return tuple(
        Charge(
            f"{rule.identity} {what}", amount, exactly(cap), rule.is_per_session, rule.label, f"{what} to {cap} a {per}"
        )
        for what, amount, cap in counted
    )
