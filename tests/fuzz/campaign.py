"""Fuzz one target for a time, from the tests folder: python -m fuzz.campaign TARGET SECONDS [FIRST_SEED]"""

import asyncio
import itertools
import sys
import time
import traceback
import warnings
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from cases.fixtures import TOOLS
from fuzz import documents, files, frames, languages, scripts
from fuzz.codec import fuzz_codec
from toolweave import Engine, Tool

TARGETS = {
    "frames": frames.lying_worker,
    "scripts": scripts.mangled_script,
    "sessions": files.damaged_session,
    "journals": files.damaged_journal,
    "policies": files.damaged_policy,
    "openapi": documents.damaged_openapi,
    "saved": documents.damaged_saved_script,
    "instructions": documents.damaged_instructions,
    "images": documents.damaged_image,
    "configs": documents.damaged_config,
    "calls": languages.written_call,
    "csv": languages.odd_csv,
    "dates": languages.odd_date,
    "conditions": languages.odd_condition,
    "patterns": languages.large_pattern,
    "filters": languages.odd_filter,
}


async def campaign(name, seeds):
    """Give the first seed and traceback for each place that raised, in a case or behind its back."""
    faults, case = {}, None

    def note(error):
        place = traceback.extract_tb(error.__traceback__)[-1:]
        faults.setdefault(str(place), f"Seed {case}: {''.join(traceback.format_exception(error, limit=-4))}")

    loop = asyncio.get_running_loop()
    earlier = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, context: note(context.get("exception") or RuntimeError(context["message"])))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        async with Engine(tools=[*TOOLS, Tool(name="paid", handler=lambda: None, cost=0.01)]) as engine:
            for case in seeds:
                with TemporaryDirectory() as folder:
                    try:
                        await asyncio.wait_for(TARGETS[name](engine, Random(case), Path(folder)), 60)
                    except Exception as error:
                        note(error)
    loop.set_exception_handler(earlier)
    return list(faults.values())


def main(name, seconds, first="0"):
    if name == "codec":
        with TemporaryDirectory() as folder:
            return fuzz_codec(Path(folder), f"-max_total_time={seconds}", f"-artifact_prefix={Path.cwd()}/")
    counter, deadline = itertools.count(int(first)), time.monotonic() + float(seconds)
    faults = asyncio.run(campaign(name, itertools.takewhile(lambda _: time.monotonic() < deadline, counter)))
    print(*faults, f"{name}: {next(counter) - int(first) - 1:,} cases, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
