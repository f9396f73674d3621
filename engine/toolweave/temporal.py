"""Runs that outlive their machine, on Temporal. It needs the `temporal` extra."""

from toolweave._temporal.client import Runs
from toolweave._temporal.payloads import RUN_ACTIVITY, RunRequest, RunState
from toolweave._temporal.worker import working

__all__ = ["RUN_ACTIVITY", "RunRequest", "RunState", "Runs", "working"]
