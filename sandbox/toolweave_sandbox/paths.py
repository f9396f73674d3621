"""Where the guest is."""

from pathlib import Path

GUEST = Path(__file__).with_name("guest.wasm")
