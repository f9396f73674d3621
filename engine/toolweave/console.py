"""A web application in which reviewers decide calls, and look into runs and spending."""

from toolweave._console.console import serving

__all__ = ["serving"]
