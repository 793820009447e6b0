"""Looks up a linked task's parent, children and graph, and queues jobs on it."""

from collections.abc import Iterator

from msgspec import msgpack

from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.workflows.links import Children, Deletion, Ending, Join, Links
from raftsched.core.workflows.records import Graph, PendingWork, WorkKind, decode_graph
from raftsched.storage import keys

_ENDINGS = {State[each.name]: each for each in Ending if each.name in State.__members__}
# Reading a graph costs far less than copying as many bytes.
_GRAPH_DISCOUNT = 8


def stored(txn: Transaction, key: bytes) -> TaskRecord:
    record = txn.fetch(key)
    assert record is not None, "a task is linked to one that is gone"
    return record


def links_of(record: TaskRecord) -> Links:
    assert record.links is not None
    return record.links


def family_of(record: TaskRecord) -> Children:
    assert record.links is not None and record.links.family is not None
    return record.links.family


def join_of(record: TaskRecord) -> Join:
    assert record.links is not None and record.links.join is not None
    return record.links.join


def ending_of(record: TaskRecord) -> Ending:
    if record.tolerated:
        return record.tolerated
    if record.state is State.SKIPPED and record.links is not None and record.links.is_unneeded:
        return Ending.UNNEEDED
    return _ENDINGS.get(record.state, Ending.NONE)


def ancestry(
    txn: Transaction, key: bytes, record: TaskRecord
) -> Iterator[tuple[bytes, TaskRecord]]:
    """Yield the task, then its parent and grandparent if it has them."""
    yield key, record
    for _ in range(record.links.depth if record.links else 0):
        yield (key := keys.parent(key)), stored(txn, key)


def is_being_deleted(txn: Transaction, key: bytes, record: TaskRecord) -> bool:
    """Whether the task is being deleted, by itself or along with an ancestor."""
    *_, (_, root) = ancestry(txn, key, record)
    return root.links is not None and root.links.deletion is not Deletion.KEPT


def graph_of(txn: Transaction, run_key: bytes) -> Graph:
    if (graph := txn.work.graphs.get(run_key)) is None:
        encoded = txn.get(keys.plan(run_key))
        assert encoded is not None, "a run has no graph"
        txn.work.spend_bytes(len(encoded) // _GRAPH_DISCOUNT)
        graph = txn.work.graphs[run_key] = decode_graph(encoded)
    return graph


def sessions_of(txn: Transaction, broadcast_key: bytes) -> list[str]:
    encoded = txn.get(keys.plan(broadcast_key))
    return [] if encoded is None else msgpack.decode(encoded, type=list[str])


def child_key(txn: Transaction, key: bytes, parent: TaskRecord, position: int) -> bytes:
    is_run = links_of(parent).run is not None
    return keys.child(key, graph_of(txn, key).step(position).name if is_run else f"{position:04}")


def add_job(txn: Transaction, kind: WorkKind, key: bytes, record: TaskRecord) -> None:
    """Queue a job on a task.

    Until it is done, the task and its ancestors are not closed or deleted.
    """
    txn.work.jobs.append(PendingWork(kind, key, record.version))
    for each_key, each in ancestry(txn, key, record):
        links_of(each).pending_jobs += 1
        txn.changed[each_key] = each
