"""The ways of Windows."""
