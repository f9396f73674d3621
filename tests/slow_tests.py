"""A pytest plugin that runs the slow tests only with `--slow`, and keeps the rest free of other programs."""

import os
import sys
from pathlib import Path

import pytest

# What a fresh machine lacks. Playwright drives Chromium through its own `node`.
_PROGRAMS = {"clang", "git", "initdb", "llama-server", "micromamba", "node", "npm", "npx", "psql", "temporal", "wine"}
# The benchmarks use the tests' helpers too, with no test running.
_is_quick = False


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests, and those with real services")


def pytest_configure():
    sys.addaudithook(_check_program)


def pytest_report_header(config):
    return None if config.option.slow else "slow tests: left out (add --slow)"


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    """Use one worker more than there are cores, since tests often wait, and none for a single file."""
    if len(config.args) == 1 and ".py" in config.args[0]:
        return 0
    return min((os.cpu_count() or 1) + 1, 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in filter(_uses_postgres, items):
        item.add_marker("slow")
    if not config.option.slow:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    global _is_quick
    _is_quick = not item.get_closest_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    """The last test, quick or not, stops the servers that the slow ones shared."""
    global _is_quick
    _is_quick = False


def report_missing(program):
    """End a test that needs `program`, which this machine lacks. CI never skips."""
    _fail_if_quick(program)
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This test needs {program}")


def _uses_postgres(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return "postgres" in item.fixturenames or "postgres" in [value for value in parameters if isinstance(value, str)]


def _check_program(event, arguments):
    if event == "subprocess.Popen" and arguments[0] and (name := Path(os.fsdecode(arguments[0])).name) in _PROGRAMS:
        _fail_if_quick(name)


def _fail_if_quick(program):
    if _is_quick:
        pytest.fail(f"This test uses {program}, which a fresh machine lacks. Mark it with @pytest.mark.slow.")
