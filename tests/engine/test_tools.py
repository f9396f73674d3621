"""`@tool` and `Tool`: schemas, validation and handlers."""

import asyncio
import datetime
import json
import sys
import threading
from typing import Annotated, Optional

import pytest
from pydantic import BaseModel, Field

import toolweave
from toolweave import Context, Engine, Tool, ToolError, UsageError, tool


class Line(BaseModel):
    sku: str
    count: Annotated[int, Field(gt=0)]


@tool
async def place(lines: list[Line], day: datetime.date, note: str = Field("none", description="For the packer.")) -> str:
    """Place an order."""
    return f"{lines[0].sku} {day.year} {note}"


@tool
async def awkward(json: int, _id: int, model_config: bytes = b"", **rest):
    return [json, _id, model_config.decode(), rest]


@tool
async def postponed(ctx: "Optional[toolweave.Context]" = None):  # noqa: UP045
    return ctx.call_id


@tool
def meet(deps_of: Context):
    deps_of.deps.wait(30)
    return threading.get_ident()


@tool
def explode(how: str):
    if how == "exit":
        sys.exit("bye")
    raise {"plain": KeyError("k"), "tool": ToolError("Out of stock"), "timeout": TimeoutError("slow")}[how]


async def hang():
    await asyncio.Event().wait()


class Greeter:
    async def __call__(self, name):
        return f"hello {name}"


SCHEMA = {
    "type": "object",
    "properties": {"ids": {"type": "array", "items": {"$ref": "#/$defs/id"}}},
    "required": ["ids"],
    "$defs": {"id": {"type": "integer"}},
}
TOOLS = [
    *(place, awkward, postponed, meet, explode),
    Tool(name="lookup", input_schema=SCHEMA, handler=lambda ids: ids),
    Tool(name="greet", handler=Greeter()),
    Tool(name="builtin", handler=dict),
    Tool(name="broken", input_schema={"type": "nonsense"}, handler=hang),
    Tool(name="schemaless", input_schema=None, handler=hang, exposure="direct"),
    Tool(name="slow_read", handler=hang, timeout=0.01, read_only=True),
    Tool(name="slow_write", handler=hang, timeout=0.01),
]


def test_a_function_gives_its_name_description_and_schemas():
    assert (place.name, place.description, place.output_schema) == ("place", "Place an order.", {"type": "string"})
    assert (place.read_only, place.idempotent, place.exposure, place.timeout) == (False, False, "codemode", None)
    assert place.input_schema["required"] == ["lines", "day"]
    assert place.input_schema["properties"]["note"]["description"] == "For the packer."
    assert meet.input_schema["properties"] == {}


async def test_arguments_become_the_declared_types(engine):
    result = await engine.run('return tools.place({lines: [{sku: "a", count: 1}], day: "2030-01-02"})')
    assert result.value == "a 2030 none"


async def test_parameters_may_have_any_name(engine):
    result = await engine.run("return tools.awkward({json: 1, _id: 2, model_config: new Uint8Array([104, 105]), x: 3})")
    assert result.value == [1, 2, "hi", {"x": 3}]


async def test_a_context_may_be_annotated_as_text(engine):
    assert (await engine.call("postponed", call_id="c")).value == "c"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ('place({lines: [{sku: "a", count: 0}], day: "2030-01-02"})', "lines[0].count"),
        ("place({lines: []})", "day: Field required"),
        ('place({lines: [], day: "2030-01-02", colour: 1})', "colour"),
        ("meet({deps_of: 1})", "deps_of"),
        ('place("a")', "one object"),
        ('lookup({ids: [1, "2"]})', "ids[1]"),
        ("lookup()", '"ids" is a required'),
    ],
)
async def test_wrong_arguments_are_named_and_nothing_runs(engine, call, cause):
    result = await engine.run(f"return tools.{call}")
    assert result.calls[0].status == "invalid"
    assert cause in result.error.message


async def test_a_json_schema_passes_large_integers(engine):
    assert (await engine.run("return tools.lookup({ids: [1, 10n ** 30n]})")).value == [1, 10**30]


async def test_any_callable_is_a_handler(engine):
    result = await engine.run('return [await tools.greet({name: "you"}), await tools.builtin({a: 1})]')
    assert result.value == ["hello you", {"a": 1}]


@pytest.mark.parametrize("name", ["broken", "schemaless"])
async def test_a_broken_schema_fails_only_its_tool(engine, name):
    result = await engine.run(f"return [await tools.{name}().catch(e => e.message), await tools.lookup({{ids: []}})]")
    assert f"schema of {name} does not compile" in result.value[0]
    assert [call.status for call in result.calls] == ["error", "ok"]
    assert "lookup(" in (await engine.definitions())[0]["description"]


async def test_a_reference_is_never_fetched(tmp_path):
    document = tmp_path / "schema.json"
    document.write_text(json.dumps({"type": "object"}))
    requests = []
    async with await asyncio.start_server(lambda _, writer: requests.append(writer.close()), "127.0.0.1") as server:
        uris = {"file": document.as_uri(), "http": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/s.json"}
        tools = [Tool(name=name, input_schema={"$ref": uri}, handler=lambda: 1) for name, uri in uris.items()]
        async with Engine(tools=tools) as engine:
            for name in uris:
                assert "does not compile" in (await engine.call(name)).text
    assert not requests


async def test_plain_functions_run_in_threads_at_once(engine):
    result = await engine.run("return Promise.all([tools.meet(), tools.meet()])", deps=threading.Barrier(2))
    assert len({*result.value, threading.get_ident()}) == 3


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("plain", "KeyError: 'k'"),
        ("tool", "Out of stock"),
        ("timeout", "TimeoutError: slow"),
        ("exit", "SystemExit: bye"),
    ],
)
async def test_an_exception_rejects_the_promise(engine, how, message):
    result = await engine.run("return tools.explode(inputs).catch(e => e.message)", inputs={"how": how})
    assert (result.value, result.calls[0].status, result.calls[0].error) == (message, "error", message)


@pytest.mark.parametrize(("name", "status"), [("slow_read", "error"), ("slow_write", "uncertain")])
async def test_a_tools_timeout_fails_its_call(engine, name, status):
    result = await engine.run(f"return tools.{name}().catch(e => e.message)")
    assert "timed out at 0.01 s" in result.value
    assert result.calls[0].status == status
    assert ("may or may not have happened" in result.text) == (status == "uncertain")


def untyped(connection: threading.Thread): ...


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: tool(readonly=True), "readonly"),
        (lambda: tool("name"), "takes a function"),
        (lambda: tool(lambda *values: 1), "values"),
        (lambda: tool(untyped), "Thread"),
        (lambda: tool(hang, name="a\nb"), "control characters"),
        (lambda: tool(hang, exposure="secret"), "secret"),
        (lambda: tool(hang, timeout=0), "timeout"),
        (lambda: tool(hang, timeout="5"), "timeout"),
        (lambda: tool(hang, namespace="crm"), "Namespace"),
        (lambda: Tool(name="a", handler=None), "not callable"),
        (lambda: Engine(tools=[hang]), "@tool"),
        (lambda: Engine(tools=place), "list"),
        (lambda: Engine(tools=[tool(hang), tool(hang)]), "Two tools"),
        (lambda: Engine(tools=[tool(hang, name="codemode")]), "taken"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(mistake, cause):
    with pytest.raises(UsageError, match=cause):
        mistake()
