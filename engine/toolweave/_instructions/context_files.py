"""A project's context files, such as AGENTS.md, as a section of the system prompt."""

from pathlib import Path

from toolweave._instructions.folders import check_inside, up_to_root
from toolweave._instructions.markdown import read_text
from toolweave._run_files import is_among_saved_files
from toolweave_bridge.errors import UsageError

_NAME = "AGENTS.md"
# As in Pi, a folder gives only the first of these that it has.
_ALL_NAMES = ("AGENTS.override.md", _NAME, "AGENTS.MD", "CLAUDE.md", "CLAUDE.MD")


def project_section(folder: Path, *, all_names: bool = False) -> str | None:
    """Join the files from the repository's root down to the folder, so that the nearest has the last word.

    One that a script handed over is left out.
    """
    folders, texts = up_to_root(folder), []
    root = folders[-1]
    for above in reversed(folders):
        file = next(filter(Path.is_file, (above / name for name in (_ALL_NAMES if all_names else [_NAME]))), None)
        if file and not is_among_saved_files(file) and (text := _read(file, root)):
            texts.append(f"# Instructions from {file.relative_to(root)}\n{text}")
    return "\n\n".join(texts) or None


def _read(file: Path, root: Path) -> str:
    try:
        check_inside(file, root)
        return read_text(file).strip()
    except ValueError as error:
        raise UsageError(f"Cannot read {file}: {error}") from None
