"""Reading a policy: the `RuleSet` of its rules and trusts, and the public `Policy` around that."""

import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, LiteralString, Protocol, Self, overload

from toolweave_bridge.errors import UsageError
from toolweave_bridge.policy.rules import (
    INPUTS,
    USER,
    PolicyFault,
    Rule,
    RuleAction,
    RuleKey,
    Trust,
    matches,
    read_action,
)
from toolweave_bridge.values.checked import json_object
from toolweave_bridge.values.encoding import decode, digest_of, encode, to_valid_unicode

_MAX_BYTES = 1 << 20
_HEADING = re.compile(r"""\s*\[\[\s*["']?(rule|trust)["']?\s*\]\]""")

# A kind of table, `rule` or `trust`, and its number among those.
_Place = tuple[str, int]


class _BadPolicy(UsageError):
    """A fault in a policy, with the table that has it, from which `Policy.load` finds the line."""

    def __init__(self, place: _Place | None, fault: PolicyFault) -> None:
        where = f"{place[0]} {place[1]}: " if place else ""
        super().__init__(f"Bad policy: {where}{fault.message}")
        self.place, self.fault = place, fault


class RuleSet:
    """A policy's rules and trusts, checked and ready to judge calls. It is the inside of a `Policy`."""

    def __init__(self, default: RuleAction, rules: Iterable[object], trust: Iterable[object]) -> None:
        written = json_object({"default": default, "rules": rules, "trust": trust}, "policy")
        self.rules: list[Rule] = []
        self.trusts: list[Trust] = []
        # The authorities that each trust's name stands for. Tools with different results may share a name.
        self.authorities: dict[str, list[str]] = {}
        # The file that it was read from.
        self.path: Path | None = None
        place = None
        try:
            self.default = read_action("default", default)
            rule_tables, trust_tables = _tables("rule", written["rules"]), _tables("trust", written["trust"])
            for place, table in trust_tables.items():  # noqa: B007 (a fault names it)
                self.trusts.append(one := Trust(table))
                self.authorities.setdefault(one.name, []).append(one.authority)
            for place, table in rule_tables.items():
                self._add_rule(Rule(table, place[1]))
        except PolicyFault as fault:
            raise _BadPolicy(place, fault) from None
        if not self.trusts:
            del written["trust"]
        # As a journal records it.
        self.json, self.hash = encode(written), digest_of(written)
        self.rules_for = lru_cache(maxsize=4096)(self._select_rules)
        self.trusts_for = lru_cache(maxsize=4096)(self._select_trusts)
        self.after_patterns = tuple({pattern for rule in self.rules for pattern in rule.after or ()})
        self.after_for_principal = [rule for rule in self.rules if rule.after and rule.per == "principal"]
        self.calls_known = any(rule.when and rule.when.calls_known for rule in self.rules)
        self.may_ask = self.default == "ask" or any(rule.action == "ask" for rule in self.rules)

    @property
    def file_name(self) -> str | None:
        """Its file, as a journal records that."""
        return to_valid_unicode(str(self.path)) if self.path else None

    def _add_rule(self, rule: Rule) -> None:
        if any(rule.label == earlier.label for earlier in self.rules):
            raise PolicyFault("name", f"an earlier rule is named {rule.label!r}")
        names = [USER, INPUTS, *self.authorities]
        if rule.when and (missing := rule.when.trust_names.difference(names)):
            raise PolicyFault("when", f"no trust is named {min(missing)!r}. `known` takes {', '.join(names)}")
        self.rules.append(rule)

    def _select_rules(self, names: tuple[str, ...], writes: bool) -> list[Rule]:
        """List the rules that are about a tool with these names."""
        return [
            rule
            for rule in self.rules
            if rule.writes in (None, writes) and (rule.tools is None or matches(names, rule.tools))
        ]

    def _select_trusts(self, names: tuple[str, ...]) -> list[Trust]:
        return [trust for trust in self.trusts if matches(names, trust.tools)]


def _tables(kind: str, written: object) -> dict[_Place, dict[str, Any]]:
    if not (isinstance(written, list) and all(isinstance(one, dict) for one in written)):
        raise PolicyFault(kind, f"the {kind}s must be a list of tables. In TOML, begin each with [[{kind}]]")
    return {(kind, number): table for number, table in enumerate(written, 1)}


@dataclass(slots=True)
class LiveRules:
    """The rules of an engine's present policy. Its runs share this, and so see a change at their next call."""

    rules: RuleSet | None = None


class _RuleLiteral(Protocol):
    """A rule that is written in the call. mypy takes the type of its keys from here, and so finds a misspelt one."""

    def keys(self) -> Iterable[RuleKey]: ...


class _AnyMapping(Protocol):
    """A rule that was made elsewhere. Unlike `Mapping[str, Any]`, this suggests no type for a literal's keys."""

    def items(self) -> object: ...


class Policy:
    """Rules that allow a call, deny it, or ask for approval. The first rule that matches a call decides.

    Each is a dictionary with the keys of a `[[rule]]` in TOML, and each in `trust` has those of a `[[trust]]`.
    """

    if TYPE_CHECKING:
        # For pyright, which lets any literal pass as `_AnyMapping`. One with an unknown key matches the second of
        # these, and pyright then holds the call to the `__init__` of the class that it gives.
        @overload
        def __new__(
            cls, *, default: str = ..., rules: Iterable[Mapping[RuleKey, Any]] = ..., trust: Any = ...
        ) -> Self: ...
        @overload
        def __new__(
            cls, *, default: str = ..., rules: Iterable[Mapping[LiteralString, Any]], trust: Any = ...
        ) -> "_StrictPolicy": ...
        @overload
        def __new__(cls, *args: Any, **kwargs: Any) -> Self: ...
        def __new__(cls, *args: Any, **kwargs: Any) -> Any: ...

    def __init__(
        self,
        *,
        default: RuleAction = "allow",
        rules: Iterable[_RuleLiteral | _AnyMapping] = (),
        trust: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        self._rule_set = RuleSet(default, rules, trust)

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
            if unknown := [key for key in document if key not in ("default", "rule", "trust")]:
                raise _BadPolicy(
                    None,
                    PolicyFault(unknown[0], f"there is no key {unknown[0]!r}, only `default`, [[rule]] and [[trust]]"),
                )
            policy = cls(
                default=document.get("default", "allow"),
                rules=document.get("rule", ()),
                trust=document.get("trust", ()),
            )
        except _BadPolicy as error:
            line = _line_of(text, error.place, error.fault.key)
            raise UsageError(f"{file}, line {line}: {error.fault.message}") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"Cannot read {file}: {error}") from None
        rules_of(policy).path = file.absolute()
        return policy


if TYPE_CHECKING:

    class _StrictPolicy(Policy):
        def __init__(
            self, *, default: RuleAction = ..., rules: Iterable[Mapping[RuleKey, Any]], trust: Any = ...
        ) -> None: ...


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


def _line_of(text: str, place: _Place | None, key: str | None) -> int:
    """Find the line of a key, beneath its table's heading. TOML's parser keeps no places."""
    lines = text.split("\n")
    headings = {number: found[1] for number, line in enumerate(lines) if (found := _HEADING.match(line))}
    start, end = 0, len(lines)
    if place and place[1] <= len(own := [number for number, kind in headings.items() if kind == place[0]]):
        start = own[place[1] - 1]
        end = next((number for number in headings if number > start), end)
    setting = re.compile(rf"""[\s\[]*(rule\.)?["']?{re.escape(key or "")}["']?\s*[=.\]]""")
    return 1 + next((number for number in range(start, end) if key and setting.match(lines[number])), start)
