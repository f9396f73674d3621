"""The variables in an entry's `envFile`."""

import os
import warnings
from collections.abc import Callable
from io import StringIO
from pathlib import Path

from dotenv.parser import Binding, parse_stream
from dotenv.variables import Variable, parse_variables

from toolweave_bridge.errors import UsageError
from toolweave_mcp.config.reading import as_text, fence_in, lookalike_in, read_bytes


def read_env_file(path: Path, on_host_variable: Callable[[str, bool], None]) -> dict[str, str]:
    """Read a file of `NAME=value` lines, or raise `UsageError` with the line at fault and none of its text.

    A line that sets nothing, such as a shell's `set -a`, is passed over with a warning.
    `on_host_variable` gets each name that the file takes from the host, and whether it must be set.
    """
    text = as_text(read_bytes(path), path)
    if not text.strip() and path.is_file():
        warnings.warn(f"{path} has no content, so it sets no variables", stacklevel=1)
    values: dict[str, str] = {}

    def look_up(variable: Variable) -> str:
        if variable.name not in values:
            on_host_variable(variable.name, variable.default is None)
        value = values.get(variable.name, os.environ.get(variable.name))
        if variable.default is not None:
            return value or variable.default
        if value is None:
            raise UsageError(f"uses the variable {variable.name}, which is not set. For a literal $, use single quotes")
        return value

    for binding in parse_stream(StringIO(text, newline=None)):
        source = binding.original.string
        written = source.partition("=")[2].lstrip()
        # A binding begins with the empty lines before it.
        line = binding.original.line + source.removesuffix(source.lstrip()).count("\n")
        is_fence = fence_in(source.lstrip()[:3])
        if is_fence or (binding.error and not written.startswith(("'", '"'))):
            cause = "a Markdown fence" if is_fence else "not like NAME=value"
            warnings.warn(f"In {path}, line {line} is {cause}, so it sets no variable", stacklevel=1)
            continue
        try:
            _check(binding, written)
            if binding.key and written.startswith("'"):
                values[binding.key] = binding.value or ""
            elif binding.key:
                parts = parse_variables(binding.value or "")
                values[binding.key] = "".join(
                    look_up(part) if isinstance(part, Variable) else part.resolve({}) for part in parts
                )
        except UsageError as error:
            raise UsageError(f"Cannot read {path}: line {line} {error}") from None
    return values


def _check(binding: Binding, written: str) -> None:
    """Refuse a line that would be misread. `written` is what follows its `=`."""
    if binding.error:
        raise UsageError("has an unclosed quote, or text after the closing one")
    if binding.key and (character := lookalike_in(binding.key + written[:1])):
        raise UsageError(f"has {character}. Type it again")
