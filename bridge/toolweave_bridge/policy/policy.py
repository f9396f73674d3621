"""Reading and checking a policy: each `Rule`, the `RuleSet` of them all, and the public `Policy` around that."""

import math
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, LiteralString, Protocol, Self, get_args, overload

from toolweave_bridge.catalog import as_pattern
from toolweave_bridge.errors import UsageError
from toolweave_bridge.policy.cel.errors import InvalidExpression
from toolweave_bridge.values.checked import json_object
from toolweave_bridge.values.encoding import decode, digest_of, encode

if TYPE_CHECKING:
    from toolweave_bridge.policy.conditions import Expression

RuleAction = Literal["allow", "ask", "deny"]
RuleKey = Literal[
    "name", "tools", "writes", "after", "when", "action", "reason", "expires", "max_calls", "max_sum", "per"
]

_KEYS = get_args(RuleKey)
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

_MAX_BYTES = 1 << 20
_RULE_HEADING = re.compile(r"""\s*\[\[\s*["']?rule["']?\s*\]\]""")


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


class _BadPolicy(UsageError):
    """A fault in a policy, with the number of the rule that has it, from which `Policy.load` finds the line."""

    def __init__(self, number: int | None, fault: PolicyFault) -> None:
        where = f"rule {number}: " if number else ""
        super().__init__(f"Bad policy: {where}{fault.message}")
        self.number, self.fault = number, fault


class RuleSet:
    """A policy's rules, checked and ready to judge calls. It is the inside of a `Policy`."""

    def __init__(self, default: RuleAction, rules: Iterable[object]) -> None:
        written = json_object({"default": default, "rules": rules}, "policy")
        self.rules: list[Rule] = []
        # The file that it was read from.
        self.path: Path | None = None
        number = None
        try:
            self.default = read_action("default", default)
            if not (isinstance(written["rules"], list) and all(isinstance(one, dict) for one in written["rules"])):
                raise PolicyFault("rule", "the rules must be a list of tables. In TOML, begin each with [[rule]]")
            for number, one in enumerate(written["rules"], 1):
                rule = Rule(one, number)
                if any(rule.label == earlier.label for earlier in self.rules):
                    raise PolicyFault("name", f"an earlier rule is named {rule.label!r}")
                self.rules.append(rule)
        except PolicyFault as fault:
            raise _BadPolicy(number, fault) from None
        # As a journal records it.
        self.json, self.hash = encode(written), digest_of(written)
        self.rules_for = lru_cache(maxsize=4096)(self._select)
        self.after_patterns = tuple({pattern for rule in self.rules for pattern in rule.after or ()})

    def _select(self, names: tuple[str, ...], writes: bool) -> list[Rule]:
        """List the rules that are about a tool with these names."""
        return [
            rule
            for rule in self.rules
            if rule.writes in (None, writes) and (rule.tools is None or matches(names, rule.tools))
        ]


class _RuleLiteral(Protocol):
    """A rule that is written in the call. mypy takes the type of its keys from here, and so finds a misspelt one."""

    def keys(self) -> Iterable[RuleKey]: ...


class _AnyMapping(Protocol):
    """A rule that was made elsewhere. Unlike `Mapping[str, Any]`, this suggests no type for a literal's keys."""

    def items(self) -> object: ...


class Policy:
    """Rules that allow a call, deny it, or ask for approval. The first rule that matches a call decides.

    Each is a dictionary with the keys of a `[[rule]]` in TOML.
    """

    if TYPE_CHECKING:
        # For pyright, which lets any literal pass as `_AnyMapping`. One with an unknown key matches the second of
        # these, and pyright then holds the call to the `__init__` of the class that it gives.
        @overload
        def __new__(cls, *, default: str = ..., rules: Iterable[Mapping[RuleKey, Any]] = ...) -> Self: ...
        @overload
        def __new__(cls, *, default: str = ..., rules: Iterable[Mapping[LiteralString, Any]]) -> "_StrictPolicy": ...
        @overload
        def __new__(cls, *args: Any, **kwargs: Any) -> Self: ...
        def __new__(cls, *args: Any, **kwargs: Any) -> Any: ...

    def __init__(self, *, default: RuleAction = "allow", rules: Iterable[_RuleLiteral | _AnyMapping] = ()) -> None:
        self._rule_set = RuleSet(default, rules)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML file. Raise `UsageError` with the line and the cause if it is wrong."""
        file = Path(path)
        text = _read_file(file)
        try:
            document = tomllib.loads(text)
            if not document:
                raise _BadPolicy(
                    None, PolicyFault(None, 'the policy is empty. To allow every call, write default = "allow"')
                )
            if unknown := [key for key in document if key not in ("default", "rule")]:
                raise _BadPolicy(
                    None, PolicyFault(unknown[0], f"there is no key {unknown[0]!r}, only `default` and [[rule]]")
                )
            policy = cls(default=document.get("default", "allow"), rules=document.get("rule", ()))
        except _BadPolicy as error:
            line = _line_of(text, error.number, error.fault.key)
            raise UsageError(f"{file}, line {line}: {error.fault.message}") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"Cannot read {file}: {error}") from None
        rules_of(policy).path = file.absolute()
        return policy


if TYPE_CHECKING:

    class _StrictPolicy(Policy):
        def __init__(self, *, default: RuleAction = ..., rules: Iterable[Mapping[RuleKey, Any]]) -> None: ...


def rules_of(policy: Policy) -> RuleSet:
    """Give the inside of a policy."""
    return policy._rule_set  # noqa: SLF001 (a public member would be promised for good)


@lru_cache(maxsize=16)
def recorded_rules(json: bytes) -> RuleSet:
    """Give the rules that a journal holds."""
    return rules_of(Policy(**decode(json)))


def tainting_tools(rule_sets: Sequence[RuleSet], tools: Collection[str]) -> list[str]:
    """List those of the tools that some rule's `after` names. Only their data taints a branch."""
    return [name for name in tools if any(matches([name], rules.after_patterns) for rules in rule_sets)]


def _read_file(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            content = opened.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UsageError(f"Cannot read {file}: it is larger than 1 MiB")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"Cannot read {file}: it is not UTF-8 text. Save it as UTF-8") from None
    return text


def _line_of(text: str, rule_number: int | None, key: str | None) -> int:
    """Find the line of a key, beneath its rule's heading. TOML's parser keeps no places."""
    lines = text.split("\n")
    headings = [number for number, line in enumerate(lines) if _RULE_HEADING.match(line)]
    start, end = 0, len(lines)
    if rule_number and rule_number <= len(headings):
        start, end = [*headings, end][rule_number - 1 : rule_number + 1]
    setting = re.compile(rf"""[\s\[]*(rule\.)?["']?{re.escape(key or "")}["']?\s*[=.\]]""")
    return 1 + next((number for number in range(start, end) if setting.match(lines[number])), start)
