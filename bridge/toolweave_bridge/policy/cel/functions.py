"""The table of functions, methods, operators and constants. To add a function, add its line.

A method's name begins with a dot, and its receiver is its first parameter. A name that no expression can spell is what
the parser makes of some other syntax.
"""

import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from toolweave_bridge.policy.cel import numbers, patterns, text, times, values
from toolweave_bridge.policy.cel.errors import OutOfRange, WrongType
from toolweave_bridge.policy.cel.values import (
    BOOL,
    BYTES,
    DOUBLE,
    DURATION,
    DYN,
    INT,
    LIST,
    MAP,
    NULL,
    NUMBER,
    STRING,
    TIMESTAMP,
    TYPE,
    UINT,
    CelType,
    Duration,
    Uint,
)


class Overload(NamedTuple):
    """One signature of a function, and the Python function that runs it."""

    parameters: tuple[CelType, ...]
    result: CelType
    run: Callable[..., Any]


# Type variables. Each stands for one type, which is the same throughout an overload.
A, B = CelType("A"), CelType("B")

FUNCTIONS: dict[str, list[Overload]] = {}
CONSTANTS: dict[str, Any] = {
    kind.name: kind
    for kind in (BOOL, INT, UINT, DOUBLE, STRING, BYTES, NULL, TYPE, LIST, MAP, TIMESTAMP, DURATION, DYN)
} | {"google.protobuf.NullValue.NULL_VALUE": 0}
# The messages that an expression may build, with the default of each field.
MESSAGES: dict[str, dict[str, Any]] = {}


def define(name: str, parameters: list[CelType], result: CelType, run: Callable[..., Any], optional: int = 0) -> None:
    """Add an overload. A call may leave out up to `optional` parameters at the end."""
    for count in range(len(parameters) - optional, len(parameters) + 1):
        FUNCTIONS.setdefault(name, []).append(Overload(tuple(parameters[:count]), result, run))


def _same(value: Any) -> Any:
    return value


def _define_operators() -> None:
    define("!", [BOOL], BOOL, operator.not_)
    define("==", [A, A], BOOL, values.equal)
    define("!=", [A, A], BOOL, lambda left, right: not values.equal(left, right))
    for name, compare in (("<", operator.lt), ("<=", operator.le), (">", operator.gt), (">=", operator.ge)):
        define(name, [NUMBER, NUMBER], BOOL, numbers.ordering(compare))
        for kind in (BOOL, STRING, BYTES, TIMESTAMP, DURATION):
            define(name, [kind, kind], BOOL, compare)
    for kind in (INT, UINT, DOUBLE, NUMBER):
        define("+", [kind, kind], kind, numbers.arithmetic(operator.add))
        define("-", [kind, kind], kind, numbers.arithmetic(operator.sub))
        define("*", [kind, kind], kind, numbers.arithmetic(operator.mul))
        define("/", [kind, kind], kind, numbers.divide)
        define("%", [kind, kind], kind, numbers.remainder)
    for kind in (INT, DOUBLE):
        define("-", [kind], kind, numbers.negate)
    for kind in (STRING, BYTES):
        define("+", [kind, kind], kind, text.concatenate)


def _define_collections() -> None:
    define("+", [LIST.of(A), LIST.of(A)], LIST.of(A), values.JoinedList)
    define("in", [A, LIST.of(A)], BOOL, values.is_in_list)
    define("in", [A, MAP.of(A, B)], BOOL, values.is_in_map)
    define("[]", [LIST.of(A), NUMBER], A, values.item_at)
    define("[]", [MAP.of(A, B), A], B, values.value_at)
    for kind in (STRING, BYTES, LIST.of(A), MAP.of(A, B)):
        define("size", [kind], INT, len)
        define(".size", [kind], INT, len)


def _define_conversions() -> None:
    def unsupported(value: Any) -> Any:
        raise WrongType

    define("dyn", [A], DYN, _same)
    define("type", [A], TYPE, values.type_of)
    define("bool", [BOOL], BOOL, _same)
    define("bool", [STRING], BOOL, text.parse_bool)
    for kind in (INT, UINT):
        define("int", [kind], INT, numbers.checked_int)
        define("uint", [kind], UINT, numbers.checked_uint)
        define("string", [kind], STRING, str)
    define("int", [BOOL], INT, int)
    define("int", [DOUBLE], INT, numbers.int_of_double)
    define("int", [STRING], INT, numbers.parse_int)
    define("int", [TIMESTAMP], INT, lambda time: time.nanoseconds // times.SECOND)
    define("uint", [DOUBLE], UINT, numbers.uint_of_double)
    define("uint", [STRING], UINT, numbers.parse_uint)
    define("double", [NUMBER], DOUBLE, float)
    define("double", [STRING], DOUBLE, numbers.parse_double)
    define("string", [STRING], STRING, _same)
    define("string", [BOOL], STRING, lambda value: "true" if value else "false")
    define("string", [DOUBLE], STRING, numbers.double_as_text)
    define("string", [BYTES], STRING, text.from_bytes)
    define("string", [TIMESTAMP], STRING, times.timestamp_as_text)
    define("string", [DURATION], STRING, times.duration_as_text)
    define("bytes", [BYTES], BYTES, _same)
    define("bytes", [STRING], BYTES, text.as_bytes)
    define("timestamp", [TIMESTAMP], TIMESTAMP, _same)
    define("timestamp", [STRING], TIMESTAMP, times.parse_timestamp)
    define("timestamp", [INT], TIMESTAMP, lambda seconds: times.timestamp(seconds * times.SECOND))
    define("duration", [DURATION], DURATION, _same)
    define("duration", [STRING], DURATION, times.parse_duration)
    # These give no value, but a policy in a stored journal may hold them, and must load.
    define("int", [DURATION], INT, unsupported)
    define("duration", [INT], DURATION, unsupported)


def _define_text() -> None:
    define(".contains", [STRING, STRING], BOOL, operator.contains)
    define(".startsWith", [STRING, STRING], BOOL, str.startswith)
    define(".endsWith", [STRING, STRING], BOOL, str.endswith)
    define("matches", [STRING, STRING], BOOL, patterns.matches_computed)
    define(".matches", [STRING, STRING], BOOL, patterns.matches_computed)
    define("matches a literal", [STRING, STRING], BOOL, patterns.matches_literal)
    define(".charAt", [STRING, INT], STRING, text.char_at)
    define(".indexOf", [STRING, STRING, INT], INT, text.index_of, optional=1)
    define(".lastIndexOf", [STRING, STRING, INT], INT, text.last_index_of, optional=1)
    define(".substring", [STRING, INT, INT], STRING, text.substring, optional=1)
    define(".lowerAscii", [STRING], STRING, text.lower_ascii)
    define(".upperAscii", [STRING], STRING, text.upper_ascii)
    define(".trim", [STRING], STRING, text.trim)
    define(".reverse", [STRING], STRING, lambda value: value[::-1])
    define(".replace", [STRING, STRING, STRING, INT], STRING, text.replace, optional=1)
    define(".split", [STRING, STRING, INT], LIST.of(STRING), text.split, optional=1)
    define(".join", [LIST.of(STRING), STRING], STRING, text.join, optional=1)
    define(".format", [STRING, LIST.of(DYN)], STRING, text.format_text)
    define("strings.quote", [STRING], STRING, text.quote)


def _define_times() -> None:
    for pair in ([TIMESTAMP, DURATION], [DURATION, TIMESTAMP]):
        define("+", pair, TIMESTAMP, lambda a, b: times.timestamp(a.nanoseconds + b.nanoseconds))
    define("+", [DURATION, DURATION], DURATION, lambda a, b: times.difference(a, Duration(-b.nanoseconds)))
    define("-", [TIMESTAMP, DURATION], TIMESTAMP, lambda a, b: times.timestamp(a.nanoseconds - b.nanoseconds))
    define("-", [TIMESTAMP, TIMESTAMP], DURATION, times.difference)
    define("-", [DURATION, DURATION], DURATION, times.difference)
    define(".getFullYear", [TIMESTAMP, STRING], INT, times.full_year, optional=1)
    for name, field in times.TIMESTAMP_FIELDS.items():
        define(f".{name}", [TIMESTAMP, STRING], INT, times.accessor(field), optional=1)
    for name, read in times.DURATION_FIELDS.items():
        define(f".{name}", [DURATION], INT, read)


def _define_messages() -> None:
    """Protocol Buffers' well-known types, which are other spellings of plain values."""

    def message(name: str, result: CelType, build: Callable[..., Any], **fields: Any) -> None:
        name = f"google.protobuf.{name}"
        MESSAGES[name] = fields
        CONSTANTS.setdefault(name, values.type_of(build(*fields.values())))
        define(f"{name}{{}}", [values.type_of(default) for default in fields.values()], result, build)

    def checked_32_bits(value: int) -> int:
        fits = value < 2**32 if isinstance(value, Uint) else -(2**31) <= value < 2**31
        if not fits:
            raise OutOfRange
        return value

    def single_precision(value: float) -> float:
        return float(struct.unpack("f", struct.pack("f", value))[0])

    message("Timestamp", TIMESTAMP, lambda s, n: times.timestamp(s * times.SECOND + n), seconds=0, nanos=0)
    message("Duration", DURATION, lambda s, n: times.duration(s * times.SECOND + n), seconds=0, nanos=0)
    for name, zero in {"Bool": False, "Int64": 0, "UInt64": Uint(0), "Double": 0.0, "String": "", "Bytes": b""}.items():
        message(f"{name}Value", DYN, _same, value=zero)
    message("Int32Value", DYN, checked_32_bits, value=0)
    message("UInt32Value", DYN, checked_32_bits, value=Uint(0))
    message("FloatValue", DYN, single_precision, value=0.0)
    CONSTANTS.update({"google.protobuf.Struct": MAP, "google.protobuf.ListValue": LIST})


_define_operators()
_define_collections()
_define_conversions()
_define_text()
_define_times()
_define_messages()
