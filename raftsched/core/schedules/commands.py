"""The log commands about schedules. Tags and the order of fields are part of the storage format."""

from enum import IntEnum

from msgspec import Struct

from raftsched.core.machine.requests import PartitionCommand, PartitionWrite, Refusal
from raftsched.core.schedules.records import Cursor, SkippedTicks, decode_definition


class Plan(Struct, array_like=True, omit_defaults=True, gc=False):
    """A schedule's next tick after a write, as the leader computed it from one revision."""

    revision: int  # 0 if there was no such schedule
    cursor: Cursor
    anchor_us: int = 0
    delay_jitter_us: int = 0
    skip: SkippedTicks | None = None  # the ticks that had passed without being handled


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
    """Creates or updates schedules. If a plan is stale, it changes nothing and answers None."""

    tenant: str
    request_id: str
    schedules: list[ScheduleToPut]
    dry_run: bool = False  # A dry run never reaches the log.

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
    """Applies an action to a schedule.

    If the plan is stale, it changes nothing and answers None.
    """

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
    """One schedule's ticks that are due: the earlier ones to skip, and the later ones to run."""

    key: bytes
    revision: int
    cursor: Cursor
    runs: list[tuple[int, int]] = []  # each tick, and when its run is due
    is_catching_up: bool = False
    skips: list[SkippedTicks] = []
    backfilled: list[int] = []  # the next ticks of its backfill
    ends_backfill: bool = False


class Tick(PartitionCommand[None], tag="tick"):
    """Fires the schedules that are due. Only the leader proposes it."""

    segments: list[bytes]  # the first segments of the index of ticks, as the leader saw it
    cluster_us: int  # None of these schedules is due again before this time.
    moves: list[DueTicks]


ScheduleWrite = PutSchedules | ChangeSchedule
