"""From a model's script to a nightly job that pauses, is killed, and pays each refund once.

It works in a temporary copy of this folder, and prints each command with what that prints.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOOLWEAVE = [sys.executable, "-m", "toolweave"]
GRANTS = "--tools tools.py --no-mcp --policy policy.toml"
AS_JOB = """--principal '{"job": "refunds"}'"""
# What cron would run, with `date +%F` for the id.
NIGHTLY = f"run refund_late --input days:=7 --session sessions#nightly --run-id 2030-01-31 {AS_JOB} {GRANTS}"
RESUME = f"resume 2030-01-31 --session sessions#nightly --scripts .toolweave/scripts {GRANTS}"


def start(command: str) -> subprocess.Popen[bytes]:
    print(f"\n$ toolweave {command}", flush=True)
    return subprocess.Popen([*TOOLWEAVE, *shlex.split(command)], stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT)


def waiting_calls() -> list[dict]:
    listed = subprocess.check_output([*TOOLWEAVE, "session", "pending", "sessions#nightly", "--json"])
    return [call for run in json.loads(listed) for call in run["pending"]]


def paid_orders() -> list[int]:
    return [int(line.split()[0]) for line in Path("refunds.log").read_text().splitlines()]


def main() -> None:
    start(f"run from_model.js --input days:=30 --session sessions#chat --run-id first {AS_JOB} {GRANTS}").wait()
    start("script save refund_late --session sessions#chat first --test --limit cost=2").wait()
    start("script test --tools tools.py --no-mcp").wait()

    start(NIGHTLY).wait()
    [large] = waiting_calls()
    host = start(f"{RESUME} --approve {large['id']}")
    while 3 not in paid_orders() and host.poll() is None:
        time.sleep(0.01)
    host.kill()
    host.wait()
    print("Killed, after the bank was told to pay and before it answered.")

    start(NIGHTLY).wait()
    for call in waiting_calls():
        # Toolweave cannot know whether that refund was paid. A person looks at the bank's record.
        was_paid = call["arguments"]["order"] in paid_orders()
        decision = ["--resolve", f'{call["id"]}="paid"'] if was_paid else ["--retry", call["id"]]
        start(f"{RESUME} {shlex.join(decision)}").wait()
    start(NIGHTLY).wait()
    print(f"\nThe orders that were paid: {paid_orders()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(Path(__file__).parent, Path(folder, "nightly")))
        main()
