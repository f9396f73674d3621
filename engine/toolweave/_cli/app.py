"""The `toolweave` command. Each subcommand is loaded only when it is asked for, which keeps start-up short."""

import gc
import re
import sys
import warnings
from importlib import import_module
from typing import Any

import click

from toolweave._cli.terminal import Exit, warn
from toolweave_bridge.errors import ToolweaveError
from toolweave_sandbox.host.launching import launch_ahead

_MODULES = {
    "run": "running",
    "check": "checking",
    "resume": "resuming",
    "replay": "resuming",
    "cancel": "resuming",
    "session": "sessions",
    "mcp": "servers",
    "tools": "listing",
    "serve": "serving",
    "worker": "working",
    "agent": "conversing",
}
# These start their sandbox while the engine is being imported.
_SHORT_LIVED = ("run", "check", "resume", "replay")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        # Modules make no garbage. Searching them for it, now and again at exit, would take a fifth of a short run.
        gc.disable()
        command: click.Command = getattr(import_module(f"toolweave._cli.{_MODULES[cmd_name]}"), cmd_name)
        gc.freeze()
        gc.enable()
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] in _SHORT_LIVED and not (ctx.resilient_parsing or set(args) & set(ctx.help_option_names)):
            launch_ahead()
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        warnings.showwarning = lambda message, *_, **__: warn(f"Warning: {message}")
        try:
            return super().invoke(ctx)
        except ToolweaveError as error:
            warn(f"Error: {error}")
            sys.exit(Exit.USAGE)
        except click.ClickException as error:
            # It may quote an argument that is a database's URL.
            if (masked := re.sub(r"(?<=://)\S*@|(?<=password=)\S+", "…", error.message)) != error.message:
                raise click.UsageError(masked) from None
            raise
        except KeyboardInterrupt:
            sys.exit(Exit.INTERRUPTED)


@click.group("toolweave", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="toolweave")
def main() -> None:
    """Run JavaScript that calls your tools, in a sandbox."""
