"""The part of the audit that checks the places of tasks in ordered queues."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from raftsched.core.machine.segments import Segment
from raftsched.core.ordering.edits import KeyName, is_subject
from raftsched.core.ordering.records import (
    RANK_BYTES,
    KeyOrder,
    OrderedQueue,
    decode_order,
    decode_queue,
)
from raftsched.core.tasks.records import FINISHED, PENDING, State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys

Tasks = dict[str, TaskRecord]  # by id


def audit_order(
    items: Mapping[bytes, bytes],
    records: Mapping[bytes, TaskRecord],
    segments: Mapping[bytes, Segment],
) -> Iterator[str]:
    kinds = keys.PLACES, keys.KEY_ORDERS, keys.HELD_KEYS
    rows = {key: value for key, value in items.items() if key.startswith(kinds)}
    behind = {
        member
        for key, segment in segments.items()
        if key.startswith(keys.BEHIND)
        or (isinstance(segment.tag, bytes) and segment.tag.startswith(keys.BEHIND))
        for member in segment.members
    }
    by_key: defaultdict[KeyName, Tasks] = defaultdict(dict)
    for key, record in records.items():
        if is_subject(record, spec := decode_spec(record.spec)):
            by_key[spec.tenant, spec.queue, keys.root_of(key)][keys.id_of(key)] = record
        if record.stopping and is_subject(record, spec := decode_spec(record.stopping.spec)):
            by_key[spec.tenant, spec.queue, keys.root_of(key)].setdefault(keys.id_of(key), record)
    for name, tasks in by_key.items():
        yield from (
            f"key {name[2]} {each}" for each in _audit_key(items, rows, behind, name, tasks)
        )
    if rows or behind:
        yield f"these belong to no task of an ordered queue: {sorted([*rows, *behind])}"


def _audit_key(
    items: Mapping[bytes, bytes],
    rows: dict[bytes, bytes],
    behind: set[bytes],
    name: KeyName,
    tasks: Tasks,
) -> Iterator[str]:
    """Removes from `rows` and `behind` whatever it has accounted for."""
    tenant, queue_name, key = name
    stored = items.get(keys.ordered_queue(tenant, queue_name))
    queue = OrderedQueue() if stored is None else decode_queue(stored)
    stored = rows.pop(keys.key_order(*name), None)
    order = KeyOrder() if stored is None else decode_order(stored)
    own = {i: each for i, each in tasks.items() if decode_spec(each.spec).queue == queue_name}
    placed = sorted(
        (place, task_id)
        for task_id, record in own.items()
        if rows.pop(keys.places(*name) + (place := record.rank + task_id.encode()), None)
    )
    placed_ids = [task_id for _, task_id in placed]
    if (order.first, order.head, order.size) != (*(placed or [(b"", "")])[0], len(placed)):
        yield f"has the places {placed}, and the summary {order}"
    if placed and queue == OrderedQueue():
        yield "has places that no leader will take away"
    is_held = bool(placed) and own[placed_ids[0]].state is State.FAILED
    if (
        order.is_held != is_held
        or rows.pop(keys.held_key(*name), b"") != order.head.encode() * is_held
    ):
        yield "is wrong about whether it is held"
    if ended := [i for i in placed_ids if own[i].state in FINISHED - {State.FAILED}]:
        yield f"keeps places for {ended}, which have finished"
    running = {i for i, each in tasks.items() if _may_be_running(each, queue_name)}
    if stale := set(order.out_of_turn) - running:
        yield f"waits for {stale} to stop, which are not running"

    listed = {i for i, each in own.items() if each.state in PENDING and not each.stopping}
    waiting = {i for i in listed.intersection(placed_ids) if keys.task(tenant, i) in behind}
    behind -= {keys.task(tenant, each) for each in waiting}
    if not (queue.is_ordered and queue.is_sorted(tenant, key)):
        return
    for task_id, record in own.items():
        may_lack = record.state is State.WAITING and len(record.rank) > RANK_BYTES
        if record.state not in FINISHED and task_id not in placed_ids and not may_lack:
            yield f"has no place for {task_id}"
    others_running = {i for i in running if i != order.head and not tasks[i].has_children}
    if not others_running <= set(order.out_of_turn):
        yield f"does not wait for {others_running}, which are running"
    if listed - waiting != (set() if order.out_of_turn else listed & {order.head}):
        yield f"lets {listed - waiting} start, and its summary is {order}"


def _may_be_running(record: TaskRecord, queue: str) -> bool:
    if record.stopping and decode_spec(record.stopping.spec).queue == queue:
        return True
    if decode_spec(record.spec).queue != queue:
        return False
    if record.links is not None and record.has_children:
        return bool(
            record.state not in FINISHED or record.stopping_below or record.links.pending_jobs
        )
    return record.state is State.RUNNING
