"""Paged queries for the backlog and the dead letters of every queue in a partition."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from msgspec import Struct, msgpack

from raftsched.core.limits.keyed.records import read_queue
from raftsched.core.machine.requests import Inspection
from raftsched.core.machine.segments import Head, read_segments
from raftsched.core.monitoring.activity import QueueName
from raftsched.core.monitoring.forecast_counters import DeadLetterArrivals
from raftsched.core.tasks.records import State
from raftsched.core.tasks.spec import Lane
from raftsched.limits import MAX_WATCHED_QUEUES
from raftsched.storage import keys
from raftsched.storage.interface import Store

Finding = TypeVar("Finding")

PAGE_ROWS = 500
_SCAN_ROWS = 10  # A scan costs about as much as this many rows.


class QueueCursor(Struct, array_like=True, frozen=True):
    after: bytes = b""
    tenants_rows: int = 0  # the number of rows read so far for the current tenant


class QueuePage(Struct, Generic[Finding], array_like=True):
    found: list[tuple[QueueName, Finding]]  # A queue may come up more than once.
    next: QueueCursor | None = None


class Backlog(Struct, array_like=True, gc=False):
    queued: int = 0
    oldest_age_us: int = 0

    def add(self, other: "Backlog") -> None:
        self.queued += other.queued
        self.oldest_age_us = max(self.oldest_age_us, other.oldest_age_us)


class ReadBacklogs(Inspection[QueuePage[Backlog]], tag="backlogs"):
    tenant: str = ""  # empty for all
    place: QueueCursor = QueueCursor()

    def answer(self, store: Store, now_us: int) -> QueuePage[Backlog]:
        prefix = keys.HEADS + (keys.lanes_of(self.tenant) if self.tenant else keys.READY)
        found, cost = [], 0
        previous = self.place.after and Lane.of(self.place.after.removeprefix(keys.HEADS))[:2]
        for place, stored in queue_rows(store, prefix, self.place):
            index, head = place.after.removeprefix(keys.HEADS), msgpack.decode(stored, type=Head)
            lane, first = Lane.of(index), head.floor
            if store.get(first) is None:
                first, cost = next(read_segments(store, index))[0], cost + _SCAN_ROWS
            queued, name = 0 if lane.is_line else head.count, (lane.tenant, lane.queue)
            if name != previous:
                queued, previous = queued + read_queue(store, *name).ready, name
            found.append((name, Backlog(queued, max(now_us - keys.time_ms_of(first) * 1000, 0))))
            if (cost := cost + 1) >= PAGE_ROWS:
                return QueuePage(found, place)
        return QueuePage(found)


class DeadLetters(Struct, array_like=True):
    """A queue's `DeadLetterArrivals`, and how many dead letters it holds now."""

    count: int = 0
    last_us: int = 0
    held: int = 0


class ReadDeadLetters(Inspection[QueuePage[DeadLetters]], tag="arrivals"):
    place: QueueCursor = QueueCursor()

    def answer(self, store: Store, now_us: int) -> QueuePage[DeadLetters]:
        found = []
        for place, stored in queue_rows(store, keys.DEAD_LETTERS, self.place):
            name, arrivals = (
                keys.tenant_and_queue(place.after),
                msgpack.decode(stored, type=DeadLetterArrivals),
            )
            counts = store.get(keys.counts(*name))
            held = msgpack.decode(counts)[State.FAILED] if counts else 0
            found.append((name, DeadLetters(arrivals.count, arrivals.last_us, held)))
            if len(found) == PAGE_ROWS:
                return QueuePage(found, place)
        return QueuePage(found)


def queue_rows(
    store: Store, prefix: bytes, place: QueueCursor
) -> Iterator[tuple[QueueCursor, bytes]]:
    """Scan from a cursor.

    A tenant with too many rows is cut short, so it cannot crowd out others.
    """
    start, end = max(prefix, place.after + b"\0"), keys.end_of(prefix)
    while start < end:
        for key, stored in store.scan(start, end):
            tenant = key[: key.index(b"\0") + 1]
            place = QueueCursor(
                key, place.tenants_rows + 1 if place.after.startswith(tenant) else 1
            )
            if place.tenants_rows > MAX_WATCHED_QUEUES:
                start = keys.end_of(tenant)
                break
            yield place, stored
        else:
            return
