"""Reading and rewriting pydantic's core schemas, from which its validators are built."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pydantic import SecretBytes, SecretStr

Node = dict[str, Any]

# The members of a node that hold other nodes. A field or a parameter counts as a node too.
_CHILD_KEYS = frozenset(
    (
        *("schema", "definitions", "fields", "choices", "steps", "items_schema", "keys_schema", "values_schema"),
        *("lax_schema", "strict_schema", "json_schema", "python_schema", "extras_schema", "extras_keys_schema"),
        *("arguments_schema", "var_args_schema", "var_kwargs_schema"),
    )
)
FIELD_SETS = ("model-fields", "typed-dict", "dataclass-args")
# `Secret[T]` leaves no mark in a schema but the function that builds it.
_SECRET_BUILDER = "Secret.__get_pydantic_core_schema__."


def rebuilt(node: Node, change: Callable[[Node], Node]) -> Node:
    """Copy a node, with `change` applied to each of its children."""

    def changed(child: Any) -> Any:
        if isinstance(child, list | tuple):
            return type(child)(map(changed, child))
        # A union's choice may be a label, or another choice's tag.
        return change(child) if isinstance(child, dict) else child

    copy = dict(node)
    for key in node.keys() & _CHILD_KEYS:
        is_by_name = key in ("fields", "choices") and isinstance(node[key], dict)
        copy[key] = {name: changed(child) for name, child in node[key].items()} if is_by_name else changed(node[key])
    return copy


def children_of(node: Node) -> list[Node]:
    children: list[Node] = []

    def note(child: Node) -> Node:
        children.append(child)
        return child

    rebuilt(node, note)
    return children


def definitions_in(root: Node) -> dict[str, Node]:
    """Give the nodes that a `definition-ref` may name."""
    return {node["ref"]: node for node in reachable(root, {}) if "ref" in node}


def reachable(start: Node, definitions: Mapping[str, Node], stop_at: Collection[str] = ()) -> Iterator[Node]:
    """Give a node and all that it leads to, each once. Nodes of the types in `stop_at` are not entered."""
    waiting, seen = [start], {id(start)}
    while waiting:
        node = waiting.pop()
        yield node
        following = [] if node.get("type") in stop_at else children_of(node)
        if target := definitions.get(node.get("schema_ref", "")):
            following.append(target)
        waiting += (child for child in following if id(child) not in seen)
        seen.update(map(id, following))


def runs_own_code(node: Node) -> bool:
    """Say whether validating against a node calls Python code that the tool's author may have written."""
    if _function_of(node) in (SecretStr, SecretBytes):
        return False
    is_called = any(node.get(key) for key in ("function", "default_factory", "post_init", "custom_init"))
    return is_called or callable(node.get("discriminator"))


def secret_fields(root: Node, declared: Collection[str]) -> set[str]:
    """List every name under which a field may be sent that has a secret type, or that is declared under one name."""
    definitions, names = definitions_in(root), set(declared)
    for name, field in _fields_in(root):
        spellings = {name, *_aliases(field.get("validation_alias") or field.get("alias"))}
        inner = reachable(field["schema"], definitions, stop_at=FIELD_SETS)
        if not spellings.isdisjoint(declared) or any(map(_is_secret, inner)):
            names |= spellings
    return names


def fields_by_alias(root: Node) -> dict[str, set[str]]:
    """Give the names of the fields that each alias stands for."""
    fields: dict[str, set[str]] = {}
    for name, field in _fields_in(root):
        for alias in _aliases(field.get("validation_alias")):
            fields.setdefault(alias, set()).add(name)
    return fields


def field_names(root: Node) -> set[str]:
    """List every name by which a fault's path may lead to a field or parameter."""
    aliases = (_aliases(field.get("validation_alias") or field.get("alias")) for _, field in _fields_in(root))
    return {name for name, _ in _fields_in(root)}.union(*aliases)


def fields_by_class(root: Node) -> dict[str, set[str]]:
    """Give the names of the fields of each model, dataclass and typed dictionary, by the name of its class."""
    found: dict[str, set[str]] = {}
    for node in reachable(root, {}):
        if isinstance(node.get("cls"), type):
            own = (one for one in reachable(node, {}, stop_at=FIELD_SETS) if one.get("type") in FIELD_SETS)
            found[node["cls"].__name__] = {name for one in own for name, _ in _own_fields(one)}
    return found


def _fields_in(root: Node) -> Iterator[tuple[str, Node]]:
    """Give every field and parameter in a schema, with its name."""
    for node in reachable(root, {}):
        yield from _own_fields(node)


def _own_fields(node: Node) -> Iterator[tuple[str, Node]]:
    fields = node.get("arguments_schema" if node.get("type") == "arguments" else "fields")
    if isinstance(fields, dict):
        yield from fields.items()
    elif isinstance(fields, list):
        yield from ((field["name"], field) for field in fields if isinstance(field, dict))


def _aliases(alias: Any) -> list[str]:
    """List the names in an alias, which is a name, a path, or a list of paths. A path counts by its last name."""
    if not alias:
        return []
    if isinstance(alias, str):
        return [alias]
    paths = alias if isinstance(alias[0], list) else [alias]
    return [next(part for part in reversed(path) if isinstance(part, str)) for path in paths]


def _function_of(node: Node) -> Any:
    return node["function"].get("function") if isinstance(node.get("function"), dict) else None


def _is_secret(node: Node) -> bool:
    function = _function_of(node)
    for kind in (function, node.get("cls")):
        if isinstance(kind, type) and issubclass(kind, SecretStr | SecretBytes):
            return True
    return getattr(function, "__qualname__", "").startswith(_SECRET_BUILDER)
