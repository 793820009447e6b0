"""The stored counters that the load forecast and the alerts read.

They are kept for each queue, minute or kind of schedule, so they add no row for each task.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct, msgpack, structs

from raftsched.core.machine.write_back import Rows, WriteBack
from raftsched.core.monitoring.activity import Activity, QueueName
from raftsched.core.schedules.records import ScheduleRecord, decode_definition
from raftsched.core.tasks.records import State
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys
from raftsched.storage.interface import Store
from raftsched.timing.calendar import Calendar

Changes = dict[bytes, bytes | None]
Rule = tuple[bytes, int]  # a schedule's definition and anchor

# The mean run time is of about this many of the latest attempts.
RUN_TIME_MEMORY = 10_000

_queue_of_lane = lru_cache(maxsize=4096)(keys.tenant_and_queue)


class Recurrence(Struct, array_like=True, frozen=True):
    """All that the forecast needs of a schedule. Those that agree in it are counted together."""

    queue: str
    calendar: Calendar
    jitter_us: int | None
    tasks: int  # that a tick makes


class RunTimes(Struct, array_like=True, gc=False):
    attempts: int = 0
    run_us: int = 0


class DeadLetterArrivals(Struct, array_like=True, frozen=True):
    """How many dead letters a queue has gained since it last had none, and when the last came."""

    count: int = 0
    last_us: int = 0


_EMPTY_MINUTE = [0] * 60
_decode_seconds = msgpack.Decoder(list[int]).decode
_decode_run_times = msgpack.Decoder(RunTimes).decode
_decode_arrivals = msgpack.Decoder(DeadLetterArrivals).decode
_key_of_queue = lru_cache(maxsize=4096)(keys.of_tenant)


def count_timers(
    changes: Changes, store: Store, timers: Iterable[tuple[bytes, bytes, int]]
) -> None:
    """Update how many tasks are due in each second, from (segment key, lane, growth) triples."""
    minutes: defaultdict[bytes, list[tuple[int, int]]] = defaultdict(list)
    for key, lane, growth in timers:
        minute, second = divmod(keys.time_ms_of(key) // 1000, 60)
        minutes[_due_key(lane, minute)].append((second, growth))
    for row, stored in zip(minutes, store.get_many(list(minutes)), strict=True):
        seconds = _EMPTY_MINUTE.copy() if stored is None else _decode_seconds(stored)
        for second, growth in minutes[row]:
            seconds[second] += growth
        changes[row] = None if seconds == _EMPTY_MINUTE else msgpack.encode(seconds)


@lru_cache(maxsize=4096)
def _due_key(lane: bytes, minute: int) -> bytes:
    tenant, queue = _queue_of_lane(lane)
    return keys.due(tenant, minute, queue)


def rule_of(schedule: ScheduleRecord | None) -> Rule | None:
    """What a schedule is counted under in the forecast, or None if it has no ticks to come."""
    if schedule is None or schedule.paused_because or schedule.cursor.is_over:
        return None
    return schedule.definition, schedule.anchor_us


def count_rules(changes: Changes, store: Store, growths: Mapping[Rule | None, int]) -> None:
    by_key: Counter[bytes] = Counter()
    for rule, growth in growths.items():
        if rule is not None:
            by_key[rule_key(*rule)] += growth
    for key, growth in by_key.items():
        count = growth + msgpack.decode(store.get(key) or b"\0")
        changes[key] = msgpack.encode(count) if count else None


@lru_cache(maxsize=1024)
def rule_key(encoded: bytes, anchor_us: int) -> bytes:
    definition = decode_definition(encoded)
    spec, calendar = decode_spec(definition.spec), definition.calendar.anchored_at(anchor_us)
    if calendar.every_us and not calendar.keeps_local_time:
        calendar = structs.replace(calendar, anchor_us=calendar.anchor_us % calendar.every_us)
    recurrence = Recurrence(spec.queue, calendar, definition.jitter_us, spec.shards or 1)
    encoded = msgpack.encode(structs.replace(recurrence, calendar=calendar.stored()))
    return keys.of_tenant(keys.RULES, spec.tenant) + encoded


def count_endings(
    changes: Rows, store: WriteBack, name: QueueName, activity: Activity, now_us: int
) -> None:
    """Update a queue's mean run time and its count of new dead letters."""
    if activity.succeeded:
        key = _key_of_queue(keys.RUN_TIMES, *name)
        times = store.decoded(key, _decode_run_times) or RunTimes()
        halvings = times.attempts > RUN_TIME_MEMORY
        attempts, run_us = times.attempts >> halvings, times.run_us >> halvings
        changes[key] = RunTimes(attempts + activity.succeeded, run_us + activity.run_us)
    if activity.dead_letters:
        key = _key_of_queue(keys.DEAD_LETTERS, *name)
        earlier = store.decoded(key, _decode_arrivals) or DeadLetterArrivals()
        changes[key] = DeadLetterArrivals(earlier.count + activity.dead_letters, now_us)


def forget_if_emptied(changes: Rows, counts_key: bytes, counts: Sequence[int] | None) -> None:
    """Delete a queue's counters if its counts show no tasks or no dead letters."""
    name = keys.tenant_and_queue(counts_key)
    if counts is None:
        changes[_key_of_queue(keys.RUN_TIMES, *name)] = None
    if counts is None or not counts[State.FAILED]:
        changes[_key_of_queue(keys.DEAD_LETTERS, *name)] = None
