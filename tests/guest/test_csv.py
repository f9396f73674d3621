"""`CSV.parse` on files as people save them, and `CSV.stringify` against Python's csv module."""

import csv
import io
import random
import re

import pytest

from guest.levels import run_at_level_1

ROWS = [{"id": "007", "name": "Zoë"}, {"id": "8", "name": "Bo"}]
CLEAN = "id,name\n007,Zoë\n8,Bo\n"


async def parse(engine, text, options="{}"):
    return await engine.run(f"CSV.parse(inputs.text, {options})", inputs={"text": text})


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", delimiter) for delimiter in [",", ";", "\t", "|", ", "]),
        *(CLEAN.replace("\n", ending) for ending in ["\r\n", "\r", "\r\r\n", ",\n", ",,\n", "\n,\n", "\n \n"]),
        *(start + CLEAN for start in ["\ufeff", "\n\n", "sep=,\r\n", '\ufeff"sep=,"\n']),
        *(CLEAN + end for end in ["\x1a", ",,,\n", '"",""\n']),
        CLEAN.strip(),
        "sep=:\nid:name\n007:Zoë\n8:Bo",
        "id,name\n007,Zoë,\n8,Bo,\n",
        "id,name,\n007,Zoë\n8,Bo,\n",
        ",id,,name\n,007,,Zoë\n,8,,Bo\n",
        " id ,name\xa0\n007,Zoë\n8,Bo\n",
        '"id", "name"\n"007", "Zoë" \n8,"Bo"',
        "id;name\n;;;\n007;Zoë\n8;Bo\n;;;\n",
    ],
)
async def test_a_file_gives_the_same_however_it_was_saved(engine, text):
    result = await parse(engine, text)
    assert result.value == ROWS, result.text
    assert "CSV.parse:" not in result.text


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("", []),
        ("a,b\n", []),
        ("a;b\n1,5;2,25\n", [{"a": "1,5", "b": "2,25"}]),
        ('a,"b;c"\n1,"2;3"\n', [{"a": "1", "b;c": "2;3"}]),
        ("__proto__,2024,a\n1,2,3\n", [{"__proto__": "1", "2024": "2", "a": "3"}]),
        (",a\n0,x\n", [{"": "0", "a": "x"}]),
        ('a\na\n"b, c"\n""\nd; e\n', [{"a": "a"}, {"a": "b, c"}, {"a": ""}, {"a": "d; e"}]),
        ('a,b\n5" disk,"Big" Joe\n', [{"a": '5" disk', "b": '"Big" Joe'}]),
        ('a,b\n 1 ,"日本""\r\n語"\n', [{"a": " 1 ", "b": '日本"\r\n語'}]),
        ("ï»¿a,b\n1,2\n", [{"a": "1", "b": "2"}]),
    ],
)
async def test_cells_stay_as_they_are(engine, text, rows):
    assert (await parse(engine, text)).value == rows


@pytest.mark.parametrize(
    "title",
    ["Sales\n\n", "Sales,\n", "Sales,,,\n,,,\n", "Sales; 2024\r\n", "Sales, Q1, 2024\n", "# a\n# b\n", '"Sales\n'],
)
async def test_the_option_that_a_title_asks_for_mends_it(engine, title):
    [options] = re.findall(r"\{skip: [1-9]\}", (await parse(engine, title + CLEAN)).error.message)
    assert (await parse(engine, title + CLEAN, options)).value == ROWS


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("Sales,2024\n\nid,total\n1,5\n", 1, "{skip: 2}"),
        ("Details,Values\nname,score\na,1\nb,2\nc,3\n", 1, "{skip: 1}"),
        ("Contacts\n\nemail\na@b.c\n", 1, "{skip: 2}"),
        ('a,b\r\n"1\r\n",2\r\n3\r\n4,5', 4, "{header: false}"),
        ("a,b,c\n1,Lee, Jo,\n2,Bo,x\n", 2, "has 4 cells"),
        ("a,b,c\n2,Bo,x\n1,Lee, Jo,\n", 3, "has 4 cells"),
        ("a,b\n1,2\n3,4\n(2 rows)\n", 4, "text.slice(0, 12)"),
        ("a,b, a\n1,2,3\n", 1, "{header: false}"),
        ("a,b\n1,2\n\ufeffa,b\n3,4\n", 3, "repeats the header"),
        ("a,,c\n1,2,3\n", 2, "column 2"),
        ("item;price, EUR\nx;1,5\n", 1, '{delimiter: ";"}'),
        ("price\n1,5\n2,5\n", 1, '{delimiter: ";"}'),
        ('a,b\n1,2\n3,"x\n4,y\n', 3, "never closes"),
        ('a,b\n1,"x\n2,"y"\n', 2, "doubled"),
        ('a,b\n1,"say \\"hi\\""\n', 2, "doubled"),
        (CLEAN.encode("utf-16").decode("utf-8", "replace"), 1, "utf-16le"),
        (CLEAN.encode("utf-16-be").decode("latin-1"), 1, "utf-16be"),
        (CLEAN.encode("utf-8-sig").decode("latin-1"), 1, '"utf-8"'),
        (CLEAN.encode("cp1252").decode("utf-8", "replace"), 2, "windows-1252"),
        ('[{"a": 1, "b": 2}]', 1, "JSON.parse"),
        ("| a | b |\n|---|---|\n| 1 | 2 |\n", 1, "Markdown"),
        ("```csv\na\n1\n```", 1, "fence"),
    ],
)
async def test_what_could_be_misread_names_its_line_and_what_mends_it(engine, text, line, advice):
    message = (await parse(engine, text)).error.message
    assert f"CSV line {line} " in message
    assert advice in message


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("a,b\nx,1\ny,2\nTotal,3\n", ".slice(0, -1)"),
        ("a,b\n,kg\nx,1\ny,2\nz,3\n", "row of units"),
        (CLEAN.encode().decode("latin-1"), "Latin-1"),
    ],
)
async def test_a_slight_doubt_is_a_note(engine, text, note):
    result = await parse(engine, text)
    assert len(result.value) == text.count("\n") - 1
    assert note in result.text


async def test_a_header_above_short_rows_is_not_taken_for_a_title(engine):
    assert "skip" not in (await parse(engine, "a,b,c\n1,2\n3,4\n")).error.message


async def test_arrays_may_be_ragged(engine):
    result = await parse(engine, "Title\na;b\n1,5;2\n3;4;5\n", "{header: false}")
    assert result.value == [["Title"], ["a", "b"], ["1,5", "2"], ["3", "4", "5"]]


async def test_rows_share_a_shape_but_not_their_changes(engine):
    code = r'const rows = CSV.parse("a,b\n1,2\n3,4\n5,6"); delete rows[0].a; rows[1].c = 7; return rows'
    assert (await engine.run(code)).value == [{"b": "2"}, {"a": "3", "b": "4", "c": 7}, {"a": "5", "b": "6"}]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("parse({content: []})", "`.data`"),
        ("parse(new Uint8Array(1))", "TextDecoder"),
        ("parse(Promise.resolve())", "await"),
        ("parse('', {columns: true})", "first row names"),
        ("parse('', {dynamicTyping: true})", "Number(cell)"),
        ("parse('', {header: ['a']})", "true or false"),
        ("parse('', {delimiter: '||'})", "one character"),
        ("parse('', {skip: -1})", "count of lines"),
        ("parse('', ';')", "{delimiter, header, skip}"),
        ("parse('a;b\\n1;2', {delimiter: ','})", '{delimiter: ";"}'),
        ("stringify({a: 1})", "array of rows"),
        ("stringify([{a: 1}, [1]])", "row 1 is an array"),
        ("stringify([], {columns: []})", "their keys"),
        ("stringify([{a: Promise.resolve()}])", "await"),
    ],
)
async def test_a_wrong_argument_says_what_is_right(engine, call, advice):
    assert advice in (await engine.run(f"CSV.{call}")).error.message


async def test_values_of_any_kind_and_keys_that_differ(engine):
    code = "CSV.stringify([{a: null, b: 2n ** 64n}, {constructor: new Date(0), a: [1, 2], b: false}])"
    written = 'a,b,constructor\r\n,18446744073709551616,\r\n"[1,2]",false,1970-01-01T00:00:00.000Z\r\n'
    assert (await engine.run(code)).value == written


async def test_formulas_are_escaped_and_numbers_are_not(engine):
    formulas, others = ["=1+1", "+a", "-1+2", "@a", "\t=1", " =1", "-1e"], ["-5", "+1.5e3", "-1,5%", "-", "a=b"]
    written = (await engine.run("CSV.stringify([inputs.row])", inputs={"row": formulas + others})).value
    assert next(csv.reader([written])) == [f"'{formula}" for formula in formulas] + others


@pytest.mark.parametrize("delimiter", ",;\t|")
async def test_generated_tables_cross_to_python_and_back(engine, delimiter):
    rng, tables, theirs = random.Random(delimiter), [], []
    for _ in range(300):
        pieces = [*',;\t|"\r\n a=é', "a cell that is longer than a vector", *rng.choice(["", "語😀"])]
        names = [f"{n}{rng.choice(pieces)}x" for n in "abcd"[: rng.randint(1, 4)]]
        rows = [{name: "".join(rng.choices(pieces, k=rng.randint(0, 4))) for name in names} for _ in range(4)]
        tables.append(rows)
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter).writerows([names, *(row.values() for row in rows)])
        theirs.append(out.getvalue())
    code = """const {tables, theirs, delimiter} = inputs;
        const written = tables.map(rows => CSV.stringify(rows, {delimiter, escapeFormulas: false}));
        return [written, written.map(text => CSV.parse(text)),
          theirs.map(text => CSV.parse(text, {delimiter, header: false}))]"""
    result = await engine.run(code, inputs={"tables": tables, "theirs": theirs, "delimiter": delimiter})
    assert result.ok, result.text
    written, ours, from_python = result.value
    assert [list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter)) for text in written] == tables
    assert ours == tables
    for rows, arrays in zip(tables, from_python, strict=True):
        filled = [list(row.values()) for row in rows if "".join(row.values()).strip(" \t")]
        assert [cells for cells in arrays[1:] if "".join(cells).strip(" \t")] == filled


async def test_a_run_of_level_1_has_none(engine):
    assert await run_at_level_1(engine, '"CSV" in globalThis') is False
