"""Reading a pattern in RE2's syntax into a tree. Each node also has its spelling for Rust's `regex` library."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from toolweave_bridge.regex.native import compiled

_MAX_COUNT, _MAX_DEPTH = 1000, 200

_PERL_CLASSES = {"d": "0-9", "s": r"\t\n\f\r ", "w": "0-9A-Za-z_"}
_NAMED_CLASS = re.compile(r"\^?(alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit)")
_CATEGORY = re.compile("C[cfo]|L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?")
# To negate every character instead, Rust would first fold the case of each.
_NOTHING = "[0&&1]"
# To Rust, the first includes what is unassigned, and the second is unknown. The third is a range for `_folds_in`.
_OTHER_CATEGORIES = {"C": r"\p{Cc}\p{Cf}\p{Co}", "Cs": _NOTHING, "Any": r"\x{0}-\x{10ffff}"}
_SPELT_RANGE = re.compile(r"\\x\{(\w+)\}-\\x\{(\w+)\}")
# Folding the largest category takes as long as folding a range of so many characters.
_FOLDS_IN_CATEGORY = 100_000
_CONTROLS = dict(zip("afnrtv", b"\a\f\n\r\t\v", strict=True))

_NUMBER = "0|[1-9][0-9]{0,8}"
_REPEAT = re.compile(rf"(?:([*+?])|\{{({_NUMBER})(?:(,)({_NUMBER})?)?\}})\??")
_GROUP = re.compile(r"\((?!\?)|\(\?P?<\w+>|\(\?([imsU]*)(?:-([imsU]+))?([:)])")
_QUOTED = re.compile(r"\\Q(.*?)(?:\\E|\Z)", re.DOTALL)
_CLASS_ESCAPE = re.compile(r"\\(?:([dswDSW])|([pP])(?:\{(\^?)(\w*)\}|(\w)))", re.ASCII)
_ESCAPE = re.compile(r"\\(?:(0[0-7]{0,2}|[1-7][0-7]{1,2})|x(?:([0-9a-fA-F]{2})|\{([0-9a-fA-F]+)\})|(.?))", re.DOTALL)

TEXT_START, TEXT_END, LINE_START, LINE_END = r"\A", r"\z", "(?m:^)", "(?m:$)"
# Only ASCII makes words.
WORD_EDGE, NO_WORD_EDGE = r"(?-u:\b)", r"(?-u:\B)"


class Node(NamedTuple):
    """A part of a pattern."""

    kind: Literal["character", "place", "sequence", "choice", "repeat"]
    spelling: str
    parts: tuple["Node", ...] = ()
    # How many states it takes, with its repeats written out. A match takes at most so many steps for each character.
    size: int = 1
    # The largest product of the counts of repeats that lie inside each other.
    copies: int = 1
    depth: int = 0
    least: int = 0
    most: int | None = None
    # How many characters Rust folds to ignore case. It takes them one by one, and no limit of its own counts them.
    folds: int = 0


def joined(kind: Literal["sequence", "choice"], nodes: Iterable[Node]) -> Node:
    """Give the node that matches each of some nodes in turn, or any one of them."""
    if len(parts := tuple(nodes)) == 1:
        return parts[0]
    spelling = ("|" if kind == "choice" else "").join(part.spelling for part in parts)
    copies, depth = max((part.copies for part in parts), default=1), max((part.depth for part in parts), default=0)
    size, folds = sum(part.size for part in parts) + 1, sum(part.folds for part in parts)
    return Node(kind, f"(?:{spelling})", parts, size, copies, depth + 1, folds=folds)


def parse(pattern: str, *, ignore_case: bool = False, by_lines: bool = False) -> Node:
    """Read a pattern, or raise `ValueError` with the cause. With `by_lines`, each line has a start and an end."""
    return _Parser(pattern, {"i"} if ignore_case else set(), by_lines).parse()


class _Parser:
    """Reads one pattern from left to right."""

    def __init__(self, pattern: str, flags: set[str], by_lines: bool) -> None:
        self._pattern, self._at, self._flags, self._by_lines = pattern, 0, flags, by_lines
        # Of the innermost open group: its finished alternatives, and the items of the present one.
        self._choices: list[Node] = []
        self._items: list[Node] = []
        self._outer: list[tuple[list[Node], list[Node], set[str]]] = []
        # Without this, each `[:` that is never closed would be followed to the pattern's end.
        self._last_name_end = pattern.rfind(":]")

    def parse(self) -> Node:
        last_repeat = ""
        while self._at < len(self._pattern):
            if repeat := self._take(_REPEAT):
                if last_repeat:
                    raise ValueError(f"bad repetition operator: {last_repeat}{repeat[0]}")
                self._repeat(repeat)
            else:
                self._read_item()
            last_repeat = repeat[0] if repeat else ""
        if self._outer:
            raise ValueError(f"missing ): {self._pattern}")
        return self._end_group()

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        if is_there := self._pattern.startswith(text, self._at):
            self._at += len(text)
        return is_there

    def _read_item(self) -> None:
        match self._pattern[self._at]:
            case "(":
                self._open_group()
            case "[":
                self._add_class(self._read_class())
            case "\\":
                self._read_escape()
            case other:
                self._at += 1
                self._read_plain(other)

    def _read_plain(self, character: str) -> None:
        match character:
            case ")":
                if not self._outer:
                    raise ValueError(f"unexpected ): {self._pattern}")
                group = self._end_group()
                self._choices, self._items, self._flags = self._outer.pop()
                self._items.append(group)
            case "|":
                self._choices.append(joined("sequence", self._items))
                self._items = []
            case "^" | "$":
                self._add_edge(character == "^", is_of_line="m" in self._flags)
            case ".":
                self._items.append(Node("character", "(?s:.)" if "s" in self._flags else r"[^\n]"))
            case _:
                self._add_literal(ord(character))

    def _open_group(self) -> None:
        if not (found := self._take(_GROUP)):
            raise ValueError(f"invalid perl operator: {self._pattern[self._at : self._at + 3]}")
        if found[3] != ")":
            self._outer.append((self._choices, self._items, self._flags))
            self._choices, self._items = [], []
        self._flags = (self._flags | set(found[1] or "")) - set(found[2] or "")

    def _end_group(self) -> Node:
        return _checked(joined("choice", [*self._choices, joined("sequence", self._items)]))

    def _repeat(self, found: re.Match[str]) -> None:
        if not self._items:
            raise ValueError(f"no argument for repetition operator: {found[0]}")
        most: int | None
        if found[1]:
            least, most = int(found[1] == "+"), 1 if found[1] == "?" else None
        else:
            least = int(found[2])
            most = int(found[4]) if found[4] else None if found[3] else least
        item, times = self._items.pop(), max(least, most or 1)
        if (most is not None and most < least) or times * item.copies > _MAX_COUNT:
            raise ValueError(f"invalid repetition size: {found[0]}")
        spelling = f"(?:{item.spelling}{{{least},{'' if most is None else most}}})"
        size, copies = times * item.size + 1, times * item.copies
        node = Node("repeat", spelling, (item,), size, copies, item.depth + 1, least, most, item.folds)
        self._items.append(_checked(node))

    def _add_edge(self, is_start: bool, *, is_of_line: bool = False) -> None:
        start, end = (LINE_START, LINE_END) if is_of_line or self._by_lines else (TEXT_START, TEXT_END)
        self._items.append(Node("place", start if is_start else end))

    def _add_literal(self, code: int) -> None:
        self._add_class(f"[{_range(code, code)}]")

    def _add_class(self, spelling: str) -> None:
        if "i" in self._flags:
            self._items.append(Node("character", f"(?i:{spelling})", folds=_folds_in(spelling)))
        else:
            self._items.append(Node("character", spelling))

    def _read_escape(self) -> None:
        letter = self._pattern[self._at + 1 : self._at + 2]
        if letter in ("A", "z", "b", "B", "C"):
            self._at += 2
            if letter in "Az":
                self._add_edge(letter == "A")
            elif letter == "C":
                self._items.append(Node("character", "(?s:.)"))
            else:
                self._items.append(Node("place", WORD_EDGE if letter == "b" else NO_WORD_EDGE))
        elif quoted := self._take(_QUOTED):
            for character in quoted[1]:
                self._add_literal(ord(character))
        elif named := self._take(_CLASS_ESCAPE):
            self._add_class(_escaped_class(named))
        else:
            self._add_literal(self._read_character())

    def _read_character(self) -> int:
        """Read one character, plain or escaped, and give its code."""
        if not (found := self._take(_ESCAPE)):
            self._at += 1
            return ord(self._pattern[self._at - 1])
        octal, digits, other = found[1], found[2] or found[3], found[4]
        if octal:
            return int(octal, 8)
        if digits and int(digits, 16) <= 0x10FFFF:
            return int(digits, 16)
        if other in _CONTROLS:
            return _CONTROLS[other]
        if other and other.isascii() and not other.isalnum():
            return ord(other)
        raise ValueError("trailing \\" if other == "" else f"invalid escape sequence: {found[0]}")

    def _read_class(self) -> str:
        start, members = self._at, list[str]()
        self._at += 1
        negation = "^" if self._skip("^") else ""
        # A first `]` is a member.
        while not (members and self._skip("]")):
            if self._at == len(self._pattern):
                raise ValueError(f"missing ]: {self._pattern[start:]}")
            members.append(self._read_member())
        # Rust would fold a category as often as it is named.
        return f"[{negation}{''.join(dict.fromkeys(members))}]"

    def _read_member(self) -> str:
        pattern, start = self._pattern, self._at
        if pattern.startswith("[:", start) and start + 2 <= self._last_name_end:
            end = pattern.index(":]", start + 2)
            self._at = end + 2
            if not _NAMED_CLASS.fullmatch(pattern, start + 2, end):
                raise ValueError(f"invalid character class range: {pattern[start : self._at]}")
            return pattern[start : self._at]
        if named := self._take(_CLASS_ESCAPE):
            return _escaped_class(named)
        low = high = self._read_character()
        if pattern[self._at + 1 : self._at + 2] not in ("]", "") and self._skip("-"):
            high = self._read_character()
        if high < low:
            raise ValueError(f"invalid character class range: {pattern[start : self._at]}")
        return _range(low, high)


def _checked(node: Node) -> Node:
    if node.depth > _MAX_DEPTH:
        raise ValueError("expression nests too deeply")
    return node


def _folds_in(spelling: str) -> int:
    """Estimate how many characters a class has, before any negation."""
    in_ranges = sum(int(high, 16) - int(low, 16) for low, high in _SPELT_RANGE.findall(spelling))
    return in_ranges + spelling.count(r"\p") * _FOLDS_IN_CATEGORY


def _range(low: int, high: int) -> str:
    """Spell the members of a class from one code to another. Rust has no surrogates, and no text holds one."""
    low, high = 0xE000 if 0xD800 <= low < 0xE000 else low, 0xD7FF if 0xD800 <= high < 0xE000 else high
    if low > high:
        return _NOTHING
    return rf"\x{{{low:x}}}" if low == high else rf"\x{{{low:x}}}-\x{{{high:x}}}"


def _escaped_class(found: re.Match[str]) -> str:
    r"""Spell a class such as `\d` or `\p{Greek}`."""
    if perl := found[1]:
        return f"[{'^' * perl.isupper()}{_PERL_CLASSES[perl.lower()]}]"
    name, negation = found[4] or found[5] or "", "^" * ((found[2] == "P") != bool(found[3]))
    members = rf"\p{{{name}}}" if _CATEGORY.fullmatch(name) else _OTHER_CATEGORIES.get(name, rf"\p{{sc={name}}}")
    if not (name[:1].isupper() and ("sc=" not in members or compiled(members))):
        raise ValueError(f"invalid character class range: {found[0]}")
    return f"[{negation}{members}]"
