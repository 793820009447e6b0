"""`NewSchedule` and its options, and their validation and conversion to a protobuf message."""

import reprlib
from collections.abc import Iterable
from datetime import date, datetime
from typing import Any, Unpack

from raftsched.client.enums import Misfire, Overlap, member_of, wire_name
from raftsched.client.tasks.new_task import checked_template
from raftsched.client.tasks.options import RunOptions, name_of, text_of
from raftsched.client.tasks.task_type import NO_TASK_TYPES, TaskType, TaskTypes
from raftsched.client.values.codecs import Codec
from raftsched.client.values.times import Seconds, set_duration, set_instant
from raftsched.errors import InvalidArgument
from raftsched.v1.schedule_service_pb2 import ScheduleDefinition


class ScheduleOptions(RunOptions, total=False):
    """The options of a schedule: when it ticks, plus the `RunOptions` of its runs.

    Exactly one of `cron`, `rrule`, `every` and `after_each` is required.
    """

    workflow: str | None
    cron: str | None
    rrule: str | None
    every: Seconds | None
    after_each: Seconds | None
    tz: str | None
    dialect: str | None
    missing: str | None
    repeated: str | None
    start: datetime | None
    end: datetime | None
    max_runs: int | None
    exclude: Iterable[date | str] | None
    roll: str | None
    jitter: Seconds | None
    misfire: Misfire | str | None
    misfire_grace: Seconds | None
    catch_up_window: Seconds | None
    overlap: Overlap | str | None
    pause_after_failures: int | None
    source: str | None


RULES = "cron", "rrule", "every", "after_each"
TEXTS = "cron", "rrule", "tz", "dialect", "missing", "repeated", "roll", "source"
DURATIONS = "every", "after_each", "jitter", "misfire_grace", "catch_up_window"
INSTANTS = "start", "end"
COUNTS = "max_runs", "pause_after_failures"
# The options whose protobuf field has a different name.
FIELDS = {"tz": "time_zone", "start": "start_time", "end": "end_time"}


class NewSchedule:
    """A schedule to pass to `put_schedules`. It takes the arguments of `put_schedule`."""

    __slots__ = ("name", "options", "payload", "type")

    def __init__(
        self,
        name: str,
        type: str | TaskType | None = None,
        payload: object = None,
        **options: Unpack[ScheduleOptions],
    ) -> None:
        self.name = name
        self.type = type
        self.payload = payload
        self.options = options

    def __repr__(self) -> str:
        return f"NewSchedule({self.name!r}, {self.type!r})"


def definition_of(
    schedule: NewSchedule, known: TaskTypes = NO_TASK_TYPES, codec: Codec | None = None
) -> ScheduleDefinition:
    """Validate a schedule and build its message. The cluster checks rule, zone and dates."""
    if not isinstance(schedule, NewSchedule):
        raise InvalidArgument(f"a schedule must be a NewSchedule; got {type(schedule).__name__}")
    given: dict[str, Any] = {k: v for k, v in schedule.options.items() if v is not None}
    message = ScheduleDefinition(name=name_of(schedule.name, "name"))
    run_options, workflow = {}, given.pop("workflow", None)
    if (schedule.type is None) == (workflow is None):
        raise InvalidArgument("a schedule must have exactly one of type and workflow")
    message.is_workflow = workflow is not None
    for option, value in given.items():
        if option in RunOptions.__optional_keys__:
            run_options[option] = value
        else:
            _set(message, option, value)
    if sum(rule in given for rule in RULES) != 1:
        raise InvalidArgument(
            "a schedule must have exactly one of cron, rrule, every and after_each"
        )
    if message.is_workflow:
        known = NO_TASK_TYPES  # A workflow may have the name of a task type.
    task = checked_template(schedule.type or workflow, schedule.payload, run_options, known, codec)
    message.type, message.payload = task.type, task.payload
    message.options.CopyFrom(task.options)
    return message


def _set(message: ScheduleDefinition, option: str, value: Any) -> None:
    field = FIELDS.get(option, option)
    if option in TEXTS:
        setattr(message, field, _utf8(text_of(value, option)))
    elif option in DURATIONS:
        set_duration(getattr(message, field), value, option)
    elif option in INSTANTS:
        set_instant(getattr(message, field), value, option)
    elif option in COUNTS:
        if type(value) is not int or not 1 <= value <= 2**53:
            raise InvalidArgument(
                f"{option} must be a whole number from 1 up; got {reprlib.repr(value)}"
            )
        setattr(message, field, value)
    elif option == "misfire":
        setattr(message, field, wire_name(member_of(Misfire, value, option)))
    elif option == "overlap":
        setattr(message, field, wire_name(member_of(Overlap, value, option)))
    elif option == "exclude":
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        message.excluded_dates.extend(_utf8(str(day)) for day in (value if is_list else [value]))
    else:
        known = ", ".join(ScheduleOptions.__annotations__)
        raise InvalidArgument(f"there is no option {option!r}; the options are {known}")


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
