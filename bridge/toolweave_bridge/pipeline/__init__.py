"""The one path that every call takes. Begin with `stages.py`."""
