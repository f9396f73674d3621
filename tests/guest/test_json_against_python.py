"""Values keep their meaning between Python's `json` and the guest, in both directions."""

import json
import random

import pytest

from guest.documents import SAFE, Documents, as_doubles

SEEDS = range(3)


async def value_of(engine, code, **inputs):
    result = await engine.run(code, inputs=inputs)
    assert result.ok, result.error
    return result.value


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("reviver", ["undefined", "(key, value) => value"])
async def test_parse(engine, seed, reviver):
    documents = Documents(seed, large_integers=True)
    texts = [documents.text() for _ in range(500)]
    values = await value_of(engine, f"return inputs.texts.map((text) => JSON.parse(text, {reviver}))", texts=texts)
    for text, value in zip(texts, values, strict=True):
        assert as_doubles(value) == as_doubles(json.loads(text)), text


@pytest.mark.parametrize("seed", SEEDS)
async def test_values_cross_the_bridge_both_ways(engine, seed):
    documents = Documents(seed, large_integers=True)
    values = [documents.value() for _ in range(500)]
    code = "store('kept', await tools.echo({value: inputs.values})); return load('kept')"
    assert as_doubles(await value_of(engine, code, values=values)) == as_doubles(values)


@pytest.mark.parametrize("seed", SEEDS)
async def test_decimals_round_to_the_nearest_double(engine, seed):
    documents = Documents(seed)
    texts = [documents.decimal_text() for _ in range(20_000)]
    numbers = await value_of(engine, "return JSON.parse(`[${inputs.texts}]`)", texts=texts)
    assert [text for text, number in zip(texts, numbers, strict=True) if number != float(text)] == []


@pytest.mark.parametrize("seed", SEEDS)
async def test_doubles_are_written_in_their_shortest_digits(engine, seed):
    def digits(text):
        return text.partition("e")[0].replace(".", "").strip("-0")

    documents = Documents(seed)
    numbers = [documents.double() for _ in range(10_000)]
    texts = await value_of(engine, "return inputs.numbers.map((n) => JSON.stringify(n))", numbers=numbers)
    pairs = zip(numbers, texts, strict=True)
    assert [(n, text) for n, text in pairs if float(text) != n or digits(text) != digits(repr(n))] == []


@pytest.mark.parametrize("reviver", ["undefined", "(key, value) => value"])
@pytest.mark.parametrize("number", [SAFE, -SAFE, SAFE + 1, -SAFE - 1, 2**64, 2**64 + 1, 10**400])
async def test_a_large_integer_is_a_bigint_with_the_same_digits(engine, number, reviver):
    code = f"const n = JSON.parse('{number}', {reviver}); return [typeof n, JSON.stringify(n, {reviver}, 1), n]"
    assert await value_of(engine, code) == ["bigint" if abs(number) > SAFE else "number", str(number), number]


@pytest.mark.parametrize("others", [0, 20])
async def test_a_reviver_sees_the_last_value_and_source_of_a_repeated_key(engine, others):
    between = "".join(f'"k{n}": 0, ' for n in range(others))
    text = f'{{"a": {2**64}, {between}"a": {2**64 + 1}}}'
    code = "return JSON.parse(inputs.text, (key, value, {source}) => key === 'a' ? [value, source] : value).a"
    assert await value_of(engine, code, text=text) == [2**64 + 1, str(2**64 + 1)]


async def test_half_a_surrogate_pair_crosses_as_a_replacement_character(engine):
    code = r"return await tools.echo({value: {'\ud800': ['a\udc00', '\ud83d\ud83d\ude00']}})"
    assert await value_of(engine, code) == {"\ufffd": ["a\ufffd", "\ufffd😀"]}


async def test_nesting_limit(engine):
    nest = "let value = 0; for (let i = 0; i < inputs.depth; i++) value = [value]; return value"
    assert json.dumps(await value_of(engine, nest, depth=200)) == "[" * 200 + "0" + "]" * 200
    assert "200 levels" in (await engine.run(nest, inputs={"depth": 201})).error.message


@pytest.mark.parametrize("seed", SEEDS)
async def test_strings_that_are_dense_with_quotes(engine, seed):
    chance = random.Random(seed)
    alphabets = ['"', '"a', '"aaaa', '"""aaaaaaaaaaaa\\', '"""aaaaaaaaaaaa\né', '"""aaaaaaaaaaaa😀']
    values = ["".join(chance.choices(chance.choice(alphabets), k=chance.randrange(150))) for _ in range(3000)]
    assert await value_of(engine, "return inputs.values", values=values) == values
