"""The Common Expression Language (https://cel.dev), with its string extensions.

`syntax` parses an expression, `checking` finds its type, and `evaluation` compiles it to closures. All three take the
functions and operators from the table in `functions`.

It departs from the standard in two ways: numbers of different types mix, and NaN is an error.
"""
