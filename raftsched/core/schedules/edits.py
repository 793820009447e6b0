"""One log entry's changes to schedules' records."""

from collections.abc import Iterable

from msgspec import msgpack

from raftsched.core.schedules.records import ScheduleRecord, Schedules, decode_schedule
from raftsched.core.write_back import WriteBack

_encode = msgpack.Encoder().encode


class ScheduleEdits:
    def __init__(self, store: WriteBack) -> None:
        self._store = store
        self._loaded: dict[bytes, ScheduleRecord | None] = {}
        self._changed: dict[bytes, ScheduleRecord | None] = {}

    def load(self, schedule_keys: Iterable[bytes]) -> list[ScheduleRecord | None]:
        """Whoever changes one must `put` it."""
        loaded, asked = self._loaded, list(schedule_keys)
        wanted = [key for key in asked if key not in loaded]
        for key, stored in zip(wanted, self._store.get_many(wanted), strict=True):
            loaded[key] = None if stored is None else decode_schedule(stored)
        return [loaded[key] for key in asked]

    def put(self, key: bytes, schedule: ScheduleRecord | None) -> None:
        self._loaded[key] = self._changed[key] = schedule

    def put_all(self, schedules: Schedules) -> None:
        """These have been loaded."""
        self._changed.update(schedules)

    def write_to(self, changes: dict[bytes, bytes | None]) -> None:
        size = 0
        for key, schedule in self._changed.items():
            changes[key] = encoded = None if schedule is None else _encode(schedule)
            size += len(encoded or b"")
        self._store.expect_bytes(size)
