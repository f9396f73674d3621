"""An exception in the host's code for a call: what the log is told, and what the script is."""

import logging
import traceback

from toolweave_bridge.errors import ToolError, describe, ungrouped
from toolweave_bridge.pipeline.calls import CallState
from toolweave_bridge.values.encoding import NotJson
from toolweave_bridge.values.results import ConversionFailed

_logger = logging.getLogger("toolweave.tools")


async def report(call: CallState, error: BaseException) -> str:
    """Log what a tool raised, and give the message for the script."""
    return await _shown(call, error) or f"{call.record.tool} failed"


async def of_result(call: CallState, error: Exception) -> str:
    """Tell why a result cannot be sent."""
    if isinstance(error, NotJson):
        return str(error)
    if isinstance(error, ConversionFailed) and error.__cause__:
        return ": ".join(filter(None, [str(error), await _shown(call, error.__cause__)]))
    return await _shown(call, error) or "converting it failed"


async def of_hook(call: CallState, error: Exception) -> str:
    """Tell why a hook denied a call. Raising is how a hook says no, so that is logged only if the reason is masked."""
    if _is_for_script(error) or not call.settings.mask_errors:
        return describe(error)
    await _log(call, "A hook denied %s (call %s)", error)
    return "a hook refused it"


async def _shown(call: CallState, error: BaseException) -> str | None:
    """Log an exception that was not meant for the script, and give what the script may know of it."""
    if _is_for_script(error):
        return describe(error)
    if call.for_hooks:
        call.for_hooks.exception = error
    await _log(call, "%s failed (call %s)", error)
    return None if call.settings.mask_errors else describe(error)


def _is_for_script(error: BaseException) -> bool:
    return isinstance(ungrouped(error), ToolError)


async def _log(call: CallState, message: str, error: BaseException) -> None:
    if not call.secrets:
        _logger.error(message, call.record.tool, call.id, exc_info=error)
    elif _logger.isEnabledFor(logging.ERROR):
        # As text, since a handler would show the exception with its secrets.
        told = await call.mask("".join(traceback.format_exception(error)).rstrip())
        _logger.error(message + "\n%s", call.record.tool, call.id, told)
