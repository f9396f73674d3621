"""The stemmer, which is pure Python, against Snowball's own C."""

import re
import sysconfig
from pathlib import Path

import pytest
import Stemmer

from toolweave_bridge.search import terms

SUFFIXES = "s es ies ed eed ing ingly ly y er ness ful ation ational izer iveness ibility ement ogist icate"


def standard_library_words():
    files = Path(sysconfig.get_path("stdlib")).glob("*.py")
    return {word for file in files for word in re.findall(r"[^\W\d_]+", file.read_text("utf-8").casefold())}


def find_differences(words):
    stem = Stemmer.Stemmer("english", 0).stemWord
    return [word for word in words - terms._STOP_WORDS if terms._terms_of(word) != (stem(word),)]


def test_real_words_have_the_same_stems():
    words = standard_library_words() | {"naïvely", "cafés", "данные", "skies", "dying", "y" * 50, "2024"}
    assert len(words) > 10_000
    assert find_differences(words) == []


@pytest.mark.slow
def test_words_with_each_suffix_have_the_same_stems():
    words = sorted(standard_library_words())[::4]
    assert find_differences({word + suffix for word in words for suffix in SUFFIXES}) == []
