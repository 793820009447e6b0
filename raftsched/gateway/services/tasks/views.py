"""Converts stored tasks, attempts, leases and refusals to their proto messages."""

from collections.abc import Iterable
from functools import lru_cache

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from raftsched.core.api import (
    Attempt,
    Durable,
    Ending,
    EndingCounts,
    Links,
    Outcome,
    Refusal,
    RunInfo,
    Spec,
    State,
    TaskSnapshot,
    decode_spec,
    decode_workflow_context,
)
from raftsched.gateway.services.tasks.specs import duration, options_of
from raftsched.ids import CHILD, root_of
from raftsched.limits import MAX_CALL_BYTES, SECOND_US
from raftsched.node.leader.leasing.messages import Delivery, TaskName
from raftsched.v1 import task_pb2 as pb
from raftsched.v1 import worker_service_pb2 as worker_pb
from raftsched.v1.task_service_pb2 import SubmitResult


@lru_cache(256)  # The tasks of a batch mostly share their times.
def timestamp(time_us: int) -> Timestamp | None:
    if not time_us:
        return None
    return Timestamp(seconds=time_us // SECOND_US, nanos=time_us % SECOND_US * 1000)


def error(refusal: Refusal | None) -> pb.Error | None:
    if refusal is None:
        return None
    wait = duration(refusal.retry_after_us) if refusal.retry_after_us else None
    return pb.Error(
        code=refusal.code, reason=refusal.reason, message=refusal.message, retry_delay=wait
    )


def trim_errors(answer: Message, errors: Iterable[pb.Error]) -> None:
    """Drops the last errors' messages until a batch's answer fits. Their reasons remain."""
    excess = answer.ByteSize() - MAX_CALL_BYTES
    for each in reversed(list(errors)) if excess > 0 else ():
        if excess > 0 and each.message:
            excess -= len(each.message)
            each.message = ""


@lru_cache(256)
def submit_result(created: bool, state: State, due_us: int) -> bytes:
    """An encoded SubmitResult, without its id."""
    result = SubmitResult(created=created, state=pb.State.ValueType(state))
    due = result.scheduled_time
    due.seconds, due.nanos = due_us // SECOND_US, due_us % SECOND_US * 1000
    return result.SerializeToString()


def outcome(ended: Outcome) -> pb.Outcome.ValueType:
    return pb.Outcome.ValueType(ended)


def revocation(name: TaskName, token: int, ended: Outcome) -> worker_pb.Revocation:
    return worker_pb.Revocation(
        tenant=name[0], task_id=name[1], fencing_token=token, outcome=outcome(ended)
    )


def task(snapshot: TaskSnapshot, *, with_payloads: bool = True) -> pb.Task:
    record = snapshot.record
    spec = decode_spec(record.spec)
    view = pb.Task(
        id=snapshot.id,
        tenant=spec.tenant,
        type=spec.type,
        state=pb.State.ValueType(snapshot.state),
        payload=_payload(snapshot) if with_payloads else b"",
        options=options_of(record.spec),
        key=root_of(snapshot.id) if spec.keyed else "",
        scheduled_time=timestamp(record.due_us),
        expire_time=timestamp(0 if record.deadline_waived else record.expires_us),
        create_time=timestamp(record.created_us),
        finish_time=timestamp(record.finished_us),
        submitter=record.submitter,
        version=record.version,
        generation=record.generation,
        idempotency_key=snapshot.idempotency_key,
        attempts=map(attempt, record.attempts),
        result=record.result if with_payloads else b"",
        error=record.error,
        replacement_pending=record.successor is not None,
    )
    if record.links is not None or spec.mode is not None:
        _add_links(view, snapshot, spec)
    if record.durable is not None:
        view.journal.CopyFrom(_journal(record.durable, is_finished=record.finished_us > 0))
    return view


def _journal(durable: Durable, *, is_finished: bool) -> pb.JournalSummary:
    summary = pb.JournalSummary(
        entries=durable.entries,
        signals=durable.signals,
        cancelling=durable.is_cancelling and not is_finished,
        unfinished_children=durable.unfinished_children,
    )
    for wait in durable.waits:
        kind, wake_time = pb.EntryKind.ValueType(wait.kind), timestamp(wait.wake_us)
        summary.waits_for.add(
            position=wait.position, kind=kind, name=wait.name, wake_time=wake_time
        )
    return summary


def _payload(snapshot: TaskSnapshot) -> bytes:
    """The payload to show. A shard or a broadcast's copy runs with its parent's.

    The payload that such a child stores is used only to derive its idempotency key.
    """
    links = snapshot.record.links
    return snapshot.parent_payload if links and links.borrows else snapshot.record.payload


def attempt(attempt: Attempt) -> pb.Attempt:
    return pb.Attempt(
        number=attempt.number,
        generation=attempt.generation,
        worker=attempt.worker,
        fencing_token=attempt.token,
        start_time=timestamp(attempt.started_us),
        end_time=timestamp(attempt.ended_us),
        outcome=outcome(attempt.outcome),
        error=attempt.error,
    )


def leased_tasks(deliveries: Iterable[Delivery]) -> list[bytes]:
    """Encodes a LeasedTask for each delivery.

    Protobuf merges concatenated messages, so the fields that tasks share are encoded once and
    appended to each task's own.
    """
    own, encoded = worker_pb.LeasedTask(), []
    for each in deliveries:
        own.id = each.id
        own.fencing_token = each.token
        own.payload = each.payload
        own.idempotency_key = each.idempotency_key
        shared = _shared_part(
            each.spec, each.due_us, each.scheduled_us, each.tick_us, each.expires_us, each.attempt
        )
        if each.attempt > 1:
            spent = worker_pb.LeasedTask(failures=each.failures, lost_leases=each.lost_leases)
            shared += spent.SerializeToString()
        if each.trace:
            trace = pb.TraceContext.FromString(each.trace)
            shared += worker_pb.LeasedTask(trace=trace).SerializeToString()
        if each.journal_entries or each.is_cancel_pending or each.journal_rewinds:
            shared += worker_pb.LeasedTask(
                journal_entries=each.journal_entries,
                cancel_pending=each.is_cancel_pending,
                journal_rewinds=each.journal_rewinds,
            ).SerializeToString()
        if each.workflow_context:
            shared += _workflow_part(each.workflow_context)
        encoded.append(own.SerializeToString() + shared)
    return encoded


@lru_cache(256)
def _shared_part(
    spec: bytes, due_us: int, scheduled_us: int, tick_us: int, expires_us: int, attempt: int
) -> bytes:
    return worker_pb.LeasedTask(
        tenant=decode_spec(spec).tenant,
        type=decode_spec(spec).type,
        attempt=attempt,
        scheduled_time=timestamp(scheduled_us or due_us),
        due_time=timestamp(due_us) if scheduled_us else None,
        tick=timestamp(tick_us),
        expire_time=timestamp(expires_us),
        options=options_of(spec),
    ).SerializeToString()


def _add_links(view: pb.Task, snapshot: TaskSnapshot, spec: Spec) -> None:
    """Adds a task's parent, dependencies, children and workflow run to its message."""
    links = snapshot.record.links or Links()
    view.parent = snapshot.id.rpartition(CHILD)[0] if links.depth else ""
    view.result_too_large = links.is_result_lost
    view.failure_tolerated = snapshot.record.tolerated in (Ending.HANDLED, Ending.ALLOWED)
    if links.join is not None:
        view.depends_on.extend(links.join.ids)
        view.dependencies.CopyFrom(_progress(links.join.endings))
    if links.family is not None:
        view.children.CopyFrom(_progress(links.family.endings))
    if spec.is_run:
        run = links.run or RunInfo()
        view.run.CopyFrom(pb.RunDetails(version=run.version, followers=run.followers))
        view.run.compensation = links.family.compensation if links.family else ""


def _workflow_part(encoded: bytes) -> bytes:
    """Encodes the fields of a LeasedTask that only steps, shards and dependents have."""
    context = decode_workflow_context(encoded)
    task = worker_pb.LeasedTask(
        inputs=context.inputs or b"",
        input_types=context.input_types,
        inputs_too_large=context.inputs is None,
        shard_index=context.shard_index,
        shard_count=context.shard_count,
    )
    if context.run_id:
        task.run.id, task.run.workflow, task.run.params = (
            context.run_id,
            context.workflow,
            context.params,
        )
        due: Timestamp = task.run.scheduled_time
        due.FromMicroseconds(context.run_time_us)
    if context.tick_us:
        task.tick.FromMicroseconds(context.tick_us)
    return task.SerializeToString()


def _progress(endings: EndingCounts) -> pb.Progress:
    counts = endings.counts
    return pb.Progress(
        total=endings.size,
        unfinished=endings.unfinished,
        succeeded=endings.succeeded,
        failed=counts[Ending.FAILED] + counts[Ending.GONE],
        cancelled=counts[Ending.CANCELLED],
        expired=counts[Ending.EXPIRED],
        skipped=counts[Ending.SKIPPED] + counts[Ending.UNNEEDED] + endings.tolerated,
        tolerated=endings.count(Ending.HANDLED, Ending.ALLOWED),
    )
