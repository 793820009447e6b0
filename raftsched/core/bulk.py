"""One step of changing all the tasks that match a search."""

from msgspec import Struct, msgpack

from raftsched.core import operations, queries, requests
from raftsched.core.commands import Change, Operation, Request, Seen
from raftsched.core.transaction import Transaction
from raftsched.storage import keys
from raftsched.storage.interface import Store


class Step(Struct, array_like=True):
    changed: int
    skipped: int
    examined_through: str | None  # None when nothing is left
    ids: list[str] = []  # of those that are yet to be changed


class ChangeMatching(Request[Step], tag="bulk"):
    """The step that begins after `search.after`. The leader adds the plan."""

    job: str
    operation: Operation
    search: queries.Search
    dry_run: bool = False  # Such a one never reaches the log.
    plan: Step | None = None


def plan(store: Store, command: ChangeMatching, now_us: int) -> Step:
    # A repeat cannot search again: what the first copy changed may match no more, or once more.
    if done := store.get(_request_key(command)):
        return msgpack.decode(done, type=Step)
    page = queries.search(store, command.search, now_us)
    ids = [seen.id for seen in page.tasks if _is_affected(command, seen)]
    return Step(len(ids), len(page.tasks) - len(ids), page.examined_through, ids)


def change_matching(txn: Transaction, command: ChangeMatching) -> Step:
    if done := txn.get(request_key := _request_key(command)):
        return msgpack.decode(done, type=Step)
    planned, tenant = command.plan, command.search.tenant
    assert planned is not None
    change = Change(tenant, command.job, command.operation, planned.ids)
    task_keys = [keys.task(tenant, task_id) for task_id in planned.ids]
    txn.load(task_keys)
    changed = 0
    for key, task_id in zip(task_keys, planned.ids, strict=True):
        if (record := txn.task(key)) is not None:
            seen = Seen(task_id, record.state_at(txn.now_us), record)
            if queries.matches(command.search, seen) and _is_affected(command, seen):
                changed += operations.change_one(txn, change, key, task_id) is None
    step = Step(changed, planned.skipped + planned.changed - changed, planned.examined_through)
    requests.remember_answer(txn, request_key, step)
    return step


def _is_affected(command: ChangeMatching, seen: Seen) -> bool:
    return operations.EFFECTS[seen.state][command.operation] not in (operations.NO, operations.SAME)


def _request_key(command: ChangeMatching) -> bytes:
    start = keys.task(command.search.tenant, command.search.after)
    return keys.request(start, b"bulk " + command.job.encode())
