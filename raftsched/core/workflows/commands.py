"""The log commands about workflows. Tags and the order of fields are part of the storage format."""

from msgspec import Struct, field

from raftsched.core.machine.requests import PartitionCommand, PartitionWrite, Refusal
from raftsched.core.schedules.commands import PutEffect
from raftsched.core.workflows.records import Message, WorkflowVersion
from raftsched.errors import NotFound


def workflow_not_found(name: str) -> NotFound:
    return NotFound(f"there is no workflow {name!r}")


class WorkflowToPut(Struct, array_like=True, gc=False):
    name: str
    graph: bytes
    source: str
    expected_version: int = 0


class WorkflowPutResult(Struct, array_like=True, tag="ok", gc=False):
    effect: PutEffect
    version: int


class PutWorkflows(PartitionWrite[list[WorkflowPutResult | Refusal]], tag="workflow.put"):
    tenant: str
    request_id: str
    workflows: list[WorkflowToPut]
    dry_run: bool = False  # A dry run never reaches the log.


class DeleteWorkflow(PartitionWrite[Refusal | None], tag="workflow.delete"):
    tenant: str
    request_id: str
    name: str
    expected_version: int = 0


class Deliver(PartitionWrite[None], tag="deliver"):
    """Brings messages about dependencies from a partition's outbox, which may be this one's."""

    messages: list[Message]


# Only the leader proposes the commands below. Each names the first segments of an index.


class Delivered(PartitionCommand[None], tag="delivered"):
    """Removes messages from the outbox once their partition has committed them."""

    outbox: list[bytes]


class Advance(PartitionCommand[None], tag="advance"):
    """Continues the jobs that earlier entries had no budget left for."""

    pending_jobs: list[bytes]


class Open(PartitionCommand[None], tag="open"):
    """Makes parents that are due create their children."""

    parents: list[bytes]
    # For runs that have no graph yet. None if the workflow is not registered.
    workflow_version: WorkflowVersion | None = None
    sessions: list[str] = field(default_factory=list)  # for broadcasts


class Abandon(PartitionCommand[None], tag="abandon"):
    """Skips the copies of broadcasts whose worker has left."""

    copies: list[bytes]


WorkflowWrite = PutWorkflows | DeleteWorkflow | Deliver
