"""The reads and writes of one log entry, which reach the store as one batch."""

from collections import defaultdict
from itertools import filterfalse

from msgspec import Struct, msgpack

from raftsched.core.finding.edits import IndexEdits
from raftsched.core.limits.keyed.edits import KeyEdits
from raftsched.core.machine.segments import SegmentEdits
from raftsched.core.machine.write_back import Rows, WriteBack
from raftsched.core.monitoring.forecast_counters import count_timers
from raftsched.core.ordering.edits import OrderEdits
from raftsched.core.schedules.edits import ScheduleEdits
from raftsched.core.tasks import payloads
from raftsched.core.tasks.counters import CounterEdits, no_counts
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.workflows.work_budget import WorkBudget
from raftsched.storage import keys
from raftsched.storage.interface import FORMAT_VERSION, Store


class Serials(Struct, array_like=True, gc=False):
    """A partition's last fencing token, last segment number and last entry's timestamp."""

    token: int = 0
    segment_serial: int = 0
    stamp_us: int = 0


_decode_serials = msgpack.Decoder(Serials).decode


def read_serials(store: Store) -> Serials:
    stored = store.get(keys.COUNTERS)
    return Serials() if stored is None else _decode_serials(stored)


class Transaction:
    """What a command reads and writes through. It sees the earlier commands of the same entry.

    Task records are changed in place and then put in `changed`. Other rows go through `put`.
    """

    def __init__(self, store: WriteBack, now_us: int, format_version: int = FORMAT_VERSION) -> None:
        serials = store.decoded(keys.COUNTERS, _decode_serials) or Serials()
        self._store = store
        self._loaded: dict[bytes, TaskRecord | None] = {}
        self._other: dict[bytes, bytes | None] = {}
        self.now_us = now_us
        # An entry of an older format may also be applied by a node of an older release, and all
        # replicas must end up with the same bytes. So a newer rule applies only from its format on.
        self.format_version = format_version
        self.token = serials.token
        self.segments = SegmentEdits(store, serials.segment_serial)
        self.keyed = KeyEdits(store, self.segments)
        self.order = OrderEdits(store, now_us)
        self.changed: dict[bytes, TaskRecord | None] = {}
        self.count_changes: defaultdict[bytes, list[int]] = defaultdict(no_counts)
        self.counters = CounterEdits(now_us)
        self.finding = IndexEdits(store, self._other)
        # Sessions that lost a lease without reporting on it, and must be told.
        self.revoked_from: list[bytes] = []
        self.schedules = ScheduleEdits(store)
        # Schedules' runs that finished or restarted, as (task key, incarnation, state).
        self.moved_runs: list[tuple[bytes, int, State]] = []
        self.work = WorkBudget()
        self.expect_bytes = store.expect_bytes

    def load(self, task_keys: list[bytes]) -> None:
        """Read records ahead, all at once."""
        wanted = filterfalse(self.changed.__contains__, task_keys) if self.changed else task_keys
        self._loaded.update(self._store.records(wanted))

    def task(self, key: bytes) -> TaskRecord | None:
        """A record that `load` has already read, or None if there is no such task."""
        return self.changed[key] if key in self.changed else self._loaded[key]

    def fetch(self, key: bytes) -> TaskRecord | None:
        """Like `task`, but it loads the record if necessary."""
        if key not in self.changed and key not in self._loaded:
            self.load([key])
        return self.task(key)

    def listed_tasks(self, task_keys: list[bytes]) -> list[tuple[bytes, TaskRecord]]:
        """Load the records of keys that came from an index, and which must therefore exist."""
        self.load(task_keys)
        changed, loaded, found = self.changed, self._loaded, []
        for key in task_keys:
            record = changed[key] if key in changed else loaded[key]
            assert record is not None, "an index lists a task that is gone"
            found.append((key, record))
        return found

    def get(self, key: bytes) -> bytes | None:
        return self._other[key] if key in self._other else self._store.get(key)

    def has_deleted(self, key: bytes) -> bool:
        return self._other.get(key, b"") is None

    def put(self, key: bytes, value: bytes | None) -> None:
        self._other[key] = value

    def put_large(self, key: bytes, value: bytes) -> None:
        """Like `put`, but the value counts towards the write cache's size limit."""
        self.expect_bytes(len(value))
        self._other[key] = value

    def changes(self) -> Rows:
        """Finish the entry and return its writes, except the task records in `changed`."""
        changes: Rows = self._other
        if self.format_version >= 2:
            payloads.set_apart(self, self.changed)
        self.order.write(self.put)
        self.keyed.write(self.put, self.now_us)
        self.segments.write_to(changes)
        if self.segments.timers:
            count_timers(changes, self._store, self.segments.timers)
        self.schedules.write_to(changes)
        self.finding.write()
        self.counters.write_to(changes, self._store, self.count_changes)
        changes[keys.COUNTERS] = Serials(self.token, self.segments.serial, self.now_us)
        return changes
