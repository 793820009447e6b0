"""Decides when a dependent is released to run, or is skipped, from how its dependencies ended.

`Join.stage` records the release, so that repeated updates cannot release a task twice.
"""

from enum import Enum, auto

from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows import parents, relatives
from raftsched.core.workflows.links import Ending, Join, Stage, StepRule
from raftsched.core.workflows.records import Dependency, PendingWork, WorkKind, decode_dependency
from raftsched.core.workflows.results import JsonBuilder, split_types, with_types
from raftsched.storage import keys

_WHAT_HAPPENED = {
    Ending.FAILED: "failed",
    Ending.CANCELLED: "was cancelled",
    Ending.EXPIRED: "expired",
    Ending.SKIPPED: "was skipped",
    Ending.GONE: "no longer exists",
}


class Verdict(Enum):
    WAIT = auto()
    RELEASE = auto()
    SKIP = auto()
    UNNEEDED = auto()
    BYPASS = auto()  # Skip it because of a handled failure.


_VERDICT_OF_SKIP = {
    Ending.SKIPPED: Verdict.SKIP,
    Ending.UNNEEDED: Verdict.UNNEEDED,
    Ending.BYPASSED: Verdict.BYPASS,
}


def verdict_on(join: Join) -> Verdict:
    endings = join.endings
    if join.rule is StepRule.ALL_SUCCEEDED and endings.failures:
        return Verdict.SKIP
    if endings.unfinished:
        return Verdict.WAIT
    if join.rule is StepRule.ALL_SUCCEEDED and join.follows_handled_failure:
        return Verdict.BYPASS
    is_met = {
        StepRule.ALL_SUCCEEDED: endings.count(Ending.SUCCEEDED, Ending.ALLOWED) == endings.size,
        StepRule.ALL_DONE: True,
        StepRule.ANY_FAILED: endings.failures + endings.tolerated > 0,
    }
    return Verdict.RELEASE if is_met[join.rule] else Verdict.UNNEEDED


def update(
    txn: Transaction, key: bytes, record: TaskRecord, position: int, old: Ending, new: Ending
) -> None:
    """Count a change in how one of the task's dependencies ended, and evaluate the task again."""
    join = relatives.join_of(record)
    had_failures = join.endings.failures > 0
    join.endings.move(old, new)
    txn.changed[key] = record
    if new.is_failure and not had_failures:
        join.failed_dependency = position
    elif had_failures and join.endings.failures and position == join.failed_dependency:
        relatives.add_job(txn, WorkKind.FIND_FAILED, key, record)
    evaluate(txn, key, record)


def evaluate(
    txn: Transaction, key: bytes, record: TaskRecord, *, is_run_idle: bool = False
) -> None:
    """Release, skip or keep waiting a dependent, according to its dependencies' endings.

    A step that may run after a failure is released only when its run has no jobs left.
    """
    links, join = relatives.links_of(record), relatives.join_of(record)
    if join.stage is not Stage.WAITING or record.state not in (State.WAITING, State.SKIPPED):
        return
    verdict, spec = verdict_on(join), decode_spec(record.spec)
    if record.state is State.SKIPPED:
        if verdict is _VERDICT_OF_SKIP[relatives.ending_of(record)]:
            return
        lifecycle.take_out(txn, key, record, spec)
        lifecycle.restart(txn, key, record)
        lifecycle.wait(txn, key, record, spec)
    if links.depth and relatives.stored(txn, keys.parent(key)).state is State.CANCELLED:
        lifecycle.take_out(txn, key, record, spec)
        lifecycle.finish(txn, key, record, spec, State.CANCELLED)
    elif verdict in _VERDICT_OF_SKIP.values():
        links.is_unneeded = verdict is Verdict.UNNEEDED
        record.tolerated = Ending.BYPASSED if verdict is Verdict.BYPASS else Ending.NONE
        lifecycle.take_out(txn, key, record, spec)
        lifecycle.finish(txn, key, record, spec, State.SKIPPED, _cause(txn, key, record))
    elif verdict is Verdict.RELEASE and (is_run_idle or join.rule is StepRule.ALL_SUCCEEDED):
        _release(txn, key, record)
    elif verdict is Verdict.RELEASE and not join.is_held:
        # Hold the step for now. The failed dependency may be being retried, with that update still
        # queued. Or it was cancelled, and the handler that this step cleans up after still runs.
        join.is_held, run = True, relatives.stored(txn, keys.parent(key))
        relatives.family_of(run).held.append(key)
        relatives.add_job(txn, WorkKind.WAIT, key, record)


def gather(txn: Transaction, job: PendingWork, record: TaskRecord) -> bool:
    """Collect the dependencies' results as the task's inputs, and then queue the task.

    Returns False if it needs another slice.
    """
    key, links, join = job.key, relatives.links_of(record), relatives.join_of(record)
    if record.version != job.version:  # It was cancelled, or it expired.
        return True
    inputs, types = map(JsonBuilder, split_types(job.gathered))
    fits = True
    for position in txn.work.positions(job, join.endings.size):
        dependency = _read_dependency(txn, key, position)
        txn.work.spend_bytes(len(dependency.result or b""))
        name = dependency.id.rpartition("~")[2] if links.depth else dependency.id
        if dependency.ending is Ending.SUCCEEDED and not (
            fits := inputs.add(dependency.result, name)
        ):
            break
        if dependency.result_type:
            types.add(dependency.result_type, name)
    if fits and job.cursor < join.endings.size:
        job.gathered = with_types(bytes(inputs), bytes(types))
        return False
    all_types = types.within(b"{}") if bytes(types) else b""
    links.inputs = with_types(inputs.within(b"{}"), all_types) if fits else None
    links.extra_bytes += len(links.inputs or b"")
    txn.expect_bytes(len(links.inputs or b""))
    join.stage = Stage.RELEASED
    record.due_us = max(record.due_us, txn.now_us + join.delay_us)
    lifecycle.take_out(txn, key, record, decode_spec(record.spec))
    parents.start(txn, key, record)
    return True


def find_failed_dependency(txn: Transaction, job: PendingWork, record: TaskRecord) -> bool:
    """Find another failed dependency to name in the task's error, since the last one restarted."""
    join = relatives.join_of(record)
    for position in txn.work.positions(job, join.endings.size):
        stored = txn.get(keys.dependency(job.key, position))
        if stored is not None and decode_dependency(stored).ending.is_failure:
            join.failed_dependency = position
            if record.state is State.SKIPPED and join.stage is Stage.WAITING:
                record.error = _cause(txn, job.key, record)
            return True
    return job.cursor == join.endings.size


def _release(txn: Transaction, key: bytes, record: TaskRecord) -> None:
    join = relatives.join_of(record)
    join.stage = Stage.GATHERING
    if join.rule is StepRule.ANY_FAILED:
        family = relatives.family_of(relatives.stored(txn, keys.parent(key)))
        # One that follows a fatal failure stays on record, since it restricts more retries.
        if join.endings.failures or (join.follows_handled_failure and not family.compensation):
            family.compensation = keys.id_of(key)
    relatives.add_job(txn, WorkKind.GATHER, key, record)


def _cause(txn: Transaction, key: bytes, record: TaskRecord) -> str:
    join = relatives.join_of(record)
    if join.rule is StepRule.ANY_FAILED:
        return "none of its dependencies failed"
    if record.tolerated:
        return "a step before it had a handled failure"
    if not join.endings.failures:
        return "a dependency was not needed"
    dependency = _read_dependency(txn, key, join.failed_dependency)
    return (
        f"its dependency {dependency.id} {_WHAT_HAPPENED.get(dependency.ending, 'did not succeed')}"
    )


def _read_dependency(txn: Transaction, key: bytes, position: int) -> Dependency:
    return decode_dependency(txn.get(keys.dependency(key, position)) or b"")
