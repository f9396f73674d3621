"""Regular expressions in RE2's syntax, matched in linear time. RE2 itself has no wheel for musl."""
