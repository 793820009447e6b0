"""Queries about workflows, and the context that a linked task's worker is sent with it."""

from itertools import islice

from msgspec import Struct, msgpack

from raftsched.core.machine.requests import Request
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.tasks import payloads
from raftsched.core.tasks.queries import MAX_EXAMINED
from raftsched.core.tasks.records import TaskRecord, decode_record
from raftsched.core.tasks.spec import ModeKind, decode_spec
from raftsched.core.workflows.records import WatchDependency, Workflow, decode_workflow
from raftsched.core.workflows.results import split_types
from raftsched.storage import keys
from raftsched.storage.interface import Store


class GetWorkflow(Request[tuple[Workflow, bytes] | None], tag="workflow.get"):
    """Answers with a registered workflow and its encoded graph."""

    tenant: str
    name: str


class WorkflowPage(Struct, array_like=True):
    workflows: list[tuple[str, Workflow]]
    examined_through: str | None  # None when nothing is left


class ListWorkflows(Request[WorkflowPage], tag="workflow.list"):
    tenant: str
    limit: int
    after: str = ""
    name_prefix: str = ""
    source: str = ""


class GetGraph(Request[bytes | None], tag="workflow.graph"):
    """The graph that a run began with, if it has one yet."""

    tenant: str
    run_id: str


WorkflowQuery = GetWorkflow | ListWorkflows | GetGraph


class WorkflowContext(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a handler is told about its task's inputs, shard and workflow run."""

    inputs: bytes | None = b""  # None if they were too large
    shard_index: int = 0
    shard_count: int = 0
    run_id: str = ""
    workflow: str = ""
    params: bytes = b""
    run_time_us: int = 0
    input_types: bytes = b""
    tick_us: int = 0  # of the schedule's run that it is a part of


decode_workflow_context = msgpack.Decoder(WorkflowContext).decode


def answer(store: Store, query: WorkflowQuery) -> object:
    match query:
        case GetWorkflow(tenant, name):
            stored = store.get(keys.workflow(tenant, name))
            graph = store.get(keys.workflow_graph(tenant, name))
            return None if stored is None else (decode_workflow(stored), graph)
        case GetGraph(tenant, run_id):
            return store.get(keys.plan(keys.task(tenant, run_id)))
        case ListWorkflows():
            return _list_workflows(store, query)


def context_for_worker(
    store: WriteBack, key: bytes, record: TaskRecord
) -> tuple[bytes, bytes, int]:
    """The payload, encoded `WorkflowContext` and scheduled time to send with a linked task.

    The record must be whole. A step has its run's scheduled time, and a shard has its parent's.
    """
    context = WorkflowContext()
    if record.links is not None and record.links.borrows:
        position, key = record.links.position, keys.parent(key)
        if parent := store.records([key])[key]:
            record = payloads.whole(store, key, parent)
        if (mode := decode_spec(record.spec).mode) and mode.kind is ModeKind.SHARDED:
            context.shard_index, context.shard_count = position, mode.shards
    top = record
    if (links := record.links) is not None:
        context.inputs = links.inputs
        if links.inputs:
            context.inputs, context.input_types = split_types(links.inputs)
        if links.depth and (run := store.records([key := keys.parent(key)])[key]):
            context.run_id, context.workflow = keys.id_of(key), decode_spec(run.spec).type
            context.params = payloads.whole(store, key, run).payload
            context.run_time_us = run.run_time_us
            top = run
    if top.incarnation:
        context.tick_us = top.sent_due_us
    return record.payload, msgpack.encode(context), top.scheduled_us


def is_answered(store: Store, watch: WatchDependency) -> bool:
    """Whether the dependent is subscribed, and already has the dependency's latest version."""
    dependent = watch.dependent
    stored = store.get(watch.key)
    if stored is None or (links := decode_record(stored).links) is None:
        return False
    registration = keys.registration(watch.key, dependent.key, dependent.place)
    return links.version == watch.version and store.get(registration) is not None


def _list_workflows(store: Store, query: ListWorkflows) -> WorkflowPage:
    prefix = keys.workflow(query.tenant, query.name_prefix)
    start = max(prefix, keys.workflow(query.tenant, query.after + "\0"))
    rows = islice(store.scan(start, max(start, keys.end_of(prefix))), MAX_EXAMINED)
    found = []
    for examined, (key, stored) in enumerate(rows, 1):
        name, workflow = keys.id_of(key), decode_workflow(stored)
        if query.source in ("", workflow.source):
            found.append((name, workflow))
        if len(found) == query.limit or examined == MAX_EXAMINED:
            return WorkflowPage(found, name)
    return WorkflowPage(found, None)
