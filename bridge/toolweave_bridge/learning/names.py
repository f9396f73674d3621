"""Which keys of a result may be kept. A key can be data, such as an id, or text that an attacker wrote."""

import re
from collections.abc import Collection
from typing import NamedTuple

_MAX_BYTES, _MAX_WORDS = 32, 4
_MAX_COLUMN_BYTES, _MAX_COLUMN_WORDS = 24, 3
# A shorter key turns up within a secret by chance.
_SHORTEST_PART_OF_SECRET = 6

# Words with at most one short number among them: `sha256`, `line_2`, `$ref`. Not `user_17`, nor `a1b2`.
_NAME = re.compile(r"[_$@]{0,2}[^\W\d_](?:[^\W\d]|-)*(?:(?<![_-])\d{1,3}|\d)?(?:[^\W\d]|-)*")
# Words with spaces between them, and perhaps a unit: `Unit price (USD)`.
_COLUMN = re.compile(r"[^\W\d]+(?: [^\W\d]+)*(?: \d| ?\((?:[^\W\d]{1,5}|[%$])\))?")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")
_COMMON_WORDS = frozenset(
    re.findall(
        r"\w+",
        """
        id key name title label type kind status state code text body message description value data result error item
        items count total amount price size date time created updated url path file email address city country user
        author owner category source target from to start end before after old new min max first last left right base
        head input output request response billing shipping
        """,
    )
)


class CallInputs(NamedTuple):
    """What one call was given. A key that repeats any of it is data."""

    arguments: Collection[str] = ()
    secrets: Collection[str] = ()

    def is_secret(self, key: str) -> bool:
        key, secrets = key.casefold(), map(str.casefold, self.secrets)
        return any(secret in key or (len(key) >= _SHORTEST_PART_OF_SECRET and key in secret) for secret in secrets)

    def is_argument(self, key: str) -> bool:
        return key.casefold() in self.arguments and not is_common(key)


def is_name(key: str) -> bool:
    """Say whether a key looks like the name of a member."""
    return _fits(key, _NAME, _MAX_BYTES, _MAX_WORDS)


def is_column(key: str) -> bool:
    """Say whether a key looks like the name of a table's column, which may have spaces."""
    return is_name(key) or _fits(key, _COLUMN, _MAX_COLUMN_BYTES, _MAX_COLUMN_WORDS)


def is_common(key: str) -> bool:
    """Say whether a key is a letter, or has a word that very many records use. It then names no person or thing."""
    return len(key) == 1 or any(word.casefold() in _COMMON_WORDS for word in _WORD.findall(key[:_MAX_BYTES]))


def _fits(key: str, pattern: re.Pattern[str], size: int, words: int) -> bool:
    is_short = len(key) <= size and len(key.encode(errors="replace")) <= size
    return is_short and bool(pattern.fullmatch(key)) and len(_WORD.findall(key)) <= words
