"""The records that describe a stored schedule and its runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from raftsched.client.enums import (
    Misfire,
    Overlap,
    PutEffect,
    RunCause,
    ScheduleState,
    SkipReason,
    State,
)
from raftsched.client.schedules.new_schedule import (
    COUNTS,
    DURATIONS,
    FIELDS,
    INSTANTS,
    TEXTS,
    NewSchedule,
)
from raftsched.client.tasks.records import STATES, ListedTask, StoredTask, Task
from raftsched.client.values import payloads
from raftsched.client.values.times import instant_of
from raftsched.errors import RaftschedError
from raftsched.v1 import schedule_service_pb2 as pb
from raftsched.v1 import task_pb2


@dataclass(frozen=True, slots=True)
class LastRun:
    """The outcome so far of a schedule's latest run."""

    state: State
    tick_time: datetime
    finish_time: datetime | None
    error: str | None  # its first line

    @classmethod
    def of(cls, run: pb.LastRun) -> Self:
        times = instant_of(run.tick_time), _instant(run, "finish_time")
        # The cluster cannot shorten an error that a codec has encoded.
        return cls(STATES[run.state], *times, run.error.partition("\n")[0] or None)


@dataclass(frozen=True, slots=True)
class LastSkip:
    """A schedule's latest ticks, which were all skipped for one reason."""

    last_tick_time: datetime
    count: int
    reason: SkipReason
    explanation: str
    blocking_run_id: str | None  # the unfinished run that was in their way

    @classmethod
    def of(cls, skip: pb.SkippedTicks) -> Self:
        reason, blocker = list(SkipReason)[skip.reason - 1], skip.blocking_run_id or None
        return cls(instant_of(skip.last_tick_time), skip.count, reason, skip.explanation, blocker)


@dataclass(frozen=True, slots=True)
class Schedule:
    """A stored schedule: its definition, its state, its next tick and counts of its runs."""

    name: str
    definition: NewSchedule  # with the defaults filled in, and the payload as bytes
    state: ScheduleState
    pause_reason: str | None
    version: int
    create_time: datetime
    next_tick_time: datetime | None
    next_run_time: datetime | None  # the tick plus its jitter
    run_count: int
    skip_count: int
    unfinished_count: int
    waiting_count: int
    failure_count: int  # in a row
    last_run_id: str | None
    backfill_time: datetime | None  # how far an unfinished backfill has got
    warning: str | None = None  # why it probably does not tick as its author meant
    # Only `get_schedule` and `schedules` set these two.
    last_run: LastRun | None = None
    last_skip: LastSkip | None = None  # None once a later tick has had a run

    @property
    def payload(self) -> Any:
        assert isinstance(self.definition.payload, bytes)
        return payloads.decode(self.definition.payload)

    @classmethod
    def of(cls, schedule: pb.Schedule) -> Self:
        return cls(
            name=schedule.definition.name,
            definition=read_definition(schedule.definition),
            state=list(ScheduleState)[schedule.state - 1],
            pause_reason=schedule.pause_reason or None,
            version=schedule.version,
            create_time=instant_of(schedule.create_time),
            next_tick_time=_instant(schedule, "next_tick_time"),
            next_run_time=_instant(schedule, "next_run_time"),
            run_count=schedule.run_count,
            skip_count=schedule.skip_count,
            unfinished_count=schedule.unfinished_count,
            waiting_count=schedule.waiting_count,
            failure_count=schedule.failure_count,
            last_run_id=schedule.last_run_id or None,
            backfill_time=_instant(schedule, "backfill_time"),
            warning=schedule.warning or None,
            last_run=LastRun.of(schedule.last_run) if schedule.HasField("last_run") else None,
            last_skip=LastSkip.of(schedule.last_skip) if schedule.HasField("last_skip") else None,
        )


@dataclass(frozen=True, slots=True)
class ScheduleRun:
    """An entry of a schedule's history: a tick and its task, or `count` skipped ticks in a row."""

    tick_time: datetime
    last_tick_time: datetime
    count: int
    cause: RunCause
    task: Task | None
    skip_reason: SkipReason | None
    skip_explanation: str | None = None
    blocking_run_id: str | None = None  # the unfinished run that was in the skipped ticks' way

    @classmethod
    def of(cls, run: pb.ScheduleRun) -> Self:
        tick, cause = instant_of(run.tick_time), list(RunCause)[run.cause - 1]
        if run.HasField("task"):
            return cls(tick, tick, 1, cause, ListedTask(run.task), None)
        skip = LastSkip.of(run.skipped)
        why = skip.reason, skip.explanation or None, skip.blocking_run_id
        return cls(tick, skip.last_tick_time, skip.count, cause, None, *why)


@dataclass(frozen=True, slots=True)
class PutScheduleResult:
    """The result for one item of `put_schedules`: an effect, or an error."""

    name: str
    effect: PutEffect | None = None
    error: RaftschedError | None = None
    definition: NewSchedule | None = None  # in a dry run, as it would be stored


def read_definition(message: pb.ScheduleDefinition) -> NewSchedule:
    present = {field.name: value for field, value in message.ListFields()}
    options: dict[str, Any] = {}
    for option in (*TEXTS, *DURATIONS, *INSTANTS, *COUNTS):
        if (value := present.get(FIELDS.get(option, option))) is None:
            continue
        if option in DURATIONS:
            value = value.ToTimedelta()
        options[option] = instant_of(value) if option in INSTANTS else value
    options["exclude"] = list(message.excluded_dates) or None
    options["misfire"] = list(Misfire)[message.misfire - 1]
    options["overlap"] = list(Overlap)[message.overlap - 1]
    options |= StoredTask(task_pb2.Task(options=message.options)).options
    if message.is_workflow:
        return NewSchedule(message.name, None, message.payload, workflow=message.type, **options)
    return NewSchedule(message.name, message.type, message.payload, **options)


def _instant(message: Any, field: str) -> datetime | None:
    return instant_of(getattr(message, field)) if message.HasField(field) else None
