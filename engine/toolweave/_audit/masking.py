"""Hiding a run's secrets wherever its record repeats them: in its script, inputs, results and other calls.

A script can pass any value as a secret, and so could hide what it did. Three rules bound that. A write's short numbers
are never hidden. What a person has decided on stays as they saw it. And a call in which something is hidden says so.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from toolweave._journal.history import History
from toolweave._journal.past import PastCall
from toolweave_bridge.policy.knowledge import scalars_in
from toolweave_bridge.slicing import Pacer, checkpoint, sliced
from toolweave_bridge.tools.secrecy import MASK, PATTERN_PREFIX, SecretFinder, masked, masked_whole, secret_values
from toolweave_bridge.values.encoding import NotJson, check_depth, decode_start, encode
from toolweave_bridge.values.memory import decode_untrusted

# Of longer JSON, only the start is decoded.
MAX_WHOLE_BYTES = 2 << 20
_MAX_SECRETS = 100_000
# A shorter line of a secret, such as a brace, would turn up in any script.
_MIN_LINE_CHARACTERS = 6
_LITERAL = r""""(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?|`(?:\\.|[^`\\])*+`?|\d[\w.]*+"""
# An amount or an order's number, even as text. A longer one may be a card's.
_SHORT_NUMBER = re.compile(r"[-+]?\d{1,9}(?:\.\d{1,4})?")


class ShownArguments(NamedTuple):
    """A call's arguments as its tool gets them, masked."""

    value: Any
    is_whole: bool
    # An argument that is not declared secret holds one of the run's secrets, so not all of it is shown.
    repeats_secret: bool


class Mask:
    """Knows the names and values of one run's secrets. Its plain methods may be `sliced`."""

    def __init__(self, names: Collection[str], values: Mapping[str, int]) -> None:
        """`values` has, for each secret, how many calls the run had made when it first passed that as one."""
        self._names, self._values, self._finder = names, values, SecretFinder(values)

    @classmethod
    async def of(cls, history: History) -> "Mask":
        """Gather a run's secrets."""
        names = {name for call in history.calls.values() for name in call.secret}.union(history.start_data.secret)
        # A pattern is for the keys of one tool's arguments, and could match every key of other data.
        names = {name for name in names if not name.startswith(PATTERN_PREFIX)}
        if not (names or any(call.secret for call in history.calls.values())):
            return cls((), {})
        values = dict.fromkeys(await sliced(_secrets_in, history.start_data.host_inputs, names), 0)
        pacer = Pacer()
        for count, call in enumerate(history.calls.values(), 1):
            if pacer.must_wait:
                await pacer.wait()
            if call.secret and len(values) < _MAX_SECRETS:
                for data in filter(None, (call.arguments, call.final_arguments)):
                    for secret in await sliced(_secrets_in, await data.load(), call.secret):
                        values.setdefault(secret, count)
        return await sliced(cls, names, values)

    def with_parts(self, data: Any) -> "Mask":
        """Give a mask that also hides those texts of some data that a secret was made of, such as a bearer's token."""
        secrets = "\0".join(self._values)
        texts = (one for one in scalars_in(data) if isinstance(one, str) and len(one) >= _MIN_LINE_CHARACTERS)
        return Mask(self._names, {**{text: 0 for text in texts if secrets and text in secrets}, **self._values})

    def finds(self, text: str) -> bool:
        """Say whether a text holds a secret."""
        return bool(self._finder.secrets_in(text))

    def text(self, text: str, call_count: float = math.inf) -> str:
        """Mask the secrets in a text: all of them, or those that the run's first `call_count` calls had."""
        found = [secret for secret in self._finder.secrets_in(text) if self._values[secret] <= call_count]
        return masked_whole(text, found) if found else text

    def data(self, value: Any) -> Any:
        """Mask inputs or a result, where any member that is named like a secret argument counts as one."""
        return self._without_repeats(masked(value, self._names) if self._names else value)

    def script(self, code: str) -> list[str]:
        """Give a script's lines. A literal after a secret's name is masked too, even if no call has had it."""
        if names := [re.escape(name) for name in self._names if name in code]:
            assignment = rf"""((?<![\w$])(?:{"|".join(names)})["'`]?\s*+[:=]\s*+)({_LITERAL})"""
            code = re.sub(assignment, lambda found: f'{found[1]}"{MASK}"' + "\n" * found[2].count("\n"), code)
        lines = code.rstrip().split("\n") if code else []
        return [self.text(line.rstrip()) for line in lines] if self.finds(code) else [line.rstrip() for line in lines]

    def tool_of(self, call: PastCall) -> str:
        """Give a call's tool. Only a name that has found none can be a script's own text."""
        is_real = call.record.verdict or call.intents or call.record.status not in ("invalid", "cancelled", "error")
        return call.record.tool if is_real else self.text(call.record.tool)

    async def arguments_of(self, call: PastCall) -> ShownArguments:
        value, is_whole = decode_up_to(MAX_WHOLE_BYTES, await call.latest_arguments.load())
        if call.is_late and isinstance(value, str):
            value, is_whole = decode_start(value.encode()), False
        if call.secret:
            value = await sliced(masked, value, call.secret)
        if not self._values:
            return ShownArguments(value, is_whole, False)
        call_count = call.calls_when_decided or math.inf
        shown = await sliced(self._without_repeats, value, call_count, keeps_numbers=not call.record.read_only)
        return ShownArguments(shown, is_whole, shown != value)

    def _without_repeats(self, value: Any, call_count: float = math.inf, *, keeps_numbers: bool = False) -> Any:
        """Mask the secrets that stand in a value under whatever name."""

        def copy(part: Any) -> Any:
            checkpoint()
            if isinstance(part, list):
                return [copy(item) for item in part]
            if isinstance(part, dict):
                return {name_of(number, key): copy(one) for number, (key, one) in enumerate(part.items(), 1)}
            if part == MASK or (keeps_numbers and _SHORT_NUMBER.fullmatch(str(part))):
                return part
            if isinstance(part, str):
                return self.text(part, call_count)
            first_had = self._values.get(str(part)) if type(part) in (int, float) else None
            return MASK if first_had is not None and first_had <= call_count else part

        def name_of(number: int, key: str) -> str:
            shown = self.text(key, call_count)
            return key if shown == key else f"{shown} ({number})"

        return copy(value) if self._values and self.finds(encode(value).decode()) else value


def decode_up_to(size: int, json: bytes) -> tuple[Any, bool]:
    """Decode JSON, or as much as its first `size` bytes hold. Also say whether that is all of it."""
    value = _decoded(json) if len(json) <= size else None
    if value is not None or json == b"null":
        return value, True
    return decode_start(json[:size].decode(errors="ignore").encode()), False


def _secrets_in(json: bytes, names: Collection[str]) -> set[str]:
    """List the secrets of arguments or inputs, with each of their lines, since a message may have joined those."""
    value = _decoded(json)
    # The guest cuts short the arguments of a call that a script makes as it ends, and the journal has those as text.
    secrets = secret_values(decode_start(value.encode()) if isinstance(value, str) else value, names)
    lines = {line.strip() for secret in secrets if "\n" in secret for line in secret.split("\n")}
    return secrets.union(line for line in lines if len(line) >= _MIN_LINE_CHARACTERS)


def _decoded(json: bytes) -> Any:
    """Decode JSON, or give None if it is too deep or too large, which failed its call too."""
    try:
        check_depth(json)
        return decode_untrusted(json)
    except NotJson:
        return None
