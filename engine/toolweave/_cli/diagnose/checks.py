"""What a check of `toolweave diagnose` gives, and the checks of this machine: the guest, walls, cache and options."""

import asyncio
import io
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import click

from toolweave._cli.setup import Setup
from toolweave._engine import Engine, engine_state
from toolweave_bridge.errors import StartError, ToolweaveError, describe
from toolweave_bridge.policy.policy import Policy
from toolweave_sandbox.host.launching import cache_folder
from toolweave_sandbox.paths import GUEST, guest_fingerprint
from toolweave_system.files import can_hold_code, permissions_of
from toolweave_system.interfaces import POSSIBLE_WALLS
from toolweave_system.signals import OutOfTime, time_limit

# With no cache, the guest is compiled first, which takes seconds on a busy machine.
_GUEST_SECONDS = 60
_SCRIPT, _VALUE = "return [await Promise.resolve(6 * inputs.n), typeof process]", [42, "undefined"]
_REINSTALL = (
    "Install Toolweave again: pip install --force-reinstall toolweave. In a clone, any ./dev command builds it."
)
_WALL_REMEDIES = {
    "seccomp": "For seccomp, install libseccomp (apt install libseccomp2).",
    "landlock": "For landlock, use Linux 5.13 or later with Landlock enabled, and let a container make its calls.",
    "no_new_privs": "For no_new_privs, let the process call prctl.",
    "rlimits": "For rlimits, let the process call setrlimit.",
}


@dataclass(frozen=True)
class Check:
    """The result of one check.

    `summary` and `remedy` are our own words, and are exported. Whatever quotes a file, a server or an exception
    belongs in `detail`, which is masked and only shown.
    """

    name: str
    status: Literal["ok", "warning", "failed"]
    summary: str
    remedy: str = ""
    detail: str = ""


def cause_of(error: BaseException) -> str:
    """Word an exception for a check's detail."""
    return str(error) if isinstance(error, ToolweaveError | OutOfTime | click.ClickException) else describe(error)


def unexpected(name: str, error: Exception) -> Check:
    """Give the result of a check that itself broke."""
    summary = f"The check ended with {type(error).__name__}."
    return Check(name, "failed", summary, "If the cause is not plain, report it, with --export.", cause_of(error))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def short_path(path: Path) -> str:
    """Spell a path without the user's home folder."""
    home = os.path.expanduser("~")  # noqa: PTH111 (pathlib's raises for a user with no home)
    return str("~" / path.relative_to(home)) if home != "/" and path.is_relative_to(home) else str(path)


async def check_sandbox(*, require_walls: bool) -> tuple[list[Check], list[str] | None]:
    """Check the guest, the walls and the cache. Also give the walls, if a worker started."""
    if not GUEST.is_file():
        guest, walls = Check("guest", "failed", f"{short_path(GUEST)} is missing.", _REINSTALL), None
    else:
        # Starting the guest mends the cache, so only a look before that shows damage.
        cached = cache_folder() / f"{guest_fingerprint()}.cwasm"
        before = _identity_of(cached)
        guest, walls = await _run_script()
    if walls is None:
        skipped = [Check(name, "warning", "Not checked.", "Mend the guest first.") for name in ("walls", "cache")]
        return [guest, *skipped], None
    try:
        cache = _check_installed_copy() or _check_cache(cached, before)
    except Exception as error:
        cache = unexpected("cache", error)
    return [guest, _check_walls(walls, require_walls), cache], walls


async def _run_script() -> tuple[Check, list[str] | None]:
    try:
        async with asyncio.timeout(_GUEST_SECONDS), Engine() as engine:
            walls, result = sorted(engine.walls), await engine.run(_SCRIPT, inputs={"n": 7})
    except TimeoutError:
        remedy = "Try again when the machine is less busy. `toolweave compile` makes each start quick."
        return Check("guest", "failed", f"It did not run a script within {_GUEST_SECONDS} s.", remedy), None
    except StartError as error:
        # The supervisor gets no environment and no configuration, so its words hold nothing of the user's.
        return Check("guest", "failed", str(error), f"If memory and processes are not short: {_REINSTALL}"), None
    if result.value != _VALUE:
        return Check("guest", "failed", "It ran a script wrongly.", _REINSTALL, result.text), walls
    return Check("guest", "ok", "It ran a script."), walls


def _check_walls(walls: list[str], is_required: bool) -> Check:
    if not (missing := [name for name in _WALL_REMEDIES if name not in walls]):
        return Check("walls", "ok", f"Workers have {', '.join(walls)}.")
    summary, remedy = f"Workers lack {', '.join(missing)}.", " ".join(_WALL_REMEDIES[name] for name in missing)
    if not set(missing) <= set(POSSIBLE_WALLS.names()):
        summary = f"Workers have {', '.join(walls) or 'no wall'}. This system offers only {POSSIBLE_WALLS.names()[0]}."
        remedy = "Only Linux has all four. Use it, in a container or WSL, for scripts that you do not trust."
    return Check("walls", "failed" if is_required else "warning", summary, remedy)


def _check_installed_copy() -> Check | None:
    """Check the copy that `toolweave compile` made, if there is one. A start prefers it to the cache."""
    if not os.path.lexists(GUEST.with_name("compiled")):
        return None
    # Listing the commands should not load wasmtime.
    from toolweave_sandbox.process.module import GuestUnavailable, check_installed_guest

    try:
        return Check("cache", "ok", f"The compiled VM is in {short_path(check_installed_guest().parent)}.")
    except GuestUnavailable as error:
        remedy = "Run `toolweave compile` again, as root or as the package's owner."
        return Check("cache", "warning", f"The compiled VM in the package is passed over: {error}.", remedy)


def _check_cache(cached: Path, before: tuple[int, int] | None) -> Check:
    """Tell from what a start did to the cached file whether the cache works."""
    folder, after = short_path(cached.parent), _identity_of(cached)
    if fault := _fault_of(cached.parent) or (None if after else ("cannot take the VM", "Free some space there")):
        others = "run `toolweave compile`, or on Linux set XDG_CACHE_HOME to a folder of your own"
        summary = f"{folder} {fault[0]}, so each start compiles the VM again."
        return Check("cache", "warning", summary, f"{fault[1]}, {others}.")
    if before not in (None, after):
        summary = f"The compiled VM in {folder} was damaged or out of date, and has been compiled again."
        return Check("cache", "warning", summary, "If this comes back, give each machine a cache folder of its own.")
    return Check("cache", "ok", f"The compiled VM is in {folder}.")


def _fault_of(folder: Path) -> tuple[str, str] | None:
    """Say why a start does not use a cache folder, and what mends that."""
    if not os.path.isdir(folder):  # noqa: PTH112 (pathlib's raises where a folder cannot be read)
        return "cannot be made", "Make that folder"
    if (found := permissions_of(folder)).is_link:
        return "is a link", "Remove the link"
    if not found.is_own:
        return "belongs to another user", "Remove it"
    if found.others_can_write:
        return "can be written by others", "Remove it"
    if not os.access(folder, os.W_OK):
        return "cannot be written", "Make it writable"
    if not can_hold_code(folder):
        return "is mounted with noexec", "Mount it otherwise"
    return None


def _identity_of(file: Path) -> tuple[int, int] | None:
    """Give what changes when a file is replaced, or None if there is no such file."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def check_policy(path: Path, seconds: float) -> Check:
    """Check that a policy's file loads."""
    try:
        with time_limit(seconds):
            Policy.load(path)
    except (Exception, OutOfTime) as error:
        return Check("policy", "failed", "It cannot be loaded.", "Correct the file of --policy.", cause_of(error))
    return Check("policy", "ok", "It loads.")


def check_tools(setup: Setup, seconds: float) -> tuple[Check, set[str]]:
    """Check that the options, but for servers and the policy, make an engine. Also name its secret arguments."""
    try:
        # What a tools file prints as it loads would not be masked.
        with time_limit(seconds), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            engine = replace(setup, no_mcp=True, policy_file=None).unattended_engine()
            toolbox = engine_state(engine).registry.toolbox_of(setup.principal)
    except (Exception, OutOfTime) as error:
        remedy = "Correct the option or the file that is named."
        return Check("tools", "failed", "The options make no engine.", remedy, cause_of(error)), set()
    secret_names = set(toolbox.secret_names)
    # Opening the engine would download the model.
    if setup.semantic and not all(map(find_spec, ("huggingface_hub", "numpy", "onnxruntime", "tokenizers"))):
        remedy = "Run: pip install 'toolweave[semantic]'"
        return Check("tools", "failed", "--semantic lacks its extra.", remedy), secret_names
    return Check("tools", "ok", "The options make an engine."), secret_names
