"""Caches the schedules that one log entry reads, and writes the changed ones at its end."""

from collections import Counter
from collections.abc import Iterable

from msgspec import msgpack

from raftsched.core.machine.write_back import WriteBack
from raftsched.core.monitoring.forecast_counters import Rule, count_rules, rule_of
from raftsched.core.schedules.records import ScheduleRecord, Schedules, decode_schedule

_encode = msgpack.Encoder().encode


class ScheduleEdits:
    def __init__(self, store: WriteBack) -> None:
        self._store = store
        self._loaded: dict[bytes, ScheduleRecord | None] = {}
        self._changed: dict[bytes, ScheduleRecord | None] = {}
        self._stored_rules: dict[bytes, Rule | None] = {}

    def load(self, schedule_keys: Iterable[bytes]) -> list[ScheduleRecord | None]:
        """Read schedules. The caller must `put` any that it changes."""
        loaded, asked = self._loaded, list(schedule_keys)
        wanted = [key for key in asked if key not in loaded]
        for key, stored in zip(wanted, self._store.get_many(wanted), strict=True):
            schedule = loaded[key] = None if stored is None else decode_schedule(stored)
            self._stored_rules[key] = rule_of(schedule)
        return [loaded[key] for key in asked]

    def put(self, key: bytes, schedule: ScheduleRecord | None) -> None:
        self._loaded[key] = self._changed[key] = schedule

    def put_all(self, schedules: Schedules) -> None:
        """Like `put`, for schedules that came from `load`."""
        self._changed.update(schedules)

    def write_to(self, changes: dict[bytes, bytes | None]) -> None:
        if not self._changed:
            return
        growths: Counter[Rule | None] = Counter()
        size = 0
        for key, schedule in self._changed.items():
            changes[key] = encoded = None if schedule is None else _encode(schedule)
            size += len(encoded or b"")
            if (rule := rule_of(schedule)) != self._stored_rules[key]:
                growths[rule] += 1
                growths[self._stored_rules[key]] -= 1
        self._store.expect_bytes(size)
        count_rules(changes, self._store, growths)
