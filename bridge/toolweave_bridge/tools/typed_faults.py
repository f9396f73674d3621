"""Choose, among pydantic's faults for a union, those of the alternative that was most likely meant.

Pydantic gives the faults of every alternative, each with the alternative's label in its path, as in
`items[2].Cat.name`. The one that matters may come after all that a message has room for.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import ErrorDetails, ValidationError

from toolweave_bridge.errors import MAX_LISTED_FAULTS
from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.core_schemas import Node, field_names, fields_by_class, reachable
from toolweave_bridge.values.encoding import Path

_MOST_FAULTS_WEIGHED = 500
_ABSENT = ("missing", "missing_argument", "missing_keyword_only_argument")
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")


class _Fault(NamedTuple):
    """A fault, and the part of its path that lies below the value at hand."""

    rest: Path
    details: ErrorDetails


class PathNames:
    """Tells the labels in a fault's path from the names of members, for one schema."""

    def __init__(self, root: Node) -> None:
        self._fields, self._fields_by_class = field_names(root), fields_by_class(root)
        unions = [node for node in reachable(root, {}) if node.get("type") in ("union", "tagged-union")]
        self._has_unions = bool(unions)
        self._tags = {str(getattr(tag, "value", tag)) for node in unions for tag in _tags_of(node)}

    def are_labels(self, groups: Mapping[Any, Sequence[_Fault]], value: Any) -> bool:
        """Say whether the next steps of a value's faults name alternatives."""
        if not self._has_unions or not all(isinstance(step, str) for step in groups):
            return False
        if len(groups) == 1:
            [(step, faults)] = groups.items()
            # A tag is often the name of a member too, as in `{type: "text", text}`.
            is_tag = step in self._tags and isinstance(value, dict) and step in value.values()
            return is_tag and all(fault.rest and fault.rest[0] in self._fields for fault in faults)
        # A validator may have made members that the value does not have.
        return not any(step in self._fields or step == "[key]" or _is_member(step, value) for step in groups)

    def count_shared(self, label: str, value: Any) -> int:
        """Count the members of a value that are fields of the alternative with this label."""
        return sum(name in value for name in self._fields_by_class.get(label, ())) if isinstance(value, dict) else 0


def _tags_of(union: Node) -> list[Any]:
    return list(union["choices"]) if isinstance(union["choices"], dict) else []


def nearest_faults(error: ValidationError, value: Any, names: PathNames) -> list[ErrorDetails]:
    """Give the first faults of a value, one more than a message lists."""
    errors = error.errors(include_url=False, include_input=False, include_context=False)[:_MOST_FAULTS_WEIGHED]
    chosen = _chosen([_Fault(details["loc"], details) for details in errors], value, names)
    return [fault.details | {"loc": fault.rest} for fault in chosen[: MAX_LISTED_FAULTS + 1]]


def faults_of_nearest(
    alternatives: Mapping[str, Sequence[ErrorDetails]], value: Any, names: PathNames
) -> list[ErrorDetails]:
    """Give the faults that a union has, from those of each alternative by its label."""
    groups = {label: [_Fault(one["loc"], one) for one in faults] for label, faults in alternatives.items()}
    return [fault.details | {"loc": fault.rest} for fault in _of_nearest(groups, value, names)]


def _chosen(faults: list[_Fault], value: Any, names: PathNames) -> list[_Fault]:
    """Keep the faults that matter, with no label in a path where one alternative stands out."""
    checkpoint()
    groups = _by_first_step(faults)
    if names.are_labels(groups, value):
        alternatives = {label: _chosen(group, value, names) for label, group in groups.items()}
        return _of_nearest(alternatives, value, names)
    chosen = []
    for step, group in groups.items():
        inner = _chosen(group, value[step], names) if _is_member(step, value) else group
        chosen += inner if step is None else _under(step, inner)
    return chosen


def _by_first_step(faults: Sequence[_Fault]) -> dict[Any, list[_Fault]]:
    """Group faults by the first step of their paths. Those of the value itself come under None."""
    groups: dict[int | str | None, list[_Fault]] = {}
    for fault in faults:
        groups.setdefault(fault.rest[0] if fault.rest else None, []).append(_Fault(fault.rest[1:], fault.details))
    return groups


def _under(step: int | str, faults: Sequence[_Fault]) -> list[_Fault]:
    return [_Fault((step, *fault.rest), fault.details) for fault in faults]


def _is_member(step: object, value: Any) -> bool:
    if isinstance(value, list):
        return isinstance(step, int) and 0 <= step < len(value)
    return isinstance(value, dict) and step in value


def _of_nearest(alternatives: dict[str, list[_Fault]], value: Any, names: PathNames) -> list[_Fault]:
    """Give the faults of the nearest alternative. Several that are as near keep their labels, unless they agree."""
    distances = {label: _distance(faults, names.count_shared(label, value)) for label, faults in alternatives.items()}
    least = min(distances.values())
    nearest = {label: faults for label, faults in alternatives.items() if distances[label] == least}
    first, *others = ([(fault.rest, fault.details["msg"]) for fault in faults] for faults in nearest.values())
    if all(other == first for other in others):
        return next(iter(nearest.values()))
    return [fault for label, faults in nearest.items() for fault in _under(label, faults)]


def _distance(faults: Sequence[_Fault], shared_names: int = 0) -> tuple[float, ...]:
    """Measure how unlike an alternative a value is: by its kind, its first wrong item, its tags, and then its names."""
    if all(not fault.rest and _is_about_kind(fault.details["type"]) for fault in faults):
        return (math.inf,)
    path = faults[0].rest
    index = path[0] if path and isinstance(path[0], int) else None
    if index is not None:
        # Large arguments are checked only up to the first wrong item, and must read the same as small ones.
        return -index, *_distance([_Fault(f.rest[1:], f.details) for f in faults if f.rest[:1] == (index,)])
    own = [fault.details["type"] for fault in faults if len(fault.rest) == 1]
    return 0, own.count("literal_error"), -shared_names, sum(kind in (*_ABSENT, *_UNKNOWN) for kind in own)


def _is_about_kind(kind: str) -> bool:
    return kind.endswith(("_type", "_parsing")) or kind in ("literal_error", "enum", "is_instance_of", "none_required")
