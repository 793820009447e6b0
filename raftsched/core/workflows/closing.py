"""Ends a parent once its children have ended, and starts the workflows that follow a run."""

import hashlib

from raftsched import ids
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks import lifecycle, payloads
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.tasks.spec import ModeKind, Spec, decode_spec
from raftsched.core.workflows import relatives
from raftsched.core.workflows.links import Ending, EndingCounts, Links, RunInfo
from raftsched.core.workflows.records import PendingWork
from raftsched.core.workflows.results import JsonBuilder
from raftsched.storage import keys

SUBMITTER = "workflow"

_CHILDREN = {ModeKind.SHARDED: "shards", ModeKind.BROADCAST: "copies", ModeKind.RUN: "steps"}


def is_ready(record: TaskRecord) -> bool:
    """Whether it is an open parent whose children have all ended."""
    family = relatives.links_of(record).family
    if family is None or family.endings.unfinished:
        return False
    is_unserved = family.endings.counts[Ending.UNNEEDED] == family.endings.size
    return record.state is State.WAITING or (record.state is State.PAUSED and not is_unserved)


def collect(txn: Transaction, job: PendingWork, parent: TaskRecord) -> bool:
    """Gather the children's results and end the parent. Returns False if it needs another slice."""
    key, links, endings = job.key, relatives.links_of(parent), relatives.family_of(parent).endings
    if parent.version != job.version or links.pending_jobs > 1:
        return True  # Something has changed. The parent is checked again once its jobs are done.
    spec = decode_spec(parent.spec)
    assert spec.mode is not None
    # A run outlives a tolerated failure. A step whose shards have one has that failure itself.
    has_failed = endings.failures or (endings.tolerated and links.run is None)
    results, fits = JsonBuilder(job.gathered), True
    for position in () if has_failed else txn.work.positions(job, endings.size):
        step = relatives.graph_of(txn, key).step(position) if links.run else None
        if step is not None and not step.is_last:
            continue
        child = relatives.stored(txn, relatives.child_key(txn, key, parent, position))
        txn.work.spend_bytes(len(child.result))
        result = None if relatives.links_of(child).is_result_lost else child.result
        name = step.name if step else None
        if child.state is State.SUCCEEDED and not (fits := results.add(result, name)):
            break
    if fits and not has_failed and job.cursor < endings.size:
        job.gathered = bytes(results)
        return False
    lifecycle.take_out(txn, key, parent, spec)
    if endings.failures:
        has_expired = endings.counts[Ending.EXPIRED] == endings.failures
        state = State.EXPIRED if has_expired else State.FAILED
        # No step's `failure` covers these children, which were cancelled or are dead letters.
        error = _summary(endings, _CHILDREN[spec.mode.kind])
        lifecycle.finish_all(txn, [(key, parent)], spec, state, error)
    elif has_failed:
        error = f"of its {endings.size} {_CHILDREN[spec.mode.kind]}, {endings.tolerated} failed"
        lifecycle.finish(txn, key, parent, spec, State.FAILED, error)
    elif endings.succeeded or endings.tolerated:
        parent.result = results.within(b"{}" if links.run else b"[]") if fits else b""
        links.is_result_lost = not fits
        txn.counters.resized(spec.tenant, parent)
        lifecycle.finish(txn, key, parent, spec, State.SUCCEEDED)
    else:  # All of a broadcast's workers left. It waits for others.
        lifecycle.enqueue(txn, key, parent, spec)
    if links.run is not None:
        graph = relatives.graph_of(txn, key)
        for name in graph.on_failure if endings.failures else graph.on_success:
            _start_next_run(txn, key, parent, links.run, name)
    return True


def _summary(endings: EndingCounts, children: str) -> str:
    counts = [(endings.counts[each], each.name.lower()) for each in Ending if each.is_failure]
    parts = ", ".join(f"{count} {ending}" for count, ending in counts if count)
    return f"of its {endings.size} {children}, {parts}"


def _start_next_run(
    txn: Transaction, key: bytes, ended: TaskRecord, run: RunInfo, name: str
) -> None:
    """Create a run of the workflow that `on_success` or `on_failure` names.

    Its id has the ended run's root, so it is in this partition and can be created in the same log
    entry. It gets its graph when it opens.
    """
    ended = payloads.whole(txn, key, ended)
    cause = f"{ended.idempotency_key(key)} {ended.state.name} {name}"
    digest = hashlib.blake2b(cause.encode(), digest_size=8).hexdigest()
    follower_id = ids.root_of(keys.id_of(key)) + ids.SHARED_ROOT + digest
    spec = Spec(keys.tenant_of(key), name, headers=decode_spec(ended.spec).headers).as_run()
    follower_key = keys.task(spec.tenant, follower_id)
    if follower_id in run.followers or txn.fetch(follower_key) is not None:
        return
    run.followers += (follower_id,)
    times = txn.now_us, ended.run_time_us, ended.run_time_us, txn.now_us
    follower = TaskRecord(spec.encode(), ended.payload, SUBMITTER, 0, *times)
    lineage = *run.lineage, decode_spec(ended.spec).type
    follower.links = Links(run=RunInfo(lineage=lineage))
    txn.work.spend_bytes(len(ended.payload))
    lifecycle.index_labels(txn, follower_key, spec, listed=True)
    if name in lineage:
        error = f"these workflows start each other in a cycle: {' -> '.join((*lineage, name))}"
        lifecycle.finish(txn, follower_key, follower, spec, State.FAILED, error)
    else:
        lifecycle.enqueue(txn, follower_key, follower, spec)
