"""What the host does with a script's values ends, and says little. benchmarks/containment.py measures its cost."""

import difflib
import math
import random
import threading
from collections import deque
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from toolweave import Context, Engine, Limits, Namespace, Policy, Tool, tool
from toolweave_bridge import slicing
from toolweave_bridge.catalog import Catalog, UnknownTool, normalize_name
from toolweave_bridge.tools.schema_validation import SchemaValidator
from toolweave_bridge.tools.validation import InvalidArguments

checked = []


class Row(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: Annotated[int, AfterValidator(lambda value: checked.append(value) or value)]
    name: str


class AllOf(BaseModel):
    args: list["AllOf | AnyOf | str"]
    op: Literal["and"]


class AnyOf(BaseModel):
    args: list["AllOf | AnyOf | str"]
    op: Literal["or"]


@tool
async def typed_rows(rows: list[Row]) -> int:
    return len(rows)


@tool
async def typed_filter(f: AllOf | AnyOf | str) -> str:
    return type(f).__name__


@tool(read_only=True)
async def readings(last: str) -> dict:
    return {"values": [1.5, None] * 50_000 + [float("nan") if last == "nan" else "cut \ud83d"]}


class Order(BaseModel):
    thread: int = Field(default_factory=threading.get_ident)
    limit: float = Field(math.inf, validate_default=True)
    parts: list["Order | list[Order]"] = []


class Line(BaseModel):
    thread: Annotated[int, AfterValidator(lambda _: threading.get_ident())]
    limit: Annotated[float, BeforeValidator(lambda value: math.inf if value is None else value)] = 0


@tool
async def own_order(order: Order) -> list:
    return [order.thread == threading.get_ident(), str(order.limit)]


@tool
async def own_lines(lines: list[Line]) -> list:
    return [[line.thread == threading.get_ident(), str(line.limit)] for line in lines]


@tool
async def note(text: str, ctx: Context, rows: list[Row] | None = None) -> None:
    ctx.deps.append(text)


@tool
async def grouped(by_name: dict[str, list[Row]] | None = None, queue: deque[Row] | None = None) -> None: ...


@tool
async def either(rows: list[Row] | list[AllOf]) -> None: ...


def with_schema(name, members, **more):
    return Tool(name=name, input_schema={"type": "object", "properties": members, **more}, handler=lambda **_: "ran")


def filter_tool(keyword):
    inner = {"$ref": "#/$defs/filter"}
    nodes = [{"properties": {"args": {"items": inner}, "op": {"const": op}}, "type": "object"} for op in ("and", "or")]
    return with_schema(keyword, {"f": inner}, **{"$defs": {"filter": {keyword: [*nodes, {"type": "string"}]}}})


TOOLS = [
    *(
        own_order,
        own_lines,
        grouped,
        either,
        typed_rows,
        typed_filter,
        readings,
        filter_tool("anyOf"),
        filter_tool("oneOf"),
    ),
    with_schema("schema_rows", {"rows": {"type": "array", "items": Row.model_json_schema()}}),
    with_schema("tags", {"tags": {"uniqueItems": True}}),
    *(Tool(name=f"get_order_{n}", handler=dict, namespace=Namespace(f"shop-{n // 10}")) for n in range(100)),
]


def nested(depth, leaf):
    return f"let f = {leaf}; for (let i = 0; i < {depth}; i++) f = {{op: 'or', args: [f]}};"


@pytest.mark.parametrize("name", ["anyOf", "oneOf", "typed_filter"])
async def test_a_fault_deep_in_a_recursive_union_gets_a_short_message(engine, name):
    [call] = (await engine.run(f"{nested(14, 1)} await tools.{name}({{f}})")).calls
    assert call.status == "invalid"
    assert call.error.startswith(f"Invalid arguments for {name}: f") and len(call.error) <= 2048


@pytest.mark.parametrize("name", ["anyOf", "oneOf"])
async def test_the_deadline_stops_a_schema_that_takes_for_ever(engine, name):
    result = await engine.run(f"{nested(80, 1)} await tools.{name}({{f}})", limits=Limits(timeout=0.5))
    assert result.error.kind in ("timeout", "script")
    assert not result.calls[0].ran


async def test_a_deep_recursive_union_that_is_valid_is_built(engine):
    assert (await engine.run(nested(60, "'x'") + "return tools.typed_filter({f})")).value == "AnyOf"


@pytest.mark.parametrize("name", ["typed_rows", "schema_rows"])
@pytest.mark.parametrize(("row", "fault"), [("{id: 1}", "name"), ("{id: 1, name: 'a', age: 2}", "age")])
async def test_a_fault_among_many_rows_is_named(engine, name, row, fault):
    rows = f"[...Array(5000).fill({{id: 1, name: 'a'}}), ...Array(5000).fill({row})]"
    [call] = (await engine.run(f"await tools.{name}({{rows: {rows}}})")).calls
    assert call.status == "invalid"
    assert "rows[5000]" in call.error and fault in call.error


@pytest.mark.parametrize(
    "call",
    ["typed_rows({rows})", "grouped({queue: rows})", "grouped({by_name: {['k'.repeat(2e4)]: rows.slice(0, 100)}})"],
)
async def test_checking_stops_at_the_first_wrong_row(engine, call):
    checked.clear()
    await engine.run(f"const rows = Array(1e5).fill({{id: 1}}); await tools.{call}")
    assert len(checked) == 1


async def test_a_key_too_long_to_stand_in_each_fault_is_refused(engine):
    assert "over 32,768 characters" in (await engine.call("grouped", {"by_name": {"k" * 10**6: [{}]}})).text


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"propertyNames": {"maxLength": 3}}, "longer than 3"),
        ({"dependentSchemas": {"rows": {"required": ["total"]}}}, '"total" is a required'),
        ({"dependencies": {"rows": ["total"]}}, '"total" is a required'),
        ({"properties": {"rows": True}, "unevaluatedProperties": False}, "'text' was unexpected"),
        ({"properties": {"rows": {"contains": {"type": "string"}}}}, "rows: None of"),
        ({"properties": {"text": {"maxLength": 5}}}, "text: the value is longer than 5"),
        ({"properties": {"text": {"anyOf": [{"const": 1}, {"const": 2}]}}}, "text: the value is not valid under any"),
    ],
)
async def test_a_fault_in_larger_arguments_keeps_its_cause(schema, cause):
    with pytest.raises(InvalidArguments, match=cause):
        SchemaValidator(schema).check({"rows": [{"id": 1}] * 200, "text": "x" * 10_000})


async def test_a_tools_own_validator_runs_once_for_each_value(engine):
    checked.clear()
    rows = "Array.from({length: 20000}, (_, id) => ({id, name: 'a'}))"
    assert (await engine.run(f"return tools.typed_rows({{rows: {rows}}})")).value == 20_000
    assert checked == list(range(20_000))


async def test_a_tools_own_code_keeps_its_thread_and_may_make_an_infinity(engine):
    assert (await engine.call("own_order", {"order": {"parts": [[{}]]}})).value == [True, "inf"]
    lines = [{"thread": 0, "limit": None}] * 2000
    assert (await engine.call("own_lines", {"lines": lines})).value == [[True, "inf"]] * 2000
    assert "finite" in (await engine.call("own_lines", {"lines": [*lines, {"thread": 0, "limit": "NaN"}]})).text


async def test_a_fault_reads_the_same_among_many_rows_as_in_one(engine):
    one, many = [(await engine.call("either", {"rows": [{"id": 1}] * count})).calls[0].error for count in (1, 400)]
    assert one == many


@pytest.mark.parametrize(
    ("tags", "status"),
    [
        ([1, 1.0], "invalid"),
        ([{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}], "invalid"),
        ([1, True, "1", [1], {"1": 1}, None, "None", 0, False, -1, -2], "ok"),
        ([[1, 2], [2, 1], {"a": 1, "b": 2}, {"a": 2, "b": 1}], "ok"),
        ([(2**61 - 1) * n for n in range(30_000)], "ok"),
    ],
)
async def test_unique_items(engine, tags, status):
    assert (await engine.call("tags", {"tags": tags})).calls[0].status == status


async def test_a_long_result_is_mended_or_refused_with_its_path(engine):
    assert (await engine.run("return (await tools.readings({last: 'text'})).values.at(-1)")).value == "cut \ufffd"
    [call] = (await engine.run("await tools.readings({last: 'nan'})")).calls
    assert call.error == "readings ran, but its result cannot be sent: values[100000]: nan is not JSON"


async def test_each_of_many_misspelt_names_gets_its_suggestion(engine):
    calls = "Array.from({length: 100}, (_, n) => tools['get_ordr_' + n]())"
    result = await engine.run(f"await Promise.allSettled({calls}); return 1")
    assert all(f"Did you mean get_order_{n} " in call.error for n, call in enumerate(result.calls))
    assert len(result.calls) == 100 and len(result.text) < 6000


def test_suggestions_are_those_that_difflib_would_make():
    chance = random.Random(1)
    verbs, nouns = ("get", "list", "create", "delete", "search"), ("order", "customer", "invoice", "issue", "file")
    names = [f"{place}_{verb}_{noun}" for place in ("shop", "github", "crm") for verb in verbs for noun in nouns]
    catalog, spellings = Catalog(Tool(name=name, handler=dict) for name in names), {normalize_name(n): n for n in names}
    for name in names * 4:
        at = chance.randrange(1, len(name))
        typed = name[:at] + chance.choice("qxz") + name[at + chance.randrange(3) :]
        near = [spellings[found] for found in difflib.get_close_matches(normalize_name(typed), spellings)]
        with pytest.raises(UnknownTool) as raised:
            catalog.resolve(typed)
        assert str(raised.value).endswith(f"Did you mean {' or '.join(near)}?")


async def test_lookups_find_names_and_namespaces_in_any_spelling(engine):
    code = "return [await api('GetOrder42'), (await describeNamespace('Shop_4')).tools, await searchTools('order 42')]"
    declared, grouped, found = (await engine.run(code)).value
    assert "get_order_42(" in declared and declared.count("Promise") == 1
    assert grouped == [f"get_order_{n}" for n in range(40, 50)]
    assert found[0]["name"] == "get_order_42"


async def test_a_call_that_is_slow_to_check_is_not_overtaken(monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_SECONDS", 0.0002)
    rule = {"when": "args.rows.all(row, row.name.size() < 9)", "max_calls": 2, "action": "allow"}
    code = """
        const rows = count => Array(count).fill({id: 1, name: "a"});
        await Promise.allSettled([200, 0, 1].map(count => tools.note({text: `${count}`, rows: rows(count)})));
    """
    noted = []
    async with Engine(tools=[note], policy=Policy(default="allow", rules=[rule])) as engine:
        await engine.run(code, deps=noted)
    assert noted == ["200", "0"]
