"""Reading a Markdown file, and the YAML front matter that it may begin with."""

import re
from pathlib import Path
from typing import Any

from toolweave_bridge.values.encoding import encode

_MAX_CHARACTERS = 256 << 10
_DELIMITER = re.compile(r"^---[ \t]*$", re.MULTILINE)
# A member whose value is on its own line and those indented beneath it, and is neither a block nor in quotes.
_PLAIN_MEMBER = re.compile(r"""^([\w-]++):[ \t]++([^|>"'\n].*(?:\n[ \t]+\S.*)*)""", re.MULTILINE)


def read_text(file: Path, max_characters: int = _MAX_CHARACTERS) -> str:
    """Give a file's text. Raise `ValueError` with why it cannot be read."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(max_characters + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8")
    if len(text) > max_characters:
        raise ValueError(f"it has more than {max_characters:,} characters")
    return text


def read_markdown(file: Path) -> tuple[dict[str, Any], str]:
    """Give a file's front matter and its body. Raise `ValueError` with what is wrong."""
    text = read_text(file)
    start = len(text) - len(text.lstrip())
    if not ((opening := _DELIMITER.match(text, start)) and (closing := _DELIMITER.search(text, opening.end()))):
        return {}, text.strip()
    # Blank lines stand for what comes before it, so that an error has the file's line.
    members = _parse("\n" * text.count("\n", 0, start) + text[opening.end() : closing.start()])
    if not isinstance(members, dict | None):
        raise ValueError("its front matter is not a list of `name: value` lines")
    return members or {}, text[closing.end() :].strip()


def _parse(text: str) -> Any:
    # Most commands read no skill, and need not load the parser.
    from toolweave_mcp.openapi.yaml_reading import parse_yaml

    try:
        return parse_yaml(text)
    except ValueError as error:
        try:
            # Many published files have `description: Use when: …` or `argument-hint: [a] [b]`, which is no YAML.
            return parse_yaml(_PLAIN_MEMBER.sub(_in_quotes, text))
        except ValueError:
            raise ValueError(f"its front matter is not YAML: {error}") from None


def _in_quotes(member: re.Match[str]) -> str:
    return f"{member[1]}: {encode(' '.join(member[2].split())).decode()}"
