"""What goes wrong in an expression.

InvalidExpression       it does not compile
Unevaluable             it has no value, and the evaluation ends
    Undecided           one part has no value. `&&`, `||`, `all` and `exists` may decide without it
        WrongType, OutOfRange, MissingMember, NotANumber
"""


class InvalidExpression(ValueError):
    """An expression has a fault of syntax, name or type."""


class Unevaluable(Exception):
    """An expression has no value. The message holds none either, since any may be a secret."""


class Undecided(Unevaluable):
    """A part of an expression has no value."""


class WrongType(Undecided):
    """An operator or function got a value of a type that it does not take."""

    def __init__(self) -> None:
        super().__init__("a value has the wrong type")


class OutOfRange(Undecided):
    """A number overflows, an index is out of bounds, or a text does not parse."""

    def __init__(self) -> None:
        super().__init__("a value is malformed or out of range")


class MissingMember(Undecided):
    """A map has no such key."""

    def __init__(self) -> None:
        super().__init__("a member that it reads is missing")


class NotANumber(Undecided):
    """A value is NaN, which would pass an upper and a lower bound alike."""

    def __init__(self) -> None:
        super().__init__("a value is NaN")
