"""One step of changing all the tasks that match a search."""

from msgspec import Struct, msgpack, structs

from raftsched.core import operations, queries, requests
from raftsched.core.commands import Change, Operation, Refusal, Request, Seen
from raftsched.core.transaction import Transaction
from raftsched.core.workflows import kin
from raftsched.core.write_back import WriteBack
from raftsched.errors import FailedPrecondition
from raftsched.storage import keys
from raftsched.storage.interface import Store


class Step(Struct, array_like=True, omit_defaults=True):
    changed: int
    skipped: int  # those that matched and were not changed, the refused ones included
    examined_through: str | None  # None when nothing is left
    ids: list[str]  # of those that are yet to be changed
    refusals: list[tuple[str, Refusal]] = []  # by id; stored from format 2 on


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
    planned = Step(len(ids), len(page.tasks) - len(ids), page.examined_through, ids)
    # Only a task with relatives can be refused for more than its state.
    if command.dry_run and any(seen.record.links for seen in page.tasks):
        return _rehearse(store, command, planned, now_us)
    return planned


def change_matching(txn: Transaction, command: ChangeMatching) -> Step:
    if done := txn.get(request_key := _request_key(command)):
        return msgpack.decode(done, type=Step)
    assert command.plan is not None
    step = structs.replace(_carry_out(txn, command, command.plan), ids=[])
    stored = step if txn.format_version >= 2 else structs.replace(step, refusals=[])
    requests.remember_answer(txn, request_key, stored)
    return step


def _rehearse(store: Store, command: ChangeMatching, planned: Step, now_us: int) -> Step:
    """Makes the real change in a transaction that is thrown away, so that the two cannot differ."""
    # A WriteBack of its own decodes its own records, so the replica's are not touched.
    txn, search = Transaction(WriteBack(store), now_us), command.search
    # By this step, the real command would have changed the parents that earlier steps found.
    earlier: set[str] = set()
    for task_id in planned.ids:
        key = keys.task(search.tenant, task_id)
        _, *parents = (keys.id_of(each) for each, _ in kin.line(txn, key, kin.stored(txn, key)))
        earlier.update(p for p in parents if p <= search.after and p.startswith(search.id_prefix))
    _carry_out(txn, command, Step(len(earlier), 0, None, sorted(earlier)))
    return _carry_out(txn, command, planned)


def _carry_out(txn: Transaction, command: ChangeMatching, planned: Step) -> Step:
    """Changes the planned tasks that still match. The answer's ids are those that it changed."""
    tenant = command.search.tenant
    change = Change(tenant, command.job, command.operation, planned.ids)
    task_keys = [keys.task(tenant, task_id) for task_id in planned.ids]
    txn.load(task_keys)
    changed, refusals = [], []
    for key, task_id in zip(task_keys, planned.ids, strict=True):
        if (record := txn.task(key)) is None:
            continue
        seen = Seen(task_id, record.state_at(txn.now_us), record)
        if queries.matches(command.search, seen) and _is_affected(command, seen):
            if (refusal := operations.change_one(txn, change, key, task_id)) is None:
                changed.append(task_id)
            elif isinstance(refusal.error(), FailedPrecondition):  # Others are being deleted.
                refusals.append((task_id, refusal))
    skipped = planned.skipped + planned.changed - len(changed)
    return Step(len(changed), skipped, planned.examined_through, changed, refusals)


def _is_affected(command: ChangeMatching, seen: Seen) -> bool:
    return operations.EFFECTS[seen.state][command.operation] not in (operations.NO, operations.SAME)


def _request_key(command: ChangeMatching) -> bytes:
    start = keys.task(command.search.tenant, command.search.after)
    return keys.request(start, b"bulk " + command.job.encode())
