"""Builds the indexes for the tasks that a partition stored before it had them.

The first `IndexTasks` stores a marker, and from then on every change keeps the indexes up to date.
The leader then goes through the stored tasks once. The marker is part of a backup and of both
halves of a split, so a partition always knows whether its indexes are whole.
"""

from msgspec import Struct, msgpack

from raftsched.core.machine.requests import PartitionCommand, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.spec import decode_spec
from raftsched.errors import Unavailable
from raftsched.limits import MIB
from raftsched.storage import keys
from raftsched.storage.interface import Store

STEP_TASKS = 500
STEP_BYTES = MIB


class IndexProgress(Struct, array_like=True):
    """The marker."""

    next_key: bytes = keys.TASKS  # Tasks from here on may be missing. Empty when none is.
    tasks: int = 0  # how many have been gone through


class IndexTasks(PartitionCommand[None], tag="index-tasks"):
    """Enters those of these tasks that still exist. It is safe to repeat."""

    task_keys: list[bytes]
    progress: IndexProgress

    @property
    def since_format(self) -> int:
        return 2


@applies(IndexTasks)
def index_tasks(txn: Transaction, command: IndexTasks) -> None:
    txn.finding.is_on = True
    txn.load(command.task_keys)
    for key in command.task_keys:
        if (record := txn.task(key)) is not None:
            txn.finding.ensure(decode_spec(record.spec), key, record)
    txn.put(keys.INDEXING, msgpack.encode(command.progress))


def plan_step(store: Store, progress: IndexProgress) -> IndexTasks:
    """The command for the next stored tasks. The marker must be stored already."""
    task_keys: list[bytes] = []
    size, next_key = 0, b""
    for key, stored in store.scan(progress.next_key, keys.end_of(keys.TASKS)):
        if len(task_keys) == STEP_TASKS or size >= STEP_BYTES:
            next_key = key
            break
        task_keys.append(key)
        size += len(stored)
    return IndexTasks(task_keys, IndexProgress(next_key, progress.tasks + len(task_keys)))


def read_progress(store: Store) -> IndexProgress | None:
    stored = store.get(keys.INDEXING)
    return None if stored is None else msgpack.decode(stored, type=IndexProgress)


def require_built(store: Store) -> None:
    """Refuses a query whose answer could miss tasks."""
    if (progress := read_progress(store) or IndexProgress()).next_key:
        counts = store.scan(keys.COUNTS, keys.end_of(keys.COUNTS))
        total = sum(sum(msgpack.decode(stored)) for _, stored in counts)
        percent = min(100 * progress.tasks // max(total, 1), 99)
        raise Unavailable(
            f"a partition is still indexing the tasks of an earlier release ({percent}% done);"
            " until then, tasks can be listed by id with the other filters",
            "INDEX_BUILDING",
        )
