"""The verdict of one or more policies on a call."""

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from toolweave_bridge.charges import Charge, as_decimal
from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.policy import Rule, RuleAction, RuleSet, matches
from toolweave_bridge.policy.variables import variables_for
from toolweave_bridge.tools.tool import Tool, backend_of

if TYPE_CHECKING:
    from toolweave_bridge.policy.conditions import Expression

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}


class Verdict(NamedTuple):
    """What the policy says of a call, which rule says so, and what the call adds to the rules' caps."""

    action: RuleAction
    # None for a policy's default.
    rule: str | None = None
    reason: str | None = None
    expires: float | None = None
    charges: tuple[Charge, ...] = ()


_DEFAULTS = {action: Verdict(action) for action in ("allow", "ask", "deny")}


def judge(
    rule_sets: Sequence[RuleSet],
    tool: Tool,
    keywords: Mapping[str, Any],
    principal: Mapping[str, Any] | None,
    tainted_by: Collection[str],
) -> Verdict:
    """Give the strictest of the policies' verdicts, with the charges of all. It has no effects, so it may be sliced."""
    names = backend_of(tool).names_for(keywords)
    variables = None
    verdicts = []
    for rule_set in rule_sets:
        verdict = None
        if rules := rule_set.rules_for(names, not tool.read_only):
            variables = variables or variables_for(tool, keywords, principal)
            verdict = _verdict_of_first_match(rules, variables, tainted_by)
        verdicts.append(verdict or _DEFAULTS[rule_set.default])
    if len(verdicts) == 1:
        return verdicts[0]
    expiries = [verdict.expires for verdict in verdicts if verdict.expires]
    charges = tuple(charge for verdict in verdicts for charge in verdict.charges)
    strictest = max(verdicts, key=lambda verdict: _STRICTNESS[verdict.action])
    return strictest._replace(expires=min(expiries, default=None), charges=charges)


def has_rules_for(rule_sets: Sequence[RuleSet], tool: Tool, keywords: Mapping[str, Any]) -> bool:
    """Say whether any rule is about a call. If none is, judging it is too quick to need slicing."""
    names = backend_of(tool).names_for(keywords)
    return any(rule_set.rules_for(names, not tool.read_only) for rule_set in rule_sets)


def _verdict_of_first_match(
    rules: Sequence[Rule], variables: Mapping[str, Any], tainted_by: Collection[str]
) -> Verdict | None:
    """Give the verdict of the first rule that matches. A rule that cannot be evaluated denies."""
    for rule in rules:
        if rule.after and not matches(tainted_by, rule.after):
            continue
        try:
            if not rule.when or _evaluate(rule.when, variables):
                return Verdict(rule.action, rule.label, rule.reason, rule.expires, _charges(rule, variables))
        except Unevaluable as error:
            return Verdict("deny", rule.label, str(error))
    return None


def _evaluate(expression: "Expression", variables: Mapping[str, Any]) -> Any:
    """Evaluate an expression, and name it in the error if it has no value."""
    try:
        return expression.evaluate(variables)
    except Unevaluable as error:
        raise Unevaluable(f"`{expression.text}` cannot be evaluated, since {error}") from None


def _charges(rule: Rule, variables: Mapping[str, Any]) -> tuple[Charge, ...]:
    """Give what a call adds to each of a rule's caps."""
    counted = [] if rule.max_calls is None else [("calls", Decimal(1), rule.max_calls)]
    for expression, cap in rule.max_sum:
        amount = as_decimal(_evaluate(expression, variables))
        if not amount.is_finite() or amount < 0:
            # It would make room for more.
            raise Unevaluable(f"`{expression.text}` is negative or not a number")
        counted.append((expression.text, amount, cap))
    per = "session" if rule.is_per_session else "run"
    return tuple(
        Charge(
            f"{rule.identity} {what}",
            amount,
            as_decimal(cap),
            rule.is_per_session,
            rule.label,
            cap_description=f"{what} to {cap} a {per}",
        )
        for what, amount, cap in counted
    )
