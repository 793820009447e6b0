"""Keeps each key's places up to date, and lets only its head into a lane.

`follow` runs after each command. It goes by the state that each noted task is in by then, and not
by how the task got there, so every kind of change obeys the same three rules: `_needs_place`,
`_is_running` and `_file`.
"""

from msgspec import msgpack

from raftsched.core.machine.transaction import Transaction
from raftsched.core.ordering.edits import KeyName, Moves, is_subject
from raftsched.core.ordering.records import RANK_BYTES, KeyOrder, OrderedQueue, decode_order
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.records import FINISHED, PENDING, State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.links import Stage
from raftsched.storage import keys

_encode = msgpack.Encoder().encode
# Looking up an enum's member costs as much as a call.
_RUNNING, _WAITING, _FAILED = State.RUNNING, State.WAITING, State.FAILED


def follow(txn: Transaction) -> None:
    moved = list(txn.order.moved.items())
    txn.order.moved.clear()
    for name, moves in moved:
        _update_key(txn, name, moves)


def _update_key(txn: Transaction, name: KeyName, moves: Moves) -> None:
    tenant, queue_name, key_name = name
    queue, row = txn.order.queue(tenant, queue_name), keys.key_order(*name)
    order = KeyOrder() if (stored := txn.get(row)) is None else decode_order(stored)
    before = order.head, bool(order.out_of_turn)
    _update_places(txn, name, queue, order, moves)

    affected = {key: keys.id_of(key) for key, _ in moves}
    if before[0] and before[0] != order.head:
        affected[keys.task(tenant, before[0])] = before[0]
    for key, task_id in affected.items():
        if task_id in order.out_of_turn:
            order.out_of_turn.remove(task_id)
        if task_id != order.head and queue.is_ordered and _is_running(txn.fetch(key), queue_name):
            order.out_of_turn.append(task_id)
    if order.head in order.out_of_turn:
        order.out_of_turn.remove(order.head)
    if order.head and before != (order.head, bool(order.out_of_turn)):
        affected[keys.task(tenant, order.head)] = order.head

    may_go = not order.out_of_turn and queue.is_sorted(tenant, key_name)
    is_held = order.is_held and order.size > 0
    for key, task_id in affected.items():
        if (record := txn.fetch(key)) is None:
            continue
        is_head = task_id == order.head
        if record.state in PENDING:
            _file(txn, key, record, queue_name, not queue.is_ordered or (is_head and may_go))
        if is_head and (is_held := record.state is _FAILED) and queue.passes_dead_letters:
            # It failed out of turn while dead letters held their keys, and must now make way.
            txn.order.note(key, record, decode_spec(record.spec))
    if is_held or order.is_held:
        txn.put(keys.held_key(*name), order.head.encode() if is_held else None)
        order.is_held = is_held
    if order.size or order.out_of_turn:
        txn.put(row, _encode(order))
    elif stored is not None:
        txn.put(row, None)


def _update_places(
    txn: Transaction, name: KeyName, queue: OrderedQueue, order: KeyOrder, moves: Moves
) -> None:
    prefix, has_lost_head = keys.places(*name), False
    for key, rank in moves:
        encoded_id = key.partition(b"\0")[2]
        place, record = rank + encoded_id, txn.fetch(key)
        has_place = place == order.first and not has_lost_head
        has_place = has_place or (order.size > 0 and txn.get(prefix + place) is not None)
        needs_place = (
            record is not None
            and record.rank == rank
            and _needs_place(txn, record, name[1], queue, has_place)
        )
        if needs_place and not has_place:
            txn.put(prefix + place, encoded_id)
            task_id = txn.order.added[name][place] = encoded_id.decode()
            if not order.size or place < order.first:
                order.first, order.head, has_lost_head = place, task_id, False
            order.size += 1
        elif has_place and not needs_place:
            txn.put(prefix + place, None)
            txn.order.added[name].pop(place, None)
            order.size -= 1
            has_lost_head |= place == order.first
    if not order.size:
        order.first, order.head = b"", ""
    elif has_lost_head:
        order.first, order.head = _next_place(txn, name, prefix, order.first)


def _next_place(txn: Transaction, name: KeyName, prefix: bytes, after: bytes) -> tuple[bytes, str]:
    """The first place that is left. Starting from the last one skips the tombstones before it."""
    found = list(txn.order.added[name].items())
    for row, encoded_id in txn.order.stored(prefix + after + b"\0", keys.end_of(prefix)):
        if not txn.has_deleted(row):
            found.append((row[len(prefix) :], encoded_id.decode()))
            break
    return min(found)


def _needs_place(
    txn: Transaction, record: TaskRecord, queue_name: str, queue: OrderedQueue, has_place: bool
) -> bool:
    spec, links = decode_spec(record.spec), record.links
    if not (queue.is_ordered and spec.queue == queue_name and is_subject(record, spec)):
        return False
    if record.state is _FAILED:
        # A dead letter from before the setting holds nothing, since its key has long gone on.
        is_new = record.finished_us == txn.now_us
        is_purged = links is not None and links.deletion
        return (has_place or is_new) and not (queue.passes_dead_letters or is_purged)
    if record.state is _WAITING and len(record.rank) > RANK_BYTES:
        # The order within a backlog's calls is not known for sure, so this task might come before
        # one that it waits for. It takes its place when it is released.
        return links is None or links.join is None or links.join.stage is Stage.RELEASED
    return record.state not in FINISHED


def _is_running(record: TaskRecord | None, queue_name: str) -> bool:
    """Whether a handler of this task, or of one of its children, may be running in this queue."""
    if record is None:
        return False
    if record.stopping is not None and decode_spec(record.stopping.spec).queue == queue_name:
        return True
    if record.has_children:
        is_running = record.has_unfinished_children or record.stopping_below > 0
    else:
        is_running = record.state is _RUNNING
    return is_running and decode_spec(record.spec).queue == queue_name


def _file(txn: Transaction, key: bytes, record: TaskRecord, queue_name: str, may_go: bool) -> None:
    """List a pending task in its lane if it may go, and otherwise where no worker sees it."""
    spec = decode_spec(record.spec)
    if record.stopping is not None or spec.queue != queue_name or not spec.keyed:
        return
    due_us = record.due_us
    if record.segment:
        segment = lifecycle.segment_of(txn, key, record, spec)
        if is_behind(txn, segment) != may_go:
            return
        txn.segments.members(segment).remove(key)
    if record.segment or not may_go:
        # It joins the back of the lane. So keys take turns, and the lane's floor stays up.
        due_us = max(due_us, txn.now_us)
    if may_go:
        index = lifecycle.lane_for(txn, key, record, spec)
    else:
        index = keys.behind(spec.tenant, spec.queue)
    record.segment = lifecycle.list_as_due(txn, key, record, index, due_us)
    txn.changed[key] = record


def is_behind(txn: Transaction, segment: bytes) -> bool:
    """Whether this segment's tasks wait for earlier ones, or will when their timer has fired."""
    index = txn.segments.tag(segment) if segment.startswith(keys.TIMERS) else segment
    return isinstance(index, bytes) and index.startswith(keys.BEHIND)
