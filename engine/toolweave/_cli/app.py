"""The `toolweave` command. Each subcommand is loaded only when it is asked for, which keeps start-up short."""

import re
import sys
import warnings
from contextlib import suppress
from importlib import import_module
from io import TextIOWrapper
from typing import Any

import click

from toolweave._cli.loading import importing
from toolweave._cli.terminal import ExitCode, warn
from toolweave_bridge.errors import ToolweaveError
from toolweave_sandbox.host.launching import launch_ahead

# The module of each subcommand, in which a function of that name defines it.
_MODULES = {
    "run": "run",
    "check": "check",
    "resume": "resume",
    "apply": "resume",
    "replay": "resume",
    "cancel": "resume",
    "script": "script",
    "console": "console",
    "audit": "audit",
    "session": "session",
    "policy": "policy",
    "mcp": "mcp",
    "trust": "trust",
    "tools": "tools",
    "serve": "serve",
    "worker": "worker",
    "submit": "submit",
    "schedule": "submit",
    "agent": "agent",
    "compile": "compile",
    "diagnose": "diagnose.command",
}
# These start their sandbox while the engine is being imported.
_IN_A_HURRY = ("run", "check", "resume", "apply", "replay", "serve")


class _LazyCommands(click.Group):
    """Imports each subcommand on demand, and turns its errors into messages and exit codes."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        # On Windows, Click would expand globs and `${NAME}` in every argument, scripts and references to secrets too.
        options["windows_expand_args"] = False
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        with importing():
            command: click.Command = getattr(import_module(f"toolweave._cli.{_MODULES[cmd_name]}"), cmd_name)
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] in _IN_A_HURRY and not (ctx.resilient_parsing or set(args) & set(ctx.help_option_names)):
            launch_ahead()
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        warnings.showwarning = _show_warning
        # As results are. Windows would use its code page for a pipe or a file.
        if isinstance(sys.stderr, TextIOWrapper):
            sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except ToolweaveError as error:
            warn(f"Error: {error}")
            sys.exit(ExitCode.USAGE)
        except click.ClickException as error:
            # It may quote an argument that is a database's URL.
            masked = re.sub(r"(?<=://)\S*@|(?<=password=)\S+", "…", error.message)
            if masked != error.message:
                raise click.UsageError(masked) from None
            raise
        except KeyboardInterrupt:
            sys.exit(ExitCode.INTERRUPTED)


def _show_warning(message: object, *_: object, **__: object) -> None:
    # As with Python's own, a warning that cannot be written is lost, and stops nothing.
    with suppress(OSError):
        warn(f"Warning: {message}")


@click.group("toolweave", cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="toolweave")
def main() -> None:
    """Run JavaScript that calls your tools, in a sandbox."""
