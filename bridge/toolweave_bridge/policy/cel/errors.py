"""What goes wrong in an expression.

InvalidExpression       it does not compile
Unevaluable             it has no value, and the evaluation ends
    Undecided           one part has no value. `&&`, `||`, `all` and `exists` may decide without it
        WrongType, OutOfRange, MissingMember, NotANumber
"""


class InvalidExpression(ValueError):
    """The source has a fault of syntax, name or type."""


class Unevaluable(Exception):
    """An expression has no value. The message holds none either, since any may be a secret."""


class Undecided(Unevaluable):
    """A part of an expression has no value."""


class WrongType(Undecided):
    def __init__(self) -> None:
        super().__init__("a value has the wrong type")


class OutOfRange(Undecided):
    def __init__(self) -> None:
        super().__init__("a value is malformed or out of range")


class MissingMember(Undecided):
    def __init__(self) -> None:
        super().__init__("a member that it reads is missing")


class NotANumber(Undecided):
    def __init__(self) -> None:
        super().__init__("a value is NaN")
