"""One rule, as it is written and checked."""

import math
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal

from toolweave_bridge.catalog import as_pattern
from toolweave_bridge.policy.cel.errors import InvalidExpression
from toolweave_bridge.values.encoding import digest_of

if TYPE_CHECKING:
    from toolweave_bridge.policy.conditions import Expression

Action = Literal["allow", "ask", "deny"]

_KEYS = ("name", "tools", "writes", "after", "when", "action", "reason", "expires", "max_calls", "max_sum", "per")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class PolicyFault(Exception):
    """Something wrong in a policy as it is written, and the key at which it is."""

    def __init__(self, key: str | None, message: str) -> None:
        self.key, self.message = key, message


def matches(names: Collection[str], patterns: Collection[str]) -> bool:
    """Say whether any of the names matches any of the glob patterns."""
    return any(
        name == p or fnmatchcase(name, p) or fnmatchcase(name, as_pattern(p)) for p in patterns for name in names
    )


def read_action(key: str, value: object) -> Action:
    """Give a value as an action, or raise `PolicyFault`."""
    if value == "allow" or value == "ask" or value == "deny":
        return value
    raise PolicyFault(key, f'`{key}` must be "allow", "ask" or "deny"')


class Rule:
    """One rule of a policy, checked and with its expressions compiled."""

    def __init__(self, written: Mapping[str, Any], number: int) -> None:
        """Read a rule's table. Raise `PolicyFault` if it is wrong."""
        if unknown := [key for key in written if key not in _KEYS]:
            raise PolicyFault(unknown[0], f"a rule has no key {unknown[0]!r}. It takes {', '.join(_KEYS)}")
        self._written = written
        self.label: str = self._read_typed("name", str, "text") or f"rule {number}"
        self.action = read_action("action", written.get("action"))
        self.reason: str | None = self._read_typed("reason", str, "text")
        self.tools, self.after = self._read_patterns("tools"), self._read_patterns("after")
        self.writes: bool | None = self._read_typed("writes", bool, "true or false")
        when = self._read_typed("when", str, "a CEL expression in quotes")
        self.when = None if when is None else _compiled("when", when, "bool")
        self.expires = self._read_expiry()
        self.max_calls: int | None = self._read_typed("max_calls", int, "a whole number")
        sums = _flattened(self._read_typed("max_sum", dict, 'a table such as { "args.amount" = 500 }') or {})
        if "max_sum" in written and not sums:
            raise PolicyFault("max_sum", '`max_sum` is empty. Write it as { "args.amount" = 500 }')
        self.max_sum = [(_compiled("max_sum", text, "number"), cap) for text, cap in sums.items()]
        self.is_per_session = written.get("per") == "session"
        self._check_caps()
        # The key of its counts in a session, which outlast a change to its caps or to the rules around it.
        self.identity: str = written.get("name") or digest_of([self.tools, self.writes, self.after, when])[:12]

    def _read_typed(self, key: str, kind: type, wanted: str) -> Any:
        """Give a key's value, or None if it is absent. `wanted` describes its type for the fault."""
        if key in self._written and type(self._written[key]) is not kind:
            raise PolicyFault(key, f"`{key}` must be {wanted}")
        return self._written.get(key)

    def _read_patterns(self, key: str) -> tuple[str, ...] | None:
        if key not in self._written:
            return None
        value = self._written[key]
        patterns = value if isinstance(value, list) else [value]
        if not (patterns and all(isinstance(pattern, str) and pattern.strip() for pattern in patterns)):
            raise PolicyFault(key, f"`{key}` must be a name or pattern, or a list of them that is not empty")
        return tuple(pattern.strip() for pattern in patterns)

    def _read_expiry(self) -> float | None:
        """Give `expires` in seconds."""
        if (value := self._written.get("expires")) is None:
            return None
        if self.action != "ask":
            raise PolicyFault("expires", '`expires` needs action = "ask"')
        parts = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd]?)", str(value))
        if not (parts and float(parts[1])):
            raise PolicyFault("expires", '`expires` must be seconds, or text such as "30m", "12h" or "7d"')
        if (seconds := float(parts[1]) * _UNITS[parts[2] or "s"]) > 3650 * _UNITS["d"]:
            raise PolicyFault("expires", "`expires` may be at most 3650 days")
        return seconds

    def _check_caps(self) -> None:
        caps = [("max_sum", cap) for _, cap in self.max_sum]
        if self.max_calls is not None:
            caps.append(("max_calls", self.max_calls))
        for key, cap in caps:
            if type(cap) not in (int, float) or not 0 <= cap < math.inf:
                raise PolicyFault(key, f"a cap in `{key}` must be a number, at least 0")
            if self.action == "deny":
                raise PolicyFault(key, f'`{key}` needs action = "allow" or "ask". Past the cap, the rule denies')
        if "per" in self._written and not (caps and self._written["per"] in ("run", "session")):
            raise PolicyFault("per", '`per` must be "run" or "session", and needs `max_calls` or `max_sum`')


def _compiled(key: str, text: str, result: Literal["bool", "number"]) -> "Expression":
    # A program with no condition does not pay for importing the language.
    from toolweave_bridge.policy.conditions import Expression

    try:
        return Expression(text, result)
    except InvalidExpression as error:
        raise PolicyFault(key, f"`{text}` in `{key}` is wrong: {error}") from None


def _flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Join the keys of nested tables with dots. Without its quotes, TOML reads `args.amount` as a table in a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
