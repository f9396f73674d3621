"""What the model reads of output that is too long, of base64, and of files."""

import base64
import json
import random
import re

import pytest

from cases.fixtures import TOOLS as TOOLS
from toolweave import Limits

NOISE = random.Random(17).randbytes(6000)


async def test_a_little_past_the_budget_fills_it(engine):
    text = (await engine.run("return tools.rows({n: 400})")).text
    assert 36_000 < len(text) <= 40_000 and "400 items in all" in text and "was cut" in text


@pytest.mark.parametrize(
    ("code", "mentions"),
    [
        ("return tools.rows({n: 949})", ['"user":{"login":"u0"}', "949 items in all"]),
        ("return (await tools.rows({n: 5000})).map(row => row.title).join('\\n')", ["5,000 lines", "issue 4999"]),
        (
            "for (const row of await tools.rows({n: 949})) text(row); return 'a b '.repeat(600)",
            ["949 items", "a b " * 600],
        ),
        ("for (let n = 0; n < 99; n++) text(`${n} `.repeat(999))", ["98 items", "98 98"]),
    ],
)
async def test_far_past_the_budget_gives_a_preview(engine, code, mentions):
    text = (await engine.run(code)).text
    assert len(text) < 5000 and [part for part in [*mentions, "preview", "`file("] if part not in text] == []
    assert "store(" not in text and "readOutput" not in text


async def test_what_fits_beside_a_preview_stays_whole(engine):
    text = (await engine.run("text('a b '.repeat(2000)); text(await tools.rows({n: 949})); return 7")).text
    _, whole, preview, value, _ = text.split("\n")
    assert (whole, json.loads(preview)[-1], value) == ("a b " * 2000, "…949 items in all", "7")
    assert len(preview) <= 2000


async def test_the_next_script_hands_over_what_was_previewed(engine):
    session = await engine.session()
    first = await engine.run("return tools.rows({n: 949})", session=session)
    [reading] = re.findall(r"`(await readOutput.*?)`", first.text)
    second = await engine.run(f'file("rows.json", JSON.stringify(({reading}).value))', session=session)
    assert "`store(" in first.text and json.loads(base64.b64decode(second.output[0].data)) == first.value


@pytest.mark.parametrize("offset", [0, 1, 200, 255, 700])
@pytest.mark.parametrize("encoder", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
@pytest.mark.parametrize("code", ["return inputs.text", "return inputs", "throw inputs.text"])
async def test_long_base64_is_not_read_out(engine, code, encoder, offset):
    encoded = encoder(NOISE).decode()
    text = (await engine.run(code, inputs={"text": f"{'.' * offset}data:;base64,{encoded} end"})).text
    assert len(text) < offset + 500 and f"base64,{encoded[:24]}…[" in text and " end" in text


@pytest.mark.parametrize(
    "text",
    [
        NOISE.hex(),
        str(7**2000),
        "ACGTacgtNN" * 200,
        base64.b64encode(NOISE[:600]).decode() + " and more" * 99,
        "\n".join(f"/Users/Ann/Projects/{'very-long-folder/' * 4}File{number}" for number in range(99)),
    ],
    ids=["hex", "digits", "gene", "short", "paths"],
)
async def test_other_long_words_are_read_out(engine, text):
    assert (await engine.run("return inputs.text", inputs={"text": text})).text == f"Script completed\n{text}"


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        ('"é,b\\r\\n1,2\\r\\n"', "11 bytes]\n  é,b\n  1,2"),
        ('"a\\n".repeat(4)', "8 bytes]\n  a\n  a\n  a\n  …"),
        ('"a" + "€".repeat(1e6)', f"3,000,001 bytes]\n  a{'€' * 119}…"),
        ("new Uint8Array([31, 139, 8, 0])", "4 bytes]"),
        ("new Uint8Array(9000)", "9,000 bytes]"),
    ],
)
async def test_a_file_is_shown_by_its_name_its_size_and_its_first_lines(engine, data, shown):
    assert (await engine.run(f'file("a", {data})')).text == f"Script completed\n[file: a, {shown}"


async def test_many_files_are_counted(engine):
    code = "for (let n = 0; n < 500; n++) file(`${n}.txt`, 'a b '.repeat(250)); return tools.rows({n: 949})"
    text = (await engine.run(code, limits=Limits(output_tokens=500))).text
    assert len(text) <= 2000 and "[file: 9.txt, 1,000 bytes]\n[and 490 more, of 490,000 bytes in all]" in text
