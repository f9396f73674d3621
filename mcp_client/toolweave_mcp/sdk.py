"""Whether the installed MCP SDK is one that we can use. Another package may hold it at an older version.

Nothing here imports the SDK, and nothing that does may be imported before this check.
"""

import re
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from toolweave_bridge.errors import UsageError

if TYPE_CHECKING:
    from importlib.metadata import Distribution

# The first version whose client has the middleware and the OAuth that we use.
OLDEST = "2.4.1"
REQUIREMENT = f"mcp>={OLDEST},<2.5"


def require_sdk() -> None:
    """Raise a `UsageError` that says how to go on, unless the SDK can be used."""
    if problem := sdk_problem():
        raise UsageError(problem)


@cache
def sdk_problem() -> str | None:
    """Say why the SDK cannot be used and how to go on, or give None if it can."""
    from importlib import metadata

    need = f"Toolweave needs the package `mcp` {OLDEST} or later for MCP servers and the gateway"
    try:
        installed = metadata.version("mcp")
    except metadata.PackageNotFoundError:
        # A frozen application has the modules without their metadata.
        return None if find_spec("mcp") else f"{need}, and it is not installed. Run: pip install '{REQUIREMENT}'"
    if _numbers(installed) >= _numbers(OLDEST):
        return None
    found = f"{need}, but {installed} is installed"
    if not (holders := sorted(set(filter(None, map(_hold_of, metadata.distributions()))))):
        return f"{found}. Python tools still work. To upgrade it, run: pip install '{REQUIREMENT}'"
    return (
        f"{found}, since {' and '.join(holders)}. Python tools still work. To use servers, either install Toolweave "
        "in an environment of its own and connect your framework's MCP client to `toolweave serve` there, or call "
        "them with that client from Python tools. `toolweave.langchain.from_langchain` takes LangChain's as they are"
    )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _hold_of(package: "Distribution") -> str | None:
    """Say how a package keeps the SDK too old for us, if it does. Which of its extras are in use cannot be told."""
    from packaging.requirements import InvalidRequirement, Requirement

    for line in package.requires or ():
        if not line.lower().startswith("mcp"):
            continue
        try:
            wanted = Requirement(line)
        except InvalidRequirement:
            continue
        applies = wanted.name.lower() == "mcp" and (not wanted.marker or wanted.marker.evaluate({"extra": ""}))
        if applies and OLDEST not in wanted.specifier:
            return f"{package.name} {package.version} requires mcp{wanted.specifier}"
    return None
