"""`toolweave agent`."""

import asyncio
import dataclasses
import os
import sys
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import click

from toolweave._cli.address import Address, session_option
from toolweave._cli.foreground import exit_soon
from toolweave._cli.parameters import EXISTING_FOLDER
from toolweave._cli.saving import output_option
from toolweave._cli.setup import Setup, default_model, with_setup
from toolweave._cli.terminal import ExitCode
from toolweave._extras import require_extra
from toolweave._sessions.projection import selected_model
from toolweave_bridge.errors import UsageError
from toolweave_system.paths import user_folders
from toolweave_system.streams import is_terminal

_MAX_PROMPT_CHARACTERS = 16 << 20


@click.command()
@click.argument("prompt", required=False)
@click.option("--model", "model_name", metavar="PROVIDER:NAME", help="The chat model, as pydantic-ai names it.")
@click.option("--context-window", type=click.IntRange(min=256), metavar="TOKENS", help="The size of its window.")
@session_option(required=False)
@click.option("--continue", "-c", "is_continued", is_flag=True, help="Go on with this folder's latest conversation.")
@click.option("--max-turns", type=click.IntRange(min=1), default=50, show_default=True, help="Requests a prompt.")
@click.option("--max-cost", type=click.FloatRange(min=0), default=5.0, show_default=True, help="Dollars a prompt.")
@click.option("--max-tokens", type=click.IntRange(min=1), help="Tokens a prompt, in and out, for any model.")
@click.option("--images/--no-images", default=None, help="Whether the model can see images.")
@click.option(
    "--prompts", type=EXISTING_FOLDER, multiple=True, help="A folder of prompt templates, in place of the usual."
)
@click.option("--all-context-files", is_flag=True, help="Also read CLAUDE.md and AGENTS.override.md, as Pi does.")
@click.option("--warm-cache", is_flag=True, help="Keep the provider's cache alive while tools run, where that pays.")
@with_setup
@output_option
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
def agent(
    setup: Setup,
    prompt: str | None,
    model_name: str | None,
    context_window: int | None,
    address: Address | None,
    is_continued: bool,
    images: bool | None,
    prompts: tuple[Path, ...],
    output: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Let a model carry out PROMPT. With none, hold a conversation on a terminal, or read it from standard input."""
    require_extra("agent")
    from toolweave._agent.chat import ChatClient
    from toolweave._agent.subagents import subagent_tool
    from toolweave._cli.agent_terminal import EventPrinter, InputLoop
    from toolweave.agent import Agent, ChatModel

    is_interactive = prompt is None and is_terminal(sys.stdin)
    if prompt == "-" or (prompt is None and not is_interactive):
        prompt = _read_prompt() or (None if is_continued else "")
    if prompt is not None and not prompt.strip():
        raise click.UsageError("The prompt is empty.")
    place = address or (_latest_session() if is_continued else _new_session())
    name, last = asyncio.run(_choose_model(model_name, place))
    images = last.get("takesImages") if images is None else images
    model = ChatModel(name, context_window=context_window or last.get("contextWindow"), takes_images=images)
    # Check the key before a session is made, so that a missing one leaves no session for --continue to find.
    ChatClient(model)
    setup, subagent = setup.with_usual_skills(), None
    if setup.subagents or setup.subagent_models:
        setup = dataclasses.replace(setup, subagent_models=setup.subagent_models or (name,))
        models = [model if one == name else one for one in setup.subagent_models]
        subagent = subagent_tool(models, options["max_turns"])
    engine = setup.engine(can_pause=True, subagent=subagent)
    printer = EventPrinter(place, setup.options_to_go_on(output), output, as_json=as_json)
    options |= {"project": setup.workspace or Path.cwd(), "prompts": prompts or True, "on_event": printer.show}

    async def main() -> ExitCode:
        session = await place.for_run(None, setup.principal, create=not is_continued, identity=setup.identity)
        async with engine:
            working = Agent(engine, session, model=model, **options)
            input_loop = InputLoop(working)
            printer.begin(working.commands if is_interactive else None)
            status = await (input_loop.converse(is_continued) if is_interactive else input_loop.answer(prompt))
        return exit_soon(ExitCode.FAILED if status is ExitCode.COMPLETED and printer.has_failed_to_save else status)

    sys.exit(asyncio.run(main()))


def _read_prompt() -> str:
    try:
        text = click.open_file("-", encoding="utf-8-sig").read(_MAX_PROMPT_CHARACTERS + 1)
    except UnicodeError:
        raise UsageError("Cannot read the prompt: it is not UTF-8 text") from None
    if len(text) > _MAX_PROMPT_CHARACTERS:
        raise UsageError("The prompt has more than 16 Mi characters")
    return str(text).strip()


async def _choose_model(given: str | None, place: Address) -> tuple[str, dict[str, Any]]:
    """Give the name of the model to use, and what the session remembers of it."""
    session = await place.read_if_there()
    if session and (last := selected_model(session.tree.path(session.leaf))):
        name = f"{last.get('provider')}:{last.get('modelId')}"
        if given in (None, name):
            return name, last
    return given or default_model("--model"), {}


def _conversations_folder() -> Path:
    """Give the folder for the conversations that begin in the working directory."""
    return user_folders.user_data_path / "conversations" / sha256(bytes(Path.cwd())).hexdigest()[:16]


def _new_session() -> Address:
    return Address(str(_conversations_folder() / f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{os.urandom(3).hex()}.jsonl"))


def _latest_session() -> Address:
    if not (files := list(_conversations_folder().glob("*.jsonl"))):
        raise UsageError("No conversation has begun in this folder, so there is none to continue")
    return Address(str(max(files, key=lambda file: file.stat().st_mtime_ns)))
