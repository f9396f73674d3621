"""Run a model's JavaScript in a sandbox, with every tool call validated and bounded."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from toolweave._public import *  # noqa: F403 (its `__all__` names them)
else:
    # Loaded on first use, so that the command line can start its sandbox before it imports the engine.

    def __getattr__(name):
        if name != "__all__" and (name.startswith("_") or name not in __dir__()):
            raise AttributeError(f"module 'toolweave' has no attribute {name!r}")
        return globals().setdefault(name, getattr(_importlib.import_module("toolweave._public"), name))

    def __dir__():
        return __getattr__("__all__")
