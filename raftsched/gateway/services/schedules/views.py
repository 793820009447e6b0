"""Converts schedules between their proto messages and their stored form, and validates them."""

from functools import lru_cache

from google.protobuf.timestamp_pb2 import Timestamp
from msgspec import structs

from raftsched import ids, limits
from raftsched.core.api import (
    Misfire,
    Overlap,
    SchedulePage,
    ScheduleRecord,
    ScheduleToPut,
    SkippedTicks,
    SkipReason,
    StoredDefinition,
    TaskSnapshot,
    decode_definition,
    decode_spec,
    run_cause_of,
)
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.services.tasks import views
from raftsched.gateway.services.tasks.specs import duration, options_as_sent, run_spec, spec_for
from raftsched.timing.calendar import Calendar
from raftsched.v1 import schedule_service_pb2 as pb
from raftsched.v1 import task_pb2

_MAX_COUNT = 2**53
_WHY_SKIPPED = {
    SkipReason.MISFIRE: "missed, and dropped by the misfire rule",
    SkipReason.TOO_OLD: "missed by more than the catch-up window",
    SkipReason.OVERLAP: "an earlier run was unfinished",
    SkipReason.BACKLOG: "earlier runs were still waiting",
    SkipReason.PAUSED: "the schedule was paused",
    SkipReason.UPDATED: "the schedule's times were changed",
    SkipReason.DELETED: "the schedule was deleted",
}


def parse_schedule(tenant: str, given: pb.ScheduleDefinition, format_version: int) -> ScheduleToPut:
    name, payload = fields.name(given.name, "name"), given.payload
    if len(payload) > limits.MAX_PAYLOAD_BYTES:
        raise InvalidArgument(
            f"payload must be at most {limits.MAX_PAYLOAD_BYTES} bytes; got {len(payload)}"
        )
    shared = pb.ScheduleDefinition()
    shared.CopyFrom(given)
    shared.name, shared.payload = name if Calendar.depends_on_name(given.cron) else "", b""
    serialized = shared.SerializeToString()
    parse = _parse if len(serialized) < 8 * limits.KIB else _parse.__wrapped__
    encoded = parse(tenant, serialized, format_version)
    if given.is_workflow:
        plain = decode_definition(encoded)
        encoded = structs.replace(plain, spec=run_spec(plain.spec, payload)).encode()
    if given.is_workflow or given.options.shards or given.options.broadcast:
        _check_room_for_children(name)
    return ScheduleToPut(name, encoded, payload)


def _check_room_for_children(name: str) -> None:
    if len(name) > limits.MAX_PARENT_SCHEDULE_NAME_BYTES:
        raise InvalidArgument(
            f"name must be at most {limits.MAX_PARENT_SCHEDULE_NAME_BYTES} bytes for a schedule"
            " whose runs have children"
        )


@lru_cache(1024)
def _parse(tenant: str, serialized: bytes, format_version: int) -> bytes:
    """Encodes a definition that has no payload, and a name only for an H. Many are alike."""
    given = pb.ScheduleDefinition.FromString(serialized)
    present = {field.name: value for field, value in given.ListFields()}

    def duration_us(field: str, low_us: int = 0) -> int | None:
        return fields.duration_us(present[field], field, low_us) if field in present else None

    def time_us(field: str) -> int | None:
        if field not in present:
            return None
        # The epoch is a natural start for a fixed rate, so it stays zero here.
        return fields.time_us(present[field], field) if present[field].ByteSize() else 0

    calendar = Calendar.of(
        cron=present.get("cron"),
        rrule=present.get("rrule"),
        every_us=duration_us("every"),
        after_each_us=duration_us("after_each"),
        zone=given.time_zone,
        dialect=given.dialect,
        start_us=time_us("start_time"),
        end_us=time_us("end_time"),
        excluded=given.excluded_dates,
        missing=given.missing,
        repeated=given.repeated,
        roll=given.roll,
        name=given.name,
    )
    # Format 1 cannot keep a rate at its local time, so use a plain fixed rate.
    if format_version < 2:
        calendar = calendar.with_local_time(keeps=False)
    fields.headers_allowed(given.options.headers, format_version)
    catch_up_us = duration_us("catch_up_window")
    return StoredDefinition(
        calendar,
        spec_for(tenant, given.type, given.options.SerializeToString(), keyed=False),
        duration_us("jitter"),
        Overlap(fields.number(given.overlap, "overlap", 0, max(Overlap)) or Overlap.SKIP),
        Misfire(fields.number(given.misfire, "misfire", 0, max(Misfire)) or Misfire.ONCE),
        fields.text(given.source, "source", limits.MAX_ID_BYTES),
        duration_us("misfire_grace", limits.MIN_MISFIRE_GRACE_US)
        or limits.DEFAULT_MISFIRE_GRACE_US,
        limits.DEFAULT_CATCH_UP_US if catch_up_us is None else catch_up_us,
        fields.number(given.max_runs, "max_runs", 0, _MAX_COUNT),
        fields.number(given.pause_after_failures, "pause_after_failures", 0, _MAX_COUNT),
    ).encode()


def definition(name: str, encoded: bytes, payload: bytes = b"") -> pb.ScheduleDefinition:
    stored = decode_definition(encoded)
    calendar = stored.calendar
    return pb.ScheduleDefinition(
        name=name,
        cron=calendar.hashed_cron or calendar.cron or None,  # type: ignore[arg-type]
        rrule=calendar.rrule.text if calendar.rrule else None,  # type: ignore[arg-type]
        every=duration(calendar.every_us) if calendar.every_us else None,
        after_each=duration(calendar.after_each_us) if calendar.after_each_us else None,
        time_zone=calendar.zone,
        dialect=(calendar.cron and calendar.dialect) or "",
        missing=calendar.missing,
        repeated=calendar.repeated,
        roll=calendar.roll if calendar.rolls else "",
        start_time=_bound(calendar.start_us),
        end_time=_bound(calendar.end_us),
        max_runs=stored.max_runs,
        excluded_dates=map(str, calendar.excluded),
        jitter=None if stored.jitter_us is None else duration(stored.jitter_us),
        misfire=pb.Misfire.ValueType(stored.misfire),
        misfire_grace=duration(stored.grace_us),
        catch_up_window=duration(stored.catch_up_us),
        overlap=pb.Overlap.ValueType(stored.overlap),
        pause_after_failures=stored.pause_after_failures,
        type=decode_spec(stored.spec).type,
        is_workflow=decode_spec(stored.spec).is_run,
        payload=payload,
        options=options_as_sent(stored.spec),
        source=stored.source,
    )


def schedule(name: str, record: ScheduleRecord) -> pb.Schedule:
    view = pb.Schedule(
        definition=definition(name, record.definition, record.payload),
        state=pb.SCHEDULE_STATE_ACTIVE,
        version=record.version,
        create_time=views.timestamp(record.created_us),
        run_count=record.runs,
        skip_count=record.skipped,
        unfinished_count=len(record.started) + record.more_started + len(record.waiting),
        waiting_count=len(record.waiting),
        failure_count=record.failures,
        last_run_id=name + ids.CHILD + record.last_run.decode() if record.last_run else "",
        backfill_time=views.timestamp(record.backfill.through_us) if record.backfill else None,
        warning=_warning(decode_definition(record.definition).calendar),
    )
    if record.cursor.is_over:
        view.state = pb.SCHEDULE_STATE_FINISHED
    elif record.paused_because:
        view.state, view.pause_reason = pb.SCHEDULE_STATE_PAUSED, record.paused_because
    elif record.cursor.tick_us:
        view.next_tick_time.FromMicroseconds(record.cursor.tick_us)
        view.next_run_time.FromMicroseconds(record.cursor.due_us)
    return view


def listed_schedule(name: str, record: ScheduleRecord, page: SchedulePage) -> pb.Schedule:
    """A schedule of this page, with what became of its latest run and ticks."""
    view = schedule(name, record)
    if (last := page.last_runs.get(name)) is not None:
        view.last_run.CopyFrom(
            pb.LastRun(
                state=task_pb2.State.ValueType(last.state),
                tick_time=views.timestamp(last.tick_us),
                finish_time=views.timestamp(last.finished_us),
                error=last.error,
            )
        )
    if (skip := page.last_skips.get(name)) is not None:
        view.last_skip.CopyFrom(_skipped(name, skip))
    return view


def _warning(calendar: Calendar) -> str:
    if calendar.is_probably_misread:
        return (
            "it was probably misread: this looks like an EventBridge expression, but its first"
            " field is taken as seconds; put it again with the dialect eventbridge"
        )
    if calendar.is_whole_days_in_zone and not calendar.keeps_local_time:
        return "its local time moves when the clocks change; put it again to keep the local time"
    if calendar.lacks_zone:
        return f"a node's tzdata has no zone {calendar.zone}, so it waits while that node leads it"
    return ""


def run(name: str, snapshot: TaskSnapshot | None, skip: SkippedTicks | None) -> pb.ScheduleRun:
    if snapshot is not None:
        cause = run_cause_of(snapshot.id.partition(ids.CHILD)[2].encode())
        return pb.ScheduleRun(
            tick_time=views.timestamp(snapshot.record.sent_due_us),
            cause=pb.RunCause.ValueType(cause),
            task=views.task(snapshot, with_payloads=False),
        )
    assert skip is not None
    return pb.ScheduleRun(
        tick_time=views.timestamp(skip.first_us),
        cause=pb.RUN_CAUSE_TICK,
        skipped=_skipped(name, skip),
    )


def _skipped(name: str, skip: SkippedTicks) -> pb.SkippedTicks:
    return pb.SkippedTicks(
        last_tick_time=views.timestamp(skip.last_us),
        count=skip.count,
        reason=pb.SkipReason.ValueType(skip.reason),
        explanation=_WHY_SKIPPED[skip.reason],
        blocking_run_id=name + ids.CHILD + skip.blocking_run.decode() if skip.blocking_run else "",
    )


def _bound(time_us: int | None) -> Timestamp | None:
    return Timestamp() if time_us == 0 else views.timestamp(time_us or 0)
