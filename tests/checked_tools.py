"""Tools with many kinds of rule, and a generator of calls that come near to meeting them."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from ipaddress import IPv4Address
from typing import Annotated, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    AnyUrl,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    OnErrorOmit,
    RootModel,
    model_validator,
)
from typing_extensions import TypedDict

from toolweave import Tool, tool
from toolweave_bridge.tools.tool import PythonBackend


class Color(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(le=9)]


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    name: str = ""


class Renamed(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_by_name=True)
    user_id: int = Field(alias="userId")
    name: str = Field("", validation_alias=AliasChoices("name", "title"))


class Exact(BaseModel):
    model_config = ConfigDict(strict=True)
    count: int
    day: datetime.date
    pair: tuple[int, str]


class Tree(BaseModel):
    size: int
    children: list["Tree"] = Field(default_factory=list, max_length=2)


@dataclass
class Point:
    x: float
    y: float = 0


class Span(NamedTuple):
    start: int
    end: int = 0


class Options(TypedDict, total=False):
    count: int
    tags: Sequence[str]
    span: Span
    host: IPv4Address


class Deep(BaseModel):
    count: int = Field(validation_alias=AliasPath("pair", 0))


class Anything(BaseModel):
    count: int

    @model_validator(mode="before")
    @classmethod
    def replace(cls, value):
        return {"count": 1}


class Mood(Enum):
    GOOD = "good"

    @classmethod
    def _missing_(cls, value):
        return cls.GOOD


@tool
async def refund(order: int, amount: Annotated[float, Field(gt=0, le=500)], color: Color = Color.RED): ...


@tool
async def adopt(pet: Annotated[Cat | Dog, Field(discriminator="kind")], other: Cat | Dog | list[int] | None = None): ...


@tool
async def rename(who: Renamed, exact: Exact | None = None, **others): ...


@tool
async def plant(tree: Tree, at: Point, options: Options, sizes: dict[str, int], tags: set[str], url: AnyUrl): ...


@tool
async def lenient(
    deep: Deep,
    anything: Anything,
    mood: Mood,
    count: Annotated[int, BeforeValidator(lambda _: 1)],
    size: Annotated[int, AfterValidator(abs), Field(ge=0)],
    sizes: Annotated[list[OnErrorOmit[int]], Field(max_length=1)],
    points: RootModel[list[Point]],
): ...


class ForeignBackend(PythonBackend):
    has_foreign_schema = True


def schema_tool(name, schema, **others):
    async def handler(**arguments): ...

    return Tool(name=name, input_schema=schema, handler=handler, **others)


def closed(**members):
    return {"type": "object", "properties": members, "required": list(members)[:1], "additionalProperties": False}


INTEGER, TEXT = {"type": "integer", "minimum": 0}, {"type": "string"}
PETS = [closed(kind={"const": "cat"}, lives=INTEGER), closed(kind={"const": "dog"}, name=TEXT)]
SHOP = closed(
    order=INTEGER | {"default": 1},
    color={"type": "string", "enum": ["red", "blue"], "nullable": True},
    pet={"oneOf": PETS},
    tree={"$ref": "#/$defs/tree"},
    pair={"type": "array", "prefixItems": [INTEGER, TEXT], "items": False},
    tags={"type": "array", "items": TEXT, "uniqueItems": True, "minItems": 1},
    sizes={"type": "object", "patternProperties": {"^n": TEXT}, "additionalProperties": INTEGER, "maxProperties": 2},
) | {"$defs": {"tree": closed(size=INTEGER, children={"type": "array", "items": {"$ref": "#/$defs/tree"}})}}
CONDITIONAL = {
    "if": {"properties": {"kind": {"const": "cat"}}, "required": ["kind"]},
    "then": {"required": ["lives"]},
    "else": {"properties": {"lives": False}},
    "not": {"required": ["name", "title"]},
    "allOf": [{"properties": {"kind": TEXT}}, {"anyOf": [{"required": ["name"]}, {"properties": {"count": TEXT}}]}],
    "dependentRequired": {"count": ["name"]},
}
DRAFT_7 = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "definitions": {"point": closed(x=INTEGER, y=INTEGER)},
    "properties": {
        "at": {"$ref": "#/definitions/point", "required": ["y"], "maxProperties": 0},
        "pair": {"items": [INTEGER, TEXT], "additionalItems": False},
        "tags": {"prefixItems": [INTEGER]},
    },
}
INNER_DOCUMENT = {
    "$defs": {"it": TEXT},
    "properties": {"at": {"$id": "urn:inner", "$defs": {"it": closed(x=INTEGER)}, "$ref": "#/$defs/it"}},
}

CAT, DOG, TREE = {"kind": "cat", "lives": 9}, {"kind": "dog", "name": "a"}, {"size": 1, "children": [{"size": 2}]}
BASKET = {"order": 1, "color": "red", "pet": CAT, "tree": TREE, "pair": [1, "a"], "tags": ["a", "b"]}
BASKET |= {"sizes": {"name": "a", "x": 1}}
EXACT = {"count": 1, "day": "2020-01-02", "pair": [1, "a"]}
OPTIONS = {"tags": ["a"], "span": [1, 2], "host": "192.0.2.1"}
PLANTED = {"tree": TREE, "at": {"x": 1.5}, "options": OPTIONS, "sizes": {"x": 1}, "tags": ["a"]}
LENIENT = {"deep": {"pair": [1]}, "anything": {}, "mood": "red", "count": "a", "size": -1, "sizes": [1, "a"]}
# Each tool with valid arguments.
EXAMPLES = [
    (refund, {"order": 1, "amount": 5, "color": "red"}),
    (adopt, {"pet": CAT, "other": DOG}),
    (rename, {"who": {"userId": 1, "title": "a"}, "exact": EXACT}),
    (plant, PLANTED | {"url": "https://example.com"}),
    (lenient, LENIENT | {"points": [{"x": 1}]}),
    (schema_tool("shop", SHOP), BASKET),
    (schema_tool("foreign", SHOP, _make_backend=ForeignBackend), BASKET),
    (schema_tool("conditional", CONDITIONAL), CAT | {"name": "a", "count": 1}),
    (schema_tool("older", DRAFT_7), {"at": {"x": 1}, "pair": [1, "a"], "tags": ["a"]}),
    (schema_tool("inner", INNER_DOCUMENT), {"at": {"x": 1}}),
]

NAMES = ["kind", "name", "title", "lives", "count", "x", "y", "userId", "user_id", "size", "order", "extra"]
VALUES = [None, True, 0, -1, 7, 300, 70_000, -1.5, 1e300, "", "5", "a", "cat", "dog", "blue", [], [1], {}, CAT, DOG]
# Ways to compute a value, or the arguments of a call.
COMPUTED = [
    "same(%s)",
    "(yes ? %s : 'other')",
    "(no ? {x: 'other'} : %s)",
    "(no ? tools.refund({order: 1, amount: 1}) : %s)",
    "(none ?? %s)",
    "(no || %s)",
    "(yes && %s)",
    "[%s][0]",
    "(await %s)",
    "({held: %s})?.held",
    "((value) => value)(%s)",
    "({held} = {held: %s}).held",
    "([held = 1] = [], %s)",
    "(held = %s)",
]
PREAMBLE = "const same = (value) => value, yes = !!Date.now(), no = !yes, none = same(null); let held;"


def mutated(value, random):
    """Copy a value with a few random changes."""
    if random.random() < 0.06:
        return random.choice(VALUES)
    if isinstance(value, list):
        items = [mutated(item, random) for item in value if random.random() > 0.06]
        return items + [random.choice(VALUES + value)] * (random.random() < 0.1)
    if not isinstance(value, dict):
        return value
    members = {name: mutated(member, random) for name, member in value.items() if random.random() > 0.06}
    return members | ({random.choice(NAMES): random.choice(VALUES)} if random.random() < 0.1 else {})


def spelled(value, random):
    """Write JavaScript that gives a value, with some parts computed, and with decoys that are not sent."""
    if random.random() < 0.12:
        return random.choice(COMPUTED) % f"({spelled(value, random)})"
    if isinstance(value, list):
        items = (spelled(item, random) for item in value)
        return f"[{', '.join(f'...[{item}]' if random.random() < 0.05 else item for item in items)}]"
    if isinstance(value, str) and random.random() < 0.1:
        return f"`${{{json.dumps(value)}}}`"
    if not isinstance(value, dict):
        return json.dumps(value)
    members = [_member(json.dumps(name), spelled(member, random), random) for name, member in value.items()]
    if (name := random.choice(NAMES)) not in value and random.random() < 0.3:
        absent = ["%s: undefined", "%s: same()", "%s: 5, ...{%s: same()}", "%s: 5, %s: void 0", "__proto__: {%s: 5}"]
        members.insert(random.randint(0, len(members)), random.choice(absent).replace("%s", name))
    return f"{{{', '.join(members)}}}"


def _member(name, text, random):
    forms = [
        f"...{{{name}: {text}}}",
        f"[same({name})]: {text}",
        f"{name}: 'decoy', {name}: {text}",
        f"{name}: 'decoy', ...{{{name}: {text}}}",
        f"{name}: 'decoy', [same({name})]: {text}",
        f"get {name}() {{ return {text.replace('await ', '')} }}",
    ]
    return random.choice(forms) if random.random() < 0.1 else f"{name}: {text}"
