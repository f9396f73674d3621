"""Keeping the keys of model providers from the commands that `bash` runs."""

import ctypes
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

# The variables from which pydantic-ai and the providers' own clients read a key.
_KEY_NAME = re.compile(
    rb".*_(API_KEY|API_TOKEN|AUTH_TOKEN|AD_TOKEN|ADMIN_KEY|CUSTOM_HEADERS)"
    rb"|AWS_(BEARER_TOKEN_BEDROCK|SECRET_ACCESS_KEY|SESSION_TOKEN)"
    rb"|(HF|HUGGING_FACE_HUB|SNOWFLAKE|VERCEL_OIDC)_TOKEN|HEROKU_INFERENCE_KEY"
)
# A key that is shorter is a placeholder, which may also be a word of another variable.
_SHORTEST_KEY = 8
# In /proc/self/stat, counted from the field after the program's name.
_ENVIRONMENT_START = 47


def environment_without_keys() -> dict[bytes, bytes]:
    """Give this process's environment, less each variable that has a key."""
    given = dict(os.environb)
    hidden = _names_with_keys(given)
    return {name: value for name, value in given.items() if name not in hidden}


def erase_keys_from_proc() -> None:
    """Erase the keys from the environment that this process began with, which Linux shows to its children."""
    shown = Path("/proc/self/environ")
    with suppress(OSError):
        if not (hidden := _names_with_keys(_variables_in(block := shown.read_bytes()))):
            return
        # The C library still reads these from that memory. Setting one gives it a copy.
        for name in hidden & os.environb.keys():
            os.putenv(name, os.environb[name])
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ENVIRONMENT_START : _ENVIRONMENT_START + 2])
        for variable in re.finditer(rb"([^\0=]+)=[^\0]*", block) if end - start == len(block) else ():
            if variable[1] in hidden:
                ctypes.memset(start + variable.start(), 0, len(variable[0]))
        if _names_with_keys(_variables_in(shown.read_bytes())):
            warnings.warn(f"bash can still read the keys in /proc/{os.getpid()}/environ", stacklevel=1)


def _variables_in(block: bytes) -> dict[bytes, bytes]:
    return dict(variable.partition(b"=")[::2] for variable in block.split(b"\0") if variable)


def _names_with_keys(variables: dict[bytes, bytes]) -> set[bytes]:
    """Name the variables that are keys, or that repeat one."""
    named = {name for name in variables if _KEY_NAME.fullmatch(name)}
    keys = [variables[name] for name in named if len(variables[name]) >= _SHORTEST_KEY]
    return named | {name for name, value in variables.items() if any(key in value for key in keys)}
