"""Skills, in the open Agent Skills format. Each is a tool that gives its text, so a search finds it as it does any."""

import asyncio
import posixpath
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from toolweave._instructions.folders import SKILL_FILE, Folders, Listing, listings_of, named_folders, protected_folders
from toolweave._instructions.markdown import read_markdown, read_text
from toolweave._storage.locations import StrPath
from toolweave_bridge.catalog import SKILL_PREFIX
from toolweave_bridge.errors import ToolError
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.context import Context, running_call
from toolweave_bridge.tools.tool import Namespace, PythonBackend, Tool, backend_of
from toolweave_bridge.values.encoding import to_valid_unicode
from toolweave_system.files import changed_at

SKILL_COMMAND = "skill:"

_NAMESPACE = Namespace("skills", "Instructions for particular kinds of task.")
_INPUT_SCHEMA = {
    "type": "object",
    "properties": {
        "file": {"type": "string", "description": "Another of its files, to read in place of its text."},
        "offset": {"type": "integer", "minimum": 0, "description": "Where to go on in a long text."},
    },
    "additionalProperties": False,
}
_ONLY_FILES = "Gives the files of a skill that only the user can bring in."
# Wider than the format's rule, which published skills break.
_NOT_IN_NAME = re.compile(r"[^\w.:-]+")
# Of the four that a token stands for in a result. The rest is for notes, and for escapes.
_PAGE_CHARACTERS_PER_TOKEN = 3
_MAX_DESCRIPTION_CHARACTERS, _MAX_FILE_CHARACTERS = 1024, 4 << 20
_LISTED_FILES = 50


class _File(NamedTuple):
    """A file of a skill, with the stamp that it had when the skill was read."""

    path: Path
    stamp: tuple[int, int] | None


class Skill(NamedTuple):
    """A skill. `files` are its other files, by their paths within its folder."""

    name: str
    description: str
    body: str
    folder: Path
    files: dict[str, "_File"]
    # Whether only its command brings it in.
    is_for_user: bool

    @property
    def tool_name(self) -> str:
        return SKILL_PREFIX + re.sub(r"[.:-]", "_", self.name)

    def as_text(self) -> str:
        """Give its instructions as a model reads them."""
        folder, lines = to_valid_unicode(str(self.folder)), []
        if self.files:
            names = [*list(self.files)[:_LISTED_FILES], *["…"][: len(self.files) > _LISTED_FILES]]
            how = f"`tools.{self.tool_name}({{file}})` reads one"
            lines.append(f"Its paths are relative to {folder}, which also has: {', '.join(names)}. {how}.\n")
        return "\n".join([f'<skill name="{self.name}">', *lines, self.body, "</skill>"])

    def as_tool(self) -> Tool:
        return Tool(
            name=self.tool_name,
            description=_ONLY_FILES if self.is_for_user else self.description,
            input_schema=_INPUT_SCHEMA,
            output_schema={"type": "string"},
            handler=self._read,
            read_only=True,
            exposure="hidden" if self.is_for_user and not self.files else "deferred",
            namespace=_NAMESPACE,
            _make_backend=partial(_UsersSkillBackend if self.is_for_user else _SkillBackend, skill=self),
        )

    async def _read(self, ctx: Context, file: str = SKILL_FILE, offset: int = 0) -> str:
        name = posixpath.normpath(file.removeprefix(f"{self.folder}/"))
        if name == SKILL_FILE and not self.is_for_user:
            return self._page(int(offset), running_call(ctx).limits.output_tokens * _PAGE_CHARACTERS_PER_TOKEN)
        if name not in self.files:
            others = ", ".join(list(self.files)[:_LISTED_FILES]) or "none"
            raise ToolError(f"The skill {self.name} has no file {file[:200]!r}. It has: {others}")
        path, stamp = self.files[name]
        try:
            text = await asyncio.to_thread(read_text, path, _MAX_FILE_CHARACTERS)
            # The user trusted what was there at the start.
            if _stamp_of(path) != stamp:
                raise ValueError("it has changed since the host started")
        except ValueError as error:
            raise ToolError(f"Cannot read {name} of the skill {self.name}: {error}") from None
        return text[int(offset) :]

    def _page(self, offset: int, size: int) -> str:
        """Give as much of its text as a model is shown of one result, and say how to get the rest."""
        text = self.as_text()
        if offset >= len(text):
            raise ToolError(f"The skill {self.name} has only {len(text):,} characters")
        if len(text) - offset <= size:
            return text[offset:]
        end = text.rfind("\n", offset + size // 2, offset + size) + 1 or offset + size
        return f"{text[offset:end]}\n[It goes on: `return tools.{self.tool_name}({{offset: {end}}})`]"


class _SkillBackend(PythonBackend):
    """Reads a skill."""

    kind = "skill"
    has_unknown_result = False

    def __init__(self, tool: Tool, skill: Skill) -> None:
        super().__init__(tool)
        self.skill = skill


class _UsersSkillBackend(_SkillBackend):
    """Reads the files of a skill that no prompt lists."""

    kind = "skill files"


def read_skills(given: Folders, workspace: StrPath | None) -> tuple[list[Tool], list[Path]]:
    """Give the tools for the skills in these folders, and the folders that the workspace must protect."""
    skills: dict[str, Skill] = {}
    folders = named_folders("skills", given)
    for listing in listings_of("skills", folders, Path(workspace or Path.cwd())):
        for skill in skills_in(listing):
            first = skills.setdefault(skill.tool_name, skill)
            if not first.folder.samefile(skill.folder):
                unused = f"The skill {skill.folder / SKILL_FILE} is not used"
                warnings.warn(f"{unused}: {first.folder} has its name", stacklevel=1)
    return [skill.as_tool() for skill in skills.values()], protected_folders("skills", folders, workspace)


def skills_in(listing: Listing) -> Iterator[Skill]:
    """Give a folder's skills, and warn of each that cannot be read. A skill's own folder holds no other."""
    folders = {file.parent: file for file in listing.files if file.name.upper() == SKILL_FILE.upper()}
    files: dict[Path, list[Path]] = {}
    for file in listing.files:
        if outermost := next((above for above in reversed(file.parents) if above in folders), None):
            files.setdefault(outermost, []).append(file)
    for folder, own in files.items():
        try:
            yield _read_skill(folders[folder], own)
        except ValueError as error:
            warnings.warn(f"The skill {folders[folder]} cannot be used: {error}", stacklevel=1)


def _read_skill(file: Path, files: list[Path]) -> Skill:
    members, body = read_markdown(file)
    description, given = members.get("description"), members.get("name")
    if not (isinstance(description, str) and description.strip()):
        raise ValueError("it does not begin with a `description: …` between two lines of `---`")
    name = _as_name(given) or _as_name(file.parent.name)
    if not name:
        raise ValueError("it has no `name` with a letter or a digit")
    if len(description := " ".join(description.split())) > _MAX_DESCRIPTION_CHARACTERS:
        warnings.warn(f"The description in {file} is cut to {_MAX_DESCRIPTION_CHARACTERS:,} characters", stacklevel=1)
    # Its files may each be a link to those of another folder.
    homes = file.parent.resolve(), file.resolve().parent
    # A link could otherwise have any file of the user's sent to a model.
    others = (one for one in files if one != file and any(map(one.resolve().is_relative_to, homes)))
    return Skill(
        name=name,
        description=description[:_MAX_DESCRIPTION_CHARACTERS],
        body=body,
        folder=file.parent,
        files={to_valid_unicode(one.relative_to(file.parent).as_posix()): _File(one, _stamp_of(one)) for one in others},
        is_for_user=str(members.get("disable-model-invocation")).lower() in ("true", "yes"),
    )


def _as_name(given: object) -> str:
    return "" if given is None else _NOT_IN_NAME.sub("-", str(given)).strip("-.:")[:64]


def _stamp_of(path: Path) -> tuple[int, int] | None:
    """Give what changes when a file is written or replaced, or None if it is gone."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, changed_at(status)
    return None


def skills_of(toolbox: Toolbox) -> dict[str, Skill]:
    """Give the skills that a toolbox allows, by name, with those that only a user can bring in."""
    catalog = toolbox.catalog
    backends = (backend_of(tool) for tool in catalog.all if tool.namespace is _NAMESPACE and catalog.allows(tool.name))
    return {backend.skill.name: backend.skill for backend in backends if isinstance(backend, _SkillBackend)}
