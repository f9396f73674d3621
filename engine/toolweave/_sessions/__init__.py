"""Sessions, and what they keep."""
