"""The official conformance suite's client scenarios. docs/mcp.md gives the same exceptions."""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

import pytest

from npm import programs
from servers.starting import HERE

pytestmark = pytest.mark.slow

EXCEPTIONS = {
    "auth/client-credentials-jwt": "no setting holds a private key",
    "auth/wif-jwt-bearer": "no setting holds a workload's identity",
    "auth/enterprise-managed-authorization": "it needs an identity provider's token exchange",
    "auth/dpop": "the SDK has no DPoP",
    "auth/dpop-nonce": "the SDK has no DPoP",
    "sep-2640-*": "they are about skills, which Toolweave does not load",
}


@pytest.mark.timeout(900)
def test_client_scenarios(tmp_path):
    suite = [programs.node(), programs.MODULES / ".bin" / "conformance"]
    driver = shlex.join([sys.executable, str(HERE / "conformance_driver.py")])

    def failure_of(scenario):
        command = [*suite, "client", "--command", driver, "--scenario", scenario, "--timeout", "120000"]
        env = os.environ | {"XDG_DATA_HOME": str(tmp_path / scenario)}
        done = subprocess.run(command, cwd=tmp_path, env=env, stdout=-1, stderr=subprocess.STDOUT, text=True)
        return f"{scenario}: {done.stdout[-3000:]}" if done.returncode else None

    listed = re.findall(r"^  - (\S+)", subprocess.check_output([*suite, "list", "--client"], text=True), re.MULTILINE)
    scenarios = [name for name in listed if not any(fnmatch(name, pattern) for pattern in EXCEPTIONS)]
    assert len(scenarios) == 39
    # It times the client's reconnection, so it runs alone.
    scenarios.remove("sse-retry")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = [*pool.map(failure_of, scenarios), failure_of("sse-retry")]
    assert not any(failures), "\n".join(filter(None, failures))
