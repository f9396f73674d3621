"""The hatch build hook: put the guest and QuickJS's licence into the sandbox package."""

import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Hatch loads this file by its path, so its neighbours are not importable otherwise.
sys.path.insert(0, str(Path(__file__).parent))

from guest_compiler import GUEST, compile_guest
from guest_snapshot import take_snapshot


# The base class is untyped without hatchling, and its type parameters differ between versions.
class GuestHook(BuildHookInterface):  # type: ignore[misc, type-arg, unused-ignore]
    """Builds the guest before hatch builds the package."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        module, licence = compile_guest()
        package = GUEST.parent / "toolweave_sandbox"
        (package / "guest.wasm").write_bytes(take_snapshot(module, GUEST / "prelude"))
        (package / "QUICKJS-LICENSE").write_bytes(licence)
