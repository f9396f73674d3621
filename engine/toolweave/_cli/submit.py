"""`toolweave submit` and `toolweave schedule`."""

import asyncio
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolweave._cli.address import Address
from toolweave._cli.advice import advice_on, recorded_advice
from toolweave._cli.foreground import exit_code_of, show_result
from toolweave._cli.parameters import (
    check_inputs,
    read_identity,
    read_inputs,
    read_json,
    read_limits,
    read_script,
    saved_script_for,
    scripts_option,
)
from toolweave._cli.saving import output_option
from toolweave._cli.terminal import ExitCode, json_option, one_line, say, warn
from toolweave._cli.worker import connect_to_temporal, with_temporal_options
from toolweave._core import stored_sessions
from toolweave._core.recorded import RecordedRuns
from toolweave._core.saved_scripts import calling_code
from toolweave._core.spec import MAX_CODE_BYTES
from toolweave._extras import require_extra
from toolweave._storage.files import SUFFIX
from toolweave._storage.locations import storage_at
from toolweave_bridge.errors import UsageError
from toolweave_bridge.limits import Limits
from toolweave_bridge.principals import Identity, Principal
from toolweave_bridge.values.encoding import encode, to_valid_unicode

if TYPE_CHECKING:
    from toolweave._temporal.schedules import Schedules, ScheduleSummary

# More would push other schedules off the screen. JSON has all that Temporal remembers.
_SHOWN_FIRINGS = 5


@dataclass(frozen=True, kw_only=True)
class _Order:
    """The script that is submitted, with whose it is and where it goes."""

    code: str
    inputs: dict[str, Any]
    limits: Limits
    dry_run: bool
    address: Address
    location: str
    session: str
    principal: Principal
    identity: Identity
    host: str | None
    namespace: str | None
    task_queue: str

    async def owner(self) -> Principal:
        """Give the principal of its runs. As with `run`, the default is the session's owner."""
        if self.principal is None and (stored := await self.address.read_if_there()):
            return stored.principal
        return self.principal


@click.command()
@click.argument("file", metavar="[FILE|NAME]", required=False)
@click.option("-e", "code", metavar="CODE", help="The script itself, in place of FILE.")
@scripts_option(default=None, help="Where to check a saved script's NAME. Workers run their own copy.")
@click.option("--input", "pairs", metavar="NAME=TEXT|NAME:=JSON", multiple=True, help="A member of `inputs`.")
@click.option("--session", "address", type=Address, metavar="LOCATION#ID", required=True, help="Where workers look.")
@click.option("--run-id", metavar="ID", help="The run's id, which makes it safe to repeat the command.")
@click.option("--dry-run", is_flag=True, help="Execute reads, and only list the writes.")
@click.option("--limit", "limits", metavar="NAME=VALUE", multiple=True, help="Set a limit, in place of the worker's.")
@click.option("--principal", metavar="JSON", help="Whose session it is.")
@click.option("--identity", "members", metavar="MEMBER", multiple=True, help="This member says who a principal is.")
@click.option("--wait", is_flag=True, help="Wait until the run ends or pauses, then print and exit as `run` does.")
@output_option
@click.option("--strict", is_flag=True, help="With --wait, also fail if any call did.")
@click.option("--schedule", "cron", metavar="CRON", help="Run it at these times, such as '0 3 * * *', and not now.")
@click.option("--time-zone", metavar="ZONE", help="The schedule's, such as Europe/Berlin. The default is UTC.")
@click.option("--name", help="The schedule's, within its session. The default is FILE's, without its suffix.")
@click.option("--time-input", metavar="NAME", help="This member of `inputs` gets the time at which each run is due.")
@with_temporal_options
@click.option("--task-queue", default="toolweave", show_default=True, help="The queue of the workers.")
@json_option
def submit(
    file: str | None,
    code: str | None,
    folder: Path | None,
    pairs: tuple[str, ...],
    address: Address,
    run_id: str | None,
    limits: tuple[str, ...],
    principal: str | None,
    members: tuple[str, ...],
    wait: bool,
    output: Path | None,
    strict: bool,
    cron: str | None,
    time_zone: str | None,
    name: str | None,
    time_input: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Queue a script for the workers on Temporal, now or on a schedule. FILE may be - for standard input."""
    require_extra("temporal")
    if cron is None and (time_zone, name, time_input) != (None, None, None):
        raise click.UsageError("--time-zone, --name and --time-input need a --schedule.")
    if cron is not None and (wait or run_id is not None):
        raise click.UsageError("A schedule has many runs, so leave out --wait and --run-id. --name names it.")
    if not wait and (strict or output):
        raise click.UsageError("--strict and --output need --wait.")
    if not options["task_queue"]:
        raise click.UsageError("--task-queue needs a name.")
    location, session = _location_and_id(address)
    identity = read_identity(members)
    inputs = read_inputs(pairs)
    if saved := saved_script_for(file, code, folder):
        check_inputs(saved, inputs | ({time_input: f"{datetime.now(UTC):%FT%TZ}"} if time_input else {}))
    order = _Order(
        code=calling_code(saved.name) if saved else read_script(file, code, MAX_CODE_BYTES),
        inputs=inputs,
        limits=read_limits(limits),
        address=address,
        location=location,
        session=session,
        principal=None if principal is None else identity.checked(read_json(principal, "--principal"), "--principal"),
        identity=identity,
        **options,
    )
    if cron is not None:
        asyncio.run(_schedule(order, cron, time_zone, _name_of(name, file), time_input, as_json=as_json))
    else:
        sys.exit(asyncio.run(_queue(order, run_id, wait=wait, strict=strict, output=output, as_json=as_json)))


def _location_and_id(address: Address) -> tuple[str, str]:
    """Give a session as workers know it: by the location that they share, and its id there."""
    location, session = address.parts
    if session is None:
        if address.is_database or not location.endswith(SUFFIX):
            raise click.UsageError("--session takes the workers' folder or database and an id, as LOCATION#ID.")
        location, session = str(Path(location).parent), address.name
    # Only to check them.
    storage_at(location, session)
    return location, session


def _name_of(name: str | None, file: str | None) -> str:
    if name is not None:
        return name
    if file is None or file == "-":
        raise click.UsageError("A schedule of a script that has no FILE needs a --name.")
    return Path(file).stem


async def _queue(
    order: _Order, run_id: str | None, *, wait: bool, strict: bool, output: Path | None, as_json: bool
) -> ExitCode:
    from toolweave._temporal.client import Runs, lacks_workers, queue_of_open_run
    from toolweave._temporal.workflow import workflow_id

    client, _ = await connect_to_temporal(order.host, order.namespace)
    # First, since it also finds a wrong namespace before anything is stored.
    is_unserved = await lacks_workers(client, order.task_queue)
    if run_id and (queue := await queue_of_open_run(client, order.session, run_id)) not in (None, order.task_queue):
        raise UsageError(
            f"Run {run_id} of session {order.session} is on the task queue {queue}. Give another --run-id, or end it: "
            f"temporal workflow terminate --workflow-id {workflow_id(order.session, run_id)}"
        )
    runs = Runs(client, sessions=order.location, task_queue=order.task_queue, identity=order.identity.members or None)
    run_id = await runs.submit(
        order.code,
        session=order.session,
        run_id=run_id,
        principal=await order.owner(),
        inputs=order.inputs,
        limits=order.limits,
        dry_run=order.dry_run,
    )
    if is_unserved:
        warn(one_line(f"Warning: No worker is on the task queue {order.task_queue}. Runs wait until one is."))
    if not wait:
        say(encode({"run_id": run_id, "session": order.session}).decode() if as_json else run_id)
        return ExitCode.COMPLETED

    warn(f"Waiting for run {run_id}. It goes on if you stop this command.")
    result = await runs.result(run_id, session=order.session)
    is_saved = show_result(result, as_json=as_json, output=output)
    if advice_on(order.address, result, ()):
        # The journal has the worker's options, which give the run its tools.
        warn(recorded_advice(order.address, result, await RecordedRuns(await order.address.read()).history(run_id)))
    return exit_code_of(result, strict, is_saved)


async def _schedule(
    order: _Order, cron: str, time_zone: str | None, name: str, time_input: str | None, *, as_json: bool
) -> None:
    from toolweave._temporal import submissions
    from toolweave._temporal.client import lacks_workers
    from toolweave._temporal.schedules import ScheduledScript, Schedules, check_name, firing_queue_of
    from toolweave._temporal.timetables import read_timetable

    check_name(name)
    if time_input is not None and (not time_input or time_input in order.inputs):
        raise UsageError(f"--time-input takes a name that no --input has, not {time_input!r}")
    submission = submissions.checked(order.code, inputs=order.inputs, limits=order.limits, dry_run=order.dry_run)
    client, _ = await connect_to_temporal(order.host, order.namespace)
    timetable = await read_timetable(client, cron, time_zone)

    owner = order.identity.checked(await order.owner())
    stored = await stored_sessions.open_own(order.location, order.session, owner, order.identity)
    script = ScheduledScript(
        session=stored.header.identity, submission=submission, time_input=time_input and to_valid_unicode(time_input)
    )
    schedules = Schedules(client)
    change = await schedules.put(stored, order.session, name, script, timetable, order.task_queue)
    if not (summary := await schedules.summary(order.session, name)):
        raise UsageError(f"The schedule {name} was removed meanwhile. Submit the script again")
    if as_json:
        say(encode(asdict(summary) | {"change": change}).decode())
    else:
        say("\n".join([f"Schedule {change}.", *_lines_of(summary)]))
    if clock := timetable.time_in_clock_change():
        warn(
            f"Warning: When the clocks change in {summary.time_zone}, {clock:%H:%M} does not occur or occurs twice, "
            "so that day may have no run or two. Choose another hour, or UTC."
        )
    if await lacks_workers(client, firing_queue_of(order.task_queue)):
        warn(one_line(f"Warning: No worker that runs schedules is on the task queue {order.task_queue}."))


@click.group()
def schedule() -> None:
    """List and remove the schedules that `submit --schedule` made."""


@schedule.command("list")
@click.option("--session", "address", type=Address, metavar="[LOCATION#]ID", help="Only this session's.")
@with_temporal_options
@json_option
def list_schedules(address: Address | None, host: str | None, namespace: str | None, as_json: bool) -> None:
    """List the schedules, each with its next time and what came of its last ones."""

    async def work() -> list["ScheduleSummary"]:
        session = _id_of(address) if address else None
        return await (await _schedules_at(host, namespace)).summaries(session)

    summaries = asyncio.run(work())
    if as_json:
        say(encode(list(map(asdict, summaries))).decode())
    elif summaries:
        say("\n".join(line for summary in summaries for line in _lines_of(summary)))
    else:
        warn("There are no schedules.")


@schedule.command()
@click.argument("name")
@click.option("--session", "address", type=Address, metavar="[LOCATION#]ID", required=True, help="Its session.")
@with_temporal_options
def remove(name: str, address: Address, host: str | None, namespace: str | None) -> None:
    """End a schedule. The runs that it has already submitted go on."""

    async def work() -> None:
        session = _id_of(address)
        await (await _schedules_at(host, namespace)).remove(session, to_valid_unicode(name))

    asyncio.run(work())


def _id_of(address: Address) -> str:
    """Give a session's id, which is all that Temporal knows it by."""
    if address.is_database and address.parts[1] is None:
        raise click.UsageError("--session takes one session, as ID or LOCATION#ID.")
    return to_valid_unicode(address.name)


async def _schedules_at(host: str | None, namespace: str | None) -> "Schedules":
    require_extra("temporal")
    from toolweave._temporal.schedules import Schedules

    client, _ = await connect_to_temporal(host, namespace)
    return Schedules(client)


def _lines_of(summary: "ScheduleSummary") -> Iterator[str]:
    yield one_line(
        f"{summary.name} in session {summary.session}: {summary.cron} ({summary.time_zone}), "
        f"on the task queue {summary.task_queue}"
    )
    if summary.paused:
        yield one_line(f"  Paused. {summary.note or ''}".rstrip())
    elif summary.next_times:
        yield f"  Next at {summary.next_times[0]:%F %T} UTC"
    if summary.missed:
        yield f"  Times missed while Temporal was down: {summary.missed:,}"
    if summary.overlapped:
        yield f"  Times that a backfill dropped, for want of --overlap-policy AllowAll: {summary.overlapped:,}"
    for firing in summary.firings[-_SHOWN_FIRINGS:]:
        yield one_line(f"  {firing.run_id}  {firing.status}  {firing.reason or ''}".rstrip())
