"""The tables of a policy, checked and compiled: each `Rule` and each `Trust`."""

import math
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal, get_args

from toolweave_bridge.catalog import as_pattern
from toolweave_bridge.charges import Scope
from toolweave_bridge.policy.cel.errors import InvalidExpression
from toolweave_bridge.values.encoding import digest_of

if TYPE_CHECKING:
    from toolweave_bridge.policy.conditions import Expression, Gives

RuleAction = Literal["allow", "ask", "deny"]
RuleKey = Literal[
    "name",
    "tools",
    "writes",
    "after",
    "when",
    "action",
    "reason",
    "expires",
    "reviewers",
    "max_calls",
    "max_sum",
    "max_cost",
    "per",
    "window",
]
# The names that `known` takes with no trust.
USER, INPUTS = "user", "inputs"

# What `max_calls` and `max_cost` count.
CALLS, DOLLARS = "calls", "dollars of cost"

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_EXPRESSION = "a CEL expression in quotes"


class PolicyFault(Exception):
    """Something wrong in a policy as it is written, and the key at which it is."""

    def __init__(self, key: str | None, message: str) -> None:
        self.key, self.message = key, message


def matches(names: Collection[str], patterns: Collection[str]) -> bool:
    """Say whether any of the names matches any of the glob patterns."""
    return any(
        name == p or fnmatchcase(name, p) or fnmatchcase(name, as_pattern(p)) for p in patterns for name in names
    )


def read_action(key: str, value: object) -> RuleAction:
    """Give a value as an action, or raise `PolicyFault`."""
    if value == "allow" or value == "ask" or value == "deny":
        return value
    raise PolicyFault(key, f'`{key}` must be "allow", "ask" or "deny"')


class _Table:
    """Reads the keys of one table. Each method gives None for a key that is absent, or raises `PolicyFault`."""

    def __init__(self, written: Mapping[str, Any], kind: str, keys: Collection[str]) -> None:
        if unknown := [key for key in written if key not in keys]:
            raise PolicyFault(unknown[0], f"a {kind} has no key {unknown[0]!r}. It takes {', '.join(keys)}")
        self._written = written

    def typed(self, key: str, kind: type, wanted: str) -> Any:
        """Give a value of one type, which `wanted` describes for the fault."""
        if key in self._written and type(self._written[key]) is not kind:
            raise PolicyFault(key, f"`{key}` must be {wanted}")
        return self._written.get(key)

    def patterns(self, key: str) -> tuple[str, ...] | None:
        if key not in self._written:
            return None
        value = self._written[key]
        patterns = value if isinstance(value, list) else [value]
        if not (patterns and all(isinstance(pattern, str) and pattern.strip() for pattern in patterns)):
            raise PolicyFault(key, f"`{key}` must be a name or pattern, or a list of them that is not empty")
        return tuple(pattern.strip() for pattern in patterns)

    def seconds(self, key: str) -> float | None:
        if (value := self._written.get(key)) is None:
            return None
        parts = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd]?)", str(value))
        if not (parts and float(parts[1])):
            raise PolicyFault(key, f'`{key}` must be seconds, or text such as "30m", "12h" or "7d"')
        if (seconds := float(parts[1]) * _UNITS[parts[2] or "s"]) > 3650 * _UNITS["d"]:
            raise PolicyFault(key, f"`{key}` may be at most 3650 days")
        return seconds


class Rule:
    """One `[[rule]]`: which calls it matches, and what it says of them."""

    def __init__(self, written: Mapping[str, Any], number: int) -> None:
        """Read a rule's table. Raise `PolicyFault` if it is wrong."""
        table = _Table(written, "rule", get_args(RuleKey))
        self.label: str = table.typed("name", str, "text") or f"rule {number}"
        self.action = read_action("action", written.get("action"))
        self.reason: str | None = table.typed("reason", str, "text")
        self.tools, self.after = table.patterns("tools"), table.patterns("after")
        self.writes: bool | None = table.typed("writes", bool, "true or false")
        when = table.typed("when", str, _EXPRESSION)
        self.when = None if when is None else _compiled("when", when, "bool")
        for key in ("expires", "reviewers"):
            if written.get(key) is not None and self.action != "ask":
                raise PolicyFault(key, f'`{key}` needs action = "ask"')
        self.expires = table.seconds("expires")
        self.reviewers: str | None = table.typed("reviewers", str, _EXPRESSION)
        if self.reviewers is not None:
            compile_reviewers(self.reviewers)
        self._read_caps(table, written)
        self.has_caps = bool(self.caps)
        self._read_scope(table, written)
        self.goes_by_history = bool(self.after or self.per == "principal" or (self.when and self.when.calls_known))
        # The key of its totals, which outlast a change to its caps or to the rules around it.
        self.identity: str = written.get("name") or digest_of([self.tools, self.writes, self.after, when])[:12]

    @property
    def caps(self) -> dict[str, float]:
        """Its caps, by what each counts."""
        caps = {CALLS: self.max_calls, **{one.text: cap for one, cap in self.max_sum}, DOLLARS: self.max_cost}
        return {what: cap for what, cap in caps.items() if cap is not None}

    def total_key(self, what: str) -> str:
        """Give the key under which one of its totals is kept. Stored sessions have theirs with the spaces."""
        return f"{self.identity} {''.join(what.split()) if self.per == 'principal' else what}"

    def _read_caps(self, table: _Table, written: Mapping[str, Any]) -> None:
        self.max_calls: int | None = table.typed("max_calls", int, "a whole number")
        self.max_cost: float | None = written.get("max_cost")
        sums = _flattened(table.typed("max_sum", dict, 'a table such as { "args.amount" = 500 }') or {})
        if "max_sum" in written and not sums:
            raise PolicyFault("max_sum", '`max_sum` is empty. Write it as { "args.amount" = 500 }')
        self.max_sum = [(_compiled("max_sum", text, "number"), cap) for text, cap in sums.items()]
        caps = [("max_sum", cap) for cap in sums.values()]
        caps += [(key, written[key]) for key in ("max_calls", "max_cost") if key in written]
        for key, cap in caps:
            if type(cap) not in (int, float) or not 0 <= cap < math.inf:
                raise PolicyFault(key, f"a cap in `{key}` must be a number, at least 0")
            if self.action == "deny":
                raise PolicyFault(key, f'`{key}` needs action = "allow" or "ask". Past the cap, the rule denies')

    def _read_scope(self, table: _Table, written: Mapping[str, Any]) -> None:
        self.per: Scope = written.get("per", "run")
        if self.per not in get_args(Scope):
            raise PolicyFault("per", '`per` must be "run", "session" or "principal"')
        if "per" in written and not (self.has_caps or (self.after and self.per == "principal")):
            raise PolicyFault("per", '`per` needs `max_calls`, `max_sum` or `max_cost`. "principal" also takes `after`')
        self.window = table.seconds("window")
        if self.window and self.per != "principal":
            raise PolicyFault("window", '`window` needs per = "principal"')
        length = written["window"] if isinstance(written.get("window"), str) else f"{self.window or 0:g}s"
        # As in "500 a principal in 24h".
        self.scope_text = f"a {self.per} in {length}" if self.window else f"a {self.per}"


class Trust:
    """One `[[trust]]`: the values in some tools' results that `known` accepts under a name."""

    def __init__(self, written: Mapping[str, Any]) -> None:
        """Read a trust's table. Raise `PolicyFault` if it is wrong."""
        table = _Table(written, "trust", ("name", "tools", "values"))
        name, tools = table.typed("name", str, "text"), table.patterns("tools")
        values = table.typed("values", str, _EXPRESSION)
        if not (name and tools and values):
            raise PolicyFault(None, "a trust needs a `name`, `tools` and `values`")
        if name in (USER, INPUTS):
            raise PolicyFault("name", f"the name {name!r} is built in, so a trust needs another")
        self.name: str = name
        self.tools = tools
        self.values = _compiled("values", values, "values", ("result",))
        # What its values are kept under. A trust that is changed, perhaps because it gave too much, starts afresh.
        self.authority = f"{name} {digest_of([sorted(tools), values])[:16]}"


def compile_reviewers(text: str) -> "Expression":
    """Compile a rule's `reviewers`, or raise `PolicyFault`."""
    return _compiled("reviewers", text, "bool", ("reviewer", "principal"))


def _compiled(key: str, text: str, gives: "Gives", variables: tuple[str, ...] = ("args", "principal")) -> "Expression":
    # A program with no condition does not pay for importing the language.
    from toolweave_bridge.policy.conditions import Expression

    try:
        expression = Expression(text, gives, variables)
        if expression.calls_known and key != "when":
            raise InvalidExpression("only `when` may use `known`")
    except InvalidExpression as error:
        raise PolicyFault(key, f"`{text}` in `{key}` is wrong: {error}") from None
    return expression


def _flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested tables with dots. Without its quotes, TOML reads `args.amount` as a table in a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
