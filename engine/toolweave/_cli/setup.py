"""The options that all commands with tools share, and the engine that they describe."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolweave._cli.dialogs import approve_in_terminal, ask_in_terminal, deny_without_session
from toolweave._cli.parameters import EXISTING_FILE, EXISTING_FOLDER, read_identity, read_json, read_limits, split_pairs
from toolweave._cli.server_log import log_servers_to_file
from toolweave._cli.terminal import log_tools_to_terminal, reserve_stdout
from toolweave._engine import Engine, engine_state
from toolweave._extras import require_extra
from toolweave._journal.lines import Command
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import overridden
from toolweave_bridge.policy.policy import Policy
from toolweave_bridge.principals import Identity
from toolweave_bridge.tools.tool import Tool
from toolweave_bridge.values.encoding import to_valid_unicode
from toolweave_mcp.results import McpErrors
from toolweave_system.streams import is_terminal

if TYPE_CHECKING:
    from toolweave_bridge.models.provider import Provider

# The class in `toolweave.models` for each choice of --models.
_PROVIDERS = {"typesafe": "SystemOne", "openai": "OpenAIDecisions", "openrouter": "OpenRouter", "llama.cpp": "LlamaCpp"}
# By the variable that shows that the user has the provider.
_DEFAULT_MODELS = {
    "ANTHROPIC_API_KEY": "anthropic:claude-sonnet-5-5",
    "OPENAI_API_KEY": "openai:gpt-6.2-sol",
    "LLAMA_BASE_URL": "llama.cpp:local",
}

_OPTIONS = [
    click.option("--tools", "tool_files", type=EXISTING_FILE, multiple=True, help="A Python file of tools and hooks."),
    click.option(
        "--mcp", "mcp_files", type=EXISTING_FILE, multiple=True, help="An MCP configuration, in place of the usual."
    ),
    click.option("--no-mcp", is_flag=True, help="Use no MCP server."),
    click.option(
        "--mcp-errors",
        type=click.Choice(["resolve", "throw"]),
        default="resolve",
        help="With throw, a script's call throws when an MCP tool reports an error.",
    ),
    click.option("--models", "providers", type=click.Choice(_PROVIDERS), multiple=True, help="Grant these models."),
    click.option("--semantic", is_flag=True, help="Also search for tools by meaning. It needs the semantic extra."),
    click.option("--workspace", type=EXISTING_FOLDER, help="Grant the file tools inside this folder."),
    click.option("--shell", is_flag=True, help="Also grant bash, which no workspace boundary holds."),
    click.option("--hide-keys", is_flag=True, help="Keep the keys of model providers from bash."),
    click.option("--timers", is_flag=True, help="Let scripts wait, with setTimeout and setInterval."),
    click.option("--module", "modules", metavar="NAME=PATH", multiple=True, help="Let scripts import this file."),
    click.option("--scripts", type=EXISTING_FOLDER, help="Grant the saved scripts in this folder."),
    click.option(
        "--skills", type=EXISTING_FOLDER, multiple=True, help="Grant the skills in this folder, and not the usual."
    ),
    click.option("--usual-skills/--no-skills", default=None, help="Grant your skills and the trusted project's."),
    click.option("--subagents", is_flag=True, help="Let scripts hand tasks to a model. It needs the agent extra."),
    click.option(
        "--subagent-model", "subagent_models", metavar="PROVIDER:NAME", multiple=True, help="A model for subagents."
    ),
    click.option("--policy", "policy_file", type=EXISTING_FILE, help="A TOML file that says what scripts may do."),
    click.option("--limit", "limits", metavar="NAME=VALUE", multiple=True, help="Set a limit, such as timeout=30."),
    click.option("--require-walls", is_flag=True, help="Refuse to start unless workers have every Linux wall."),
    click.option("--principal", "principal_json", metavar="JSON", help="Whose session it is."),
    click.option("--identity", "members", metavar="MEMBER", multiple=True, help="This member says who a principal is."),
    click.option("--encoder", metavar="NAME", help="This function of a --tools file turns other results into JSON."),
    click.option("--mask-errors", is_flag=True, help="Tell a script only that a tool failed, and not what it raised."),
    click.option("--drop-undeclared", is_flag=True, help="Leave out of a result what its type does not declare."),
]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The values of the shared options: an engine's tools, policy and limits, and the principal."""

    tool_files: tuple[Path, ...]
    mcp_files: tuple[Path, ...]
    no_mcp: bool
    mcp_errors: McpErrors
    providers: tuple[str, ...]
    semantic: bool
    workspace: Path | None
    shell: bool
    hide_keys: bool
    timers: bool
    modules: tuple[str, ...]
    scripts: Path | None
    skills: tuple[Path, ...]
    # None unless it was given, since the default depends on the command.
    usual_skills: bool | None
    subagents: bool
    subagent_models: tuple[str, ...]
    policy_file: Path | None
    limits: tuple[str, ...]
    require_walls: bool
    principal_json: str | None
    members: tuple[str, ...]
    encoder: str | None
    mask_errors: bool
    drop_undeclared: bool

    @property
    def identity(self) -> Identity:
        return read_identity(self.members)

    @property
    def principal(self) -> dict[str, Any] | None:
        given = None if self.principal_json is None else read_json(self.principal_json, "--principal")
        return self.identity.checked(given, "--principal")

    def with_usual_skills(self) -> "Setup":
        """Give the setup of a command that has the usual skills, unless its user said otherwise."""
        return dataclasses.replace(self, usual_skills=self.usual_skills is not False and not self.skills)

    def _subagent_models(self) -> Sequence[str]:
        return self.subagent_models or ([default_model("--subagent-model")] if self.subagents else [])

    def options_to_go_on(self, output: Path | None) -> list[str]:
        """List the options that give another command in this folder the same tools, policy and folder for files."""
        paths = {"--policy": self.policy_file, "--output": output}
        return self._tool_options(str) + [word for name, path in paths.items() if path for word in (name, str(path))]

    def _tool_options(self, spell: Callable[[Path], str]) -> list[str]:
        """List the options that give the same tools, with each path spelt in this way."""
        modules = split_pairs(self.modules, "--module", "NAME=PATH")
        values: dict[str, Iterable[str]] = {
            "--tools": map(spell, self.tool_files),
            "--mcp": map(spell, self.mcp_files),
            "--models": self.providers,
            "--workspace": [spell(self.workspace)] if self.workspace else [],
            "--module": [f"{name}={spell(Path(path))}" for name, path in modules.items()],
            "--scripts": [spell(self.scripts)] if self.scripts else [],
            "--skills": map(spell, self.skills),
            # Named, since another shell may have another default.
            "--subagent-model": self._subagent_models(),
            "--identity": self.members,
            "--encoder": [self.encoder] if self.encoder else [],
            "--mcp-errors": ["throw"] if self.mcp_errors == "throw" else [],
        }
        flags = {
            "--no-mcp": self.no_mcp,
            "--semantic": self.semantic,
            "--shell": self.shell,
            "--hide-keys": self.hide_keys,
            "--usual-skills": self.usual_skills and _has_usual_skills(self.workspace or Path.cwd()),
            "--require-walls": self.require_walls,
            "--mask-errors": self.mask_errors,
            "--drop-undeclared": self.drop_undeclared,
        }
        words = [word for option, given in values.items() for value in given for word in (option, value)]
        return words + [flag for flag, is_given in flags.items() if is_given]

    def engine(self, *, can_pause: bool = False, **options: Any) -> Engine:
        """Build the engine. On a terminal, its user approves calls and answers servers."""
        if is_terminal(sys.stdin) and is_terminal(sys.stderr):
            approver = functools.partial(approve_in_terminal, can_pause=can_pause)
            return self.unattended_engine(approver=approver, on_question=ask_in_terminal, **options)
        return self.unattended_engine(approver=None if can_pause else deny_without_session, **options)

    def unattended_engine(
        self, *, protect: Sequence[Path] = (), subagent: Tool | None = None, **options: Any
    ) -> Engine:
        """Build the engine with no questions on the terminal. Scripts cannot change the files in `protect`.

        `subagent` takes the place of the tool that the options describe.
        """
        if self.shell and not self.workspace:
            raise click.UsageError("--shell needs a --workspace to run in.")
        reserve_stdout()
        providers, code_files = [], []
        if self.tool_files or self.encoder is not None:
            from toolweave._cli.tools_file import load_tools_files

            defined = load_tools_files(self.tool_files, self.workspace, self.encoder)
            providers, code_files, options = defined.providers, defined.code, defined.engine_options() | options
        limits = read_limits(self.limits)
        if models := self._subagent_models():
            require_extra("agent")
            from toolweave._agent.subagents import DEFAULT_LIMITS, subagent_tool

            subagent = subagent or subagent_tool(models)
            options["tools"], limits = [*options.get("tools", ()), subagent], overridden(DEFAULT_LIMITS, limits)
        log_servers_to_file()
        log_tools_to_terminal()
        engine = Engine(
            models=[*providers, *map(_make_provider, dict.fromkeys(self.providers))],
            mcp=not self.no_mcp and (self.mcp_files or True),
            mcp_errors=self.mcp_errors,
            policy=Policy.load(self.policy_file) if self.policy_file else None,
            identity=self.identity.members or None,
            mask_errors=self.mask_errors,
            drop_undeclared=self.drop_undeclared,
            semantic=self.semantic,
            workspace=self.workspace,
            shell=self.shell,
            hide_keys=self.hide_keys,
            timers=self.timers,
            modules=split_pairs(self.modules, "--module", "NAME=PATH"),
            scripts=self.scripts,
            skills=self.skills or bool(self.usual_skills),
            require_walls=self.require_walls,
            protect=[*protect, *code_files],
            limits=limits,
            **options,
        )
        options_anywhere = self._tool_options(lambda path: str(path.expanduser().absolute()))
        folder = to_valid_unicode(str(Path.cwd()))
        engine_state(engine).command = Command(tuple(map(to_valid_unicode, options_anywhere)), folder)
        return engine


def default_model(option: str) -> str:
    """Name the chat model that the environment points to. `option` is the one that would have named it."""
    found = (name for variable, name in _DEFAULT_MODELS.items() if os.environ.get(variable))
    if not (chosen := os.environ.get("TOOLWEAVE_MODEL") or next(found, None)):
        raise UsageError(f"There is no model to use. Give {option}, or set one of {', '.join(_DEFAULT_MODELS)}")
    return chosen


def _has_usual_skills(project: Path) -> bool:
    """Say whether any of the usual folders of skills exists."""
    from toolweave._instructions.folders import project_folders, user_folders

    return bool(project_folders("skills", project)) or any(map(os.path.isdir, user_folders("skills")))


def _make_provider(name: str) -> "Provider":
    from toolweave import models

    provider: Provider = getattr(models, _PROVIDERS[name])()
    if provider.problem:
        raise UsageError(f"Cannot use --models {name}: {provider.problem}")
    return provider


def with_setup(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to a command, which gets them as `setup`."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        setup = Setup(**{field.name: options.pop(field.name) for field in dataclasses.fields(Setup)})
        command(setup=setup, **options)

    decorated: Callable[..., None] = wrapper
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
