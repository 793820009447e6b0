"""A task's dependencies, children and run, as the API shows them."""

from google.protobuf.timestamp_pb2 import Timestamp

from raftsched.core.api import (
    Ending,
    EndingCounts,
    Links,
    RunInfo,
    Spec,
    TaskSnapshot,
    decode_workflow_context,
)
from raftsched.ids import CHILD
from raftsched.v1 import task_pb2 as pb
from raftsched.v1.worker_service_pb2 import LeasedTask


def add_links(view: pb.Task, seen: TaskSnapshot, spec: Spec) -> None:
    links = seen.record.links or Links()
    view.parent = seen.id.rpartition(CHILD)[0] if links.depth else ""
    view.result_too_large = links.is_result_lost
    if links.join is not None:
        view.depends_on.extend(links.join.ids)
        view.dependencies.CopyFrom(_progress(links.join.tally))
    if links.family is not None:
        view.children.CopyFrom(_progress(links.family.tally))
    if spec.is_run:
        run = links.run or RunInfo()
        view.run.CopyFrom(pb.RunDetails(version=run.version, followers=run.followers))
        view.run.compensation = links.family.compensation if links.family else ""


def briefing(encoded: bytes) -> bytes:
    """The part of a LeasedTask that only linked tasks have."""
    told = decode_workflow_context(encoded)
    task = LeasedTask(
        inputs=told.inputs or b"",
        input_types=told.input_types,
        inputs_too_large=told.inputs is None,
        shard_index=told.shard_index,
        shard_count=told.shard_count,
    )
    if told.run_id:
        task.run.id, task.run.workflow, task.run.params = told.run_id, told.workflow, told.params
        due: Timestamp = task.run.scheduled_time
        due.FromMicroseconds(told.run_time_us)
    if told.tick_us:
        task.tick.FromMicroseconds(told.tick_us)
    return task.SerializeToString()


def _progress(tally: EndingCounts) -> pb.Progress:
    counts = tally.counts
    return pb.Progress(
        total=tally.size,
        unfinished=tally.unfinished,
        succeeded=tally.succeeded,
        failed=counts[Ending.FAILED] + counts[Ending.GONE],
        cancelled=counts[Ending.CANCELLED],
        expired=counts[Ending.EXPIRED],
        skipped=counts[Ending.SKIPPED] + counts[Ending.UNNEEDED],
    )
