"""Telling which extra a feature needs."""

import sys
from importlib.util import find_spec

from toolweave_bridge.errors import UsageError

_MODULES = {"agent": ("pydantic_ai", "PIL"), "postgres": ("asyncpg",), "temporal": ("temporalio",)}


def require_extra(extra: str, raising: type[Exception] = UsageError) -> None:
    """Raise an error that says what to install, if the extra is missing. It imports nothing."""
    if not all(module in sys.modules or find_spec(module) for module in _MODULES[extra]):
        raise raising(f"This needs an extra: pip install 'toolweave[{extra}]'")
