"""Parsing an expression: its tokens, the nodes of its tree, and the parser."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from toolweave_bridge.policy.cel.errors import InvalidExpression
from toolweave_bridge.policy.cel.functions import CONSTANTS, FUNCTIONS, MESSAGES
from toolweave_bridge.policy.cel.numbers import MAX_INT, MAX_UINT, MIN_INT
from toolweave_bridge.policy.cel.values import Uint

_LITERAL_WORDS = {"true": True, "false": False, "null": None}
_TOKEN = re.compile(
    r"""
      (?P<space>   [ \t\n\r\f]+ | //[^\n]* )
    | (?P<text>    (?P<prefix> [rR][bB]? | [bB][rR]? )? (?P<quote> "{3} | '{3} | " | ' ) )
    | (?P<double>  \d*\.\d+ (?:[eE][+-]?\d+)? | \d+[eE][+-]?\d+ )
    | (?P<integer> (?: 0[xX][\da-fA-F]+ | \d+ ) [uU]? )
    | (?P<name>    [A-Za-z_]\w* )
    | (?P<quoted>  `[\w./ -]+` )
    | (?P<symbol>  [=!<>]= | && | \|\| | [-+*/%!<>?:.,()\[\]{}] )
    """,
    re.ASCII | re.VERBOSE,
)
_PIECE = re.compile(r"\\(?:[xX][\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[0-3][0-7]{2}|.)|[^\\]+", re.A | re.DOTALL)
_ESCAPES = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))

_MAX_LENGTH = 100_000
# The parser recurses for each level.
_MAX_NESTING = 40
_RESERVED = re.compile(
    "as|break|const|continue|else|for|function|if|import|let|loop|namespace|package|return|var|void|while"
)
_PRECEDENCE = dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "in"), 1) | {"+": 2, "-": 2, "*": 3, "/": 3, "%": 3}
# Each macro, with a number of arguments that it takes.
_MACROS = {("all", 2), ("exists", 2), ("exists_one", 2), ("filter", 2), ("map", 2), ("map", 3)}

_Item = TypeVar("_Item")


class Token(NamedTuple):
    """A word of an expression. A literal has been read into its `value`."""

    # An integer is left as text, since whether it is in range depends on a sign before it.
    kind: Literal["literal", "integer", "name", "quoted", "symbol", "end"]
    text: str
    position: int
    value: Any = None


def syntax_error(cause: str, position: int) -> InvalidExpression:
    return InvalidExpression(f"Syntax error: {cause} at character {position + 1}")


def tokens_of(expression: str) -> Iterator[Token]:
    """Split an expression into tokens, the last of which is `end`."""
    position = 0
    while position < len(expression):
        if not (found := _TOKEN.match(expression, position)):
            raise syntax_error(f"unexpected {expression[position]!r}", position)
        text, end = found[0], found.end()
        match found.lastgroup:
            case "text":
                value, end = _read_text(expression, found)
                yield Token("literal", expression[position:end], position, value)
            case "double":
                yield Token("literal", text, position, float(text))
            case "name" if text in _LITERAL_WORDS:
                yield Token("literal", text, position, _LITERAL_WORDS[text])
            case "name":
                yield Token("symbol" if text == "in" else "name", text, position)
            case "integer" | "quoted" | "symbol" as kind:
                yield Token(kind, text, position)
        position = end
    yield Token("end", "", position)


def _read_text(expression: str, opening: re.Match[str]) -> tuple[str | bytes, int]:
    """Give the value of a string or bytes literal, and where it ends."""
    prefix, quote, start = (opening["prefix"] or "").lower(), opening["quote"], opening.start()
    character = r"[^\\]" if len(quote) == 3 else r"[^\\\n\r]"
    backslash = r"\\" if "r" in prefix else r"\\."
    rest = re.compile(rf"((?:(?!{quote})(?:{character}|{backslash}))*+){quote}", re.DOTALL).match(
        expression, opening.end()
    )
    if not rest:
        raise syntax_error("a text has no closing quote", start)
    body = rest[1].replace("\r\n", "\n").replace("\r", "\n")
    try:
        if "r" not in prefix:
            data = b"".join(_unescape(piece, "b" in prefix) for piece in _PIECE.findall(body))
        elif (len(body) - len(body.rstrip("\\"))) % 2:
            raise syntax_error("a raw text ends in a backslash", start)
        else:
            data = body.encode()
    except InvalidExpression:
        raise
    except (ValueError, OverflowError):
        raise syntax_error("a text has a wrong escape", start) from None
    return data if "b" in prefix else data.decode(), rest.end()


def _unescape(piece: str, is_bytes: bool) -> bytes:
    """Give one escape, or a run of plain characters, as UTF-8. Raise `ValueError` if it is wrong."""
    if not piece.startswith("\\"):
        return piece.encode()
    if piece[1] in _ESCAPES:
        return _ESCAPES[piece[1]].encode()
    if len(piece) == 2 or (is_bytes and piece[1] in "uU"):
        raise ValueError(piece)
    number = int(piece[1:], 8) if piece[1].isdigit() else int(piece[2:], 16)
    return bytes([number]) if is_bytes else chr(number).encode()


@dataclass(frozen=True, slots=True)
class Constant:
    """A literal number, string, bytes, bool or null."""

    value: Any


@dataclass(frozen=True, slots=True)
class Name:
    """A variable or a named constant. With a dot before it, it is never the variable of a macro."""

    name: str


@dataclass(frozen=True, slots=True)
class Select:
    """`target.member`, or `has(target.member)` if it is a test."""

    target: "Node"
    member: str
    is_test: bool = False


@dataclass(frozen=True, slots=True)
class FunctionCall:
    """A function, method or operator, by its name in the table of functions."""

    function: str
    arguments: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Logic:
    """A chain of `&&` or of `||`."""

    operator: str
    terms: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Conditional:
    """`condition ? if_true : if_false`."""

    condition: "Node"
    if_true: "Node"
    if_false: "Node"


@dataclass(frozen=True, slots=True)
class ListOf:
    """A list literal: `[a, b]`."""

    items: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class MapOf:
    """A map literal: `{key: value}`."""

    entries: tuple[tuple["Node", "Node"], ...]


@dataclass(frozen=True, slots=True)
class Macro:
    """A loop over a list or a map's keys. `filter` and `map` give a list of what `result` is for each that passes."""

    name: str
    iterable: "Node"
    variable: str
    test: "Node"
    result: "Node | None"


Node = Constant | Name | Select | FunctionCall | Logic | Conditional | ListOf | MapOf | Macro


def parse(expression: str) -> Node:
    """Give the tree of an expression, or raise `InvalidExpression`."""
    if len(expression) > _MAX_LENGTH:
        raise InvalidExpression(f"it has over {_MAX_LENGTH:,} characters")
    return _Parser(expression).parse()


class _Parser:
    """A recursive-descent parser, with a method for each level of precedence."""

    def __init__(self, expression: str) -> None:
        self._tokens = list(tokens_of(expression))
        self._index = 0
        self._nesting = 0

    def parse(self) -> Node:
        node = self._expression()
        if self._next.kind != "end":
            raise self._unexpected("an operator")
        return node

    def _expression(self) -> Node:
        self._nesting += 1
        if self._nesting > _MAX_NESTING:
            raise InvalidExpression("it is nested too deeply")
        node = self._logic("||")
        if self._skip("?"):
            if_true = self._logic("||")
            self._expect(":")
            node = Conditional(node, if_true, self._expression())
        self._nesting -= 1
        return node

    def _logic(self, operator: str) -> Node:
        terms: list[Node] = []
        while not terms or self._skip(operator):
            terms.append(self._logic("&&") if operator == "||" else self._binary(1))
        return Logic(operator, tuple(terms)) if len(terms) > 1 else terms[0]

    def _binary(self, weakest: int) -> Node:
        """Read operands joined by operators whose precedence is at least `weakest`."""
        node = self._unary()
        while (precedence := _PRECEDENCE.get(self._next.text, 0)) >= weakest:
            node = FunctionCall(self._take().text, (node, self._binary(precedence + 1)))
        return node

    def _unary(self) -> Node:
        operator, count = self._next.text, 0
        while operator in ("!", "-") and self._skip(operator):
            count += 1
        if (operator, count) == ("-", 1) and self._is_at_signed_number():
            # The sign is part of the literal, so it is left for `_primary`.
            self._index -= 1
            count = 0
        node = self._suffixes(self._primary())
        # A pair cancels, whatever the operand's type.
        return FunctionCall(operator, (node,)) if count % 2 else node

    def _primary(self) -> Node:
        token = self._next
        if self._skip("-"):
            if not self._is_at_signed_number():
                raise self._unexpected("a number")
            return _number(self._take(), -1)
        if token.kind == "integer":
            return _number(self._take(), 1)
        if token.kind == "literal":
            return Constant(self._take().value)
        if self._skip("("):
            node = self._expression()
            self._expect(")")
            return node
        if self._skip("["):
            return ListOf(self._comma_separated(self._expression, "]"))
        if self._skip("{"):
            return MapOf(self._comma_separated(self._entry, "}"))
        return self._named()

    def _named(self) -> Node:
        """Read what begins with a name: a variable, a constant, a call or a message."""
        dot = "." if self._skip(".") else ""
        if self._next.kind != "name":
            raise self._unexpected("a value")
        if (dotted := self._dotted_name()) is not None:
            return dotted
        token = self._take()
        if _RESERVED.fullmatch(token.text):
            raise syntax_error(f"{token.text!r} is a reserved word", token.position)
        if not self._skip("("):
            return Name(dot + token.text)
        arguments = self._comma_separated(self._expression, ")")
        if dot + token.text != "has" or len(arguments) != 1:
            return FunctionCall(token.text, arguments)
        field = arguments[0]
        if not isinstance(field, Select) or field.is_test:
            raise syntax_error("has() takes a member, as in has(args.amount),", token.position)
        return Select(field.target, field.member, is_test=True)

    def _dotted_name(self) -> Node | None:
        """Read a function, message or constant with dots in its name, if one is next."""
        start, name = self._index, self._take().text
        while self._next.text == "." and self._tokens[self._index + 1].kind == "name":
            name += self._take().text + self._take().text
        if "." in name:
            if name in FUNCTIONS and self._skip("("):
                return FunctionCall(name, self._comma_separated(self._expression, ")"))
            if name in MESSAGES and self._skip("{"):
                return self._message(name)
            if name in CONSTANTS:
                return Name(name)
        self._index = start
        return None

    def _message(self, name: str) -> Node:
        fields: dict[str, Node] = {field: Constant(default) for field, default in MESSAGES[name].items()}
        for key, value in self._comma_separated(self._entry, "}"):
            if not isinstance(key, Name) or key.name not in fields:
                raise InvalidExpression(f"{name} takes only the fields {', '.join(fields)}")
            fields[key.name] = value
        return FunctionCall(f"{name}{{}}", tuple(fields.values()))

    def _suffixes(self, node: Node) -> Node:
        """Read the indexes, members and method calls that follow a value."""
        while True:
            if self._skip("["):
                node = FunctionCall("[]", (node, self._expression()))
                self._expect("]")
            elif not self._skip("."):
                return node
            elif self._next.kind not in ("name", "quoted"):
                raise self._unexpected("a name")
            elif (member := self._take()).kind == "name" and self._skip("("):
                node = _method(node, member, self._comma_separated(self._expression, ")"))
            else:
                node = Select(node, member.text.strip("`"))

    def _entry(self) -> tuple[Node, Node]:
        key = self._expression()
        self._expect(":")
        return key, self._expression()

    def _comma_separated(self, read: Callable[[], _Item], closing: str) -> tuple[_Item, ...]:
        """Read items up to the closing bracket. Except in a call, a comma may follow the last."""
        if self._skip(closing):
            return ()
        items = [read()]
        while self._skip(",") and (closing == ")" or self._next.text != closing):
            items.append(read())
        self._expect(closing)
        return tuple(items)

    @property
    def _next(self) -> Token:
        return self._tokens[self._index]

    def _is_at_signed_number(self) -> bool:
        """Say whether the next token is a number that can take a minus sign."""
        token = self._next
        return isinstance(token.value, float) or (token.kind == "integer" and token.text[-1] not in "uU")

    def _take(self) -> Token:
        self._index += 1
        return self._tokens[self._index - 1]

    def _skip(self, symbol: str) -> bool:
        """Take the next token if it is this symbol, and say whether it was."""
        if self._next.text != symbol:
            return False
        self._index += 1
        return True

    def _expect(self, symbol: str) -> None:
        if not self._skip(symbol):
            raise self._unexpected(repr(symbol))

    def _unexpected(self, wanted: str) -> InvalidExpression:
        found = "the end" if self._next.kind == "end" else repr(self._next.text)
        return syntax_error(f"expected {wanted}, but found {found}", self._next.position)


def _number(token: Token, sign: int) -> Constant:
    if token.kind == "literal":
        return Constant(sign * token.value)
    text = token.text.lower()
    digits = text.removesuffix("u").removeprefix("0x").lstrip("0")
    # Twenty-one digits are out of range already, and Python refuses to read thousands.
    value = sign * int(f"0{digits[:21]}", 16 if text.startswith("0x") else 10)
    if not MIN_INT <= value <= (MAX_UINT if text.endswith("u") else MAX_INT):
        raise syntax_error("an integer does not fit 64 bits", token.position)
    return Constant(Uint(value) if text.endswith("u") else value)


def _method(receiver: Node, token: Token, arguments: tuple[Node, ...]) -> Node:
    """Make the node for `receiver.name(arguments)`, which is a macro or a call."""
    name = token.text
    if (name, len(arguments)) not in _MACROS:
        return FunctionCall(f".{name}", (receiver, *arguments))
    variable = arguments[0]
    if not isinstance(variable, Name) or "." in variable.name or variable.name == "__result__":
        raise syntax_error(f"{name}() takes the name of a variable first", token.position)
    if name == "map":
        test = arguments[1] if len(arguments) == 3 else Constant(True)
        return Macro(name, receiver, variable.name, test, arguments[-1])
    return Macro(name, receiver, variable.name, arguments[1], variable if name == "filter" else None)
