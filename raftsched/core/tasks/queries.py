"""Queries that get, search and count a partition's tasks. Each does a bounded amount of work."""

from collections.abc import Iterator
from itertools import islice
from typing import assert_never

from msgspec import Struct, msgpack

from raftsched.core.limits.keyed.records import read_queue
from raftsched.core.limits.usage import ListUsage, list_usage
from raftsched.core.machine.requests import Request
from raftsched.core.machine.segments import read_heads
from raftsched.core.tasks import payloads
from raftsched.core.tasks.commands import TaskSnapshot
from raftsched.core.tasks.records import PARKED, Outcome, State, TaskRecord, decode_record
from raftsched.core.tasks.spec import decode_spec, lane_of
from raftsched.ids import CHILD
from raftsched.limits import ANSWER_BUDGET_BYTES
from raftsched.storage import keys
from raftsched.storage.interface import Store

MAX_EXAMINED = 2000
_READ_AHEAD = 50
_SEEK_COST = 10  # Opening a scan takes about as long as examining this many tasks.


class GetSnapshots(Request[list[TaskSnapshot | None]], tag="get"):
    """Reads tasks by id. If they do not all fit in one answer, it covers only the first ids."""

    tenant: str
    ids: list[str]


class GetStates(Request[list[tuple[State, int] | None]], tag="states"):
    """Like Get, with only each task's state and version."""

    tenant: str
    ids: list[str]


class CheckLeases(Request[list[Outcome | None]], tag="check"):
    """Answers why each lease ended, or None if the session still holds it."""

    tenant: str
    session: bytes
    leases: list[tuple[str, int]]  # task id, token


class TaskPage(Struct, array_like=True):
    tasks: list[TaskSnapshot]
    examined_through: str | None  # None when nothing is left


class SearchTasks(Request[TaskPage], tag="search"):
    """Reads one page of the tasks that match every filter given, in the order of their ids."""

    tenant: str
    limit: int
    after: str = ""
    id_prefix: str = ""
    state: State | None = None
    queue: str = ""
    type: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    keyed_only: bool = False
    parent: str = ""
    since_us: int | None = None
    until_us: int | None = None


class Counts(Struct, array_like=True):
    by_state: list[int]
    queued: int


class CountQueues(Request[dict[str, Counts]], tag="count"):
    tenant: str
    after: str
    limit: int


Query = GetSnapshots | GetStates | CheckLeases | SearchTasks | CountQueues | ListUsage


def answer(store: Store, query: Query, now_us: int) -> object:
    match query:
        case GetSnapshots():
            records = _records(store, query.tenant, query.ids)
            return [
                record and _snapshot(store, query.tenant, task_id, record, now_us)
                for task_id, record in zip(query.ids, records, strict=False)
            ]
        case GetStates():
            records = _records(store, query.tenant, query.ids)
            return [record and (record.state_at(now_us), record.version) for record in records]
        case CheckLeases():
            return [_ending(store, query, *lease) for lease in query.leases]
        case SearchTasks():
            return search(store, query, now_us)
        case CountQueues():
            return _count_queues(store, query)
        case ListUsage():
            return list_usage(store, query)
        case _:
            assert_never(query)


def _records(store: Store, tenant: str, ids: list[str]) -> Iterator[TaskRecord | None]:
    prefix, size = keys.tasks_of(tenant), 0
    for start in range(0, len(ids), _READ_AHEAD):
        task_keys = [prefix + task_id.encode() for task_id in ids[start : start + _READ_AHEAD]]
        for stored in store.get_many(task_keys):
            if size >= ANSWER_BUDGET_BYTES:
                return
            record = None if stored is None else decode_record(stored)
            size += len(stored or b"") + _bytes_elsewhere(record)
            yield record


def _snapshot(
    store: Store, tenant: str, task_id: str, record: TaskRecord, now_us: int
) -> TaskSnapshot:
    key = keys.task(tenant, task_id)
    snapshot = TaskSnapshot(task_id, record.state_at(now_us), payloads.whole(store, key, record))
    if record.links and record.links.borrows and (parent := store.get(key := keys.parent(key))):
        snapshot.parent_payload = payloads.whole(store, key, decode_record(parent)).payload
    return snapshot


def _bytes_elsewhere(record: TaskRecord | None) -> int:
    """What a snapshot adds to a record: a large payload, and what a shard takes from its parent."""
    if record is None:
        return 0
    links = record.links
    return record.apart_bytes + (links.extra_bytes if links and links.borrows else 0)


def _ending(store: Store, query: CheckLeases, task_id: str, token: int) -> Outcome | None:
    [record] = _records(store, query.tenant, [task_id])
    if record is None:
        return Outcome.LEASE_LOST
    is_live = record.holds(token) and record.segment.startswith(query.session)
    return None if is_live else record.why_ended(token)


def search(store: Store, query: SearchTasks, now_us: int) -> TaskPage:
    found: list[TaskSnapshot] = []
    size = work = 0
    for task_id, stored, cost in _candidates(store, query):
        if stored is not None:
            record = decode_record(stored)
            snapshot = TaskSnapshot(task_id, record.state_at(now_us), record)
            if matches(query, snapshot):
                found.append(_snapshot(store, query.tenant, task_id, record, now_us))
                size += _bytes_elsewhere(record)
            size += len(stored)
        work += cost
        if len(found) == query.limit or work >= MAX_EXAMINED or size >= ANSWER_BUDGET_BYTES:
            return TaskPage(found, task_id)
    return TaskPage(found, None)


def _candidates(store: Store, search: SearchTasks) -> Iterator[tuple[str, bytes | None, int]]:
    """Yields ids in order, each with its record and the work that it took to reach it.

    An id comes without a record if the indexes have ruled it out. The search can still end its
    page there, which bounds the work of a page even when nothing matches.
    """
    records = keys.tasks_of(search.tenant)
    indexes = [keys.label_index(search.tenant, *label) for label in search.labels]
    if search.state is not None and search.state in PARKED:
        indexes.append(keys.state_index(search.tenant, search.state))
    if not indexes:
        for task_id, stored in _scan(store, search, records, search.after.encode()):
            yield task_id.decode(), stored, 1
        return
    for task_id, is_in_all, cost in _intersect(store, search, indexes):
        record = store.get(records + task_id) if is_in_all else None
        assert record is not None or not is_in_all, "an index lists a task that is gone"
        yield task_id.decode(), record, cost


def _intersect(
    store: Store, search: SearchTasks, indexes: list[bytes]
) -> Iterator[tuple[bytes, bool, int]]:
    """Yields ids in order, each with whether every index lists it and the work that it took.

    One index proposes an id, and the others are asked whether they list it too. The first that
    does not proposes the next id. The search therefore leaps over whatever any one index lacks,
    and its work follows the rarest label, whichever that is.
    """
    scans: dict[bytes, Iterator[tuple[bytes, bytes]]] = {}
    proposer, task_id = indexes[0], search.after.encode()
    while True:
        # A scan that is only a little behind catches up more cheaply than a new one is opened.
        nearby = islice(scans.get(proposer, ()), _SEEK_COST)
        following, cost = next((each for each, _ in nearby if each > task_id), None), 1
        if following is None:
            scans[proposer] = _scan(store, search, proposer, task_id)
            following, cost = next((each for each, _ in scans[proposer]), None), _SEEK_COST
        if following is None:
            return
        task_id = following
        others = (index for index in indexes if index != proposer)
        lacking = next((index for index in others if store.get(index + task_id) is None), None)
        yield task_id, lacking is None, cost
        proposer = lacking or proposer


def _scan(
    store: Store, search: SearchTasks, index: bytes, after: bytes
) -> Iterator[tuple[bytes, bytes]]:
    """The ids past `after` that an index lists within the search's prefix, with their values."""
    prefix = index + search.id_prefix.encode()
    start = max(prefix, index + after + b"\0")
    end = max(start, keys.end_of(prefix))
    if search.parent:
        rows = scan_children(store, index + (search.parent + CHILD).encode(), start, end)
    else:
        rows = store.scan(start, end)
    return ((key[len(index) :], value) for key, value in rows)


def scan_children(
    store: Store, prefix: bytes, start: bytes, end: bytes
) -> Iterator[tuple[bytes, bytes]]:
    """Scan the keys under a parent's prefix, skipping its grandchildren."""
    while start < end:
        for key, value in store.scan(start, end):
            name, is_deeper, _ = key[len(prefix) :].partition(b"~")
            if is_deeper:
                start = keys.end_of(prefix + name + b"~")
                break
            yield key, value
        else:
            return


def matches(search: SearchTasks, snapshot: TaskSnapshot) -> bool:
    spec, due_us = decode_spec(snapshot.record.spec), snapshot.record.due_us
    return (
        search.state in (None, snapshot.state)
        and search.queue in ("", spec.queue)
        and search.type in ("", spec.type)
        and all(label in spec.labels for label in search.labels)
        and (spec.keyed or not search.keyed_only)
        and (search.since_us is None or due_us >= search.since_us)
        and (search.until_us is None or due_us < search.until_us)
    )


def _count_queues(store: Store, query: CountQueues) -> dict[str, Counts]:
    prefix = keys.counts(query.tenant, "")
    rows = store.scan(keys.counts(query.tenant, query.after + "\0"), keys.end_of(prefix))
    counts = {}
    for key, stored in islice(rows, query.limit):
        queue = key[len(prefix) :].decode()
        lanes = read_heads(store, keys.lanes_of(query.tenant, queue))
        shared = sum(head.count for index, head in lanes if not lane_of(index).is_line)
        by_key = read_queue(store, query.tenant, queue).ready
        counts[queue] = Counts(msgpack.decode(stored), shared + by_key)
    return counts
