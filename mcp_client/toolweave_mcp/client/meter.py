"""The cap on one message from a server."""

# One result may take 64 MiB, and its envelope a little more.
_MAX_BYTES = 65 << 20
# Each may become a Python object of some hundred bytes.
_MAX_BRACKETS = 3_000_000

TOO_LARGE = "its answer took over 64 MiB, or held over 3 million objects and arrays"


class Meter:
    def __init__(self) -> None:
        self._bytes = self._brackets = 0

    def admits(self, piece: bytes) -> bool:
        """Count a piece of the message, and say whether it still fits."""
        self._bytes += len(piece)
        self._brackets += piece.count(b"{") + piece.count(b"[")
        return self._bytes <= _MAX_BYTES and self._brackets <= _MAX_BRACKETS
