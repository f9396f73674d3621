"""The user's folders, the names that a file can have, and how a command spells them."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from platformdirs import PlatformDirs

# With an author, Windows would get a folder for that too.
user_folders = PlatformDirs("toolweave", appauthor=False)

# On Windows these are devices in every folder, whatever follows a dot.
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]|CONIN\$|CONOUT\$) *(\.|\Z)", re.IGNORECASE)
# Windows forbids these, or takes a colon for a stream inside another file, or drops them from the end.
_NOT_KEPT = re.compile(r'[<>:"/\\|?*\0-\x1f]|[. ]\Z')
# Windows gives a long name a second one of this form.
_SHORT_NAME = re.compile(r"(?=[^.]{3,8}(\.[^.]{0,3})?\Z)[^.]+~[0-9]+(\.|\Z)")


def user_cache() -> Path:
    """Give our folder in the user's cache. For a user with no home, give one that cannot be made."""
    # By its version, platformdirs then raises or leaves the `~` in the path.
    with suppress(RuntimeError):
        if not str(folder := user_folders.user_cache_path).startswith("~"):
            return folder
    return Path(os.devnull, "toolweave")


def portable_name(name: str) -> str:
    """Give a name that is an ordinary file's on every system. Most are so already."""
    name = _NOT_KEPT.sub("_", name)
    if _SHORT_NAME.match(name):
        name = name.replace("~", "_")
    return f"_{name}" if _DEVICE.match(name) else name


def local_name(name: str) -> str:
    """Give a name that is an ordinary file's on this system."""
    return portable_name(name) if sys.platform == "win32" else name


def name_fault(path: str) -> str | None:
    """Say why this system would take a path's last name for something other than a file of that name, if it would."""
    if sys.platform != "win32":
        return None
    name = os.path.basename(path)  # noqa: PTH119 (pathlib takes "c:x" for a drive and a name)
    if portable_name(name) != name:
        return f"Windows reserves the name {name!r}"
    if (found := Path(os.path.realpath(path)).name) != name and found.upper() == name.upper():
        return f"Windows takes {name!r} and {found!r} for one file. If you mean that one, spell it so"
    return None


def command_line(words: Iterable[str]) -> str:
    """Spell a command so that a person can paste it into this system's shell."""
    return " ".join(map(shell_word, words))


def shell_word(word: str) -> str:
    """Quote one word of such a command. On Windows, what cmd would expand in any quotes is quoted for PowerShell."""
    if sys.platform != "win32":
        return shlex.quote(word)
    if re.fullmatch(r"[\w./:\\-]+", word):
        return word
    if not re.search(r'["$%`!\u201c-\u201e]|\\\Z', word):
        return f'"{word}"'
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"
