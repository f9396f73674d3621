"""A project's AGENTS.md files, as a section of the system prompt."""

from pathlib import Path

from toolweave._run_files import is_among_saved_files
from toolweave_bridge.errors import UsageError

_NAME = "AGENTS.md"
_MAX_CHARACTERS = 256 << 10


def project_section(folder: Path) -> str | None:
    """Join the files from the repository's root down to the folder, so that the nearest has the last word.

    One that a script handed over is left out.
    """
    folder = folder.resolve()
    ancestors = [folder, *folder.parents]
    root = next((above for above in ancestors if (above / ".git").exists()), folder)
    texts = []
    for above in reversed(ancestors[: ancestors.index(root) + 1]):
        file = above / _NAME
        if file.is_file() and not is_among_saved_files(file) and (text := _read(file, root)):
            texts.append(f"# Instructions from {file.relative_to(root)}\n{text}")
    return "\n\n".join(texts) or None


def _read(file: Path, root: Path) -> str:
    # A cloned repository could otherwise have any file of the user's sent to the provider.
    if not file.resolve().is_relative_to(root):
        raise UsageError(f"Cannot read {file}: it is a link that leads out of {root}")
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"Cannot read {file}: it is not UTF-8 text. Save it as UTF-8")
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"Cannot read {file}: it has more than {_MAX_CHARACTERS:,} characters")
    return text.strip()
