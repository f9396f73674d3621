"""What another client forbids or asks about at one server, and the keys of an entry that say the same."""

import glob
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from toolweave_mcp.config.entries import selects
from toolweave_mcp.config.reading import Members, items, members, names

Action = Literal["allow", "ask", "deny"]
# A pattern of the server's own names for its tools, and what becomes of their calls.
Rule = tuple[str, Action]

# An innermost group of a regular expression, with what repeats it.
_GROUP = re.compile(r"\((?:\?:)?([^()]*)\)([?*+{]?)")
# Writing out each group's alternatives multiplies them.
_MOST_GROUPS = 3


class Restrictions:
    """Collects the restrictions on one server. Each only adds to the others, so no file can lift another's."""

    def __init__(self, server: str) -> None:
        self.server = server
        self.is_off = False
        # Why the server must not be used, if a restriction on all of it cannot be honoured.
        self.problem: str | None = None
        self._hidden: list[list[str]] = []
        self._asking: list[list[str]] = []
        self._warnings: list[str] = []

    def add(self, rules: Iterable[Rule]) -> None:
        """Add one set of rules, in which the last that matches a tool decides."""
        hidden: list[str] = []
        asking: list[str] = []
        for pattern, action in rules:
            hidden = _extended(hidden, pattern, is_exception=action != "deny")
            if action != "deny":
                asking = _extended(asking, pattern, is_exception=action == "allow")
        self._hidden.append(hidden)
        self._asking.append(asking)

    def add_all(self, patterns: Iterable[str], action: Action) -> None:
        self.add((pattern, action) for pattern in patterns)

    def deny_outright(self, patterns: list[str], path: Path | None, rule: str) -> None:
        """Hide some tools altogether, with a warning, since a rule denies only some of their calls."""
        if patterns:
            self.add_all(patterns, "deny")
            self._warn(path, f"{rule} denies only some calls. Toolweave cannot check that, so it hides", patterns)

    def ask_in_place_of_hooks(self, hooks: object, prefix: str, path: Path | None) -> None:
        """Make the tools ask that a hook guards by name. `prefix` begins their names in its regular expression."""
        for hook in items(hooks):
            matcher = members(hook).get("matcher")
            if isinstance(matcher, str) and ("mcp" in matcher or "__" in matcher):
                self.ask_in_place_of_hook(_matched_by(matcher, prefix), path)

    def ask_in_place_of_hook(self, patterns: list[str], path: Path | None) -> None:
        """Make some tools ask, with a warning, since a hook that we cannot run may refuse their calls."""
        if patterns:
            self.add_all(patterns, "ask")
            self._warn(path, "a hook checks calls. Toolweave cannot run it, so it asks before", patterns)

    def _warn(self, path: Path | None, text: str, patterns: list[str]) -> None:
        tools = "every tool" if "*" in patterns else ", ".join(patterns)
        self._warnings.append(f"In {path or '`mcp`'}, {text} {tools} of the MCP server {self.server!r}")

    def adopt(self, entry: Members) -> None:
        """Add the restrictions of another entry for the same server, which is in our format."""
        self.is_off |= entry.get("enabled") is False
        self._hidden.append(names(entry.get("excludeTools")))
        self._asking.append(names(entry.get("ask")))
        if "includeTools" in entry:
            self.add([("*", "deny"), *((name, "allow") for name in names(entry["includeTools"]))])
        # An exact name wins, and then the first pattern.
        exposures = sorted(members(entry, "toolExposure").items(), key=lambda one: glob.has_magic(one[0]))
        ordered = [("*", entry.get("exposure")), *reversed(exposures)]
        self.add((pattern, "deny" if exposure == "hidden" else "allow") for pattern, exposure in ordered)

    def applied_to(self, entry: Members) -> Members:
        """Give an entry with these restrictions added to its own, and warn of those that were changed to fit."""
        restricted = entry | ({"enabled": False} if self.is_off else {})
        for key, selections in (("excludeTools", self._hidden), ("ask", self._asking)):
            # One that is no list is left for the entry's check to report.
            if any(selections) and isinstance(own := entry.get(key, []), list):
                restricted[key] = united([own, *selections])
        if ["*"] in self._hidden:
            # So that its resources are out of reach too.
            restricted["exposure"] = "hidden"
        if restricted.get("enabled") is not False:
            for warning in dict.fromkeys(self._warnings):
                warnings.warn(warning, stacklevel=1)
        return restricted


def united(selections: list[list[str]]) -> list[str]:
    """Join lists of patterns into one that takes in every tool that any of them does.

    An exception would also lift what the lists before it say, so only one list keeps its exceptions.
    """
    if ["*"] in selections:
        return ["*"]
    first = next((one for one in selections if any(map(_is_exception, one))), [])
    union = list(first)
    for pattern in (pattern for one in selections if one != first for pattern in one):
        if not _is_exception(pattern) and pattern not in union[len(first) :]:
            union.append(pattern)
    return union


def _is_exception(pattern: object) -> bool:
    return str(pattern).startswith("!")


def _extended(selection: list[str], pattern: str, *, is_exception: bool) -> list[str]:
    """Add a pattern to a list in which the last match decides, and leave out what could have no effect."""
    if pattern == "*":
        return [] if is_exception else ["*"]
    if not is_exception:
        return [*selection, pattern]
    has_effect = bool(selection) if glob.has_magic(pattern) else selects(pattern, selection)
    return [*selection, f"!{pattern}"] if has_effect else selection


def patterns_after(prefix: str, wildcard: str) -> list[str]:
    """Give the patterns that a tool's name must match for `prefix + name` to match a wildcard with `*` and `?`."""
    rests = {re.sub(r"\*+", "*", wildcard)}
    for character in prefix:
        stars = {rest for rest in rests if rest.startswith("*")}
        heads = (rest.removeprefix("*") for rest in rests)
        rests = stars | {head[1:] for head in heads if head[:1] in ("?", character)}
    return ["*"] if "*" in rests else sorted(rest.replace("[", "[[]") for rest in rests if rest)


def _matched_by(expression: str, prefix: str) -> list[str]:
    """Give patterns that take in at least the tools whose names, after `prefix`, a regular expression finds."""
    wildcards = []
    for choice in map(str.strip, _alternatives(expression)):
        # Whatever a wildcard cannot say becomes `*`.
        plain = re.sub(r"(?:\[.*?\]|\\.|.)(?:[?*+]+|\{.*?\})|\[.*?\]|\\.|\.", "*", choice.strip("^$"))
        # Beside MCP tools, a matcher often names the client's own, such as `Bash`.
        begins_anywhere = "__" in plain and not choice.startswith(("^", "mcp"))
        wildcards.append(f"{'*' if begins_anywhere else ''}{plain}{'' if choice.endswith('$') else '*'}")
    return sorted({pattern for wildcard in wildcards for pattern in patterns_after(prefix, wildcard)})


def _alternatives(expression: str) -> set[str]:
    """Split a regular expression into ones with no group and no `|`, which together find at least as much."""
    if not (group := _GROUP.search(expression)):
        return set(expression.split("|"))
    is_plain = not group[2] and not group[1].startswith("?") and expression.count("(") <= _MOST_GROUPS
    before, after = expression[: group.start()], expression[group.end(1) + 1 :]
    inner = group[1].split("|") if is_plain else ["." if group[2] else ".*"]
    return {choice for one in inner for choice in _alternatives(before + one + after)}
