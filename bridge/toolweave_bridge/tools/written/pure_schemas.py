"""Take a tool's own code out of a core schema. What is left takes all that the schema took, and perhaps more.

Such code may have effects, and may answer otherwise once the script has made its earlier calls.
"""

from collections import namedtuple

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.core_schemas import FIELD_SETS, Node, children_of, definitions_in, reachable, rebuilt

SCALARS = ("none", "bool", "int", "float", "str", "bytes", "date", "time", "datetime", "timedelta", "uuid")
# Any other kind of node, such as one that a later pydantic adds, is taken to accept every value.
_KEPT = frozenset(
    (
        *(*SCALARS, "any", "decimal", "complex", "literal", "enum", "url", "multi-host-url", "is-instance"),
        *("fraction", "json", "deque", "frozendict", "ordered-dict", "counter", "named-tuple", "named-tuple-field"),
        *("list", "tuple", "set", "frozenset", "dict", "model", "dataclass", *FIELD_SETS),
        *("model-field", "typed-dict-field", "dataclass-field", "default", "nullable", "union", "tagged-union"),
        *("definitions", "definition-ref", "lax-or-strict", "json-or-python", "custom-error"),
    )
)
_CALLING_KEYS = ("post_init", "generic_origin", "default_factory", "default_factory_takes_data")
_PARSERS = ("ip_v4_", "ip_v6_", "pattern_", "fraction_")
ANY: Node = {"type": "any"}


def without_own_code(root: Node) -> Node:
    """Copy a schema, so that validating against it runs only pydantic's code and depends only on the value."""
    definitions = definitions_in(root)

    def change(original: Node) -> Node:
        checkpoint()
        node = _pure(original, rebuilt(original, change))
        if node.keys() & {"min_length", "max_length"} and _may_change_length(original, definitions):
            node = _without(node, "min_length", "max_length")
        return node | {"ref": original["ref"]} if "ref" in original else node

    return change(root)


def _pure(original: Node, node: Node) -> Node:
    """Give what stands in for one node. `node` is its copy, whose children are pure already."""
    kind = node.get("type")
    if _only_parses(node):
        return node
    if kind == "function-after":
        # Bytes that decode themselves are not read as base64 first.
        return ANY if node["schema"]["type"] == "bytes" else node["schema"]
    if kind == "chain":
        first: Node = node["steps"][0]
        return first
    if kind not in _KEPT or node.get("custom_init") or _has_own_lookup(node):
        return ANY
    if kind in ("model", "dataclass"):
        has_fields = node.get("root_model") or node["schema"]["type"] in FIELD_SETS
        # Making an instance of the real class would run its code. Messages need only the name.
        return _without(node, *_CALLING_KEYS) | {"cls": type(node["cls"].__name__, (), {})} if has_fields else ANY
    if kind == "named-tuple":
        return node | {"cls": namedtuple(node["cls"].__name__, [field["name"] for field in node["fields"]])}
    if kind == "default":
        return _without(node, *_CALLING_KEYS) | {"default": None, "validate_default": False}
    if kind == "tagged-union" and callable(node["discriminator"]):
        return {"type": "union", "choices": children_of(node)}
    if kind in ("set", "frozenset") and original.get("items_schema", ANY)["type"] not in SCALARS:
        # The items that are built here may not be hashable, or not equal where the real ones are.
        return {"type": "list", "items_schema": node.get("items_schema", ANY)}
    if kind == "json-or-python" and _is_sequence(original):
        as_list: Node = node["json_schema"]
        return _without(as_list, "strict") | {"strict": False}
    return _without(node, "now_op")


def _without(node: Node, *keys: str) -> Node:
    return {key: value for key, value in node.items() if key not in keys}


def _only_parses(node: Node) -> bool:
    """Say whether a node calls one of pydantic's own parsers, such as that of a URL or an IP address."""
    function = node["function"].get("function") if isinstance(node.get("function"), dict) else None
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    return module == "pydantic.networks" or (str(module).startswith("pydantic.") and name.startswith(_PARSERS))


def _is_sequence(node: Node) -> bool:
    """Say whether a node is that of a `Sequence`, which takes of JSON just what a list does."""
    steps = node["python_schema"].get("steps", ())
    return any(getattr(step.get("cls"), "__name__", None) == "Sequence" for step in steps)


def _has_own_lookup(node: Node) -> bool:
    """Say whether a node is that of an enum whose class may find a member for any value."""
    classes = node["cls"].__mro__ if node["type"] == "enum" else ()
    return any("_missing_" in vars(cls) and cls.__module__ != "enum" for cls in classes)


def _may_change_length(collection: Node, definitions: dict[str, Node]) -> bool:
    """Say whether a collection's items may be left out or merged by what we take out."""
    inner = (node for child in children_of(collection) for node in reachable(child, definitions))
    return any("on_error" in node or node.get("type") not in _KEPT for node in inner)
