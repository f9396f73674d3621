"""Hiding a run's secrets wherever its record repeats them: in its script, inputs, results and other calls."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from toolweave._journal.history import History, PastCall
from toolweave_bridge.slicing import checkpoint, sliced
from toolweave_bridge.tools.secrecy import MASK, PATTERN_PREFIX, masked, masked_text, secret_values, shows_secret
from toolweave_bridge.values.encoding import NotJson, check_depth, decode_start, encode
from toolweave_bridge.values.memory import decode_untrusted

# Of longer JSON, only the start is decoded.
MAX_WHOLE_BYTES = 2 << 20
# A shorter line of a secret, such as a brace, would turn up in any script.
_MIN_LINE_CHARACTERS = 6
_LITERAL = r""""(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?|`(?:\\.|[^`\\])*+`?|\d[\w.]*+"""


class Mask:
    """Knows the names and values of one run's secrets. Its methods may be `sliced`."""

    def __init__(self, names: Collection[str], values: Collection[str]) -> None:
        self._names, self._values = names, values

    @classmethod
    async def of(cls, history: History, other_names: Iterable[str] = ()) -> "Mask":
        """Gather a run's secrets. `other_names` are the secret arguments of tools that it has not called yet."""
        calls = [call for call in history.calls.values() if call.secret]
        names = {name for call in calls for name in call.secret}.union(other_names)
        # A pattern is for the keys of one tool's arguments, and could match every key of other data.
        names = {name for name in names if not name.startswith(PATTERN_PREFIX)}
        values: set[str] = set()
        if names:
            values |= await sliced(secret_values, _decoded(history.start_data.host_inputs), names)
        for call in calls:
            for data in filter(None, (call.arguments, call.final_arguments)):
                arguments = _decoded(await data.load())
                values |= await sliced(secret_values, arguments, call.secret)
                if call.is_late and isinstance(arguments, str):
                    # The guest cut them short, so the journal has them as text.
                    values |= await sliced(secret_values, decode_start(arguments.encode()), call.secret)
        # A message may have joined a secret's lines, and a script is masked a line at a time.
        lines = {line.strip() for value in values if "\n" in value for line in value.split("\n")}
        return cls(names, values.union(line for line in lines if len(line) >= _MIN_LINE_CHARACTERS))

    def finds(self, text: str) -> bool:
        """Say whether a text holds a secret."""
        return shows_secret(text, self._values)

    def text(self, text: str) -> str:
        return masked_text(text, self._values) if self.finds(text) else text

    def data(self, value: Any) -> Any:
        """Mask inputs or a result, where any member that is named like a secret argument counts as one."""
        return self.repeats(masked(value, self._names) if self._names else value)

    def repeats(self, value: Any) -> Any:
        """Mask the secrets that stand in a value under whatever name. If there are none, give that same value."""
        return self._copy(value) if self._values and self.finds(encode(value).decode()) else value

    def script_line(self, line: str) -> str:
        """Mask one line of the script. A literal after a secret's name counts too, even if no call has had it."""
        if names := [re.escape(name) for name in self._names if name in line]:
            assignment = rf"""((?<![\w$])(?:{"|".join(names)})["'`]?\s*+[:=]\s*+)(?:{_LITERAL})"""
            line = re.sub(assignment, rf'\1"{MASK}"', line)
        return self.text(line)

    def _copy(self, value: Any) -> Any:
        checkpoint()
        if isinstance(value, list):
            return [self._copy(item) for item in value]
        if isinstance(value, str):
            return self.text(value)
        if not isinstance(value, dict):
            return MASK if type(value) in (int, float) and str(value) in self._values else value
        copy: dict[str, Any] = {}
        for number, (key, member) in enumerate(value.items(), 1):
            shown = self.text(key)
            copy[shown if shown == key else f"{shown} ({number})"] = self._copy(member)
        return copy


def decode_up_to(size: int, json: bytes) -> tuple[Any, bool]:
    """Decode JSON, or as much as its first `size` bytes hold. Also say whether that is all of it."""
    value = _decoded(json) if len(json) <= size else None
    if value is not None or json == b"null":
        return value, True
    return decode_start(json[:size].decode(errors="ignore").encode()), False


async def load_arguments(call: PastCall) -> tuple[Any, bool]:
    """Do as `decode_up_to` for a call's arguments as its tool gets them, with those that are declared secret masked."""
    arguments, is_whole = decode_up_to(MAX_WHOLE_BYTES, await (call.final_arguments or call.arguments).load())
    if call.is_late and isinstance(arguments, str):
        arguments, is_whole = decode_start(arguments.encode()), False
    return await sliced(masked, arguments, call.secret) if call.secret else arguments, is_whole


def _decoded(json: bytes) -> Any:
    """Decode JSON, or give None if it is too deep or too large, which failed its call too."""
    try:
        check_depth(json)
        return decode_untrusted(json)
    except NotJson:
        return None
