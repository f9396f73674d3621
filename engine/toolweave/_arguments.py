"""Checks of what a program passes to the engine. Each raises `UsageError`."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from datetime import timedelta
from types import EllipsisType

from toolweave_bridge.catalog import AllowedTools
from toolweave_bridge.decisions import Decision
from toolweave_bridge.errors import UsageError
from toolweave_bridge.policy.policy import Policy, RuleSet, rules_of
from toolweave_bridge.principals import WHOLE_PRINCIPAL, Identity, Principal
from toolweave_bridge.tools.context import inside_tool
from toolweave_system.interfaces import LINUX_WALLS, Wall


def check_decisions(decisions: object) -> None:
    """Check that these are decisions by call id, and that no tool is giving them."""
    if not (isinstance(decisions, Mapping) and all(isinstance(one, Decision) for one in decisions.values())):
        raise UsageError('`decisions` maps call ids to decisions, such as {call.id: Decision("retry")}')
    if decisions and inside_tool.get():
        raise UsageError("A tool cannot give a decision")


def rules_by(policy: Policy | None) -> RuleSet | None:
    """Check `policy`, and give its rules."""
    if not isinstance(policy, Policy | None):
        raise UsageError('`policy` takes a Policy, such as Policy.load("policy.toml")')
    return rules_of(policy) if policy else None


def allowed_by(tools: Iterable[str] | None) -> AllowedTools:
    """Check the `tools` of a session or a run, and give what they allow."""
    patterns = tool_patterns(tools)
    return () if patterns is None else (patterns,)


def check_callbacks(**callbacks: object) -> None:
    """Check that each of these is None or a plain function."""
    for name, callback in callbacks.items():
        if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
            raise UsageError(f"`{name}` takes a plain function, since nothing awaits it")


def tool_patterns(tools: Iterable[str] | None) -> tuple[str, ...] | None:
    """Check the `tools` of a session or a run, and give them as a tuple."""
    if tools is None:
        return None
    patterns = tuple(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else None
    if patterns is None or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError("The `tools` of a session or a run are a list of names or glob patterns")
    return patterns


def identity_by(members: Iterable[str] | None) -> Identity:
    """Check `identity`, the names of the members of a principal that say who it is."""
    if members is None:
        return WHOLE_PRINCIPAL
    names = tuple(members) if isinstance(members, Iterable) and not isinstance(members, str | Mapping) else ()
    if not names or not all(isinstance(name, str) and name for name in names):
        raise UsageError(f'`identity` takes the names of a principal\'s members, such as ["user"], not {members!r}')
    return Identity(tuple(dict.fromkeys(names)))


def owner_filter(principal: Principal | EllipsisType, identity: Identity) -> Callable[[Principal], bool] | None:
    """Give a test of whether a session's owner is this principal, or None if the caller has left it out."""
    if principal is ...:
        return None
    key = identity.key_of(identity.checked(principal))
    return lambda owner: identity.key_of(owner) == key


def required_walls(named: bool | Collection[str]) -> Wall:
    """Convert `require_walls` to flags. True stands for every wall that Linux has."""
    known = dict(zip((~Wall(0)).names(), Wall, strict=True))
    if isinstance(named, bool):
        return LINUX_WALLS if named else Wall(0)
    if not isinstance(named, list | tuple | Set) or not all(isinstance(name, str) and name in known for name in named):
        raise UsageError(f"`require_walls` takes True, or a list from {', '.join(known)}")
    return Wall(sum({known[name] for name in named}))


def retention_seconds(retain: float | timedelta | None) -> float | None:
    """Convert `retain` to seconds."""
    seconds = retain.total_seconds() if isinstance(retain, timedelta) else retain
    if seconds is not None and (isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds >= 0)):
        raise UsageError("`retain` takes a timedelta or a number of seconds, at least 0")
    return seconds


def check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not (isinstance(number, int | float) and 0 < number < math.inf):
            raise UsageError(f"`{name}` must be a positive number")
