"""Refusing an integer that JavaScript has already rounded, as it does the literal 9007199254740993."""

from typing import Any

from toolweave_bridge.tools.validation import InvalidArguments, Validator

# How the guest writes the exponent of every double from 2**53 up.
LARGE_DOUBLE_MARK = b"e+"
# The largest double with a fraction. What refuses it for not being an integer wanted one.
_FRACTIONAL = 2.0**52 - 0.5


def refuse_rounded(validate: Validator, arguments: dict[str, Any]) -> None:
    """The arguments are valid as they stand."""
    if (probe := _with_fractions(arguments)) == arguments:
        return
    try:
        validate(probe)
    except InvalidArguments as error:
        if "integer" in str(error):
            raise InvalidArguments(
                f"{str(error).partition(':')[0]}: a number of 2^53 or more may have been rounded. "
                'Pass an exact integer as a BigInt, such as 9007199254740993n or BigInt("9007199254740993")'
            ) from None


def _with_fractions(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_fractions(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_with_fractions(item) for item in value]
    return _FRACTIONAL if isinstance(value, float) and abs(value) >= 2**53 else value
