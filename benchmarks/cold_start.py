"""Time a whole process that runs one script, against Node with Pi's library. Both have run once before."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

from contenders.pi import install, program
from reporting import describe_machine, figure, print_table

_ROUNDS = 21
_ON_PI = """
import("@earendil-works/pi-codemode").then(async ({ CodemodeSandbox }) => {
  const sandbox = new CodemodeSandbox({ tools: [] });
  console.log((await sandbox.execute("return 1")).value);
  await sandbox.close();
});
"""


def main() -> None:
    install()
    commands = {
        "Node and Pi": [program("node"), "--eval", _ON_PI],
        "toolweave run -e 1": [Path(sys.executable).with_name("toolweave"), "run", "-e", "1"],
        "Python, importing asyncio and pydantic's BaseModel": [
            sys.executable,
            "-c",
            "import asyncio; from pydantic import BaseModel; print(1)",
        ],
    }
    # Without its bytecode cache, Python would compile the source each time.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(_ROUNDS + 1):
        for name, command in commands.items():
            started = perf_counter()
            printed = subprocess.check_output(command, cwd=Path(__file__).parent, env=environment)
            samples[name].append(1000 * (perf_counter() - started))
            if printed != b"1\n":
                raise RuntimeError(f"{name} printed {printed!r}")
    medians = {name: median(times[1:]) for name, times in samples.items()}
    print(f"{describe_machine()}\n")
    rows = [[name, figure(ms), f"{figure(ms / medians['Node and Pi'])}x"] for name, ms in medians.items()]
    print_table(["process", "median ms", "over Pi's"], rows)


if __name__ == "__main__":
    main()
