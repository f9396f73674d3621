"""Our CEL against `cel-expr-python`, by which the policies in stored journals were judged."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

import pytest
from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from toolweave import Tool
from toolweave_bridge.policy.cel import values
from toolweave_bridge.policy.cel.checking import check
from toolweave_bridge.policy.cel.errors import InvalidExpression, NotANumber, Unevaluable
from toolweave_bridge.policy.cel.evaluation import compile_tree
from toolweave_bridge.policy.cel.syntax import parse
from toolweave_bridge.policy.variables import variables_for

REFUSED, NO_VALUE, NAN = "refused at load", "no value", "NaN"
SMALL = {"i": 5, "z": 0, "f": 2.5, "s": "héllo", "l": [1, 2, 3], "m": {"a": 1, "a-b": 2}, "n": None, "b": True}
LARGE = {"big": 2**63, "j": list(range(9_999)), "k": list(range(10_000))}
REFERENCE = cel.NewEnv(variables={"args": cel.Type.DYN}, extensions=[ext_strings.ExtStrings()])
UNTYPED_TOOL = Tool(name="any", handler=print)
TYPE_NAMES = {"NULL": "null_type", "TIMESTAMP": values.TIMESTAMP.name, "DURATION": values.DURATION.name}


def type_name(reference_type):
    name = str(reference_type).partition("<")[0]
    return TYPE_NAMES.get(name, name.lower())


def from_reference(value):
    if isinstance(value, list):
        return [from_reference(item) for item in value]
    if isinstance(value, dict):
        return {key: from_reference(member) for key, member in value.items()}
    if isinstance(value, cel.Type):
        return values.CelType(type_name(value))
    return bytes(value) if isinstance(value, bytearray) else value


def from_ours(value):
    match value:
        case list() | values.LazyList():
            return [from_ours(item) for item in value]
        case values.Map():
            return {key: from_ours(value[key]) for key in value}
        case values.Timestamp(nanoseconds):
            return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=nanoseconds // 1000)
        case values.Duration(nanoseconds):
            return timedelta(microseconds=nanoseconds // 1000)
    return value


def by_reference(source, arguments):
    try:
        program = REFERENCE.compile(source)
    except RuntimeError:
        return REFUSED
    try:
        result = program.eval(data={"args": arguments})
        kind = type_name(result.type())
        return NO_VALUE if kind == "error" else (kind, from_reference(result.plain_value()))
    except (RuntimeError, UnicodeError):
        return NO_VALUE


def by_ours(source, arguments):
    try:
        check(tree := parse(source), ["args"])
    except InvalidExpression:
        return REFUSED
    try:
        value = compile_tree(tree, ["args"])(variables_for(UNTYPED_TOOL, arguments, None))
    except NotANumber:
        return NAN
    except Unevaluable:
        return NO_VALUE
    return values.type_of(value).name, from_ours(value)


def disagreements(sources, arguments, is_allowed=lambda ours, reference: False):
    outcomes = ((source, by_ours(source, arguments), by_reference(source, arguments)) for source in sources)
    return [(source, ours, other) for source, ours, other in outcomes if ours != other and not is_allowed(ours, other)]


@pytest.mark.slow
def test_the_table_of_expressions():
    lines = Path(__file__).with_name("cel_expressions.txt").read_text(encoding="utf-8").splitlines()
    sources = [source for line in lines if line and not line.startswith("#") for source in line.split(" ;; ")]
    for source in sources:
        # The reference converts every argument, so a long list is passed only where it is named.
        assert disagreements([source], SMALL | {name: LARGE[name] for name in LARGE if f"args.{name}" in source}) == []


@pytest.mark.parametrize(
    "source",
    [
        "",
        "'a\nb'",
        "'''a\r\nb\rc'''",
        "r'''a\r\nb'''",
        "\f1 // a\n+ 1",
        "\v1",
        "true" + " && true" * 2000,
        "(" * 30 + "1" + ")" * 30,
        "(" * 99 + "1" + ")" * 99,
        "1" + " + 1" * 30,
        "1" + " + 1" * 999,
        "9" * 5000,
    ],
    ids=lambda source: repr(source[:12]),
)
def test_line_breaks_and_long_sources(source):
    assert disagreements([source], SMALL) == []


@pytest.mark.parametrize(
    ("source", "reference", "ours"),
    [
        ('"abc".substring(1, 3)', NO_VALUE, ("string", "bc")),
        ("args.f + 1", NO_VALUE, ("double", 3.5)),
        ("1u - 2", REFUSED, ("int", -1)),
        ("1 == 1.0", REFUSED, ("bool", True)),
        ("int(true)", REFUSED, ("int", 1)),
        ('double("nan") > 1.0', ("bool", False), NAN),
        ("0.0 / 0.0 == 0.0", ("bool", False), NAN),
    ],
)
def test_where_we_differ_on_purpose(source, reference, ours):
    assert (by_reference(source, SMALL), by_ours(source, SMALL)) == (reference, ours)


# A capital between angle brackets is a place for an expression of that kind. The first line of each kind has no places.
GRAMMAR = {
    "I": """0 ; 1 ; 2 ; 3 ; -1 ; 7 ; 9223372036854775807 ; -9223372036854775808 ; args.i ; args.z ; args.m.a ; args.q
        (<I> + <I>) ; (<I> - <I>) ; (<I> * <I>) ; (<I> / <I>) ; (<I> % <I>) ; -(<I>) ; size(<S>) ; <L>.size() ; <L>[<I>]
        <S>.indexOf(<S>) ; <S>.indexOf(<S>, <I>) ; <S>.lastIndexOf(<S>)
        <S>.lastIndexOf(<S>, <I>) ; int("" + <S>) ; <M>[<S>]
        <M>.a ; (<B> ? <I> : <I>) ; int(<T>) ; <T>.getFullYear(<Z>) ; <T>.getMonth(<Z>)
        <T>.getDate() ; <P>.getMinutes()
        <T>.getDayOfYear(<Z>) ; <T>.getDayOfWeek(<Z>) ; <T>.getDayOfMonth(<Z>)
        <T>.getHours(<Z>) ; <T>.getSeconds()""",
    "B": """true ; false ; args.b ; has(args.i) ; has(args.q)
        (<B> && <B>) ; (<B> || <B>) ; !(<B>) ; (<I> < <I>) ; (<I> >= <I>) ; (<I> == <I>) ; (<S> <= <S>) ; (<S> != <S>)
        (<L> == <L>) ; (<M> == <M>) ; (<I> in <L>) ; (<S> in <M>) ; (<T> > <T>) ; (<P> < <P>) ; <S>.contains(<S>)
        <S>.startsWith(<S>) ; <S>.endsWith(<S>) ; <S>.matches(<S>) ; <L>.all(x, <I> / x > <I>) ; <L>.exists(x, x == <I>)
        <L>.exists_one(x, x > <I> || <B>) ; <M>.exists(k, k == <S>) ; (type(<I>) == type(<S>)) ; (dyn(<I>) == <S>)""",
    "S": """"" ; "a" ; "l" ; "a,b,a" ; " Aé " ; "12" ; "😀a" ; "^.a*$" ; args.s
        (<S> + <S>) ; string(<I>) ; string(<T>) ; string(<P>) ; <S>.charAt(<I>) ; <S>.substring(<I>) ; <S>.trim()
        (<S> + "...").substring(<I>, <I> % 3) ; <S>.replace(<S>, <S>)
        <S>.replace(<S>, <S>, <I>) ; <S>.split(<S>).join("|")
        <S>.split(<S>, <I>).join(<S>) ; <S>.lowerAscii() ; <S>.upperAscii() ; <S>.reverse() ; strings.quote(<S>)
        "%s %d %x".format([<L>, <I>, <S>]) ; "%s %s %s".format([<M>, <T>, <P>]) ; string(bytes(<S>))""",
    "L": """[1] ; [0, 2, 2] ; args.l
        [<I>, <I>] ; (<L> + <L>) ; <L>.map(x, x * <I>) ; <L>.filter(x, x != <I>)
        <L>.map(x, <B>, x) ; (<B> ? <L> : <L>)""",
    "M": """{"a": 1} ; args.m
        {<S>: <I>} ; {"a": <I>, "l": <I>}""",
    "T": """timestamp(0) ; timestamp("2024-02-29T23:30:00.25-02:00") ; timestamp("1999-12-31T23:59:59Z")
        timestamp(<I>) ; (<T> + <P>) ; (<T> - <P>)""",
    "P": """duration("1h") ; duration("-90.5s") ; duration("4000h3ms")
        (<T> - <T>) ; (<P> + <P>) ; (<P> - <P>)""",
    "Z": '''"UTC" ; "Asia/Kolkata" ; "America/Los_Angeles" ; "-03:30"
        "+14:00"''',
}
OTHER_NUMBERS = """0.0 ; 0.1 ; -2.5 ; 1e19 ; 3.0 ; args.f ; 0u ; 2u ; 18446744073709551615u
    double(<I>) ; uint(<I>) ; int(<I>) ; dyn(<I>) ; double(string(<I>))"""


def generate(random, grammar, kind, depth, slips):
    """Make an expression. `slips` is the chance that a place gets the wrong kind."""
    leaves, *others = grammar[random.choice(list(grammar)) if random.random() < slips else kind].split("\n")
    forms = " ; ".join(others) if depth and random.random() < 0.8 else leaves
    form = random.choice(forms.split(" ; ")).strip()
    return re.sub(r"<([A-Z])>", lambda place: generate(random, grammar, place[1], depth - 1, slips), form)


def generated(seed, grammar, kinds, slips, count=1500):
    random = Random(seed)
    return [generate(random, grammar, random.choice(kinds), random.randint(1, 3), slips) for _ in range(count)]


@pytest.mark.parametrize("slips", [0, 0.15])
def test_generated_expressions_with_one_type_of_number(slips):
    sources = generated(1, GRAMMAR, "IIBBSSLMTP", slips)
    assert disagreements(sources, SMALL) == []
    assert sum(isinstance(by_ours(source, SMALL), tuple) for source in sources[:200]) > 80


def with_other_numbers():
    (leaves, *forms), (more_leaves, more_forms) = GRAMMAR["I"].split("\n"), OTHER_NUMBERS.split("\n")
    return GRAMMAR | {"I": "\n".join([f"{leaves} ; {more_leaves}", forms[0], more_forms])}


def test_what_has_a_value_with_mixed_numbers_keeps_it():
    def is_allowed(ours, reference):
        return reference == REFUSED or ours == NAN or (reference == NO_VALUE and ours != REFUSED)

    assert disagreements(generated(2, with_other_numbers(), "IIBS", 0, 3000), SMALL, is_allowed) == []
