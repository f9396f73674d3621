"""`toolweave check`."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click

from toolweave._cli.parameters import SCRIPTS_FOLDER, read_script, saved_script_for
from toolweave._cli.setup import Setup, with_setup
from toolweave._cli.terminal import ExitCode, json_option, one_line, say
from toolweave._core.spec import MAX_CODE_BYTES
from toolweave._inspection import ScriptCheck
from toolweave_bridge.values.encoding import encode


@click.command()
@click.argument("file", metavar="[FILE|NAME]", required=False)
@click.option("-e", "code", metavar="CODE", help="The script itself, in place of FILE.")
@with_setup
@json_option
def check(setup: Setup, file: str | None, code: str | None, as_json: bool) -> None:
    """Show the tools that a script names and the policy's verdicts, without running it.

    Exit with 1 on a syntax error, an unknown tool, one that is always denied, or arguments that cannot be valid.
    """
    if saved := saved_script_for(file, code, setup.scripts):
        script, setup = saved.code, replace(setup, scripts=setup.scripts or SCRIPTS_FOLDER)
    else:
        script = read_script(file, code, MAX_CODE_BYTES)
    engine = setup.engine()

    async def work() -> ScriptCheck:
        async with engine:
            session = await engine.session(principal=setup.principal)
            return await engine.check(script, session=session, tools=saved.header.tools if saved else None)

    found = asyncio.run(work())
    say(encode(found).decode() if as_json else "\n".join(_report(found)))
    sys.exit(ExitCode.COMPLETED if found.ok else ExitCode.FAILED)


def _report(found: ScriptCheck) -> Iterator[str]:
    if found.error:
        yield f"{found.error.message}\n{found.error.stack or ''}".rstrip()
        return
    for tool in found.tools:
        effect = "writes" if tool.writes else "reads"
        yield one_line(f"{tool.name} ({_lines(tool.lines)}): {tool.problem or effect}")
        for verdict in tool.verdicts:
            parts = verdict["action"], verdict["if"], verdict["caps"] and f"up to {verdict['caps']}"
            yield one_line(f"  {' '.join(filter(None, parts))} ({verdict['rule'] or 'default'})")
    for call in found.invalid:
        yield one_line(f"Line {call['line']}: {call['message']}")
    if found.computed:
        where = _lines(found.computed)
        yield f"It computes a name, passes `tools` on or loads a module ({where}), so it may call any tool."
    yield "No syntax error. This is advice: the policy judges each call as it is made."


def _lines(numbers: Sequence[int]) -> str:
    noun = "lines" if len(numbers) > 1 else "line"
    return f"{noun} {', '.join(map(str, numbers))}"
