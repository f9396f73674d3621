"""Building a validator from a rewritten schema, on every version of pydantic that we install with."""

import threading
from typing import Any

import pydantic_core
from pydantic_core import SchemaValidator

from toolweave_bridge.tools.core_schemas import Node, reachable

# The version that came with pydantic 2.13.
_HAS_SWITCH = [int(part) for part in pydantic_core.__version__.split(".")[:2]] >= [2, 46]
_marking = threading.RLock()


def fresh_validator(schema: Node, config: Any) -> SchemaValidator:
    """Build a validator from the whole schema. Left to itself, pydantic takes a model's own in place of its part."""
    if _HAS_SWITCH:
        return SchemaValidator(schema, config, _use_prebuilt=False)
    # pydantic 2.12, which other packages hold on to, does so unless the class is marked as incomplete.
    classes = {node["cls"] for node in reachable(schema, {}) if node.get("type") in ("model", "dataclass")}
    with _marking:
        complete = [cls for cls in classes if vars(cls).get("__pydantic_complete__")]
        try:
            for cls in complete:
                cls.__pydantic_complete__ = False
            return SchemaValidator(schema, config)
        finally:
            for cls in complete:
                cls.__pydantic_complete__ = True
