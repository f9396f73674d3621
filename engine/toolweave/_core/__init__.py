"""Runs, from their start to their result and their entries in a session. Begin with `manager.py`."""
