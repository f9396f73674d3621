"""What both transports do to a server's message before it is parsed: cap its size, and repair its JSON."""

import re

# One result may take 64 MiB, and its envelope a little more.
_MAX_BYTES = 65 << 20
# Each may become a Python object of some hundred bytes.
_MAX_BRACKETS = 3_000_000

TOO_LARGE = "its answer took over 64 MiB, or held over 3 million objects and arrays"

# Escapes that are whole, and then half a surrogate pair, which Node writes when it cuts a text short.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)
# A string, and then what Python writes for a number that is not finite.
_CONSTANTS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(-?Infinity|NaN)')


class MessageCap:
    """Counts one message as it arrives, against the cap on its size."""

    def __init__(self) -> None:
        self._bytes = self._brackets = 0

    def admits(self, piece: bytes) -> bool:
        """Count a piece of the message, and say whether it still fits."""
        self._bytes += len(piece)
        self._brackets += piece.count(b"{") + piece.count(b"[")
        return self._bytes <= _MAX_BYTES and self._brackets <= _MAX_BRACKETS


def repaired(json: bytes) -> bytes:
    """Mend JSON that a strict parser would refuse, though its sender's does not.

    Half a surrogate pair becomes U+FFFD, and a number that is not finite becomes null.
    """
    if b"\\ud" in json or b"\\uD" in json:
        json = _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], json)
    if json.lstrip().startswith(b"{") and (b"Infinity" in json or b"NaN" in json):
        json = _CONSTANTS.sub(lambda found: b"null" if found[1] else found[0], json)
    return json
