"""Who may decide a call whose rule has `reviewers`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from toolweave_bridge.decisions import Decision, OperatorDecision
from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.rules import compile_reviewers
from toolweave_bridge.policy.variables import as_cel
from toolweave_bridge.principals import Identity, Principal, is_equal
from toolweave_bridge.values.checked import json_object

if TYPE_CHECKING:
    from toolweave_bridge.policy.conditions import Expression


def refusal_of(decision: Decision, conditions: Sequence[str], principal: Principal, identity: Identity) -> str | None:
    """Say why a decision does not count for a call of this principal, or give None if it does."""
    if not conditions or isinstance(decision, OperatorDecision):
        return None
    if decision.reviewer is None:
        return f"it takes a `reviewer` for whom {' and '.join(f'`{text}`' for text in conditions)}"
    reviewer = json_object(decision.reviewer, "reviewer")
    if (member := identity.missing_from(reviewer)) is not None:
        return f"the reviewer has no {member!r}, which `identity` names as saying who it is"
    who = identity.of(principal) or {}
    if _is_part_of(who, reviewer) or _is_part_of(reviewer, who):
        return "the reviewer is the one who asked for it"
    variables = {"reviewer": as_cel(reviewer), "principal": as_cel(principal or {})}
    for text in conditions:
        try:
            if not _compiled(text).evaluate(variables):
                return f"the reviewer does not meet `{text}`"
        except Unevaluable as error:
            return f"`{text}` cannot be evaluated, since {error}"
    return None


def _is_part_of(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Say whether two principals differ at most in members that only the second has. They may be one person."""
    return bool(one) and is_equal(one, {name: other.get(name) for name in one})


@lru_cache(maxsize=256)
def _compiled(text: str) -> "Expression":
    return compile_reviewers(text)
