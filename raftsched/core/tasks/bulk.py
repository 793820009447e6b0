"""Bulk operations, such as cancelling every task that matches a search.

A bulk job runs as a series of steps, one page of the search each. The leader plans a step by
searching its store, and the log command then changes the planned tasks that still match.
"""

from collections.abc import Iterator
from functools import cache

from msgspec import Struct, msgpack, structs

from raftsched.core.machine import recent_requests
from raftsched.core.machine.requests import (
    PartitionWrite,
    Refusal,
    applies,
)
from raftsched.core.machine.transaction import Transaction
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.tasks import operations, queries
from raftsched.core.tasks.commands import ChangeTasks, Operation, TaskSnapshot
from raftsched.core.workflows import relatives
from raftsched.errors import FailedPrecondition
from raftsched.storage import keys
from raftsched.storage.interface import Store

_FIELDS_IN_FORMAT_1 = 4  # of a BulkStep


class BulkStep(Struct, array_like=True):
    """The plan or the result of one step of a bulk job."""

    changed: int
    skipped: int  # those that matched and were not changed, the refused ones included
    examined_through: str | None  # None when nothing is left
    ids: list[str] = []  # of those that are yet to be changed
    refusals: list[tuple[str, Refusal]] = []  # by id
    parents: list[str] = []  # those of the changed tasks that have steps, shards or copies
    time_us: int = 0  # when it was carried out; 0 in a dry run and in format 1


class ChangeMatching(PartitionWrite[BulkStep], tag="bulk"):
    """Carries out the step that begins after `search.after`. The leader fills in `plan`."""

    job: str
    operation: Operation
    search: queries.SearchTasks
    dry_run: bool = False  # A dry run never reaches the log.
    plan: BulkStep | None = None
    # Parents that earlier steps changed, whose children the search may still find. None in format
    # 1.
    parents: list[str] | None = None
    began_us: int = 0  # the time of the first step, for the later ones

    @property
    def since_format(self) -> int:
        is_newer = self.parents is not None or self.began_us or self.operation is Operation.PURGE
        return 2 if is_newer else self.search.since_format


def plan(store: Store, command: ChangeMatching, now_us: int) -> BulkStep:
    # A repeated request must not search again, since its first copy changed what matches.
    if done := store.get(_request_key(command)):
        return msgpack.decode(done, type=BulkStep)
    page = queries.search(store, command.search, now_us)
    has_links = any(snapshot.record.links for snapshot in page.tasks)
    tasks = page.tasks
    if has_links and command.search.sort is not queries.Sort.ID:
        tasks = list(_without_children_by_time(_scratch(store, now_us), command, tasks))
    elif has_links and command.parents is not None:
        tasks = list(_without_children(_scratch(store, now_us), command, tasks))
    ids = [snapshot.id for snapshot in tasks if _is_affected(command, snapshot)]
    planned = BulkStep(len(ids), len(tasks) - len(ids), page.examined_through, ids)
    # A linked task can be refused for more than its state, so a dry run makes the real change.
    if has_links and command.dry_run:
        return _carry_out(_scratch(store, now_us), command, planned)
    return planned


@applies(ChangeMatching)
def change_matching(txn: Transaction, command: ChangeMatching) -> BulkStep:
    if done := txn.get(request_key := _request_key(command)):
        return msgpack.decode(done, type=BulkStep)
    assert command.plan is not None
    step = structs.replace(_carry_out(txn, command, command.plan), ids=[])
    if txn.format_version >= 2:
        step.time_us = txn.now_us
        for parent in step.parents if command.search.sort is not queries.Sort.ID else ():
            recent_requests.remember(txn, _changed_parent_key(command, parent))
        recent_requests.remember_answer(txn, request_key, step)
    else:
        recent_requests.remember_answer(
            txn, request_key, structs.astuple(step)[:_FIELDS_IN_FORMAT_1]
        )
    return step


def _scratch(store: Store, now_us: int) -> Transaction:
    """A throwaway transaction. It has its own cache, so it changes only copies of the records."""
    return Transaction(WriteBack(store), now_us)


def _without_children(
    txn: Transaction, command: ChangeMatching, tasks: list[TaskSnapshot]
) -> Iterator[TaskSnapshot]:
    """Leave out the steps, shards and copies of the parents that the command changes.

    A parent passes its change on to its children in the background. Changing them here as well
    would race with that: the counts would be arbitrary, and a child could be retried twice.
    """
    tenant, parents = command.search.tenant, set(command.parents or ())
    change = ChangeTasks(tenant, command.job, command.operation, [])
    for snapshot in tasks:
        key = keys.task(tenant, snapshot.id)
        if any(
            keys.id_of(each) in parents for each, _ in relatives.ancestry(txn, key, snapshot.record)
        ):
            continue
        yield snapshot
        if _is_parent(snapshot) and _is_affected(command, snapshot):
            txn.load([key])
            if operations.change_one(txn, change, key, snapshot.id) is None:
                parents.add(snapshot.id)


def _without_children_by_time(
    txn: Transaction, command: ChangeMatching, tasks: list[TaskSnapshot]
) -> Iterator[TaskSnapshot]:
    """Like `_without_children`, in an order that may put a parent anywhere among its children."""
    search = command.search
    change = ChangeTasks(search.tenant, command.job, command.operation, [])

    @cache
    def is_changed(key: bytes) -> bool:
        """Whether the job has changed this parent, or will when it gets there."""
        task_id, record = keys.id_of(key), relatives.stored(txn, key)
        if recent_requests.recall(txn, _changed_parent_key(command, task_id)):
            return True
        parent = TaskSnapshot(task_id, record.state_at(txn.now_us), record)
        return (
            (command.dry_run or search.position_of(parent) > search.after)
            and search.allows_id(task_id)
            and queries.matches(search, parent)
            and _is_affected(command, parent)
            and operations.change_one(txn, change, key, task_id) is None
        )

    for snapshot in tasks:
        key = keys.task(search.tenant, snapshot.id)
        ancestry = relatives.ancestry(txn, key, snapshot.record) if snapshot.record.links else ()
        if not any(is_changed(each) for each, _ in reversed([*ancestry][1:])):
            yield snapshot


def _carry_out(txn: Transaction, command: ChangeMatching, planned: BulkStep) -> BulkStep:
    """Changes the planned tasks that still match. The answer's ids are those that it changed."""
    tenant = command.search.tenant
    change = ChangeTasks(tenant, command.job, command.operation, planned.ids)
    task_keys = [keys.task(tenant, task_id) for task_id in planned.ids]
    txn.load(task_keys)
    changed, refusals, parents = [], [], []
    for key, task_id in zip(task_keys, planned.ids, strict=True):
        if (record := txn.task(key)) is None:
            continue
        snapshot = TaskSnapshot(task_id, record.state_at(txn.now_us), record)
        if queries.matches(command.search, snapshot) and _is_affected(command, snapshot):
            if (refusal := operations.change_one(txn, change, key, task_id)) is None:
                changed.append(task_id)
                parents += [task_id] if _is_parent(snapshot) else []
            elif isinstance(refusal.error(), FailedPrecondition):  # Others are being deleted.
                refusals.append((task_id, refusal))
    skipped = planned.skipped + planned.changed - len(changed)
    return BulkStep(len(changed), skipped, planned.examined_through, changed, refusals, parents)


def _is_parent(snapshot: TaskSnapshot) -> bool:
    return snapshot.record.links is not None and snapshot.record.links.family is not None


def _is_affected(command: ChangeMatching, snapshot: TaskSnapshot) -> bool:
    """Whether the operation would change this task.

    A task that has run again since the job began is left alone, because this job may have caused
    that: a job can be resumed long after the answers to its steps have been forgotten.
    """
    record = snapshot.record
    effect = operations.effect_on(record, snapshot.state, command.operation)
    if effect is operations.CANCEL and record.durable is not None and record.durable.is_cancelling:
        return record.successor is not None
    if command.began_us and effect is operations.AGAIN:
        return not (record.deadline_waived and record.finished_us > command.began_us)
    if command.began_us and effect is operations.NOW:
        return record.attempts[-1].ended_us <= command.began_us
    return effect not in (operations.NO, operations.SAME)


def _request_key(command: ChangeMatching) -> bytes:
    start = keys.task(command.search.tenant, command.search.after)
    return keys.request(start, b"bulk " + command.job.encode())


def _changed_parent_key(command: ChangeMatching, parent_id: str) -> bytes:
    parent_key = keys.task(command.search.tenant, parent_id)
    return keys.request(parent_key, b"parent " + command.job.encode())
