"""What a tool raises or returns by accident: it reaches the log, and need not reach the script."""

import dataclasses
import sqlite3
import warnings
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypedDict

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from toolweave import Context, Engine, Hooks, ToolError, tool

SQL = "no such table: salaries"


def fail(*_):
    raise sqlite3.OperationalError(SQL)


@tool
def query(ctx: Context, n: Annotated[int, AfterValidator(lambda n: n or fail())] = 1):
    return ctx.deps()


@tool
async def outer(ctx: Context):
    return await ctx.call("query")


def failing_rows():
    yield fail()


PLACES = {
    "a tool": ("tools.query()", fail),
    "a nested tool": ("tools.outer()", fail),
    "a validator": ("tools.query({n: 0})", list),
    "a generator": ("tools.query()", failing_rows),
    "a generator in a result": ("tools.query()", lambda: {"rows": failing_rows()}),
    "the encoder": ("tools.query()", object),
}


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("place", PLACES)
async def test_an_exception_is_logged_once_and_masked_on_request(place, masks, caplog, tmp_path):
    call, deps = PLACES[place]
    async with Engine(tools=[query, outer], encoder=fail, mask_errors=masks) as engine:
        result = await engine.run(f"await {call}", deps=deps, session=await engine.session(tmp_path, id="chat"))
    [logged] = caplog.records
    assert (logged.name, logged.levelname, str(logged.exc_info[1])) == ("toolweave.tools", "ERROR", SQL)
    assert "in fail" in caplog.text
    assert logged.getMessage() == f"query failed (call {result.calls[-1].id})"
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()).decode()
    assert not result.ok
    assert [SQL in result.model_dump_json(), SQL in stored] == [not masks] * 2


async def test_a_tool_error_is_for_the_script_and_hooks_see_the_other_kind(caplog):
    seen = []

    def refuse():
        raise ToolError("No such order")

    async with Engine(tools=[query], mask_errors=True, hooks=Hooks(after_call=seen.append)) as engine:
        assert (await engine.call("query", deps=refuse)).error.message == "No such order"
        assert "n: Input should be a valid integer" in (await engine.call("query", {"n": "x"})).error.message
        assert not caplog.records
        assert (await engine.call("query", deps=fail)).error.message == "query failed"
    assert [(call.error, type(call.exception)) for call in seen] == [
        ("No such order", type(None)),
        ("query failed", sqlite3.OperationalError),
    ]


@pytest.mark.parametrize("when", ["before_call", "after_call"])
async def test_a_hooks_exception_is_masked_too(when, caplog):
    async with Engine(tools=[query], mask_errors=True, hooks=Hooks(**{when: fail})) as engine:
        result = await engine.call("query", deps=list)
    assert (result.calls[0].status, SQL in result.model_dump_json(), SQL in caplog.text) == ("denied", False, True)


async def test_a_secret_argument_stays_out_of_the_log(caplog):
    @tool(secret=["password"])
    def sign_in(password: str):
        raise ValueError(f"{password} is wrong")

    async with Engine(tools=[sign_in]) as engine:
        await engine.call("sign_in", {"password": "hunter22"})
    assert "in sign_in" in caplog.text
    assert "ValueError: [secret] is wrong" in caplog.text
    assert "hunter22" not in caplog.text


class Public(BaseModel):
    name: str = Field(serialization_alias="userName")


class Stored(Public):
    password_hash: str = "x"


@dataclasses.dataclass
class Card:
    last4: str


@dataclasses.dataclass
class FullCard(Card):
    password_hash: str = "x"


class Team(TypedDict):
    lead: Public
    teams: list["Team"]


class Cat(TypedDict):
    kind: Literal["cat"]


class Admin(TypedDict):
    kind: Literal["admin"]
    password_hash: str


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class Mapped:
    def __init__(self):
        self.userName, self.password_hash = "ann", "x"


class Located(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    place: Mapped


@pydantic.dataclasses.dataclass
class Aliased:
    last_name: str = Field(serialization_alias="lastName")


class Family(BaseModel):
    head: Aliased


ANN, SHOWN = Stored(name="ann"), {"userName": "ann"}
LEAKS = {
    "a subclass": (Public, ANN, SHOWN),
    "a dictionary": (Public, {**SHOWN, "password_hash": "x"}, SHOWN),
    "an encoded object": (Public, Mapped(), SHOWN),
    "a dataclass": (Card, FullCard("1"), {"last4": "1"}),
    "a late item": (list[Public | None], [None, Public(name="ann"), ANN], [None, SHOWN, SHOWN]),
    "a mapping": (dict[str, Public], {"a": ANN}, {"a": SHOWN}),
    "a tuple": (tuple[int, Public], (1, ANN), [1, SHOWN]),
    "a generator": (Iterator[Public], [ANN], [SHOWN]),
    "a recursive type": (Team, {"teams": [{"lead": ANN}]}, {"teams": [{"lead": SHOWN}]}),
    "a type in quotes": (list["Public"], [ANN], [SHOWN]),
    "a model with an arbitrary member": (Located, {"place": 1, "password_hash": "x"}, {"place": 1}),
    "a model beside an arbitrary type": (tuple[Public, Mapped], (ANN, 1), [SHOWN, 1]),
    "aliases": (
        tuple[Aliased, Family, Public],
        (Aliased("a"), Family(head=Aliased("b")), ANN),
        [{"last_name": "a"}, {"head": {"lastName": "b"}}, SHOWN],
    ),
    "a tagged union": (Cat | Admin, {"kind": "cat", "password_hash": "x"}, {"kind": "cat"}),
}
DECLARED = {
    "a union with the subclass": (Public | Stored, ANN),
    "a model that allows more": (Loose, Loose(name="ann", password_hash="x")),
    "anything": (tuple[Public, Any], (Public(name="ann"), ANN)),
    "a plain dictionary": (Public | dict, {"password_hash": "x"}),
    "no type": (Any, ANN),
}


async def call_twice(annotation, value, **options):
    def user():
        return iter(value) if annotation == Iterator[Public] else value

    user.__annotations__["return"] = annotation
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        async with Engine(tools=[tool(user)], encoder=vars, **options) as engine:
            result = await engine.run("await tools.user(); return tools.user()")
    return result.value, [str(one.message) for one in warned if one.category is UserWarning]


@pytest.mark.parametrize("name", LEAKS)
async def test_undeclared_members_are_warned_of_once_or_dropped(name):
    annotation, value, right = LEAKS[name]
    sent, [warning] = await call_twice(annotation, value)
    assert "password_hash" in repr(sent)
    assert "user returned members" in warning
    assert "'password_hash'" in warning
    assert await call_twice(annotation, value, drop_undeclared=True) == (right, [])


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("name", DECLARED)
async def test_members_that_the_type_allows_stay(name, drops):
    sent, warned = await call_twice(*DECLARED[name], drop_undeclared=drops)
    assert ("password_hash" in repr(sent), warned) == (True, [])


@tool
def early() -> "Later":
    return {"name": "ann", "password_hash": "x"}


class Later(BaseModel):
    name: str


async def test_a_type_may_be_defined_after_its_tool():
    async with Engine(tools=[early], drop_undeclared=True) as engine:
        assert (await engine.call("early")).value == {"name": "ann"}


async def test_a_type_that_is_never_defined_gets_a_warning_if_members_should_be_dropped():
    assert (await call_twice("OnlyForCheckers", ANN))[1] == []
    _, [warning] = await call_twice("OnlyForCheckers", ANN, drop_undeclared=True)
    assert "Nothing is dropped from the results of user" in warning and "OnlyForCheckers" in warning


@pytest.mark.filterwarnings("error")
async def test_where_warnings_are_errors_no_leaking_call_succeeds():
    def user() -> Public:
        return ANN

    async with Engine(tools=[tool(user)]) as engine:
        assert [(await engine.call("user")).ok for _ in range(2)] == [False, False]


async def test_dropping_reaches_the_end_of_a_long_result():
    sent, _ = await call_twice(list[Public], [Public(name="ann")] * 50_000 + [ANN], drop_undeclared=True)
    assert sent == [SHOWN] * 50_001


class Sum(TypedDict):
    of: "Sum | Product | int"


class Product(TypedDict):
    of: "Sum | Product | int"


async def test_a_deep_union_of_like_objects_is_searched_once():
    value, right = {"of": 1, "password_hash": "x"}, {"of": 1}
    for _ in range(60):
        value, right = {"of": value}, {"of": right}
    assert await call_twice(Sum, value, drop_undeclared=True) == (right, [])
