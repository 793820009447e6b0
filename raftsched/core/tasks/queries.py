"""Queries that get, search and count a partition's tasks. Each does a bounded amount of work."""

import heapq
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import islice
from operator import itemgetter
from typing import assert_never

from msgspec import Struct, msgpack, structs

from raftsched.core.finding import by_time
from raftsched.core.finding.building import require_built
from raftsched.core.finding.error_groups import group_of
from raftsched.core.limits.keyed.records import read_queue
from raftsched.core.limits.usage import ListUsage, list_usage
from raftsched.core.machine.requests import Request
from raftsched.core.machine.segments import read_head, read_heads
from raftsched.core.tasks import payloads
from raftsched.core.tasks.commands import TaskSnapshot
from raftsched.core.tasks.records import FINISHED, PARKED, Outcome, State, TaskRecord, decode_record
from raftsched.core.tasks.spec import Spec, decode_spec, lane_of
from raftsched.ids import CHILD, SHARED_ROOT
from raftsched.limits import ANSWER_BUDGET_BYTES, LATEST_TIME_US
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
    examined_through: str | None  # a position; None when nothing is left


class Sort(IntEnum):
    """The numbers are those of the public API."""

    ID = 1
    NEWEST = 2
    OLDEST = 3


class SearchTasks(Request[TaskPage], tag="search"):
    """Reads one page of the tasks that match every filter given, from after a position.

    In the order of ids, a task's position is its id. `finding/by_time.py` has the other orders.
    """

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
    # Format 2 added the rest. A bound of zero is none.
    sort: Sort = Sort.ID
    created_since_us: int = 0
    created_until_us: int = 0
    finished_since_us: int = 0
    finished_until_us: int = 0
    error_group: str = ""  # `state` is then FAILED.
    id: str = ""  # a whole id, or a keyed task's id without its key
    as_of_us: int = 0  # Tasks that came to match only after this do not count.

    @property
    def since_format(self) -> int:
        return 1 if structs.astuple(self)[SEARCH_FIELDS_IN_FORMAT_1:] == _NEWER_DEFAULTS else 2

    @property
    def is_newest_first(self) -> bool:
        return self.sort is Sort.NEWEST

    @property
    def is_by_finish(self) -> bool:
        """Whether an order by time goes by when tasks finished, and not by when they were made."""
        if self.finished_since_us or self.finished_until_us:
            return True
        return self.state in FINISHED and not (self.created_since_us or self.created_until_us)

    def position_of(self, snapshot: TaskSnapshot) -> str:
        if self.sort is Sort.ID:
            return snapshot.id
        return by_time.position_of(self, snapshot.id, snapshot.record)

    def allows_id(self, task_id: str) -> bool:
        return (
            task_id.startswith(self.id_prefix)
            and (not self.parent or CHILD not in task_id[len(self.parent) + 1 :])
            and (not self.id or self.id in (task_id, task_id.partition(SHARED_ROOT)[2]))
        )

    def indexes_by_id(self) -> list[bytes]:
        """The indexes of labels and states that list every task that matches."""
        indexes = [keys.label_index(self.tenant, *label) for label in self.labels]
        if self.state is not None and self.state in PARKED:
            indexes.append(keys.state_index(self.tenant, self.state))
        return indexes


SEARCH_FIELDS_IN_FORMAT_1 = SearchTasks.__struct_fields__.index("sort")
_NEWER_DEFAULTS = structs.astuple(SearchTasks("", 0))[SEARCH_FIELDS_IN_FORMAT_1:]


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
    size, work = 0, 0.0
    for position, task_id, stored, cost in _in_order(store, query):
        if stored is not None:
            record = decode_record(stored)
            snapshot = TaskSnapshot(task_id, record.state_at(now_us), record)
            if matches(query, snapshot):
                found.append(_snapshot(store, query.tenant, task_id, record, now_us))
                size += _bytes_elsewhere(record)
            size += len(stored)
        work += cost
        if len(found) == query.limit or work >= MAX_EXAMINED or size >= ANSWER_BUDGET_BYTES:
            return TaskPage(found, position)
    return TaskPage(found, None)


def _in_order(store: Store, search: SearchTasks) -> Iterable[by_time.Placed]:
    if search.sort is not Sort.ID or search.id:
        require_built(store)
    if search.sort is Sort.ID:
        return ((each[0], *each) for each in _candidates(store, search))
    may_be_few = search.id or search.id_prefix or search.indexes_by_id()
    if may_be_few and not (by_time.dead_letter_timelines(search) and not search.id):
        by_id = _candidates(store, structs.replace(search, after=""))
        if (few := by_time.sort_if_few(search, by_id)) is not None:
            return few
    return by_time.candidates(store, search)


def _candidates(store: Store, search: SearchTasks) -> Iterator[by_time.Candidate]:
    """Yields ids in order, each with its record and the work that it took to reach it.

    An id comes without a record if the indexes have ruled it out. The search can still end its
    page there, which bounds the work of a page even when nothing matches.
    """
    indexes = search.indexes_by_id()
    if not search.id:
        return _listed_in(store, search, indexes)
    keyed = _listed_in(store, search, [keys.own_id_index(search.tenant, search.id), *indexes])
    if search.id <= search.after or not search.allows_id(search.id):
        return keyed
    whole = search.id, store.get(keys.task(search.tenant, search.id)), 1
    return heapq.merge([whole], keyed, key=itemgetter(0))


def _listed_in(
    store: Store, search: SearchTasks, indexes: list[bytes]
) -> Iterator[by_time.Candidate]:
    records = keys.tasks_of(search.tenant)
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
        and _is_in_time(search, snapshot.record)
        and (not search.id or search.id == snapshot.id or _has_own_id(spec, snapshot.record))
        and (
            not search.error_group
            or search.error_group == group_of(spec.queue, spec.type, snapshot.record.error)
        )
    )


def _has_own_id(spec: Spec, record: TaskRecord) -> bool:
    return spec.keyed and not (record.links and record.links.depth)


def _is_in_time(search: SearchTasks, record: TaskRecord) -> bool:
    if search.finished_since_us or search.finished_until_us:
        since_us = search.finished_since_us or 1  # An unfinished task has zero.
        if not since_us <= record.finished_us < (search.finished_until_us or LATEST_TIME_US):
            return False
    if search.as_of_us and _matches_since_us(search, record) > search.as_of_us:
        return False
    until_us = search.created_until_us or LATEST_TIME_US
    return search.created_since_us <= record.created_us < until_us


def _matches_since_us(search: SearchTasks, record: TaskRecord) -> int:
    """When a task that is in the search's state came to match, as far as its record tells."""
    entered_us = record.finished_us
    if search.state is State.QUEUED:
        entered_us = record.due_us
    elif search.state in (State.RUNNING, State.RETRYING) and record.attempts:
        entered_us = record.attempts[-1].ended_us or record.attempts[-1].started_us
    return max(record.created_us, entered_us)


def _count_queues(store: Store, query: CountQueues) -> dict[str, Counts]:
    prefix = keys.counts(query.tenant, "")
    rows = store.scan(keys.counts(query.tenant, query.after + "\0"), keys.end_of(prefix))
    counts = {}
    for key, stored in islice(rows, query.limit):
        queue = key[len(prefix) :].decode()
        lanes = read_heads(store, keys.lanes_of(query.tenant, queue))
        shared = sum(head.count for index, head in lanes if not lane_of(index).is_line)
        by_key = read_queue(store, query.tenant, queue).ready
        behind = read_head(store, keys.behind(query.tenant, queue)).count
        counts[queue] = Counts(msgpack.decode(stored), shared + by_key + behind)
    return counts
