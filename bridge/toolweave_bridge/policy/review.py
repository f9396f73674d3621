"""Checking a policy with no call at hand: which rules may decide for a tool, and which patterns match none."""

import warnings
from collections.abc import Iterator

from toolweave_bridge.catalog import SUBAGENT
from toolweave_bridge.policy.policy import RuleSet
from toolweave_bridge.policy.rules import CALLS, DOLLARS, Rule, matches
from toolweave_bridge.toolbox import Toolbox, may_match
from toolweave_bridge.tools.tool import Tool, backend_of


def possible_verdicts(rule_set: RuleSet, tool: Tool) -> Iterator[dict[str, str | None]]:
    """Describe each rule that could decide a call of this tool, in order, up to the first that always does."""
    for rule in rule_set.rules_for(backend_of(tool).names_for({}), not tool.read_only):
        yield {
            "action": rule.action,
            "rule": rule.label,
            "if": _describe_conditions(rule),
            "caps": _describe_caps(rule),
        }
        if not (rule.when or rule.after):
            return
    yield {"action": rule_set.default, "rule": None, "if": None, "caps": None}


def _describe_conditions(rule: Rule) -> str | None:
    parts = []
    if rule.after:
        parts.append(f"after {', '.join(rule.after)}" + (f" for {rule.scope_text}" if rule.per == "principal" else ""))
    if rule.when:
        parts.append(f"when {rule.when.text}")
    return " ".join(parts) or None


def _describe_caps(rule: Rule) -> str | None:
    caps = [] if rule.max_calls is None else [f"{rule.max_calls} {CALLS}"]
    caps += [f"{cap} of {expression.text}" for expression, cap in rule.max_sum]
    caps += [] if rule.max_cost is None else [f"{rule.max_cost} {DOLLARS}"]
    return f"{' and '.join(caps)} {rule.scope_text}" if caps else None


def warn_of_unmatched_patterns(rule_set: RuleSet, toolbox: Toolbox, warned: set[tuple[str, str]]) -> None:
    """Warn of each pattern that matches no tool, unless it is in `warned` already.

    A pattern that a server may yet match is left until that server has listed its tools.
    """
    # An agent grants its subagents only once the engine is open.
    names = {*toolbox.every_name(), SUBAGENT}
    unlisted = [source.prefix for source in toolbox.all_sources if not source.tools and source.state != "connected"]
    tables = [(rule.label, (*(rule.tools or ()), *(rule.after or ()))) for rule in rule_set.rules]
    for label, patterns in (*tables, *((f"the trust {trust.name}", trust.tools) for trust in rule_set.trusts)):
        for pattern in patterns:
            is_idle = not (matches(names, [pattern]) or any(may_match(pattern, prefix) for prefix in unlisted))
            if is_idle and (label, pattern) not in warned:
                warned.add((label, pattern))
                warnings.warn(f"In the policy, {pattern!r} of {label} matches no tool", stacklevel=1)


def warn_of_dropped_totals(old: RuleSet, new: RuleSet) -> None:
    """Warn of each total of a principal that a new policy no longer counts, since an edit may have lost it."""
    kept = {rule.total_key(what) for rule in new.rules if rule.per == "principal" for what in rule.caps}
    for rule in (rule for rule in old.rules if rule.per == "principal"):
        if any(rule.total_key(what) not in kept for what in rule.caps):
            warnings.warn(
                f"The new policy does not go on with the principals' totals of {rule.label!r}. "
                "A rule keeps them while its `name` and what it sums stay the same",
                stacklevel=1,
            )
