"""What a model is shown, what it reaches, and how names find tools."""

import pytest

from toolweave import Limits, Namespace, tool


def named(name, **options):
    return tool(lambda: name, name=name, description=f"About {name}.", **options)


TOOLS = [
    named("shown", exposure="direct"),
    named("crm_find", namespace=Namespace("crm", "Customer records")),
    named("later", exposure="deferred"),
    named("secret", exposure="hidden"),
    *map(named, ["ship-order", "pay.out", "pay-out"]),
]


async def test_exposure_decides_what_is_declared(engine):
    codemode, search, direct = await engine.definitions()
    assert search["name"] == "tool_search"
    assert (codemode["name"], codemode["input_schema"]["required"]) == ("codemode", ["code"])
    assert direct == {"name": "shown", "description": "About shown.", "input_schema": TOOLS[0].input_schema}
    assert "crm_find(" in codemode["description"] and "Customer records" in codemode["description"]
    assert not any(f"{name}(" in codemode["description"] for name in ("shown", "later", "secret"))


async def test_definitions_are_the_callers_to_change(engine):
    (await engine.definitions())[2]["input_schema"]["properties"]["x"] = {}
    assert (await engine.definitions())[2]["input_schema"]["properties"] == {}


async def test_instructions_give_the_sessions_limits_and_tools(engine):
    whole = await engine.instructions()
    assert "120 s, 1,000 calls" in whole and "shown" in whole and "tool_search" in whole
    narrow = await engine.instructions(await engine.session(tools=["crm_*"], limits=Limits(calls=7)))
    assert "120 s, 7 calls" in narrow and "shown" not in narrow and "tool_search" not in narrow


async def test_every_tool_but_a_hidden_one_is_listed_and_reached(engine):
    result = await engine.run("return Promise.all(ALL_TOOLS.map(({name}) => tools[name]()))")
    assert result.value == [each.name for each in TOOLS if each.name != "secret"]


async def test_a_hidden_tool_is_neither_reached_nor_suggested(engine):
    for result in (await engine.run("await tools.secret()"), await engine.call("secret"), await engine.call("secrets")):
        assert result.calls[0].status == "invalid"
        assert "Did you mean" not in result.text


@pytest.mark.parametrize(
    ("patterns", "names"), [(["crm_*", "ship-order", "secret"], ["crm_find", "ship_order"]), ([], [])]
)
async def test_a_session_narrows_the_tools(engine, patterns, names):
    session = await engine.session(tools=patterns)
    assert (await engine.run("return ALL_TOOLS.map(tool => tool.name)", session=session)).value == names
    assert (await engine.run("await tools.shown()", session=session)).calls[0].status == "invalid"
    assert (await engine.call("shown", session=session)).calls[0].status == "invalid"
    assert [each["name"] for each in await engine.definitions(session)] == ["codemode"]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        (".ship_order", "ship-order"),
        (".shipOrder", "ship-order"),
        (".crm.find", "crm_find"),
        ('["pay.out"]', "pay.out"),
    ],
)
async def test_a_spelling_that_fits_one_tool_finds_it(engine, spelling, name):
    result = await engine.run(f"return tools{spelling}()")
    assert result.value == result.calls[0].tool == name


@pytest.mark.parametrize("patterns", [None, ["pay.out"]])
async def test_a_spelling_that_fits_two_tools_finds_neither(engine, patterns):
    result = await engine.run("await tools.pay_out()", session=await engine.session(tools=patterns))
    assert result.calls[0].status == "invalid" and "Did you mean pay_out_" in result.text


async def test_a_misspelling_gets_a_suggestion(engine):
    assert "Did you mean ship_order?" in (await engine.call("ship_ordr")).text
