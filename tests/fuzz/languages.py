"""Odd text for the small languages: written calls, CSV, dates, conditions, patterns and the record's filters."""

import csv
import io
import json
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from fuzz.mutation import ODD_VALUES, mutate_bytes
from patterns.test_against_re2 import LETTERS, PIECES
from toolweave import Limits, Tool, UsageError
from toolweave._audit import index, searching
from toolweave._audit.filters import FILTER_NAMES, folded, read_filter
from toolweave._audit.summaries import summarise
from toolweave._core.recorded import RecordedRuns
from toolweave._sessions.session import session_state
from toolweave._storage.interface import RunKey
from toolweave_bridge import slicing
from toolweave_bridge.policy.cel.errors import InvalidExpression, Unevaluable
from toolweave_bridge.policy.conditions import Expression
from toolweave_bridge.policy.links import links
from toolweave_bridge.policy.variables import variables_for
from toolweave_bridge.regex.automaton import Search
from toolweave_bridge.regex.matching import Regex
from toolweave_bridge.regex.syntax import parse

_LIMITS = Limits(timeout=20)
# Of processor time, so that a busy machine fails nothing. Work should pause every few milliseconds.
_LONGEST_STRETCH = 0.5


def _mangled(random, texts, words):
    donors = [text.encode() for text in texts]
    return mutate_bytes(random, random.choice(donors), donors, [word.encode() for word in words]).decode(
        errors="replace"
    )


def _strung(random, pieces, most):
    return "".join(random.choices(pieces, k=random.randint(0, most)))


def _pausing(work, *arguments):
    """Do sliced work, and fail if it goes on for long between two checkpoints."""
    times = [time.thread_time()]
    own = slicing._slice

    def note():
        times.append(time.thread_time())
        own.until = time.perf_counter() + 0.004

    try:
        with patch.object(own, "until", 0), patch.object(own, "on_end", note):
            return work(*arguments)
    finally:
        longest = max(after - before for before, after in pairwise([*times, time.thread_time()]))
        assert longest < _LONGEST_STRETCH, (longest, repr(arguments)[:200])


async def _value(engine, code, **inputs):
    result = await engine.run(code, inputs=inputs, limits=_LIMITS)
    assert not result.error, (inputs, result.error)
    return result.value


_LITERALS = r"""1 -1 1.5 -0 1e21 0x10 2**53 1n NaN "1" "" "\ud800" `a` `${x}` true null undefined x x.y -x +"1" !0 /a/
    (x?1:"a") (x||2) (0,1) (()=>1) [] [,1] [...[1]] {} {a:1}"""
_KEYS = ["a", "a", "b", "b", '"a"', "['b']", "[key]", "c", "1", "__proto__", "toJSON"]
_MARKS = "( ) { } [ ] , : ... ?. ` ${ => ; = tools. await get \\"


def _written(random, depth):
    if not depth or random.random() < 0.1:
        return random.choice(_LITERALS.split())
    members = [f"{key}: {_written(random, random.choice([0, 0, depth - 1]))}" for key in random.sample(_KEYS, 2)]
    members += random.sample(
        ["a: 1", "b: 2", "...rest", "b", "get a() { return 1 }", "...{a: 1}"], random.randint(0, 3)
    )
    return "{" + ", ".join(random.sample(members, len(members))) + "}"


async def written_call(engine, random, folder):
    """A call that `toolweave check` says can never be valid does fail when it is made."""
    code = f"const x = 1, b = 2, key = 'a', rest = {{a: 1, b: 2}};\nawait tools.add({_written(random, 3)})"
    if is_mangled := random.random() < 0.4:
        code = _mangled(random, [code], _MARKS.split())
    found = await engine.check(code)
    assert not found.error or found.error.kind == "script", (code, found.error)
    if not is_mangled and not found.error:
        assert [tool.name for tool in found.tools] == ["add"], code
        assert not found.invalid or (await engine.run(code)).error, (code, found.invalid)


_CELLS = [*'ab1,;\t|"\n\r =-é😀\\', '""', "\r\n", "sep=", "\ufeff"]
_CSV = """
const {rows, text, mangled, delimiter, options} = inputs;
try { CSV.parse(mangled, options) } catch (error) { if (!/^(Syntax|Type|Range)Error$/.test(error.name)) throw error }
return [CSV.stringify(rows, {delimiter, escapeFormulas: false}), CSV.parse(text, {delimiter, header: false})];
"""


async def odd_csv(engine, random, folder):
    """Python's `csv` reads what we write, and we read what it writes."""
    delimiter, width = random.choice(",;\t|"), random.randint(1, 4)
    # Empty rows and empty last columns are dropped on purpose.
    rows = [["r", *(_strung(random, _CELLS, 4) for _ in range(width)), "z"] for _ in range(random.randint(1, 5))]
    quoting = random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(file := io.StringIO(newline=""), delimiter=delimiter, quoting=quoting).writerows(rows)
    text = file.getvalue()
    options = random.choice([{}, {}, {"header": False}, {"skip": 1}, {"delimiter": random.choice(_CELLS)}])
    inputs = {"rows": rows, "text": text, "delimiter": delimiter, "options": options}
    written, read = await _value(engine, _CSV, mangled=_mangled(random, [text], [*_CELLS, "\0"]), **inputs)
    assert list(csv.reader(io.StringIO(written, newline=""), delimiter=delimiter)) == rows
    assert read == rows, (text, read)


_DATE_WORDS = "Z T + - : . , / ( ) UTC GMT PM Mar 0 24 60 99 +275760 -000000 2147483648"
_DIGITS = [0, 1, 3, 20, 21, 100, 101]
_OPTIONS = {
    **dict.fromkeys(["dateStyle", "timeStyle"], ("full", "long", "medium", "short")),
    **dict.fromkeys(["weekday", "era", "month", "compactDisplay"], ("long", "short", "narrow")),
    **dict.fromkeys(["year", "day", "hour", "minute", "second"], ("numeric", "2-digit")),
    **dict.fromkeys(["hour12", "useGrouping", "numeric", "ignorePunctuation"], (True, False)),
    **dict.fromkeys(["fractionalSecondDigits", "minimumIntegerDigits"], _DIGITS),
    **{f"{end}imum{kind}Digits": _DIGITS for end in ("min", "max") for kind in ("Fraction", "Significant")},
    "timeZone": ["Asia/Kolkata", "america/new_york", "+05:30", "-24:00", "Etc/GMT+12"],
    "timeZoneName": ["short", "long", "shortOffset", "longOffset"],
    "style": ["percent", "currency"],
    "currency": ["USD", "jpy", "XXX"],
    "notation": ["compact"],
    "roundingMode": ["ceil", "halfEven"],
    "sensitivity": ["base", "case"],
}
_DATES = """
const {sound, mangled, locale, number} = inputs, options = JSON.parse(inputs.options), time = Date.parse(mangled);
if (!Number.isNaN(time) && Date.parse(new Date(time).toISOString()) !== time) throw Error("No round trip");
for (const [Kind, value] of [[Intl.DateTimeFormat, time || number], [Intl.NumberFormat, number], [Intl.Collator]]) {
  let made, whole;
  try {
    made = new Kind(locale, options);
    whole = made.compare ? made.compare(mangled, sound[0]) : made.format(value);
  } catch (error) {
    if (error instanceof RangeError || /currency|Style/i.test(error.message)) continue;
    throw error;
  }
  made.resolvedOptions();
  const same = made.compare ? -made.compare(sound[0], mangled) : made.formatToParts(value).map(p => p.value).join("");
  const plain = text => String(text).replaceAll("\\u202f", " ");
  if (plain(same) !== plain(whole) || /undefined|NaN/.test(whole)) throw Error(`${whole} and ${same}`);
}
return sound.map(text => Date.parse(text));
"""


async def odd_date(engine, random, folder):
    """What Python writes is read as the same time. `Intl` refuses its options, or gives parts that make the whole."""
    seconds, zone = random.randint(-(2**34), 2**37), timezone(timedelta(minutes=15 * random.randint(-48, 56)))
    moment = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)).astimezone(zone)
    sound = [moment.isoformat(), str(moment), format_datetime(moment), f"{moment:%B %d, %Y %I:%M:%S %p %z}"]
    names = random.sample(list(_OPTIONS), random.randint(0, 5))
    options = {name: random.choice(ODD_VALUES if random.random() < 0.1 else _OPTIONS[name]) for name in names}
    inputs = {
        "mangled": _mangled(random, sound, _DATE_WORDS.split()),
        "locale": random.choice(["en-US", "en-GB", "en-CA", "sv-SE", _mangled(random, ["en-US-u-hc-h23"], "-ux")]),
        "number": random.choice([0, -0.5, 999.9995, 5e-324, 8.64e15, -8.64e15, 1.7e308, random.uniform(-1e7, 1e7)]),
    }
    assert await _value(engine, _DATES, sound=sound, options=json.dumps(options), **inputs) == [seconds * 1000] * 4


_TABLE = (Path(__file__).parents[1] / "policy" / "cel_expressions.txt").read_text(encoding="utf-8").splitlines()
_CONDITIONS = [one for line in _TABLE if line and not line.startswith("#") for one in line.split(" ;; ")]
_CEL_WORDS = r"""( ) [ ] { } . , ? : ! - + " ' r" b' \ \u ` // && in 1e999 0x 9u .a [0] .size() .json() links("""
_LINK_PIECES = r"""a é example .com . : / // \ @ http:// www. ]( ) ( < > " ' href= &#46; &#x &#99999999999; 1.2 ? _"""
_ANY_TOOL = Tool(name="any", handler=print)


async def odd_condition(engine, random, folder):
    """An expression is refused, has no value or has one. No text around a plain URL hides it from `links`."""
    text = _strung(random, [*_LINK_PIECES.split(), " ", "\n", "\u200b"], 8) * random.choice([1] * 20 + [3000])
    assert "https://a.example/b" in _pausing(links, f"{text} https://a.example/b {text}")
    arguments = {"i": 5, "z": 0, "f": 2.5, "s": text[:200], "l": [1, 2, 3], "m": {"a": 1}, "n": None, "b": True}
    source = _mangled(random, random.sample(_CONDITIONS, 3), _CEL_WORDS.split())
    with suppress(InvalidExpression, Unevaluable):
        expression = Expression(f"[{source}].size() > 0", "bool")
        assert _pausing(expression.evaluate, variables_for(_ANY_TOOL, arguments, None)) in (True, False)


def _search_both_ways(pattern, text):
    try:
        tree = parse(pattern)
    except ValueError:
        return
    # The most that `grep` takes.
    if tree.size <= 50_000:
        assert Regex(tree).is_in(text, slicing.checkpoint) == Search(tree, slicing.checkpoint).finds_in(text), pattern


async def large_pattern(engine, random, folder):
    """Long and deep patterns are refused or searched, with pauses, and both ways of searching agree."""
    piece, count = _strung(random, PIECES, 3), random.choice([1, 30, 99, 199, 1000, 4000])
    opening, closing = random.choice([("", ""), ("", ""), ("(", ")*"), ("(a|", ")"), ("(", "b){1}")])
    inner = opening * count + piece + closing * count if opening else piece * count
    pattern = random.choice(["", "(?i)"]) + random.choice(["{}", "{}", "[{}]", "({}){{9}}"]).format(inner)
    _pausing(_search_both_ways, pattern[:8192], _strung(random, LETTERS, 20))


_TYPED = {
    "principal": ["ann", "user=ann, team=eu", '{"user": "ann", "n": [1.5]}'],
    "tool": ["echo", "e[a-d]h?*"],
    "status": ["completed", "ok"],
    "text": ['"value": "a"', "a OR b*"],
    **dict.fromkeys(["since", "until"], ("2027-01-31", "9999-12-31 23:59:59-23:00", "0001-01-01T00:00+01", "1.5h")),
    **dict.fromkeys(["session", "run"], ("s",)),
}
_FILTER_WORDS = [
    *"\"'*?[]{}^:=,()-+%_\\\0 aAßİﬃ京😀\u0301\ufffd\uffff",
    " NEAR ",
    " AND ",
    "1e999",
    "\\ud800",
    "[" * 400,
]


async def odd_filter(engine, random, folder):
    """A filter is refused or gives a query that SQLite takes, and any part of an argument finds its call."""
    value = _strung(random, [word for word in _FILTER_WORDS if len(word) < 9], 6)
    session = await engine.session(principal={"user": "ann", "team": "eu"})
    await engine.run("await tools.echo(inputs)", inputs={"value": value}, session=session, run_id="r")
    history = await RecordedRuns(session_state(session)).history("r")
    run = await summarise(key := RunKey("s", "r"), history, is_running=False)
    with closing(index.Index(None)) as opened:
        await opened.run(index.write, [index.Update(key, "", "", run)], {})
        for _ in range(10):
            names = random.sample(FILTER_NAMES, random.randint(1, 2))
            with suppress(UsageError):
                wanted = read_filter({name: _mangled(random, _TYPED[name], _FILTER_WORDS) for name in names})
                await opened.run(searching.runs, wanted, None, 10)
                await opened.run(searching.spending, wanted)
        part = value[random.randint(0, len(value)) :][: random.randint(1, 6)]
        # An accent that is parted from its letter folds otherwise.
        if folded(part) in folded(value):
            assert await opened.run(searching.count, "record", read_filter({"text": part}), 9) == 1, (value, part)
