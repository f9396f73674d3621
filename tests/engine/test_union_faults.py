"""A fault inside a union names the member, under the alternative that was most likely meant."""

from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, Field

from toolweave import Tool, tool
from toolweave_bridge.tools.schema_validation import SchemaValidator
from toolweave_bridge.tools.tool import backend_of
from toolweave_bridge.tools.validation import InvalidArguments, is_large
from toolweave_bridge.values.encoding import encode


class Fish(BaseModel):
    kind: Literal["fish"]
    fins: int
    depth: int
    salt: bool
    school: int
    tank: str


class Cat(BaseModel):
    kind: Literal["cat"]
    name: str


class Circle(BaseModel):
    radius: float


class Box(BaseModel):
    width: float
    height: float


class Tree(BaseModel):
    children: list["Tree | list[Tree] | int"]


@tool
def typed(
    items: list[Fish | Cat] | None = None,
    tagged: list[Annotated[Fish | Cat, Field(discriminator="kind")]] | None = None,
    shapes: str | list[Circle] | list[Box] = "",
    shape: Circle | Box | None = None,
    tree: Tree | None = None,
    parsed: Annotated[Box | None, BeforeValidator(lambda text: {"width": text, "height": text})] = None,
) -> None: ...


CAT, BOX = {"kind": "cat", "name": "Tom"}, {"width": 1, "height": 1}
VALIDATORS = {
    "typed": backend_of(typed).validator,
    "host": backend_of(Tool(name="t", handler=dict, input_schema=typed.input_schema)).validator,
    "server": SchemaValidator(typed.input_schema, is_foreign=True),
}


async def faults_of(validator, arguments):
    with pytest.raises(InvalidArguments) as raised:
        await validator.validate(arguments, is_large=is_large(encode(arguments)))
    return str(raised.value).split("; ")


@pytest.mark.parametrize("kind", VALIDATORS)
@pytest.mark.parametrize("count", [2, 3000])
@pytest.mark.parametrize(
    ("name", "right", "wrong", "member"),
    [
        ("items", CAT, CAT | {"name": 5}, "name"),
        ("tagged", CAT, CAT | {"name": 5}, "name"),
        ("shapes", BOX, BOX | {"height": "tall"}, "height"),
    ],
)
async def test_the_wrong_member_of_an_item_is_named(kind, count, name, right, wrong, member):
    [fault] = await faults_of(VALIDATORS[kind], {name: [*[right] * count, wrong]})
    assert fault.startswith(f"{name}[{count}].{member}: ")


@pytest.mark.parametrize("kind", VALIDATORS)
async def test_an_object_with_no_tag_goes_by_the_names_that_it_has(kind):
    [fault] = await faults_of(VALIDATORS[kind], {"shape": {"width": 1}})
    assert fault in ("shape.height: Field required", 'shape: "height" is a required property')


@pytest.mark.parametrize("kind", VALIDATORS)
async def test_a_fault_in_a_recursive_union_has_its_whole_path(kind):
    faults = await faults_of(VALIDATORS[kind], {"tree": {"children": [1, {"children": [[{"children": 5}]]}]}})
    assert [fault.partition(":")[0] for fault in faults] == ["tree.children[1].children[0][0].children"]


async def test_members_that_a_validator_made_are_not_taken_for_alternatives():
    faults = await faults_of(VALIDATORS["typed"], {"parsed": "wide"})
    assert [fault.partition(":")[0] for fault in faults] == ["parsed.width", "parsed.height"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"items": [{"kind": "dog"}]}, 'items[0].kind: the value is not one of "fish" or "cat"'),
        ({"items": 5}, 'items: the value is not of type "array" or "null"'),
        ({"shape": {}}, 'shape: "radius" is a required property, or "width" is a required property'),
    ],
)
async def test_a_value_that_is_near_no_alternative_is_told_what_they_are(arguments, expected):
    assert await faults_of(VALIDATORS["host"], arguments) == [expected]


async def test_a_bound_inside_a_union_is_named_beside_other_faults():
    members = {"n": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]}, "m": {"maximum": 1}}
    assert await faults_of(SchemaValidator({"properties": members}), {"n": 0, "m": 2}) == [
        "n: the value is less than the minimum of 1",
        "m: the value is greater than the maximum of 1",
    ]
