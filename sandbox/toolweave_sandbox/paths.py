"""Where the guest is and which build, and where the user's folders are."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

GUEST = Path(__file__).with_name("guest.wasm")


@cache
def guest_fingerprint() -> str:
    """Give a hash that tells this build of the guest from any other."""
    return sha256(GUEST.read_bytes()).hexdigest()[:32]


def user_folder(find: Callable[[str], Path]) -> Path:
    """Give our folder by a function of platformdirs. For a user with no home, give one that cannot be made."""
    # By its version, platformdirs then raises or leaves the `~` in the path.
    with suppress(RuntimeError):
        if not str(folder := find("toolweave")).startswith("~"):
            return folder
    return Path(os.devnull, "toolweave")
