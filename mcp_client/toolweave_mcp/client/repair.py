"""Mending JSON that a strict parser would refuse, though its sender's does not."""

import re

# Escapes that are whole, and then half a surrogate pair, which Node writes when it cuts a text short.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)
# A string, and then what Python writes for a number that is not finite.
_CONSTANTS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(-?Infinity|NaN)')


def repaired(json: bytes) -> bytes:
    if b"\\ud" in json or b"\\uD" in json:
        json = _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], json)
    if json.lstrip().startswith(b"{") and (b"Infinity" in json or b"NaN" in json):
        json = _CONSTANTS.sub(lambda found: b"null" if found[1] else found[0], json)
    return json
