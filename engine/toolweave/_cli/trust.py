"""`toolweave trust`."""

from pathlib import Path
from typing import get_args

import click

from toolweave._cli.parameters import EXISTING_FOLDER
from toolweave._cli.terminal import one_line, say
from toolweave._instructions.folders import Kind, list_folder, manifest_of, project_folders
from toolweave._instructions.skills import skills_in
from toolweave._instructions.templates import templates_in
from toolweave_bridge.errors import UsageError
from toolweave_mcp.config import trust as project_trust


@click.command()
@click.argument("project", default=".", type=EXISTING_FOLDER)
@click.option("--revoke", is_flag=True, help="Stop trusting them.")
def trust(project: Path, revoke: bool) -> None:
    """Trust a project's skills and prompt templates, as they are now. For its servers, use `toolweave mcp trust`."""
    folders = [(kind, folder) for kind in get_args(Kind) for folder in project_folders(kind, project)]
    if not folders:
        raise UsageError(f"{project.resolve()} has no .agents/skills, .toolweave/skills or .toolweave/prompts")
    for kind, folder in folders:
        if revoke:
            project_trust.revoke(folder)
            say(one_line(f"{folder} is not trusted"))
            continue
        try:
            listing = list_folder(folder, project)
            project_trust.trust(folder, manifest_of(listing))
        except ValueError as error:
            raise UsageError(f"Cannot read the {kind} in {folder}: {error}") from None
        names = [one.name for one in (skills_in if kind == "skills" else templates_in)(listing)]
        say(one_line(f"{folder} is trusted until it changes. Its {kind}: {', '.join(names) or 'none'}"))
