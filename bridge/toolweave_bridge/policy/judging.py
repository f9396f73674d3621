"""The verdict of one or more policies on a call."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from toolweave_bridge.charges import Charge, as_decimal
from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.policy import RuleSet
from toolweave_bridge.policy.rules import CALLS, DOLLARS, Rule, RuleAction, matches
from toolweave_bridge.policy.variables import variables_for
from toolweave_bridge.principals import Principal
from toolweave_bridge.tools.tool import Tool

if TYPE_CHECKING:
    from toolweave_bridge.policy.conditions import Expression
    from toolweave_bridge.policy.knowledge import Knowledge, KnownTest, Unknown

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}
_NO_LEDGER = "it counts for a principal, which takes one, and a session in a file, folder or database"
# More than a person would read.
_MAX_UNKNOWN = 50


class Verdict(NamedTuple):
    """What the policy says of a call, which rule says so, and what the call adds to the rules' caps."""

    action: RuleAction
    # None for a policy's default.
    rule: str | None = None
    reason: str | None = None
    expires: float | None = None
    charges: tuple[Charge, ...] = ()
    # For `ask`: the conditions that whoever decides must meet, and the values that they could make known.
    reviewers: tuple[str, ...] = ()
    unknown: tuple["Unknown", ...] = ()


class Case(msgspec.Struct):
    """A call, and all that its verdict depends on."""

    names: tuple[str, ...]
    writes: bool
    # It declares the types of the arguments. A recorded call may have none.
    tool: Tool | None
    arguments: Mapping[str, Any]
    principal: Principal
    cost: Decimal | None = None
    # The tools whose data the branch has received.
    tainted_by: Collection[str] = ()
    # How many seconds ago the principal last received from each tool. None if it has no lasting account.
    received_ago: Mapping[str, float] | None = None
    knowledge: "Knowledge | None" = None


_DEFAULTS = {action: Verdict(action) for action in ("allow", "ask", "deny")}


def judge(rule_sets: Sequence[RuleSet], case: Case) -> Verdict:
    """Give the verdict of all the policies together. It has no effects, so it may be sliced."""
    if len(rule_sets) == 1:
        return _verdict_of(rule_sets[0], case)
    return strictest([_verdict_of(rule_set, case) for rule_set in rule_sets])


def asking_by(setting: str, verdict: Verdict | None) -> Verdict:
    """Give the verdict on a call whose tool has a setting by which it asks, unless the policy is as strict."""
    if verdict and verdict.action != "allow":
        return verdict
    return Verdict("ask", setting, charges=verdict.charges if verdict else ())


def strictest(verdicts: Sequence[Verdict]) -> Verdict:
    """Give the strictest verdict, with the charges, reviewers and earliest expiry of them all."""
    # Of two charges to one cap, the later counts.
    charges = sorted((charge for one in verdicts for charge in one.charges), key=lambda charge: charge.amount)
    return max(verdicts, key=lambda one: (_STRICTNESS[one.action], bool(one.reviewers)))._replace(
        expires=min((one.expires for one in verdicts if one.expires), default=None),
        charges=tuple(charges),
        reviewers=tuple(dict.fromkeys(condition for one in verdicts for condition in one.reviewers)),
        unknown=tuple(dict.fromkeys(unknown for one in verdicts for unknown in one.unknown)),
    )


def _verdict_of(rule_set: RuleSet, case: Case) -> Verdict:
    """Give the verdict of the first rule that matches. A rule that cannot be evaluated denies."""
    verdict = _DEFAULTS[rule_set.default]
    if not (rules := rule_set.rules_for(case.names, case.writes)):
        return verdict
    variables = variables_for(case.tool, case.arguments, case.principal)
    tests: list[tuple[Expression, KnownTest]] = []
    for number, rule in enumerate(rules):
        if rule.after and not _may_have_received(rule, rule.after, case):
            continue
        try:
            if rule.when and rule.when.calls_known:
                test = variables["known"] = _known_test(rule_set, rules[number:], case)
                tests.append((rule.when, test))
            if not rule.when or _evaluate(rule.when, variables):
                verdict = _verdict_by(rule, case, variables)
                break
        except Unevaluable as error:
            return Verdict("deny", rule.label, str(error))
    if tests and verdict.action == "ask":
        return verdict._replace(unknown=_unknown_values(tests, variables))
    return verdict


def _may_have_received(rule: Rule, patterns: Collection[str], case: Case) -> bool:
    """Say whether a rule's `after` holds. The branch keeps its data, however long ago the principal got it."""
    if matches(case.tainted_by, patterns):
        return True
    if rule.per != "principal":
        return False
    if case.received_ago is None:
        return True
    return matches([name for name, ago in case.received_ago.items() if not rule.window or ago < rule.window], patterns)


def _known_test(rule_set: RuleSet, rules_from_here: Sequence[Rule], case: Case) -> "KnownTest":
    from toolweave_bridge.policy.knowledge import KnownTest

    assert case.knowledge
    return KnownTest(
        case.knowledge, rule_set.authorities, tuple(one.reviewers for one in rules_from_here if one.reviewers)
    )


def _verdict_by(rule: Rule, case: Case, variables: Mapping[str, Any]) -> Verdict:
    if rule.per == "principal" and case.received_ago is None:
        return Verdict("deny", rule.label, _NO_LEDGER)
    charges = _charges(rule, case, variables) if rule.has_caps else ()
    reviewers = (rule.reviewers,) if rule.reviewers else ()
    return Verdict(rule.action, rule.label, rule.reason, rule.expires, charges, reviewers)


def _unknown_values(
    tests: Sequence[tuple["Expression", "KnownTest"]], variables: Mapping[str, Any]
) -> tuple["Unknown", ...]:
    """List the values that the conditions found unknown, and those that they would have found next."""
    for condition, test in tests:
        if test.unknown:
            test.only_notes = True
            with suppress(Unevaluable):
                condition.evaluate({**variables, "known": test})
    return tuple(dict.fromkeys(unknown for _, test in tests for unknown in test.unknown))[:_MAX_UNKNOWN]


def _evaluate(expression: "Expression", variables: Mapping[str, Any]) -> Any:
    """Evaluate an expression, and name it in the error if it has no value."""
    try:
        return expression.evaluate(variables)
    except Unevaluable as error:
        raise Unevaluable(f"`{expression.text}` cannot be evaluated, since {error}") from None


def _charges(rule: Rule, case: Case, variables: Mapping[str, Any]) -> tuple[Charge, ...]:
    """Give what a call adds to each of a rule's caps."""

    def charge(what: str, amount: Decimal, cap: float) -> Charge:
        description = f"{what} to {cap} {rule.scope_text}"
        return Charge(rule.total_key(what), amount, as_decimal(cap), rule.per, rule.label, description, rule.window)

    charges = [] if rule.max_calls is None else [charge(CALLS, Decimal(1), rule.max_calls)]
    for expression, cap in rule.max_sum:
        amount = as_decimal(_evaluate(expression, variables))
        if not amount.is_finite() or amount < 0:
            # It would make room for more.
            raise Unevaluable(f"`{expression.text}` is negative or not a number")
        charges.append(charge(expression.text, amount, cap))
    if rule.max_cost is not None and case.cost is not None:
        charges.append(charge(DOLLARS, case.cost, rule.max_cost)._replace(is_cost=True))
    return tuple(charges)
