"""What the tests that also run on Windows need to know of the system."""

import sys

import pytest

IS_WINDOWS = sys.platform == "win32"


def is_private(path):
    """Say whether no other user can read a file or folder."""
    if not IS_WINDOWS:
        return not path.stat().st_mode & 0o077
    from toolweave_system.windows import kernel

    # With the system, the administrators and the owner.
    allowed = {kernel.this_user(), "S-1-5-18", "S-1-5-32-544", "S-1-3-4"}
    return {who for who, _ in kernel.owner_and_grants(str(path))[1]} <= allowed


def not_on_windows(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {reason}")
