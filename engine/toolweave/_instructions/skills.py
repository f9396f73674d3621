"""Skills, in the open Agent Skills format. Each is a tool that gives its text, so a search finds it as it does any."""

import asyncio
import os
import posixpath
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from toolweave._instructions.folders import Folders, Listing, listings_of, user_folders
from toolweave._instructions.markdown import read_markdown, read_text
from toolweave_bridge.catalog import SKILL_PREFIX
from toolweave_bridge.errors import ToolError
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.tool import Namespace, PythonBackend, Tool, backend_of
from toolweave_bridge.values.encoding import to_valid_unicode

SKILL_COMMAND = "skill:"

_FILE = "SKILL.md"
_NAMESPACE = Namespace("skills", "Instructions for particular kinds of task.")
_INPUT_SCHEMA = {
    "type": "object",
    "properties": {"file": {"type": "string", "description": "Another of its files, to read in place of its text."}},
    "additionalProperties": False,
}
# Wider than the format's rule, which published skills break.
_NAME = re.compile(r"\w[\w.:-]{0,63}")
_MAX_DESCRIPTION_CHARACTERS, _MAX_FILE_CHARACTERS = 1024, 4 << 20
_LISTED_FILES = 50


class Skill(NamedTuple):
    """A skill. `files` are its other files, by their paths within its folder."""

    name: str
    description: str
    body: str
    folder: Path
    files: dict[str, Path]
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
            how = "" if self.is_for_user else f" `tools.{self.tool_name}({{file}})` reads one."
            lines.append(f"Its paths are relative to {folder}, which also has: {', '.join(names)}.{how}\n")
        return "\n".join([f'<skill name="{self.name}">', *lines, self.body, "</skill>"])

    def as_tool(self) -> Tool:
        return Tool(
            name=self.tool_name,
            description=self.description,
            input_schema=_INPUT_SCHEMA,
            output_schema={"type": "string"},
            handler=self._read,
            read_only=True,
            exposure="hidden" if self.is_for_user else "deferred",
            namespace=_NAMESPACE,
            _make_backend=partial(_SkillBackend, skill=self),
        )

    async def _read(self, file: str = _FILE) -> str:
        name = posixpath.normpath(file.removeprefix(f"{self.folder}/"))
        if name == _FILE:
            return self.as_text()
        if name not in self.files:
            others = ", ".join(list(self.files)[:_LISTED_FILES]) or "none"
            raise ToolError(f"The skill {self.name} has no file {file[:200]!r}. It has: {others}")
        try:
            return await asyncio.to_thread(read_text, self.files[name], _MAX_FILE_CHARACTERS)
        except ValueError as error:
            raise ToolError(f"Cannot read {name} of the skill {self.name}: {error}") from None


class _SkillBackend(PythonBackend):
    """Reads a skill."""

    kind = "skill"
    has_unknown_result = False

    def __init__(self, tool: Tool, skill: Skill) -> None:
        super().__init__(tool)
        self.skill = skill


class Skills(NamedTuple):
    """The tools of an engine's skills, and the folders in which no script may put or change one."""

    tools: list[Tool]
    paths: list[Path]


def read_skills(given: Folders, project: Path) -> Skills:
    """Read the skills in these folders. Of two with one name, the first counts."""
    skills: dict[str, Skill] = {}
    paths = user_folders("skills") if given is True else []
    for listing in listings_of("skills", given, project):
        paths.append(listing.folder)
        for skill in skills_in(listing):
            first = skills.setdefault(skill.tool_name, skill)
            if not first.folder.samefile(skill.folder):
                warnings.warn(
                    f"The skill {skill.folder / _FILE} is not used: {first.folder} has its name", stacklevel=1
                )
    paths += (skill.folder for skill in skills.values())
    return Skills([skill.as_tool() for skill in skills.values()], paths)


def skills_in(listing: Listing) -> Iterator[Skill]:
    """Give a folder's skills, and warn of each that cannot be read. A skill's own folder holds no other."""
    folders = {file.parent: file for file in listing.files if file.name.upper() == _FILE.upper()}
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
    name = "-".join(str(file.parent.name if given is None else given).split())
    if not _NAME.fullmatch(name):
        raise ValueError(f"its name must be up to 64 letters, digits and hyphens, and is {name[:100]!r}")
    if len(description := " ".join(description.split())) > _MAX_DESCRIPTION_CHARACTERS:
        warnings.warn(f"The description in {file} is cut to {_MAX_DESCRIPTION_CHARACTERS:,} characters", stacklevel=1)
    real = os.path.realpath(file.parent)
    # A link could otherwise have any file of the user's sent to a model.
    others = (one for one in files if one != file and Path(os.path.realpath(one)).is_relative_to(real))
    return Skill(
        name=name,
        description=description[:_MAX_DESCRIPTION_CHARACTERS],
        body=body,
        folder=file.parent,
        files={to_valid_unicode(one.relative_to(file.parent).as_posix()): one for one in others},
        is_for_user=str(members.get("disable-model-invocation")).lower() in ("true", "yes"),
    )


def skills_of(toolbox: Toolbox) -> dict[str, Skill]:
    """Give the skills that a toolbox allows, by name, with those that only a user can bring in."""
    catalog = toolbox.catalog
    backends = (backend_of(tool) for tool in catalog.all if tool.namespace is _NAMESPACE and catalog.allows(tool.name))
    return {backend.skill.name: backend.skill for backend in backends if isinstance(backend, _SkillBackend)}
