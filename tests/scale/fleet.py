"""Worker processes."""

import subprocess
import sys
from pathlib import Path

from ports import wait_until

TOOLS = Path(__file__).with_name("tools.py")
POLICY = """
[[rule]]
tools = "pay"
when = "args.to == 'big'"
action = "ask"

[[rule]]
tools = "pay"
when = "args.to == 'brief'"
action = "ask"
expires = 2
"""


class Fleet:
    def __init__(self, folder, url, address, task_queue):
        self._folder, self._started = folder, []
        (folder / "policy.toml").write_text(POLICY)
        (folder / "ledger").touch()
        grants = ["--tools", TOOLS, "--policy", "policy.toml", "--no-mcp"]
        self._options = [*grants, "--sessions", url, "--temporal", address, "--task-queue", task_queue]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for worker in self._started:
            worker.kill()
            worker.wait()

    def start(self, *options):
        log = self._folder / f"worker{len(self._started)}.log"
        with log.open("w") as errors:
            command = [sys.executable, "-m", "toolweave", "worker", *self._options, *options]
            self._started.append(worker := subprocess.Popen(command, cwd=self._folder, stderr=errors))
        wait_until(lambda: "Working on" in log.read_text() or worker.poll() is not None)
        assert worker.poll() is None, log.read_text()
        return worker

    def ledger(self):
        return (self._folder / "ledger").read_text().splitlines()
