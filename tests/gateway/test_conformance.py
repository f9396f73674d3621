"""The official conformance suite's server scenarios. docs/gateway.md gives the same exceptions."""

import asyncio
import json
from fnmatch import fnmatch

import pytest

from gateway.conformance_tools import TOOLS, content_tools
from npm import programs
from servers.starting import config, over_http
from toolweave import Engine

pytestmark = pytest.mark.slow

# Each names scenarios, or single checks.
EXCEPTIONS = {
    "the gateway offers only tools and the files of runs": [
        *("*resources-*", "*prompts-*", "*-resource-not-found", "completion-*", "tasks-*", "sep-2640-*"),
        *("logging-*", "*-with-logging", "*-non-tool-request", "*-unsupported-methods"),
    ],
    "it asks for neither samples nor roots": ["*-sampling", "*-list-roots", "*-multiple-input-requests"],
    "it requires no capability": ["*-capability-check", "*-undeclared-capability", "*-missing-capability-*"],
    "no argument travels in a header": ["http-custom-header-*"],
    "streams are not resumed": ["server-sse-polling"],
    "a question's key is random, and the state names the run": ["*-basic-elicitation", "*-multi-round"],
}


def applies(name):
    return not any(fnmatch(name, pattern) for patterns in EXCEPTIONS.values() for pattern in patterns)


async def test_server_scenarios(shop, tmp_path):
    suite = [programs.node(), programs.MODULES / ".bin" / "conformance", "server", "--suite", "all", "-o", "checks"]
    with over_http("http") as behind:
        # Some scenarios leave a question unanswered, which would hold up the server's later writes.
        servers = config(s={"url": behind.url, "concurrency": 16})
        async with content_tools(tmp_path) as more, shop.serving(Engine(tools=[*TOOLS, *more], mcp=servers)) as url:
            await (await asyncio.create_subprocess_exec(*suite, "--url", url, cwd=tmp_path)).wait()
    found = {
        file.parent.name.removeprefix("server-").rsplit("-", 6)[0]: json.loads(file.read_text())
        for file in tmp_path.glob("checks/*/checks.json")
    }
    scenarios = {name: checks for name, checks in found.items() if applies(name)}
    failed = [c for checks in scenarios.values() for c in checks if c["status"] == "FAILURE" and applies(c["id"])]
    assert not failed
    assert len(scenarios) == 26
