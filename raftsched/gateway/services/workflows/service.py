"""WorkflowService's calls: they register workflows, and start and read their runs.

A run is a task that carries a copy of its workflow's graph, so it is submitted like any other task.
"""

import asyncio
import hashlib
from collections.abc import Sequence

from raftsched import ids, limits
from raftsched.core.api import (
    QUEUES,
    DeleteWorkflow,
    GetGraph,
    GetSnapshots,
    GetWorkflow,
    ListWorkflows,
    NewLinks,
    PutWorkflows,
    Refusal,
    TaskSnapshot,
    Workflow,
    WorkflowPutResult,
    WorkflowToPut,
    decode_spec,
    version_for_run,
    workflow_not_found,
)
from raftsched.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    OutcomeUnknown,
    Unavailable,
)
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import request_id_for
from raftsched.gateway.routing.listing import merged_page
from raftsched.gateway.routing.scatter import positions_by_partition, scatter
from raftsched.gateway.routing.whole import ask_all
from raftsched.gateway.services import quotas
from raftsched.gateway.services.tasks import submitting, views
from raftsched.gateway.services.workflows import graphs
from raftsched.node.node import Node
from raftsched.v1 import task_pb2
from raftsched.v1 import workflow_service_pb2 as pb
from raftsched.v1.schedule_service_pb2 import PutEffect
from raftsched.v1.task_service_pb2 import SubmitTaskRequest

_PARSE_STEP = 50
# Each workflow counts as this many extra bytes, so that a command takes only a few hundred.
_PUT_BYTES = 2 * limits.KIB


class WorkflowService:
    def __init__(self, node: Node) -> None:
        self._node = node

    def _check_format(self, steps: Sequence[pb.Step]) -> None:
        has_headers = any(step.options.headers for step in steps)
        fields.headers_allowed(has_headers, in_use := self._node.peers.formats.in_use)
        if in_use < 2 and any(step.failure > pb.STEP_FAILURE_FATAL for step in steps):
            raise FailedPrecondition(
                "a step's failure needs format 2, which the cluster uses once all its nodes are"
                " upgraded",
                "UPGRADE_PENDING",
            )

    async def put_workflows(
        self, request: pb.PutWorkflowsRequest, call: Call
    ) -> pb.PutWorkflowsResponse:
        fields.batch(request.definitions, "definitions", limits.MAX_BATCH_WORKFLOWS)
        node, tenant, response = (
            self._node,
            fields.tenant(request.tenant),
            pb.PutWorkflowsResponse(),
        )
        request_id = request_id_for(node, request.request_id)
        valid: dict[str, tuple[WorkflowToPut, pb.PutWorkflowResult]] = {}
        for number, given in enumerate(request.definitions, 1):
            result = response.results.add()
            try:
                if fields.name(given.name, "name") in valid:
                    raise InvalidArgument(f"name {given.name!r} is given twice")
                source = fields.text(given.source, "source", limits.MAX_ID_BYTES)
                self._check_format(given.steps)
                graph = await graphs.graph_for(tenant, given)
                valid[given.name] = (
                    WorkflowToPut(given.name, graph, source, request.expected_version),
                    result,
                )
            except InvalidArgument as error:
                result.MergeFrom(pb.PutWorkflowResult(error=views.error(Refusal.of(error))))
            if number % _PARSE_STEP == 0:
                await asyncio.sleep(0)
        deadline = call.deadline()

        async def send(
            partition: int, chunk: list[WorkflowToPut]
        ) -> list[WorkflowPutResult | Refusal]:
            command = PutWorkflows(tenant, request_id, chunk, request.dry_run)
            return await node.router.ask(partition, command, deadline)

        wanted, positions = (
            [each for each, _ in valid.values()],
            positions_by_partition(node, tenant, valid),
        )
        answers = await scatter(wanted, positions, lambda each: len(each.graph) + _PUT_BYTES, send)
        for (_, result), answer in zip(valid.values(), answers, strict=True):
            if isinstance(answer, Refusal):
                result.MergeFrom(pb.PutWorkflowResult(error=views.error(answer)))
            else:
                result.effect, result.version = PutEffect.ValueType(answer.effect), answer.version
        if request.dry_run:
            await self._check_quota(tenant, list(valid.values()), call)
        return response

    async def _check_quota(
        self, tenant: str, puts: list[tuple[WorkflowToPut, pb.PutWorkflowResult]], call: Call
    ) -> None:
        """Adds to a dry run's results what each would store, and whether the quota allows it."""
        for wanted, result in puts:
            if result.effect == PutEffect.PUT_EFFECT_CREATED:
                result.added_bytes = len(wanted.graph)
            elif result.effect == PutEffect.PUT_EFFECT_UPDATED:
                old = await latest(self._node, tenant, wanted.name, call)
                result.added_bytes = max(len(wanted.graph) - (old[0].size if old else 0), 0)
        additions = [result.added_bytes for _, result in puts]
        verdicts = await quotas.check_quota(self._node, tenant, "stored_bytes", additions, call)
        for (_, result), refusal in zip(puts, verdicts, strict=True):
            result.MergeFrom(pb.PutWorkflowResult(error=views.error(refusal)))

    async def get_workflow(
        self, request: pb.GetWorkflowRequest, call: Call
    ) -> pb.GetWorkflowResponse:
        tenant, name = fields.tenant(request.tenant), fields.name(request.name, "name")
        if (found := await latest(self._node, tenant, name, call)) is None:
            raise workflow_not_found(name)
        view = _view(name, found[0])
        view.definition.MergeFrom(await graphs.definition(name, found[1], in_full=True))
        return pb.GetWorkflowResponse(workflow=view)

    async def list_workflows(
        self, request: pb.ListWorkflowsRequest, call: Call
    ) -> pb.ListWorkflowsResponse:
        query = ListWorkflows(
            fields.tenant(request.tenant),
            fields.page_size(request.page_size),
            fields.page_start(request.page_token),
            fields.text(request.name_prefix, "name_prefix", limits.MAX_NAME_BYTES),
            fields.text(request.source, "source", limits.MAX_ID_BYTES),
        )
        pages = await ask_all(self._node, query, call.deadline())
        found = [(page.workflows, page.examined_through) for page in pages]
        listed, token = merged_page(found, query.limit, _view)
        return pb.ListWorkflowsResponse(workflows=listed, next_page_token=token)

    async def delete_workflow(
        self, request: pb.DeleteWorkflowRequest, call: Call
    ) -> pb.DeleteWorkflowResponse:
        tenant, name = fields.tenant(request.tenant), fields.name(request.name, "name")
        router, request_id = (
            self._node.router,
            request_id_for(self._node, request.request_id),
        )
        command = DeleteWorkflow(tenant, request_id, name, request.expected_version)
        if refusal := await router.ask(router.partition_of(tenant, name), command, call.deadline()):
            raise refusal.error()
        return pb.DeleteWorkflowResponse()

    async def start_workflow_run(
        self, request: pb.StartWorkflowRunRequest, call: Call
    ) -> pb.StartWorkflowRunResponse:
        tenant, name = fields.tenant(request.tenant), fields.name(request.run.type, "workflow")
        await self._node.settings_loaded(call.deadline())
        queues = self._node.settings.of(QUEUES)
        if request.steps:
            self._check_format(request.steps)
            graph = await graphs.graph_for(tenant, pb.WorkflowDefinition(steps=request.steps))
            digest = hashlib.blake2b(graph, digest_size=16).digest()
            linking = NewLinks(workflow_version=version_for_run(0, graph, queues), digest=digest)
        elif found := await latest(self._node, tenant, name, call):
            linking = NewLinks(workflow_version=version_for_run(found[0].version, found[1], queues))
        else:
            linking = NewLinks(refusal=Refusal.of(workflow_not_found(name)))
        submission = SubmitTaskRequest(
            tenant=tenant,
            task=request.run,
            request_id=request.request_id,
            submitter=request.submitter,
        )
        [(run_id, stored)] = await submitting.submit(self._node, call, submission, run=linking)
        if isinstance(stored, Refusal):
            raise stored.error()
        try:
            run = views.task(await self._get_run(tenant, run_id, call))
        except NotFound:  # It has already ended, and its retention has passed.
            run = task_pb2.Task(id=run_id, state=task_pb2.State.ValueType(stored.state))
        except Unavailable as error:
            raise OutcomeUnknown(f"the run was stored, then {error.message}") from error
        return pb.StartWorkflowRunResponse(run=run, created=stored.created)

    async def get_workflow_run(
        self, request: pb.GetWorkflowRunRequest, call: Call
    ) -> pb.GetWorkflowRunResponse:
        tenant, router = fields.tenant(request.tenant), self._node.router
        ids.check_id(request.id)
        run = views.task(await self._get_run(tenant, request.id, call))
        partition = router.partition_of(tenant, request.id)
        definition = pb.WorkflowDefinition(name=run.type)
        if graph := await router.ask(partition, GetGraph(tenant, request.id), call.deadline()):
            definition = await graphs.definition(run.type, graph, in_full=False)
        return pb.GetWorkflowRunResponse(run=run, definition=definition)

    async def _get_run(self, tenant: str, run_id: str, call: Call) -> TaskSnapshot:
        router = self._node.router
        partition = router.partition_of(tenant, run_id)
        [snapshot] = await router.ask(partition, GetSnapshots(tenant, [run_id]), call.deadline())
        if snapshot is None or not decode_spec(snapshot.record.spec).is_run:
            raise NotFound(f"there is no run {run_id!r}")
        return snapshot


async def latest(node: Node, tenant: str, name: str, call: Call) -> tuple[Workflow, bytes] | None:
    partition = node.router.partition_of(tenant, name)
    return await node.router.ask(partition, GetWorkflow(tenant, name), call.deadline())


def _view(name: str, workflow: Workflow) -> pb.Workflow:
    return pb.Workflow(
        definition=pb.WorkflowDefinition(name=name, source=workflow.source),
        version=workflow.version,
        step_count=workflow.steps,
        update_time=views.timestamp(workflow.updated_us),
    )
