"""What can be said of a policy with no call at hand."""

import warnings
from collections.abc import Iterator

from toolweave_bridge.policy.policy import RuleSet
from toolweave_bridge.policy.rules import Rule, matches
from toolweave_bridge.toolbox import Toolbox, may_match
from toolweave_bridge.tools.tool import Tool, backend_of


def possible_verdicts(rule_set: RuleSet, tool: Tool) -> Iterator[dict[str, str | None]]:
    """Each rule that could decide, in order, up to the first that always does."""
    for rule in rule_set.rules_for(backend_of(tool).names_for({}), not tool.read_only):
        yield {"action": rule.action, "rule": rule.label, "if": _conditions(rule), "caps": _caps(rule)}
        if not (rule.when or rule.after):
            return
    yield {"action": rule_set.default, "rule": None, "if": None, "caps": None}


def _conditions(rule: Rule) -> str | None:
    parts = [f"after {', '.join(rule.after)}" if rule.after else "", f"when {rule.when.source}" if rule.when else ""]
    return " ".join(filter(None, parts)) or None


def _caps(rule: Rule) -> str | None:
    caps = [f"{rule.max_calls} calls"] * (rule.max_calls is not None)
    caps += [f"{cap} of {expression.source}" for expression, cap in rule.max_sum]
    return f"{' and '.join(caps)} a {'session' if rule.is_per_session else 'run'}" if caps else None


def warn_of_idle_patterns(rule_set: RuleSet, toolbox: Toolbox, warned: set[tuple[str, str]]) -> None:
    """A pattern that a server may yet match is left until that server has listed its tools."""
    names = toolbox.every_name()
    unlisted = [source.prefix for source in toolbox.all_sources if not source.tools and source.state != "connected"]
    for rule in rule_set.rules:
        for pattern in (*(rule.tools or ()), *(rule.after or ())):
            is_idle = not (matches(names, [pattern]) or any(may_match(pattern, prefix) for prefix in unlisted))
            if is_idle and (rule.label, pattern) not in warned:
                warned.add((rule.label, pattern))
                warnings.warn(f"In the policy, {pattern!r} of {rule.label} matches no tool", stacklevel=1)
