"""The list of schedules, and one schedule with its past and coming ticks."""

from itertools import islice
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from raftsched.limits import SECOND_US
from raftsched.timing.calendar import Calendar
from raftsched.v1.schedule_service_pb2 import Schedule
from raftsched.web.visit import Visit, has_failed, or_error

PAST_RUNS = 20
NEXT_TICKS = 5


async def schedules(visit: Visit) -> dict[str, Any]:
    method = "ScheduleService/ListSchedules"
    listed, more = await visit.listed(method, "schedules", name_prefix=visit.given("prefix"))
    return {"schedules": listed, "more": more}


async def schedule(visit: Visit) -> dict[str, Any]:
    found = (await visit.call("ScheduleService/GetSchedule", name=visit.given("name"))).schedule
    method, name = "ScheduleService/ListScheduleRuns", found.definition.name
    latest = await or_error(visit.listed(method, "runs", PAST_RUNS, name=name, newest_first=True))
    runs, more = (latest, "") if has_failed(latest) else latest
    return {"schedule": found, "runs": runs, "more": more, "ticks": _next_ticks(found)}


def _next_ticks(schedule: Schedule) -> list[Timestamp]:
    if not schedule.HasField("next_tick_time"):
        return []
    rule, first_us = schedule.definition, schedule.next_tick_time.ToMicroseconds()
    # A fixed delay has no known later ticks. A schedule with a warning may have a rule that
    # `Calendar.of` cannot rebuild.
    if rule.HasField("after_each") or schedule.warning:
        return [schedule.next_tick_time]
    # A recurrence rule, or a rate that rolls, counts from its own start and not from any tick.
    start_us = rule.start_time.ToMicroseconds() if rule.HasField("start_time") else None
    if rule.roll and rule.HasField("every") and start_us is None:
        return [schedule.next_tick_time]
    calendar = Calendar.of(
        name=rule.name,
        cron=rule.cron or None,
        rrule=rule.rrule or None,
        roll=rule.roll,
        every_us=rule.every.ToMicroseconds() or None,
        zone=rule.time_zone,
        dialect=rule.dialect,
        start_us=start_us if rule.rrule or rule.roll else first_us,
        end_us=rule.end_time.ToMicroseconds() or None,
        excluded=rule.excluded_dates,
        missing=rule.missing,
        repeated=rule.repeated,
    )
    count = min(rule.max_runs - schedule.run_count, NEXT_TICKS) if rule.max_runs else NEXT_TICKS
    ticks = islice(calendar.ticks(first_us - 1), max(count, 1))
    return [Timestamp(seconds=tick_us // SECOND_US) for tick_us in ticks]
