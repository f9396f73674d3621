"""Options that the `mcp` commands share."""

from pathlib import Path

import click

from toolweave_mcp.config.places import PROJECT_FILE, global_file

mcp_files = click.option(
    "--mcp",
    "files",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="A configuration, in place of the usual ones.",
)
file_to_change = click.option(
    "--local",
    "-l",
    "path",
    is_flag=True,
    callback=lambda _, __, is_local: PROJECT_FILE if is_local else global_file(),
    help="Change the project's file, and not the global one.",
)
