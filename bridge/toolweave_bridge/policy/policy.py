"""Reading and checking a policy: each `Rule`, the `RuleSet` of them all, and the public `Policy` around that."""

import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from toolweave_bridge.errors import UsageError
from toolweave_bridge.policy.rules import Action, PolicyFault, Rule, matches, read_action
from toolweave_bridge.values.checked import json_object
from toolweave_bridge.values.encoding import decode, digest_of, encode

_MAX_BYTES = 1 << 20
_RULE_HEADING = re.compile(r"""\s*\[\[\s*["']?rule["']?\s*\]\]""")


class _BadPolicy(UsageError):
    """A fault in a policy, with the number of the rule that has it, from which `Policy.load` finds the line."""

    def __init__(self, number: int | None, fault: PolicyFault) -> None:
        where = f"rule {number}: " if number else ""
        super().__init__(f"Bad policy: {where}{fault.message}")
        self.number, self.fault = number, fault


class RuleSet:
    """A policy's rules, checked and ready to judge calls. It is the inside of a `Policy`."""

    def __init__(self, default: Action, rules: Iterable[Mapping[str, Any]]) -> None:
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


class Policy:
    """Rules that allow a call, deny it, or ask for approval. The first rule that matches a call decides.

    Each is a dictionary with the keys of a `[[rule]]` in TOML.
    """

    def __init__(self, *, default: Action = "allow", rules: Iterable[Mapping[str, Any]] = ()) -> None:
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


def rules_of(policy: Policy) -> RuleSet:
    """Give the inside of a policy."""
    return policy._rule_set  # noqa: SLF001 (a public member would be promised for good)


@lru_cache(maxsize=16)
def recorded_rules(json: bytes) -> RuleSet:
    """Give the rules that a journal holds."""
    return rules_of(Policy(**decode(json)))


def named_by_after(rule_sets: Sequence[RuleSet], tools: Collection[str]) -> list[str]:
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
