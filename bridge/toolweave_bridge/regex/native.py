"""Rust's `regex` library, which comes inside our validator of JSON Schema. A match holds the interpreter's lock."""

from collections.abc import Callable

import jsonschema_rs

# Compiling holds that lock too, for up to 40 ms at this size.
_OPTIONS = jsonschema_rs.RegexOptions(size_limit=10 << 20, dfa_size_limit=2 << 20, syntax="engine")


def compiled(spelling: str) -> Callable[[str], bool] | None:
    """Give a function that searches a text for a pattern in Rust's syntax, or None if that is invalid or too large."""
    try:
        return jsonschema_rs.Draft202012Validator({"pattern": spelling}, pattern_options=_OPTIONS).is_valid
    except ValueError:
        return None
