"""The tools that hazards aim at, and the 10,000 among which they stand."""

import asyncio
import json
from collections import deque
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from toolweave import Context, Namespace, Tool, ToolError, tool

_VERBS = ("get", "list", "create", "delete", "update", "search", "send", "fetch")
_NOUNS = ("order", "customer", "invoice", "ticket", "user", "file", "repo", "issue", "page", "event")
_TOOL_COUNT, _TOOLS_A_NAMESPACE = 10_000, 50


def many_tools() -> Iterator[Tool]:
    services = [Namespace(f"service{n}", "Records of one account.") for n in range(_TOOL_COUNT // _TOOLS_A_NAMESPACE)]
    for number in range(_TOOL_COUNT):
        verb, noun = _VERBS[number % len(_VERBS)], _NOUNS[number // len(_VERBS) % len(_NOUNS)]
        members = {
            "id": {"type": "string", "description": f"The {noun} to {verb}, by its id."},
            "limit": {"type": "integer", "minimum": 1, "description": "How many to give at most."},
            "fields": {"type": "array", "items": {"enum": ["name", "status", f"field{number}"]}},
        }
        yield Tool(
            name=f"{verb}_{noun}_{number}",
            description=f"{verb.title()} a {noun} of account {number}. It gives the {noun} as it then stands.",
            input_schema={"type": "object", "properties": members, "required": ["id"]},
            handler=_nothing,
            exposure="deferred",
            namespace=services[number // _TOOLS_A_NAMESPACE],
        )


async def _nothing(**arguments: Any) -> None:
    return None


class Row(BaseModel):
    """A wide record that takes no other members."""

    model_config = ConfigDict(extra="forbid")
    id: int
    name: str
    email: str
    city: str
    country: str
    zip: str
    phone: str
    plan: str


class AllOf(BaseModel):
    """A filter that holds if all its parts do."""

    args: list["AllOf | AnyOf | str"]
    op: Literal["and"]


class AnyOf(BaseModel):
    """A filter that holds if one of its parts does."""

    args: list["AllOf | AnyOf | str"]
    op: Literal["or"]


@tool(read_only=True)
async def hold(value: Any) -> None:
    """Keep the value for a moment, so that parallel calls overlap."""
    await asyncio.sleep(0.1)


@tool
async def typed_rows(rows: list[Row]) -> None:
    """Take rows of eight required members."""


@tool
async def typed_groups(groups: dict[str, deque[Row]]) -> None:
    """Take rows under keys that the caller chooses."""


@tool
async def typed_filter(f: AllOf | AnyOf | str) -> None:
    """Take a filter of a recursive union."""


@tool
async def typed_values(
    ids: list[int] = [],  # noqa: B006 (pydantic copies it)
    by_name: dict[str, int] = {},  # noqa: B006
    tags: set[int] = set(),  # noqa: B006
    word: Annotated[str, Field(pattern="^(a+)+$")] = "a",
) -> None:
    """Take collections and text."""


@tool
async def reject(keys: list[SecretStr], characters: int = 1000) -> None:
    """Fail with a message that holds the secrets, escaped."""
    raise ToolError(json.dumps([key.get_secret_value() for key in keys[:characters]])[:characters])


@tool
async def pass_on(keys: list[SecretStr], padding: str, ctx: Context) -> None:
    """Call another tool, so that its arguments are searched for the secrets."""
    await ctx.call("hold", {"value": padding})


@tool
async def ponder() -> None:
    """Stand for a call whose approver never answers."""


@tool(read_only=True)
async def page(characters: int) -> str:
    """Give so much text."""
    return "x" * characters


@tool(read_only=True)
async def measurements(count: int, last: str) -> list[Any]:
    """Give numbers and nulls, and then what the quick encoder refuses."""
    return [1.5, None] * (count // 2) + [float("nan") if last == "nan" else "\ud800"]


@tool(read_only=True)
async def table(count: int, kind: Literal["numbers", "dicts", "models"]) -> dict[str, Any]:
    """Give many rows, all of them valid."""
    row = {"id": 1, "name": "a", "email": "b", "city": "c", "country": "d", "zip": "e", "phone": "f", "plan": "g"}
    return {"next": None, "rows": [{"numbers": 0.1, "dicts": row, "models": Row.model_validate(row)}[kind]] * count}


def _with_schema(name: str, members: dict[str, Any], **more: Any) -> Tool:
    return Tool(name=name, input_schema={"type": "object", "properties": members, **more}, handler=_nothing)


def _filter_tool(name: str, keyword: str) -> Tool:
    reference = {"$ref": "#/$defs/filter"}
    nodes = [
        {"type": "object", "properties": {"args": {"type": "array", "items": reference}, "op": {"const": op}}}
        for op in ("and", "or")
    ]
    return _with_schema(name, {"f": reference}, **{"$defs": {"filter": {keyword: [*nodes, {"type": "string"}]}}})


TARGETS = [
    *(hold, typed_rows, typed_groups, typed_filter, typed_values, reject, pass_on, ponder, page, measurements),
    table,
    _filter_tool("any_of_filter", "anyOf"),
    _filter_tool("one_of_filter", "oneOf"),
    _with_schema("schema_rows", {"rows": {"type": "array", "items": Row.model_json_schema()}}),
    _with_schema(
        "schema_values",
        {
            "ids": {"type": "array", "items": {"type": "integer"}},
            "groups": {"additionalProperties": {"items": Row.model_json_schema()}},
            "choice": {"anyOf": [{"const": number} for number in range(60)]},
            "tags": {"type": "array", "uniqueItems": True},
            "words": {"type": "array", "items": {"type": "string", "pattern": r"^(?=a)(a+)+\1$"}},
        },
        additionalProperties=False,
    ),
]
