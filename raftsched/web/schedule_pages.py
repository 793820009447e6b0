"""The pages of schedules."""

from itertools import islice
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from raftsched.limits import SECOND_US
from raftsched.timing.calendar import Calendar
from raftsched.v1.schedule_service_pb2 import Schedule
from raftsched.web.visit import Visit, or_error

PAST_RUNS = 20
NEXT_TICKS = 5


async def schedules(visit: Visit) -> dict[str, Any]:
    method = "ScheduleService/ListSchedules"
    listed, more = await visit.listed(method, "schedules", name_prefix=visit.given("prefix"))
    return {"schedules": listed, "more": more}


async def schedule(visit: Visit) -> dict[str, Any]:
    found = (await visit.call("ScheduleService/GetSchedule", name=visit.given("name"))).schedule
    latest = visit.call(
        "ScheduleService/ListScheduleRuns",
        name=found.definition.name,
        newest_first=True,
        page_size=PAST_RUNS,
    )
    return {"schedule": found, "latest": await or_error(latest), "ticks": _next_ticks(found)}


def _next_ticks(schedule: Schedule) -> list[Timestamp]:
    if not schedule.HasField("next_tick_time"):
        return []
    rule, first_us = schedule.definition, schedule.next_tick_time.ToMicroseconds()
    # A schedule with a warning may have a rule that cannot be made anew here.
    if rule.HasField("after_each") or schedule.warning:
        return [schedule.next_tick_time]
    calendar = Calendar.of(
        cron=rule.cron or None,
        every_us=rule.every.ToMicroseconds() or None,
        zone=rule.time_zone,
        dialect=rule.dialect,
        start_us=first_us,
        end_us=rule.end_time.ToMicroseconds() or None,
        excluded=rule.excluded_dates,
        missing=rule.missing,
        repeated=rule.repeated,
    )
    count = min(rule.max_runs - schedule.run_count, NEXT_TICKS) if rule.max_runs else NEXT_TICKS
    ticks = islice(calendar.ticks(first_us - 1), max(count, 1))
    return [Timestamp(seconds=tick_us // SECOND_US) for tick_us in ticks]
