"""Arithmetic, and numbers to and from text.

Two integers give an integer, and overflow is an error. With a double the result is a double. With a `WholeReal` it is
the real result: exact while that is whole and fits 64 bits, and otherwise a double.
"""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from toolweave_bridge.policy.cel.errors import NotANumber, OutOfRange
from toolweave_bridge.policy.cel.values import Uint, WholeReal

MIN_INT, MAX_INT, MAX_UINT = -(2**63), 2**63 - 1, 2**64 - 1
ASCII_SPACE = " \t\n\v\f\r"

# From here on a double may be a rounded neighbour of the number meant, and so have another remainder.
_FIRST_INEXACT = 2**53
_INTEGER = re.compile(r"([+-]?)(?=[0-9])0*+([0-9]{0,20})")
_DECIMAL = re.compile(r"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d++)?|inf|infinity|nan)", re.ASCII | re.IGNORECASE)
_HEXADECIMAL = re.compile(r"[+-]?0x(?:[\da-f]++\.?[\da-f]*+|\.[\da-f]++)(?:p[+-]?\d++)?", re.ASCII | re.IGNORECASE)

Number = int | float


def checked_int(value: int) -> int:
    if not MIN_INT <= value <= MAX_INT:
        raise OutOfRange
    return int(value)


def checked_uint(value: int) -> Uint:
    if not 0 <= value <= MAX_UINT:
        raise OutOfRange
    return Uint(value)


def checked_double(value: float) -> float:
    """Refuse NaN, which would pass an upper and a lower bound alike."""
    if value != value:
        raise NotANumber
    return value


def real(value: int) -> Number:
    """Give a whole result of real arithmetic: a `WholeReal` if it fits 64 bits, and otherwise a double."""
    return WholeReal(value) if MIN_INT <= value <= MAX_UINT else float(value)


def _typed_like(left: int, right: int, result: int) -> Number:
    """Give the exact result of arithmetic on two integers the type that they call for."""
    left_class, right_class = type(left), type(right)
    if left_class is WholeReal or right_class is WholeReal:
        return real(result)
    is_unsigned = left_class is Uint if left_class is right_class else result > MAX_INT
    return checked_uint(result) if is_unsigned else checked_int(result)


def arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Number]:
    """Make CEL's `+`, `-` or `*` of Python's."""

    def calculate(left: Any, right: Any) -> Number:
        result = operation(left, right)
        return checked_double(result) if type(result) is float else _typed_like(left, right, result)

    return calculate


def ordering(comparison: Callable[[Any, Any], bool]) -> Callable[[Number, Number], bool]:
    """Make a comparison of numbers. As the standard has it, an integer beside a double counts as a double."""

    def compare(left: Number, right: Number) -> bool:
        if type(left) is float or type(right) is float:
            return comparison(float(left), float(right))
        return comparison(left, right)

    return compare


def truncated_quotient(left: int, right: int) -> int:
    """Divide and round towards zero, where Python's `//` rounds down."""
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def divide(left: Number, right: Number) -> Number:
    if right == 0:
        if isinstance(right, int):
            raise OutOfRange
        return checked_double(left * math.copysign(math.inf, right))
    if isinstance(left, float) or isinstance(right, float):
        return checked_double(left / right)
    if WholeReal in (type(left), type(right)) and left % right:
        return left / right
    return _typed_like(left, right, truncated_quotient(left, right))


def remainder(left: Number, right: Number) -> Number:
    """Give the remainder of two whole values, with the sign of the first."""
    dividend, divisor = _whole(left), _whole(right)
    if divisor == 0 or (dividend, divisor) == (MIN_INT, -1):
        raise OutOfRange
    result = dividend - divisor * truncated_quotient(dividend, divisor)
    return float(result) if isinstance(left, float) or isinstance(right, float) else _typed_like(left, right, result)


def _whole(value: Number) -> int:
    if isinstance(value, float) and not (value.is_integer() and abs(value) < _FIRST_INEXACT):
        raise OutOfRange
    return int(value)


def negate(value: Number) -> Number:
    return -value if isinstance(value, float) else _typed_like(value, value, -value)


def int_of_double(value: float) -> int:
    if not MIN_INT < value <= MAX_INT:
        raise OutOfRange
    return int(value)


def uint_of_double(value: float) -> Uint:
    if not 0 <= value <= MAX_UINT:
        raise OutOfRange
    return Uint(value)


def parse_int(text: str) -> int:
    if not (parts := _INTEGER.fullmatch(text.strip(ASCII_SPACE))):
        raise OutOfRange
    return checked_int(int(f"{parts[1]}0{parts[2]}"))


def parse_uint(text: str) -> Uint:
    if not (parts := _INTEGER.fullmatch(text.strip(ASCII_SPACE))) or parts[1] == "-":
        raise OutOfRange
    return checked_uint(int(f"0{parts[2]}"))


def parse_double(text: str) -> float:
    text = text.strip(ASCII_SPACE)
    if _DECIMAL.fullmatch(text):
        return checked_double(float(text))
    if not _HEXADECIMAL.fullmatch(text):
        raise OutOfRange
    try:
        return float.fromhex(text)
    except OverflowError:
        return -math.inf if text.startswith("-") else math.inf


def double_as_text(value: float) -> str:
    """Write the fewest digits that give the value back, with an exponent below 0.0001 and from a million up."""
    if math.isinf(value) or abs(value) < 1e6:
        return repr(value).removesuffix(".0")
    mantissa, _, exponent = f"{Decimal(repr(value)):e}".partition("e+")
    if "." in mantissa:
        mantissa = mantissa.rstrip("0").removesuffix(".")
    return f"{mantissa}e+{exponent.zfill(2)}"
