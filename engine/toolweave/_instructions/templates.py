"""Prompt templates: a Markdown file is a slash command. Its arguments are filled in as in Pi."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from toolweave._instructions.folders import Listing, listings_of
from toolweave._instructions.markdown import read_markdown

# A quote counts only at the start of an argument, and only if it is closed.
_ARGUMENT = re.compile(r"""(?=\S)(?:"((?:\\"|[^"])*+)"|'((?:\\'|[^'])*+)')?(\S*)""")
_PLACEHOLDER = re.compile(
    r"\$\{(?P<or_default>\d{1,99}|@|ARGUMENTS):-(?P<default>[^}]{0,10000}+)\}"
    r"|\$\{@:(?P<start>\d{1,99})(?::(?P<count>\d{1,99}))?\}"
    r"|\$(?P<plain>\d{1,99}|@|ARGUMENTS)",
    re.ASCII,
)
_DESCRIBED_CHARACTERS = 60


class Template(NamedTuple):
    """A prompt template. `hint` tells a person which arguments it takes."""

    name: str
    description: str
    hint: str
    body: str

    def fill(self, typed: str) -> str:
        """Give its text, with what was typed after its name as the arguments."""
        found = _ARGUMENT.findall(typed)
        arguments = [double.replace('\\"', '"') + single.replace("\\'", "'") + rest for double, single, rest in found]

        def value_of(placeholder: re.Match[str]) -> str:
            if start := placeholder["start"]:
                count = int(placeholder["count"] or len(arguments))
                return " ".join(arguments[max(int(start) - 1, 0) :][:count])
            name = placeholder["plain"] or placeholder["or_default"]
            chosen = arguments if not name.isdigit() else arguments[int(name) - 1 : int(name)]
            return " ".join(chosen) or placeholder["default"] or ""

        text, places = _PLACEHOLDER.subn(value_of, self.body)
        if arguments and not places:
            warnings.warn(f"/{self.name} has no `$@` or `$1`, so its arguments are left out", stacklevel=1)
        return text.strip()


def read_templates(given: Literal[True] | list[Path], project: Path) -> dict[str, Template]:
    """Read the templates in these folders, by name. Of two with one name, the first counts."""
    templates: dict[str, Template] = {}
    for listing in listings_of("prompts", given, project):
        for template in templates_in(listing):
            templates.setdefault(template.name, template)
    return templates


def templates_in(listing: Listing) -> Iterator[Template]:
    """Give the templates that lie directly in a folder, and warn of each that cannot be read."""
    for file in listing.files:
        if file.parent == listing.folder and file.suffix.lower() == ".md":
            try:
                yield _read_template(file)
            except ValueError as error:
                warnings.warn(f"The prompt template {file} cannot be used: {error}", stacklevel=1)


def _read_template(file: Path) -> Template:
    members, body = read_markdown(file)
    if not body:
        raise ValueError("it has no text")
    if len(file.stem.split()) != 1:
        raise ValueError("a command's name has no space, so rename the file")
    hint = members.get("argument-hint") or ""
    # YAML reads `[focus]` as a list.
    hint = f"[{', '.join(map(str, hint))}]" if isinstance(hint, list) else str(hint)
    description = members.get("description") or body.partition("\n")[0][:_DESCRIBED_CHARACTERS]
    return Template(file.stem, " ".join(str(description).split()), hint, body)
