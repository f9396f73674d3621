"""A project's AGENTS.md files, as a section of the system prompt."""

from pathlib import Path

from toolweave_bridge.errors import UsageError

_NAME = "AGENTS.md"
_MAX_CHARACTERS = 256 << 10


def project_section(folder: Path) -> str | None:
    """From the root of the folder's repository down to the folder, so that the nearest has the last word."""
    line = [folder := folder.resolve(), *folder.parents]
    root = next((above for above in line if (above / ".git").exists()), folder)
    files = [file for above in reversed(line[: line.index(root) + 1]) if (file := above / _NAME).is_file()]
    texts = {file.relative_to(root): text for file in files if (text := _read(file, root))}
    return "\n\n".join(f"# Instructions from {name}\n{text}" for name, text in texts.items()) or None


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
