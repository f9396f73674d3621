import pytest

from cases.judge import faults, load
from toolweave import Limits

CASES = load("scripts.toml") | load("forgiveness.toml")


@pytest.mark.parametrize("name", CASES)
async def test_case(engine, name):
    case = CASES[name]
    result = await engine.run(case["script"], limits=Limits(**case.get("limits", {})))
    assert list(faults(case, result.model_dump(mode="json"))) == []
    assert (await engine.run("return tools.add({a: 1, b: 2})")).value == 3
