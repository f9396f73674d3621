"""A script's `// @options:` line, which may lower the host's limits and name a run to reuse."""

from typing import Annotated

import msgspec

from toolweave_bridge.limits import Limits

MAX_OPTIONS_BYTES = 1024


class Options(msgspec.Struct, forbid_unknown_fields=True):
    timeout_ms: Annotated[float, msgspec.Meta(gt=0)] | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None
    reuse: str | None = None

    def lower(self, limits: Limits) -> Limits:
        timeout = min(limits.timeout, self.timeout_ms / 1000) if self.timeout_ms else limits.timeout
        tokens = min(limits.output_tokens, self.max_output_tokens or limits.output_tokens)
        return limits.model_copy(update={"timeout": timeout, "output_tokens": tokens})


def read_options(json: bytes | bytearray) -> Options:
    """Raise `ValueError` with a message for the model."""
    try:
        return msgspec.json.decode(json[:MAX_OPTIONS_BYTES], type=Options)
    except msgspec.DecodeError as error:
        raise ValueError(f"Bad @options line: {error}. It takes {', '.join(Options.__struct_fields__)}") from None
