"""What a cron expression means. Temporal reads it, so that no second parser can disagree."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec, ScheduleState
from temporalio.service import RPCError, RPCStatusCode

from toolweave._temporal.client import unless_not_found
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.values.encoding import to_valid_unicode

# Long enough for the 29th of February. Temporal gives at most 1,000 times.
_YEARS_AHEAD = 10
_DAYS_IN_YEAR, _HOURS_IN_DAY = 366, 24


@dataclass(frozen=True)
class Timetable:
    """A cron expression, Temporal's reading of it, and its next times."""

    cron: str
    spec: ScheduleSpec
    times: list[datetime]

    @property
    def shortest_gap(self) -> timedelta | None:
        return min((later - earlier for earlier, later in pairwise(self.times)), default=None)

    def time_in_clock_change(self) -> time | None:
        """Give a time of day of its own that the zone's clocks skip or repeat within a year, if there is one."""
        try:
            zone = ZoneInfo(self.spec.time_zone_name or "UTC")
        except (ZoneInfoNotFoundError, ValueError):
            # This machine may lack a zone that Temporal has.
            return None
        days = [self.times[0].date() + timedelta(days=count) for count in range(_DAYS_IN_YEAR)]
        for calendar in self.spec.calendars:
            hours = {hour for one in calendar.hour for hour in range(one.start, one.end + 1, one.step)}
            # What runs every hour goes on doing so.
            for hour in sorted(hours) if len(hours) < _HOURS_IN_DAY else ():
                clock = time(hour, calendar.minute[0].start)
                moments = (datetime.combine(day, clock, zone) for day in days)
                if any(moment.utcoffset() != moment.replace(fold=1).utcoffset() for moment in moments):
                    return clock
        return None


async def read_timetable(client: Client, cron: str, time_zone: str | None) -> Timetable:
    """Have Temporal read a cron expression. Raise `UsageError` if it or the zone is bad, or it never comes due."""
    if time_zone in ("", "Local"):
        # Temporal would take them for UTC, and for its own machine's zone.
        raise UsageError(f"A time zone is a name such as Europe/Berlin, not {time_zone!r}")
    cron = to_valid_unicode(cron)
    spec = ScheduleSpec(cron_expressions=[cron], time_zone_name=time_zone and to_valid_unicode(time_zone))
    # Temporal reads only the expression of a schedule that exists, so a paused one is made for a moment.
    check_id = f"toolweave-check/{os.urandom(8).hex()}"
    action = ScheduleActionStartWorkflow("toolweave.check", id=check_id, task_queue=check_id)
    with unless_not_found():
        try:
            check = await client.create_schedule(check_id, Schedule(action, spec, state=ScheduleState(paused=True)))
        except RPCError as error:
            if error.status != RPCStatusCode.INVALID_ARGUMENT:
                raise
            cause = error.message.removeprefix("Invalid schedule spec: ")
            raise UsageError(f"Temporal refuses the schedule {cron!r}: {cause}") from None
        try:
            timetable = Timetable(cron, (await check.describe()).schedule.spec, await _next_times(client, check_id))
        finally:
            await check.delete()
        if not timetable.times:
            raise UsageError(f"The schedule {cron!r} never comes due in the next {_YEARS_AHEAD} years")
        return timetable
    raise StorageError("Cannot use Temporal: it lost a schedule that it had just made")


async def _next_times(client: Client, schedule_id: str) -> list[datetime]:
    request = ListScheduleMatchingTimesRequest(namespace=client.namespace, schedule_id=schedule_id)
    request.start_time.FromDatetime(now := datetime.now(UTC))
    request.end_time.FromDatetime(now + timedelta(days=_YEARS_AHEAD * _DAYS_IN_YEAR))
    answer = await client.workflow_service.list_schedule_matching_times(request, retry=True)
    return [stamp.ToDatetime(UTC) for stamp in answer.start_time]
