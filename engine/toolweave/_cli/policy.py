"""`toolweave policy`."""

import asyncio
from collections import Counter
from pathlib import Path

import click

from toolweave._cli.address import Address
from toolweave._cli.parameters import EXISTING_FILE, read_identity
from toolweave._cli.terminal import json_option, one_line, reserve_stdout, say, warn
from toolweave._cli.tools_file import load_tools_files
from toolweave._core.rejudging import Change, Report, rejudge
from toolweave_bridge.catalog import Catalog
from toolweave_bridge.policy.policy import Policy, rules_of
from toolweave_bridge.values.encoding import encode


@click.group()
def policy() -> None:
    """Try a policy before it is put in force."""


@policy.command()
@click.argument("file", type=EXISTING_FILE)
@click.argument("place", metavar="LOCATION", type=Address)
@click.option(
    "--tools", "tool_files", type=EXISTING_FILE, multiple=True, help="A file of tools, for their types and defaults."
)
@click.option(
    "--identity", "members", metavar="MEMBER", multiple=True, help="In place of the identity that each run had."
)
@json_option
def test(file: Path, place: Address, tool_files: tuple[Path, ...], members: tuple[str, ...], as_json: bool) -> None:
    """List the recorded calls whose verdict would change under FILE. LOCATION is a session, folder or database."""
    rules, identity = rules_of(Policy.load(file)), read_identity(members)
    reserve_stdout()
    tools = Catalog(load_tools_files(tool_files, None, None).tools)

    async def work() -> Report:
        return await rejudge({one.shown: await one.read() for one in await place.each()}, rules, identity, tools)

    report = asyncio.run(work())
    say(encode(report).decode() if as_json else "\n".join(map(one_line, _lines_of(report))))
    if not place.is_many and any(rule.per == "principal" for rule in rules.rules):
        warn("A principal's totals count only this session here. Give its folder or database for all of them.")
    if not tool_files and any("cannot be evaluated" in (change.reason or "") for change in report.changes):
        warn("A journal has arguments as they were sent. With --tools, they get their tools' defaults and types.")


def _lines_of(report: Report) -> list[str]:
    lines, last_run = [], None
    for change in report.changes:
        if (run := (change.session, change.run_id)) != last_run:
            lines.append(f"{change.session}, run {change.run_id}:")
        last_run, call = run, change.call
        reason = f": {change.reason}" if change.reason else ""
        verdicts = f"{_was(change)} ({call.rule or 'default'}) -> {change.verdict} ({change.rule or 'default'}{reason})"
        if change.verdict == "ask":
            verdicts += f", for {' and '.join(change.reviewers) or 'the requester'}"
        lines.append(f"  {call.id}  {call.tool} {encode(call.arguments).decode()}  {verdicts}")
    kinds = Counter(f"{_was(change)} -> {change.verdict}" for change in report.changes)
    counts = "".join(f", {kind}: {count:,}" for kind, count in kinds.most_common())
    lines.append(f"Runs: {report.runs:,}. Calls: {report.calls:,}. Changed: {len(report.changes):,}{counts}.")
    if report.missing_runs:
        lines.append(f"Runs that were left out, as their journals are gone: {report.missing_runs:,}.")
    return lines


def _was(change: Change) -> str:
    """Give the recorded verdict. A call under no policy was allowed."""
    return change.call.verdict or "allow"
