"""`--output`: where the files that a script hands over go."""

from pathlib import Path

import click

from toolweave._cli.terminal import one_line, warn
from toolweave._run_files import SavedFiles

output_option = click.option(
    "--output",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    metavar="DIR",
    help="Save each run's files in a new folder there. The default is in your data folder.",
)


def tell_where(saved: SavedFiles) -> None:
    """Write the paths of a run's files, and any problem in saving them, to standard error."""
    for line in saved.describe():
        warn(one_line(line))
