"""The description of a run. Nothing here changes once it is made."""

import os
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

import msgspec

from toolweave._core.modules import NO_MODULES, Modules
from toolweave._journal.lines import AppliedPlan, Command
from toolweave._results import RunError
from toolweave._sessions.state import SessionState
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.decisions import Approver
from toolweave_bridge.errors import UsageError
from toolweave_bridge.hooks import Hooks
from toolweave_bridge.limits import Limits
from toolweave_bridge.policy.policy import LiveRules, RuleSet
from toolweave_bridge.principals import Requester
from toolweave_bridge.records import OutputCallback, ProgressCallback
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.context import ToolSettings
from toolweave_bridge.values.encoding import NotJson, check_depth, encode, to_valid_unicode
from toolweave_mcp.results import McpErrors
from toolweave_sandbox.wire import MAX_VALUE_BYTES

MAX_CODE_BYTES = 1 << 20

_RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LISTS_TOOLS = re.compile(r"ALL_TOOLS|\btools\b(?![.\[])")
_NAMED_TOOL = re.compile(r"""\btools\s*[.\[]\W?([\w$]+)""")
_NO_HOOKS, _DEFAULT_TOOL_SETTINGS = Hooks(), ToolSettings()


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """What to run: a script's `code` with its inputs, or one `tool` with its arguments as `inputs`."""

    code: str | None = None
    tool: str | None = None
    inputs: bytes = b"{}"
    # Why it cannot run. That is the model's mistake, so it becomes a result, and nothing is recorded.
    fault: RunError | None = None


class RunSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A run: its job, and all that it is granted and held to."""

    run_id: str
    # The id of the model's call that the run answers.
    call_id: str | None = None
    job: Job
    seed: bytes = msgspec.field(default_factory=lambda: os.urandom(32))
    is_dry_run: bool = False
    has_timers: bool = False
    mcp_errors: McpErrors = "resolve"
    modules: Modules = NO_MODULES
    # Whether it has saved scripts or subagents.
    has_nested_scripts: bool = False
    # None unless an earlier release began the run, whose behaviour it then keeps.
    older_level: int | None = None
    # The script is only compiled, and its value is its uses and calls of `tools`.
    is_inspection: bool = False

    session: SessionState | None = None
    principal: Mapping[str, Any] | None = None
    requester: Requester | None = None
    toolbox: Toolbox
    limits: Limits
    # The rules of each policy that it is under, and of the engine's, should that change.
    rule_sets: Sequence[RuleSet] = ()
    live_rules: LiveRules = msgspec.field(default_factory=LiveRules)
    plan: AppliedPlan | None = None
    command: Command | None = None

    # The host's own code and objects.
    hooks: Hooks = _NO_HOOKS
    tool_settings: ToolSettings = _DEFAULT_TOOL_SETTINGS
    approver: Approver | None = None
    progress: ProgressCallback | None = None
    on_output: OutputCallback | None = None
    deps: Any = None


class ToolList(msgspec.Struct, frozen=True):
    """The tools that a script can list. It is fixed as the run begins, so that a replay sees the same."""

    # `ALL_TOOLS`.
    json: bytes = b"[]"
    # The host's own tools whose names the guest would otherwise take for MCP tools'.
    names_like_mcp: Sequence[str] = ()


def may_list_tools(code: str) -> bool:
    """Say whether a script looks as if it lists its tools. A wrong yes only makes it wait for servers to connect."""
    return bool(_LISTS_TOOLS.search(code))


def named_tools(code: str) -> set[str]:
    """Give the names that follow `tools` in a script's text."""
    return set(_NAMED_TOOL.findall(code))


def script_job(code: str, inputs: bytes = b"{}") -> Job:
    """Make the job for a script."""
    code = to_valid_unicode(code[: MAX_CODE_BYTES + 1])
    if len(code.encode()) > MAX_CODE_BYTES:
        message = "The script passed the source limit of 1 MiB. Pass data as inputs."
        return Job(code="", fault=RunError("budget", message))
    return Job(code=code, inputs=inputs)


def call_job(name: str, arguments: object) -> Job:
    """Make the job for a call that a model made, which may be one of `codemode`."""
    if name == CODEMODE:
        code = arguments.get("code") if isinstance(arguments, Mapping) else None
        if not isinstance(code, str):
            return Job(code="", fault=RunError("script", f"{CODEMODE} takes the script as a string in `code`"))
        return script_job(code)
    try:
        inputs = encode({} if arguments is None else arguments)
        if len(inputs) > MAX_VALUE_BYTES:
            raise NotJson("they take more than 64 MiB")
        check_depth(inputs)
    except NotJson as error:
        message = f"Invalid arguments for {to_valid_unicode(name[:256])}: {error}"
        return Job(tool=to_valid_unicode(name), fault=RunError("script", message))
    return Job(tool=to_valid_unicode(name), inputs=inputs)


def new_run_id() -> str:
    return os.urandom(8).hex()


def run_id_of(call_id: str) -> str:
    """Derive a run's id from the id of a model's call. That may be any text, and a run's id names a file."""
    return sha256(call_id.encode()).hexdigest()[:16]


def check_run_id(run_id: object) -> None:
    if not (isinstance(run_id, str) and _RUN_ID.fullmatch(run_id)):
        raise UsageError(f"A run_id is 1 to 64 letters, digits, dashes or underscores, not {run_id!r}")


def applying_run_id(dry_run_id: str) -> str:
    """Give the id of the one run that applies a dry run."""
    return f"applied-{sha256(dry_run_id.encode()).hexdigest()[:16]}"
