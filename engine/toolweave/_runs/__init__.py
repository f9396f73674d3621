"""Runs: a script or a direct call, from its start to its result."""
