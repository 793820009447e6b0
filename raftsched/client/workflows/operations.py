"""Client calls that store, read and run workflows. A run is a task, and is changed like one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypedDict, Unpack

from raftsched import ids, limits
from raftsched.client.enums import PutEffect
from raftsched.client.schedules.operations import better_of
from raftsched.client.tasks.batch import submitter
from raftsched.client.tasks.encoded_repeats import with_stored_payload
from raftsched.client.tasks.new_task import NewTask, checked
from raftsched.client.tasks.options import Id, id_of, name_of, text_of
from raftsched.client.tasks.records import ListedTask, StoredTask, Task
from raftsched.client.tasks.task_type import TaskTypes
from raftsched.client.transport.decoding import DecodingNodes
from raftsched.client.transport.failover import Tries
from raftsched.client.transport.items import item_error
from raftsched.client.transport.paging import pages
from raftsched.client.transport.steps import Pages, Steps, collect
from raftsched.client.values.codecs import Codec
from raftsched.client.values.times import Seconds
from raftsched.client.workflows.new_workflow import NewWorkflow, Step, definition_of, step_message
from raftsched.client.workflows.records import (
    PutWorkflowResult,
    StartedRun,
    Workflow,
    WorkflowRun,
    read_definition,
)
from raftsched.errors import AlreadyExists, InvalidArgument
from raftsched.v1 import workflow_service_pb2 as pb
from raftsched.v1.task_service_pb2 import ListTasksRequest

_WORKFLOWS = "/raftsched.v1.WorkflowService/"
_LIST_TASKS = "/raftsched.v1.TaskService/ListTasks"

_Checked = pb.WorkflowDefinition | PutWorkflowResult


class WorkflowRunOptions(TypedDict, total=False):
    """The options of a workflow run. Each means what it does for any task."""

    id: Id | None
    key: Id | None
    queue: str | None  # of the run itself, for order by key. Its steps have their own.
    at: datetime | None
    delay: Seconds | None
    expires: datetime | None
    depends_on: Iterable[Id] | None
    labels: Mapping[str, str] | None
    headers: Mapping[str, str] | None
    retention: Seconds | None


class WorkflowOperations:
    _nodes: DecodingNodes
    _tenant: str
    task_types: TaskTypes
    _prepared: Callable[[NewTask, TaskTypes], NewTask]

    def put_workflow(
        self,
        name: str,
        steps: Iterable[Step],
        *,
        on_success: Iterable[str] = (),
        on_failure: Iterable[str] = (),
        source: str | None = None,
        expected_version: int | None = None,
    ) -> Steps[int]:
        """Create or update a workflow, and return its version.

        Putting the same definition again changes nothing. `on_success` and `on_failure` name the
        workflows to start when a run ends that way.
        """
        workflow = NewWorkflow(
            name, steps, on_success=on_success, on_failure=on_failure, source=source
        )
        request = pb.PutWorkflowsRequest(
            definitions=[_sendable(workflow, self.task_types, self._nodes.codec)],
            expected_version=expected_version or 0,
        )
        [result] = yield from self._put_workflows(request)
        if result.error is not None:
            raise result.error
        return result.version or 0

    def put_workflows(
        self, workflows: Iterable[NewWorkflow], *, dry_run: bool = False
    ) -> Steps[list[PutWorkflowResult]]:
        """Create or update many workflows, and return a result for each, in order.

        Each succeeds or fails by itself, so check every result's `error`.
        """
        results: list[PutWorkflowResult] = []
        for batch in _batches(workflows, self.task_types, self._nodes.codec):
            valid = [each for each in batch if isinstance(each, pb.WorkflowDefinition)]
            request = pb.PutWorkflowsRequest(definitions=valid, dry_run=dry_run)
            answers = iter((yield from self._put_workflows(request)) if valid else ())
            results += [e if isinstance(e, PutWorkflowResult) else next(answers) for e in batch]
        return results

    def get_workflow(self, name: str) -> Steps[Workflow]:
        """Return a workflow's latest version, or raise NotFound."""
        request = pb.GetWorkflowRequest(tenant=self._tenant, name=name_of(name, "name"))
        return Workflow.of(
            (yield from self._nodes.read(_WORKFLOWS + "GetWorkflow", request)).workflow
        )

    def workflows(self, *, prefix: str | None = None, source: str | None = None) -> Pages[Workflow]:
        """Iterate over the tenant's workflows in the order of their names, without their steps."""
        request = pb.ListWorkflowsRequest(
            tenant=self._tenant,
            name_prefix=name_of(prefix, "prefix") if prefix else "",
            source=text_of(source or "", "source"),
            page_size=limits.MAX_PAGE_SIZE,
        )
        method = _WORKFLOWS + "ListWorkflows"
        return pages(self._nodes, method, request, lambda page: map(Workflow.of, page.workflows))

    def delete_workflow(
        self, name: str, *, expected_version: int | None = None, reason: str | None = None
    ) -> Steps[None]:
        """Delete a workflow. Its runs go on. The reason goes into the audit log."""
        request = pb.DeleteWorkflowRequest(
            tenant=self._tenant,
            name=name_of(name, "name"),
            request_id=ids.new_id(),
            expected_version=expected_version or 0,
            reason=text_of(reason or "", "reason"),
        )
        yield from self._nodes.write(_WORKFLOWS + "DeleteWorkflow", request)

    def run_workflow(
        self,
        name: str,
        params: Mapping[str, Any] | None = None,
        *,
        steps: Iterable[Step] | None = None,
        **options: Unpack[WorkflowRunOptions],
    ) -> Steps[Task]:
        """Start a run of the workflow's latest version, and return the run's task.

        `params` supply the arguments that the steps' payloads lack. With `steps`, those are run
        instead, and no stored workflow is needed.
        """
        if not isinstance(params, Mapping | None):
            raise InvalidArgument(f"params must be a mapping; got {type(params).__name__}")
        given: Any = options
        # A workflow may have the name of a task type, whose options are not the run's.
        run = self._prepared(NewTask(name_of(name, "name"), dict(params or {}), **given), {})
        request = pb.StartWorkflowRunRequest(
            tenant=self._tenant,
            run=checked(run),
            steps=[step_message(step, self.task_types, self._nodes.codec) for step in steps or ()],
            request_id=ids.new_id(),
            submitter=submitter(),
        )
        if steps is not None and not request.steps:
            raise InvalidArgument("steps must hold at least one step")
        _check_size(request.ByteSize())
        method = _WORKFLOWS + "StartWorkflowRun"
        try:
            return StartedRun((yield from self._nodes.write(method, request)))
        except AlreadyExists:
            repeat = self._nodes.codec and (
                yield from with_stored_payload(self._nodes, self._tenant, run)
            )
            if not repeat:
                raise
        request.run.payload = checked(repeat).payload
        return StartedRun((yield from self._nodes.write(method, request)))

    def get_workflow_run(self, id: Id) -> Steps[WorkflowRun]:
        """Read a run with its graph and its steps, which come without payloads and results."""
        id = id_of(id)
        request = pb.GetWorkflowRunRequest(tenant=self._tenant, id=id)
        response = yield from self._nodes.read(_WORKFLOWS + "GetWorkflowRun", request)
        children = yield from collect(self._list_tasks(ListTasksRequest(parent=id)))
        made = {task.id.rpartition(ids.CHILD)[2]: task for task in children}
        definition = read_definition(response.definition)
        steps = {step.name: made[step.name] for step in definition.steps if step.name in made}
        return WorkflowRun(StoredTask(response.run), definition, steps)

    def workflow_runs(self, name: str) -> Pages[Task]:
        """Iterate over a workflow's runs in the order of their ids."""
        labels = {limits.WORKFLOW_LABEL: name_of(name, "name")}
        request = ListTasksRequest(type=name, labels=labels)
        return self._list_tasks(request)

    def _list_tasks(self, request: ListTasksRequest) -> Pages[Task]:
        request.tenant, request.page_size = self._tenant, limits.MAX_PAGE_SIZE
        return pages(self._nodes, _LIST_TASKS, request, lambda page: map(ListedTask, page.tasks))

    def _put_workflows(self, request: pb.PutWorkflowsRequest) -> Steps[list[PutWorkflowResult]]:
        """Put one batch, and retry while any item has a retryable error.

        The whole request is sent again, because a partition recognises a repeat only if it gets the
        same items.
        """
        request.tenant, request.request_id = self._tenant, ids.new_id()
        send, tries = self._nodes.read if request.dry_run else self._nodes.write, Tries(self._nodes)
        results: list[PutWorkflowResult] = []
        while True:
            response = yield from send(_WORKFLOWS + "PutWorkflows", request, tries)
            latest = list(map(_result, request.definitions, response.results))
            results = list(map(better_of, results or latest, latest))
            is_settled = not any(each.error and each.error.retryable for each in results)
            if is_settled or not (yield from tries.prepare_next()):
                return results


def _sendable(
    workflow: NewWorkflow, known: TaskTypes, codec: Codec | None
) -> pb.WorkflowDefinition:
    definition = definition_of(workflow, known, codec)
    _check_size(definition.ByteSize())
    return definition


def _check_size(size: int) -> None:
    """Refuse steps that are too large to send at all. The cluster enforces the exact limit."""
    if size > limits.MAX_CALL_BYTES - limits.MIB:
        raise InvalidArgument(
            f"steps may hold at most {limits.MAX_WORKFLOW_BYTES} bytes in all; got {size}"
        )


def _batches(
    workflows: Iterable[NewWorkflow], known: TaskTypes, codec: Codec | None
) -> Iterator[list[_Checked]]:
    batch: list[_Checked] = []
    size = 0
    for workflow in workflows:
        try:
            batch.append(definition := _sendable(workflow, known, codec))
            size += definition.ByteSize()
        except InvalidArgument as error:
            batch.append(PutWorkflowResult(str(getattr(workflow, "name", "")), error=error))
        if len(batch) == limits.MAX_BATCH_WORKFLOWS or size >= limits.MIB // 2:
            yield batch
            batch, size = [], 0
    yield batch


def _result(sent: pb.WorkflowDefinition, result: pb.PutWorkflowResult) -> PutWorkflowResult:
    error = item_error(result.error) if result.HasField("error") else None
    if not result.effect:
        return PutWorkflowResult(sent.name, error=error)
    effect = list(PutEffect)[result.effect - 1]
    return PutWorkflowResult(sent.name, effect, result.version, error, result.added_bytes)
