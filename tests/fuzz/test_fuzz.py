"""A short, seeded run of each fuzzer. campaign.py runs them for longer."""

import pytest

from fuzz.campaign import TARGETS, campaign
from fuzz.codec import fuzz_codec

pytestmark = pytest.mark.slow

# Each of these once found a fault.
FOUND = {"sessions": [564, 5264], "journals": [664, 2074], "configs": [151, 5760], "patterns": [177], "filters": [163]}
# The cases of these take longest.
COUNTS = {"openapi": 60, "patterns": 100}


@pytest.mark.parametrize("target", TARGETS)
async def test_no_case_finds_a_fault(target):
    assert await campaign(target, [*range(COUNTS.get(target, 200)), *FOUND.get(target, [])]) == []


def test_the_codec_agrees_with_quickjs_under_sanitizers(tmp_path):
    fuzz_codec(tmp_path, "-seed=1", "-runs=10000")
