"""The words of an expression, with literals read into their values."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from toolweave_bridge.policy.cel.errors import InvalidExpression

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
