"""Opens a parent, which means creating its shards, broadcast copies or workflow steps.

Until it opens, a parent is an ordinary task in a lane that no worker serves. From then on it is
stored as WAITING or PAUSED, and shown as RUNNING or PAUSED.
"""

from msgspec import msgpack, structs

from raftsched import limits
from raftsched.core.machine.requests import applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle, payloads
from raftsched.core.tasks.records import PENDING, State, TaskRecord
from raftsched.core.tasks.spec import Mode, ModeKind, Spec, decode_spec
from raftsched.core.workflows import relatives
from raftsched.core.workflows.commands import Abandon, Open
from raftsched.core.workflows.links import Children, Ending, EndingCounts, Join, Links, RunInfo
from raftsched.core.workflows.records import PendingWork, WorkflowVersion, WorkKind
from raftsched.storage import keys


def start(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """Like `enqueue`. A parent that is due and needs nothing from the leader opens at once."""
    spec = decode_spec(record.spec)
    lifecycle.enqueue(txn, key, record, spec)
    # It has no segment yet if its queue is ordered, and then the leader opens it in its turn.
    is_due = record.state in PENDING and record.due_us <= txn.now_us and bool(record.segment)
    if is_due and spec.mode is not None and spec.mode.kind in (ModeKind.SHARDED, ModeKind.RUN):
        _open(txn, key, record, Open([]))


def set_graph(
    txn: Transaction, key: bytes, record: TaskRecord, workflow_version: WorkflowVersion
) -> None:
    links = record.links = record.links or Links()
    links.run = links.run or RunInfo()
    links.run.version = workflow_version.version
    txn.put_large(keys.plan(key), workflow_version.graph)
    txn.work.spend_bytes(len(workflow_version.graph))


@applies(Open)
def open_due(txn: Transaction, command: Open) -> None:
    """Open as many parents as the entry's budget allows. The leader proposes the rest again."""
    txn.segments.load(command.parents)
    for key in [key for segment in command.parents for key in txn.segments.members(segment)]:
        _open(txn, key, relatives.stored(txn, key), command)
        txn.work.budget -= 1
        if txn.work.budget <= 0:
            break
    txn.segments.raise_floors(command.parents)


def _open(txn: Transaction, key: bytes, record: TaskRecord, command: Open) -> None:
    spec = decode_spec(record.spec)
    assert spec.mode is not None
    lifecycle.take_out(txn, key, record, spec)
    if record.misses_deadline(txn.now_us):
        lifecycle.finish(txn, key, record, spec, State.EXPIRED, lifecycle.MISSED_DEADLINE)
        return
    if txn.order.is_unsorted(key, record, spec):
        lifecycle.enqueue(txn, key, record, spec)
        return
    size = spec.mode.shards
    if spec.mode.kind is ModeKind.BROADCAST:
        # It opens a second time if all of its workers left without running it.
        sessions = relatives.sessions_of(txn, key) + command.sessions
        if len(sessions) > limits.MAX_CHILDREN:
            error = f"a broadcast goes to at most {limits.MAX_CHILDREN} workers"
            lifecycle.finish(txn, key, record, spec, State.FAILED, error)
            return
        txn.put_large(keys.plan(key), msgpack.encode(sessions))
        size = len(command.sessions)
    elif spec.mode.kind is ModeKind.RUN:
        if txn.get(keys.plan(key)) is None:
            if command.workflow_version is None:
                error = f"there is no workflow {spec.type!r}"
                lifecycle.finish(txn, key, record, spec, State.FAILED, error)
                return
            set_graph(txn, key, record, command.workflow_version)
        size = len(relatives.graph_of(txn, key).steps)
    links = record.links = record.links or Links()
    links.family = links.family or Children(EndingCounts.of(0))
    links.family.endings.counts[Ending.NONE] += size
    lifecycle.wait(txn, key, record, spec)
    relatives.add_job(txn, WorkKind.MAKE, key, record)


def make_children(txn: Transaction, job: PendingWork, parent: TaskRecord) -> bool:
    """Create the next slice of children. Returns whether all of them exist now.

    All are created even if the parent is cancelled meanwhile, so that a retry finds them.
    """
    family, spec = relatives.family_of(parent), decode_spec(parent.spec)
    job.cursor = family.made
    if relatives.links_of(parent).run is not None:
        for position in txn.work.positions(job, family.endings.size):
            _make_step(txn, job.key, parent, position)
    else:
        _make_copies(txn, job, parent, spec)
    family.made = job.cursor
    return family.made == family.endings.size


def _make_copies(txn: Transaction, job: PendingWork, parent: TaskRecord, spec: Spec) -> None:
    key, links = job.key, relatives.links_of(parent)
    sessions, shard_spec = (
        relatives.sessions_of(txn, key),
        structs.replace(spec, mode=None).encode(),
    )
    # A child stores this digest instead of a copy of the payload, so that its idempotency key still
    # depends on the payload.
    stand_in = payloads.whole(txn, key, parent).idempotency_key(key).encode()
    txn.work.spend_bytes(parent.apart_bytes)
    lent_bytes = parent.payload_bytes + links.extra_bytes
    for position in txn.work.positions(job, relatives.family_of(parent).endings.size):
        encoded = shard_spec
        if sessions:
            encoded = structs.replace(
                spec, mode=Mode(ModeKind.COPY, session=sessions[position])
            ).encode()
        child = _child_of(txn, parent, encoded, stand_in)
        child.links = Links(links.depth + 1, position, borrows=True, extra_bytes=lent_bytes)
        child_key, child_spec = (
            relatives.child_key(txn, key, parent, position),
            decode_spec(encoded),
        )
        lifecycle.index_labels(txn, child_key, child_spec, listed=True)
        lifecycle.enqueue(txn, child_key, child, child_spec)


def _make_step(txn: Transaction, run_key: bytes, run: TaskRecord, position: int) -> None:
    graph = relatives.graph_of(txn, run_key)
    step = graph.step(position)
    key, encoded = keys.child(run_key, step.name), graph.specs[step.spec]
    if headers := decode_spec(run.spec).headers:
        encoded = decode_spec(encoded).with_headers(headers).encode()
        txn.work.spend_bytes(len(encoded))
    spec = decode_spec(encoded)
    record = _child_of(txn, run, encoded, step.payload)
    record.links = Links(1, position, extra_bytes=run.payload_bytes + limits.MAX_ID_BYTES)
    txn.work.spend_bytes(len(step.payload))
    lifecycle.index_labels(txn, key, spec, listed=True)
    if not step.depends_on:
        record.due_us = max(record.due_us, txn.now_us) + step.delay_us
        start(txn, key, record)
        return
    record.links.join = Join(EndingCounts.of(len(step.depends_on)), (), step.rule, step.delay_us)
    if run.state is State.CANCELLED:
        lifecycle.finish(txn, key, record, spec, State.CANCELLED)
    else:
        lifecycle.wait(txn, key, record, spec)
    relatives.add_job(txn, WorkKind.LINK, key, record)


def _child_of(txn: Transaction, parent: TaskRecord, spec: bytes, payload: bytes) -> TaskRecord:
    times = txn.now_us, parent.sent_due_us, parent.first_due_us, parent.due_us
    child = TaskRecord(spec, payload, parent.submitter, 0, *times)
    child.generation, child.trace = parent.generation, parent.trace
    child.kept_due_us = parent.kept_due_us
    child.expires_us = 0 if parent.deadline_waived else parent.expires_us
    return child


@applies(Abandon)
def abandon(txn: Transaction, command: Abandon) -> None:
    """Skip the copies. This leaves the lane's floor alone, since only grants may raise it."""
    txn.segments.load(command.copies)
    copies = [key for segment in command.copies for key in txn.segments.members(segment)]
    for key, record in txn.listed_tasks(copies):
        spec = decode_spec(record.spec)
        lifecycle.take_out(txn, key, record, spec)
        relatives.links_of(record).is_unneeded = True
        lifecycle.finish(txn, key, record, spec, State.SKIPPED, "its worker left")
