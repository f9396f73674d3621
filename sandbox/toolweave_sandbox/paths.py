"""Where the guest is, and which build."""

from functools import cache
from hashlib import sha256
from pathlib import Path

GUEST = Path(__file__).with_name("guest.wasm")


@cache
def guest_fingerprint() -> str:
    """Give a hash that tells this build of the guest from any other."""
    return sha256(GUEST.read_bytes()).hexdigest()[:32]
