"""A schedule as it is stored. Fields are stored by position: add new ones last, with defaults."""

from enum import IntEnum
from functools import lru_cache

from msgspec import Struct, msgpack, structs

from raftsched import limits
from raftsched.timing.calendar import Calendar

BACKFILL_STEP = 100


class Misfire(IntEnum):
    """What to do with ticks that were missed. This enum and the next two use the API's numbers."""

    SKIP = 1
    ONCE = 2
    ALL = 3


class Overlap(IntEnum):
    """What a tick does while an earlier run is unfinished."""

    SKIP = 1
    QUEUE = 2
    REPLACE = 3
    ALLOW = 4


class SkipReason(IntEnum):
    MISFIRE = 1
    TOO_OLD = 2
    OVERLAP = 3
    BACKLOG = 4
    PAUSED = 5
    UPDATED = 6
    DELETED = 7


class StoredDefinition(Struct, array_like=True, omit_defaults=True, frozen=True):
    """What a user specifies for a schedule, apart from its name and payload. Many share one."""

    calendar: Calendar  # without its anchor, which is in ScheduleRecord
    spec: bytes
    jitter_us: int | None = None
    overlap: Overlap = Overlap.SKIP
    misfire: Misfire = Misfire.ONCE
    source: str = ""
    grace_us: int = limits.DEFAULT_MISFIRE_GRACE_US
    catch_up_us: int = limits.DEFAULT_CATCH_UP_US
    max_runs: int = 0
    pause_after_failures: int = 0

    @property
    def is_cron_job(self) -> bool:
        """Whether `raftctl schedule import` made it, in this release or an earlier one."""
        return self.source.startswith("crontab:")

    def encode(self) -> bytes:
        return msgpack.encode(structs.replace(self, calendar=self.calendar.stored()))


class Cursor(Struct, array_like=True, frozen=True, gc=False):
    """How far a schedule has got. A fixed delay has no next tick while a run is unfinished."""

    through_us: int  # Every tick up to here has a run or a skip. A fixed delay counts from here.
    tick_us: int = 0
    due_us: int = 0  # the tick plus its jitter
    is_over: bool = False


class SkippedTicks(Struct, array_like=True, omit_defaults=True, gc=False):
    """Consecutive ticks that did not run, all for the same reason."""

    first_us: int
    last_us: int
    count: int
    reason: SkipReason
    segment: bytes = b""  # where history lists it
    blocking_run: bytes = b""  # the unfinished run that was in their way; never set in format 1

    def encode(self) -> bytes:
        """Leaves out an unset `blocking_run`, so that format 1 stores the bytes that 0.1.0 does."""
        return msgpack.encode(self if self.blocking_run else structs.astuple(self)[:-1])


class Backfill(Struct, array_like=True, gc=False):
    """A request to run past ticks, and how far it has got."""

    tag: bytes  # ends the ids of its runs
    through_us: int
    end_us: int


class ScheduleRecord(Struct, array_like=True, omit_defaults=True, gc=False):
    """A schedule's definition and progress. It names its runs as `run_names.py` describes."""

    definition: bytes
    payload: bytes
    incarnation: int  # Tells it from an earlier schedule of the same name.
    created_us: int
    cursor: Cursor
    anchor_us: int = 0  # where a fixed rate counts from
    version: int = 1  # of the definition
    # Grows whenever anything that a plan depends on changes, even across a delete.
    revision: int = 0
    segment: bytes = b""  # where the index of ticks lists it
    runs: int = 0
    started: list[bytes] = []  # unfinished runs that wait for no other, oldest first
    last_run: bytes = b""
    skipped: int = 0
    open_skip: bytes = b""  # the key of the skip that holds the latest tick, if one does
    failures: int = 0  # in a row
    waiting: list[bytes] = []
    more_started: int = 0  # the number of started runs that did not fit in `started`
    paused_because: str = ""
    backfill: Backfill | None = None
    delay_jitter_us: int = 0  # A fixed delay's jitter is the same for every tick.

    @property
    def is_busy(self) -> bool:
        return bool(self.started or self.waiting or self.more_started)

    @property
    def is_ready_to_backfill(self) -> bool:
        """Whether more backfill fits. It may use only half of the room for waiting runs."""
        room = limits.MAX_WAITING_RUNS // 2 - len(self.waiting)
        return self.backfill is not None and room >= BACKFILL_STEP


Schedules = list[tuple[bytes, ScheduleRecord]]  # each with its key

decode_definition = lru_cache(maxsize=4096)(msgpack.Decoder(StoredDefinition).decode)
decode_schedule = msgpack.Decoder(ScheduleRecord).decode
decode_skip = msgpack.Decoder(SkippedTicks).decode
