"""Run a script as the release of level 1 did."""

from functools import partial

import pytest

from toolweave._core.spec import RunSpec
from toolweave._journal import lines


async def run_at_level_1(engine, code, **options):
    """Give the script's value or its error's message, having checked that a replay gives the same."""
    session = await engine.session()
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr(lines, "LEVEL", 1)
        earlier.setattr("toolweave._core.manager.RunSpec", partial(RunSpec, older_level=1))
        ran = await engine.run(code, session=session, **options)
    replayed = await engine.replay(ran.run_id, session=session)
    assert (replayed.ok, replayed.value) == (ran.ok, ran.value)
    return ran.value if ran.ok else ran.error.message
