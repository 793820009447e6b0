"""Cancelled attempts whose handlers may still be running.

A cancel ends the task at once, but its handler goes on until it notices. Until the worker reports
the attempt or loses its lease, the task stays listed in that worker's session, and

- the attempt counts against its limits,
- a retry or a replacement of the task is given to no worker,
- in an ordered queue, no other task with its key starts,
- no step of its run is released to clean up after a failure, and
- a schedule counts the run as unfinished, so that its overlap rule holds.
"""

from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.records import Stopping, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows import relatives
from raftsched.storage import keys


def begin(txn: Transaction, key: bytes, record: TaskRecord, overdue_ms: int) -> None:
    """Note that a running task is being cancelled. The leader stops waiting at `overdue_ms`."""
    lease_us, size = txn.segments.tag(record.segment), len(record.payload) + len(record.spec)
    segment = txn.segments.add(record.session, overdue_ms, lease_us, key, size)
    token = record.attempts[-1].token
    record.stopping = Stopping(token, record.spec, segment, record.counts_for_key)
    record.counts_for_key = False
    _count(txn, key, record, record.stopping, +1)


def end(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    """Note that the handler has stopped. The caller queues the task if it was waiting for that."""
    stopping, record.stopping = record.stopping, None
    assert stopping is not None
    txn.segments.members(stopping.segment).remove(key)
    txn.order.note_stopping(key, record, spec := decode_spec(stopping.spec))
    if stopping.counts_for_key:
        txn.keyed.state(spec.tenant, spec.queue, keys.root_of(key)).running -= 1
    _count(txn, key, record, stopping, -1)
    *_, (top_key, top) = relatives.ancestry(txn, key, record)
    if top.has_children and relatives.family_of(top).held:
        txn.work.moved.append(top_key)
    finish_winding_down(txn, top_key, top)


def finish_winding_down(txn: Transaction, key: bytes, run: TaskRecord) -> None:
    """Tell a finished task's schedule or key if nothing of the task can still be running."""
    is_busy = run.stopping or run.stopping_below or (run.links and run.links.pending_jobs)
    # The steps of a cancelled run may still be compensating.
    if is_busy or run.has_unfinished_children:
        return
    if run.rank and run.has_children:
        txn.order.note(key, run, decode_spec(run.spec))
    if run.is_winding_down:
        run.is_winding_down = False
        txn.changed[key] = run
        txn.moved_runs.append((key, run.incarnation, run.state))


def _count(txn: Transaction, key: bytes, record: TaskRecord, stopping: Stopping, by: int) -> None:
    txn.changed[key] = record
    txn.counters.stopping[decode_spec(stopping.spec).counts_key] += by
    *_, (top_key, top) = relatives.ancestry(txn, key, record)
    if top is not record:
        top.stopping_below += by
        txn.changed[top_key] = top
