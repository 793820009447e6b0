"""Turns a queue's order on and off, and applies that to the tasks that it has, in bounded steps.

Only the leader proposes these commands; see `node/leader/ordering.py`.
"""

from raftsched.core.catalog.records import Version
from raftsched.core.machine.requests import PartitionCommand, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.ordering.edits import is_subject
from raftsched.core.ordering.records import decode_order
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.records import FINISHED, PENDING, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.storage import keys

STEP_TASKS = 250


class SetOrder(PartitionCommand[None], tag="order.set"):
    """Copies a queue's setting from the catalog, so that all replicas switch at one entry."""

    tenant: str
    queue: str
    is_ordered: bool
    passes_dead_letters: bool
    settings_version: Version

    @property
    def since_format(self) -> int:
        return 2


class SortBacklog(PartitionCommand[None], tag="order.sort"):
    """Gives places to the next tasks that were stored before their queue became ordered."""

    tenant: str
    queue: str
    switched_us: int  # If the setting has changed again, the command does nothing.
    task_keys: list[bytes]  # all those before `unsorted` for which `is_backlog` held
    unsorted: bytes  # as in OrderedQueue

    @property
    def since_format(self) -> int:
        return 2


class ReviewPlaces(PartitionCommand[None], tag="order.review"):
    """Takes away the places that these tasks should not have under the queue's new setting."""

    tenant: str
    queue: str
    switched_us: int
    ids: list[str]
    is_last: bool

    @property
    def since_format(self) -> int:
        return 2


def is_backlog(record: TaskRecord, queue: str) -> bool:
    """Whether this queue's order must know of the task, because it may run or be running."""
    specs = [record.stopping.spec] if record.stopping else []
    if record.state not in FINISHED or record.stopping_below or record.has_unfinished_children:
        specs.append(record.spec)
    return any(spec.queue == queue and is_subject(record, spec) for spec in map(decode_spec, specs))


@applies(SetOrder)
def set_order(txn: Transaction, command: SetOrder) -> None:
    queue = txn.order.queue(command.tenant, command.queue, to_change=True)
    if queue.is_newer_than(command.settings_version):
        return
    if queue.is_ordered != command.is_ordered:
        queue.switched_us = queue.next_us(txn.now_us)
        has_backlog = command.is_ordered and _has_live_tasks(txn, command.tenant, command.queue)
        queue.unsorted = keys.tasks_of(command.tenant) if has_backlog else b""
    queue.is_ordered, queue.passes_dead_letters = command.is_ordered, command.passes_dead_letters
    queue.settings_version = command.settings_version


@applies(SortBacklog)
def sort_backlog(txn: Transaction, command: SortBacklog) -> None:
    queue = txn.order.queue(command.tenant, command.queue, to_change=True)
    if queue.switched_us != command.switched_us or not (start := queue.unsorted):
        return
    queue.unsorted, noted = command.unsorted, 0
    txn.load(command.task_keys)
    for key in command.task_keys:
        if noted >= STEP_TASKS:
            queue.unsorted = key
            break
        if (record := txn.task(key)) is not None and is_backlog(record, command.queue):
            for each_key, each in _with_neighbours(txn, key, record):
                txn.order.note(each_key, each, decode_spec(each.spec))
                txn.changed[each_key] = each
                noted += 1
            if record.stopping:
                txn.order.note_stopping(key, record, decode_spec(record.stopping.spec))
    _note_heads(txn, command.tenant, command.queue, start, queue.unsorted)


@applies(ReviewPlaces)
def review_places(txn: Transaction, command: ReviewPlaces) -> None:
    task_keys = [keys.task(command.tenant, task_id) for task_id in command.ids]
    txn.load(task_keys)
    for key in task_keys:
        if (record := txn.task(key)) is not None and record.rank:
            txn.order.note(key, record, decode_spec(record.spec))
    queue = txn.order.queue(command.tenant, command.queue)
    if command.is_last and not queue.is_ordered and queue.switched_us == command.switched_us:
        txn.order.forget(command.tenant, command.queue)


def _has_live_tasks(txn: Transaction, tenant: str, queue: str) -> bool:
    """Whether any task of the queue may be unfinished, or cancelled and still running."""
    pending, running = keys.pending_in(tenant, queue), keys.running(tenant, queue, "")
    return any(lane.startswith(pending) for lane in txn.count_changes) or any(
        next(txn.order.stored(prefix, keys.end_of(prefix)), None) for prefix in (pending, running)
    )


def _with_neighbours(
    txn: Transaction, key: bytes, record: TaskRecord
) -> list[tuple[bytes, TaskRecord]]:
    """The task, among its key's others in the same segment, in the order in which they came."""
    if record.rank or record.state not in PENDING or not record.segment:
        return [(key, record)]
    segment = lifecycle.segment_of(txn, key, record, decode_spec(record.spec))
    prefix = key[: key.index(b"~") + 1]
    own = [each for each in txn.segments.members(segment) if each.startswith(prefix)]
    return txn.listed_tasks(own)


def _note_heads(txn: Transaction, tenant: str, queue: str, start: bytes, end: bytes) -> None:
    """Have the keys in this range of tasks looked at, since their heads may now start.

    The leader's list is not enough, because it lacks the tasks that came after it was made.
    """
    prefix, start_id = keys.of_queue(keys.KEY_ORDERS, tenant, queue), start.partition(b"\0")[2]
    # A key's row sorts just before its tasks, so the scan begins at the key that `start` is in.
    first = prefix + min(start_id, start_id.partition(b"~")[0] + b"~")
    last = prefix + end.partition(b"\0")[2] if end else keys.end_of(prefix)
    rows = [row for row, _ in txn.order.stored(first, max(first, last))]
    rows += [keys.key_order(*name) for name in txn.order.added if name[:2] == (tenant, queue)]
    for stored in filter(None, map(txn.get, rows)):
        if head := decode_order(stored).head:
            [(key, record)] = txn.listed_tasks([keys.task(tenant, head)])
            txn.order.note(key, record, decode_spec(record.spec))
