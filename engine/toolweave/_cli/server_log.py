"""The file that takes what MCP servers log."""

import logging
from contextlib import suppress
from functools import cache
from logging.handlers import RotatingFileHandler

from toolweave._cli.terminal import one_line
from toolweave_mcp.config.places import log_file
from toolweave_mcp.connection_config import logger

_MAX_BYTES = 5 << 20


class _OneLineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return one_line(super().format(record))


@cache
def log_servers_to_file() -> None:
    """Send what MCP servers log to a rotating file, if it can be written."""
    # The SDK's own tracebacks may hold addresses with secrets, and each failure is reported anyway.
    logging.getLogger("mcp").addHandler(logging.NullHandler())
    with suppress(OSError):
        log_file().parent.mkdir(0o700, parents=True, exist_ok=True)
        handler = RotatingFileHandler(log_file(), maxBytes=_MAX_BYTES, backupCount=1, encoding="utf-8", delay=True)
        handler.setFormatter(_OneLineFormatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
