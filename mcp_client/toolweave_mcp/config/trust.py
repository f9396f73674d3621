"""A project's file can start any program, so it counts only once the user has trusted that very content."""

from hashlib import sha256
from pathlib import Path

from toolweave_mcp.config.places import trust_folder


def is_trusted(path: Path, content: bytes) -> bool:
    hash_file = _hash_file_of(path)
    return hash_file.is_file() and hash_file.read_text() == sha256(content).hexdigest()


def trust(path: Path, content: bytes) -> None:
    """Note that the user trusts a file for as long as it has this content."""
    trust_folder().parent.mkdir(0o700, parents=True, exist_ok=True)
    trust_folder().mkdir(exist_ok=True)
    _hash_file_of(path).write_text(sha256(content).hexdigest())


def revoke(path: Path) -> None:
    _hash_file_of(path).unlink(missing_ok=True)


def _hash_file_of(path: Path) -> Path:
    """Give the file that holds the hash of a path's trusted content."""
    # By where it is found, since a link to a trusted file would run its relative commands in another project.
    return trust_folder() / sha256(bytes(path.absolute())).hexdigest()
