"""What a partition's log holds about schedules. Tags and the order of fields are storage format."""

from enum import IntEnum

from msgspec import Struct

from raftsched.core.machine.requests import PartitionCommand, PartitionWrite, Refusal
from raftsched.core.schedules.records import Cursor, Skip, decode_definition


class Plan(Struct, array_like=True, omit_defaults=True, gc=False):
    """Where the leader worked out that a write leaves a schedule."""

    revision: int  # 0 if there was no such schedule
    cursor: Cursor
    anchor_us: int = 0
    delay_jitter_us: int = 0
    skip: Skip | None = None  # the ticks that had passed without being handled


class ScheduleToPut(Struct, array_like=True, omit_defaults=True, gc=False):
    name: str
    definition: bytes
    payload: bytes
    plan: Plan | None = None
    expected_version: int = 0


class PutEffect(IntEnum):
    """The numbers are those of the public API."""

    CREATED = 1
    UPDATED = 2
    UNCHANGED = 3


class PutSchedules(PartitionWrite[list[PutEffect | Refusal] | None], tag="put"):
    """Applying it answers None, and changes nothing, if a plan is out of date."""

    tenant: str
    request_id: str
    schedules: list[ScheduleToPut]
    dry_run: bool = False  # Such a one never reaches the log.

    @property
    def since_format(self) -> int:
        calendars = (decode_definition(each.definition).calendar for each in self.schedules)
        return max((calendar.since_format for calendar in calendars), default=1)


class ScheduleAction(IntEnum):
    PAUSE = 1
    RESUME = 2
    DELETE = 3
    TRIGGER = 4
    BACKFILL = 5
    STOP_BACKFILL = 6


class ChangeResult(Struct, array_like=True, tag="done"):
    task_id: str = ""  # of a trigger
    ticks: int = 0  # of a backfill


class ChangeSchedule(PartitionWrite[ChangeResult | Refusal | None], tag="act"):
    """Applying it answers None, and changes nothing, if the plan is out of date."""

    tenant: str
    request_id: str
    action: ScheduleAction
    name: str
    expected_version: int = 0
    start_us: int = 0  # A backfill's range includes both ends.
    end_us: int = 0  # The leader takes 0 for now.
    ticks: int = 0  # in that range, as the leader counted
    plan: Plan | None = None
    reason: str = ""  # for a pause

    @property
    def since_format(self) -> int:
        return 2 if self.reason else 1


class DueTicks(Struct, array_like=True, omit_defaults=True, gc=False):
    """One schedule's ticks that have come: first those that do not run, then those that may."""

    key: bytes
    revision: int
    cursor: Cursor
    runs: list[tuple[int, int]] = []  # each tick, and when its run is due
    is_catching_up: bool = False
    skips: list[Skip] = []
    backfilled: list[int] = []  # the next ticks of its backfill
    ends_backfill: bool = False


class Tick(PartitionCommand[None], tag="tick"):
    segments: list[bytes]  # the first of the index, as the leader saw it
    cluster_us: int  # No schedule that it moves is looked at again before this.
    moves: list[DueTicks]


ScheduleWrite = PutSchedules | ChangeSchedule
