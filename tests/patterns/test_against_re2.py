"""Our regular expressions take and refuse the patterns that RE2 does, and find what it finds, by both of their ways."""

import random
import time

import pytest
import re2

from toolweave_bridge.regex.automaton import Search
from toolweave_bridge.regex.matching import Regex
from toolweave_bridge.regex.syntax import parse

# The Kelvin sign, the long s and the three sigmas fold in more ways than one.
FOLDING = "kKs\u212a\u017f\u03a3\u03c3\u03c2"
WORDS = r"""
    \d \D \w \W \s \S \b \B \A \z \Z \n \t \v \0 \1 \12 \141 \8 \x61 \x6 \x{e9} \x{d800} \x{110000} \. \- \] \_
    \é \e \< \Q \E \Q.*\E \pL \PL \p{Lu} \p{^Ll} \P{^N} \p{Greek} \p{Han} \pC \p{Cs} \p{Any} \p{Nope} \p{} \p
    (?i) (?-i) (?s) (?m) (?U) (?i: (?ms-i: (?: (?) (?-) (?x) (?= (?<= (?<! (?P<n> (?<m> (?P< (?P=n)
    {2} {0} {1,} {0,2} {2,1} {,2} {01} {40} {1001} *? [^ [a-k] [^a-k] [k-a] [^\W] [a-] [\d-z] && --
    [[:alpha:]] [[:^space:]] [:upper:] [[:word:][:punct:]] [[:nope:]] [^[:lower:]] []a] [^]]
"""
PIECES = [*FOLDING, *"abß_1 -é\n.^$|||((()))**+??[[]]{},:\\&~#😀", *WORDS.split()]
LETTERS = FOLDING + "aabbSß_1 -é\n\n\t\v.*[]{},:&~😀中\0\u0378\u0663"
REAL = [
    r"^[\w.+-]+@(?:[a-z0-9-]+\.)+[a-z]{2,}$",
    r"(?i)^\s*(select|with)\b[^;]*;?\s*$",
    r"^(\d{1,3}\.){3}\d{1,3}$",
    r"(^|/)\.\.(/|$)",
    r"^https://([a-z0-9-]+\.)*example\.com(:\d+)?(/|\z)",
    r"\b(?:\d[ -]*?){13,16}\b",
    r"(?m)^\s*(async )?def \w+\(.*\):$",
    r"^\p{Lu}\p{Ll}+( \p{Lu}\p{Ll}+)*$",
]
TEXTS = [
    *(
        "ann+x@mail.example.org",
        "ann@example.org\n",
        "añn@example.org",
        " SELECT 1;\n",
        "\u017felect 1",
        "select 1; drop",
    ),
    *(
        "10.0.0.1",
        "\u0661\u0660.0.0.1",
        "a/../b",
        "a..b",
        "https://a.example.com:8/",
        "https://example.com.evil.net",
        "",
    ),
    *("card 4111 1111 1111 1111.", "x = 1\n  async def f(a):\n", "def f():\r\n", "Émile Zola", "émile"),
]


def reference(pattern):
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error:
        return None


def compare(pattern, texts):
    """Say whether the pattern is valid."""
    if not (theirs := reference(pattern)):
        with pytest.raises(ValueError):
            parse(pattern)
        return False
    tree = parse(pattern)
    ours, search = Regex(tree), Search(tree, lambda: None)
    for text in texts:
        # RE2 also finds this place between the bytes of one character.
        if r"\B" not in pattern or text.isascii():
            found = bool(theirs.search(text.encode()))
            assert ours.is_in(text, lambda: None) == found, (pattern, text)
            assert search.finds_in(text) == found, (pattern, text)
    return True


@pytest.mark.parametrize("pattern", REAL)
def test_patterns_that_policies_and_searches_use(pattern):
    assert compare(pattern, TEXTS)
    assert {Regex(parse(pattern)).is_in(text, lambda: None) for text in TEXTS} == {True, False}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_generated_patterns(seed):
    chance, valid = random.Random(seed), 0
    for _ in range(6000):
        pattern = "".join(chance.choices(PIECES, k=chance.randint(1, 6)))
        letters = LETTERS + pattern.replace("\\", "") * 4
        valid += compare(pattern, ["".join(chance.choices(letters, k=chance.randint(0, 5))) for _ in range(12)])
    assert 1000 < valid < 5000


def test_a_long_text_is_searched_as_a_short_one_is():
    regex, filler = Regex(parse(r"(?i)\bsecret-\d{4}$")), "añ secret-123 " * 100_000
    assert len(filler) > regex.quick_length
    found = [regex.is_in(filler + end, lambda: None) for end in ("SECRET-1234", "secret-1234 ", "xsecret-1234")]
    assert found == [True, False, False]


def test_a_pattern_that_is_too_large_for_native_code_still_matches():
    regex = Regex(parse(r"^\pL{300}$"))
    assert regex.quick_length == 0
    assert [regex.is_in("é" * count, lambda: None) for count in (299, 300, 301)] == [False, True, False]


def test_a_hostile_search_can_be_stopped():
    regex, text = Regex(parse("a[ab]{900}c")), "".join(random.Random(1).choices("ab", k=10_000_000))
    pauses = iter(range(1000))

    def pause():
        if next(pauses, None) is None:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        regex.is_in(text, pause)


@pytest.mark.parametrize(
    "pattern",
    [
        "(?i)" + "[\0-\U0010ffff]?" * 1300,
        "(?i)[" + r"\p{Any}" * 1100 + "]",
        "(?i)" + r"\p{Cs}?" * 1100,
        "[" + "[:a" * 60_000 + "]",
    ],
    ids=["wide ranges", "one wide class", "surrogates", "unclosed names"],
)
def test_a_hostile_pattern_compiles_quickly(pattern):
    began = time.thread_time()
    assert Regex(parse(pattern)).is_in("a", lambda: None)
    assert time.thread_time() - began < 1


def test_one_step_through_many_states_pauses():
    pauses = []
    search = Search(parse("(a?){1000}" * 50), lambda: pauses.append(1))
    pauses.clear()
    assert search.finds_in("")
    assert len(pauses) > 10
