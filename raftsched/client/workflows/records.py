"""The records that describe a stored workflow and its runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from raftsched.client.enums import PutEffect, StepFailure, StepRule
from raftsched.client.tasks.records import StoredTask, Task
from raftsched.client.values.times import instant_of
from raftsched.client.workflows.new_workflow import NewWorkflow, Step
from raftsched.errors import RaftschedError
from raftsched.v1 import task_pb2
from raftsched.v1 import workflow_service_pb2 as pb


@dataclass(frozen=True, slots=True)
class Workflow:
    """The latest version of a stored workflow."""

    name: str
    version: int
    step_count: int
    update_time: datetime
    definition: NewWorkflow  # with the defaults filled in; in a list, without its steps

    @classmethod
    def of(cls, workflow: pb.Workflow) -> Self:
        return cls(
            workflow.definition.name,
            workflow.version,
            workflow.step_count,
            instant_of(workflow.update_time),
            read_definition(workflow.definition),
        )


@dataclass(frozen=True, slots=True)
class WorkflowRun:
    """A workflow run and its steps. They are not one snapshot: the run is read first."""

    task: Task
    definition: NewWorkflow  # as the run began with it, without payloads and options
    steps: dict[str, Task]  # by name, in the definition's order; a large run adds them gradually


@dataclass(frozen=True, slots=True)
class PutWorkflowResult:
    """The result for one item of `put_workflows`: an effect and a version, or an error."""

    name: str
    effect: PutEffect | None = None
    version: int | None = None
    error: RaftschedError | None = None  # A dry run that only a quota refuses has an effect too.
    added_bytes: int = 0  # in a dry run, to the tenant's stored bytes


class StartedRun(StoredTask):
    """A run's task as `run_workflow` returns it, which knows whether that call created it."""

    __slots__ = ("_created",)

    def __init__(self, response: pb.StartWorkflowRunResponse) -> None:
        super().__init__(response.run)
        self._created = response.created

    @property
    def created(self) -> bool:
        return self._created


def read_definition(message: pb.WorkflowDefinition) -> NewWorkflow:
    return NewWorkflow(
        message.name,
        map(_read_step, message.steps),
        on_success=message.on_success,
        on_failure=message.on_failure,
        source=message.source or None,
    )


def _read_step(message: pb.Step) -> Step:
    options: Any = {}
    if message.HasField("options"):
        options = StoredTask(task_pb2.Task(options=message.options)).options
    return Step(
        message.name,
        message.type,
        message.payload,
        depends_on=message.depends_on,
        rule=list(StepRule)[message.rule - 1],
        failure=list(StepFailure)[max(message.failure, 1) - 1],
        delay=message.delay.ToTimedelta() if message.HasField("delay") else None,
        **options,
    )
