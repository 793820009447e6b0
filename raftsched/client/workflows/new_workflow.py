"""`NewWorkflow` and `Step`, and their validation and conversion to protobuf messages."""

import reprlib
from collections.abc import Iterable
from typing import Unpack

from raftsched.client.enums import StepFailure, StepRule, member_of, wire_name
from raftsched.client.tasks.new_task import checked_template
from raftsched.client.tasks.options import RunOptions, name_of, texts_of
from raftsched.client.tasks.task_type import NO_TASK_TYPES, TaskType, TaskTypes
from raftsched.client.values.codecs import Codec
from raftsched.client.values.times import Seconds, set_duration
from raftsched.errors import InvalidArgument
from raftsched.v1 import workflow_service_pb2 as pb


class StepOptions(RunOptions, total=False):
    """The options of a workflow step: what it waits for, plus the `RunOptions` of its task."""

    depends_on: "Iterable[str | Step] | None"
    rule: StepRule | str | None
    failure: StepFailure | str | None
    delay: Seconds | None


class Step:
    """One task of a workflow.

    `type` is a task type's name or a task function, by default the step's `name`. The step runs
    `delay` after the steps in `depends_on` have ended in the way that `rule` requires. By default
    they must all have succeeded. If its `failure` is `handled` or `allowed`, failing makes no dead
    letter and does not fail the run.
    """

    __slots__ = (
        "declared",
        "delay",
        "depends_on",
        "failure",
        "name",
        "options",
        "payload",
        "rule",
        "type",
    )

    def __init__(
        self,
        name: str | TaskType,
        type: str | TaskType | None = None,
        payload: object = None,
        *,
        depends_on: "Iterable[str | Step] | None" = None,
        rule: StepRule | str | None = None,
        failure: StepFailure | str | None = None,
        delay: Seconds | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        if isinstance(depends_on, str | Step):
            depends_on = [depends_on]
        type = name if type is None else type
        self.name = name.name if isinstance(name, TaskType) else name
        self.type = type.name if isinstance(type, TaskType) else type
        self.declared = type if isinstance(type, TaskType) else None
        self.payload = payload
        self.depends_on = [
            each.name if isinstance(each, Step) else each for each in depends_on or ()
        ]
        self.rule = rule or StepRule.ALL_SUCCEEDED
        self.failure = failure or StepFailure.FATAL
        self.delay = delay
        self.options = options

    def __repr__(self) -> str:
        return f"Step({self.name!r}, {self.type!r})"


class NewWorkflow:
    """A workflow to pass to `put_workflows`. It takes the arguments of `put_workflow`."""

    __slots__ = ("name", "on_failure", "on_success", "source", "steps", "task_types")

    def __init__(
        self,
        name: str,
        steps: Iterable[Step],
        *,
        on_success: Iterable[str] = (),
        on_failure: Iterable[str] = (),
        source: str | None = None,
    ) -> None:
        self.name = name
        self.steps = list(steps)
        self.on_success = texts_of(on_success, "on_success")
        self.on_failure = texts_of(on_failure, "on_failure")
        self.source = source
        # An app that declares the workflow sets its own task types here, so that their options
        # apply whichever client puts it.
        self.task_types = NO_TASK_TYPES

    def __repr__(self) -> str:
        return f"NewWorkflow({self.name!r}, {len(self.steps)} steps)"


def definition_of(
    workflow: NewWorkflow, known: TaskTypes = NO_TASK_TYPES, codec: Codec | None = None
) -> pb.WorkflowDefinition:
    """Validate a workflow and build its message. The cluster checks step names and the graph."""
    if not isinstance(workflow, NewWorkflow):
        raise InvalidArgument(f"a workflow must be a NewWorkflow; got {type(workflow).__name__}")
    return pb.WorkflowDefinition(
        name=name_of(workflow.name, "name"),
        steps=[step_message(step, workflow.task_types or known, codec) for step in workflow.steps],
        on_success=[name_of(name, "each of on_success") for name in workflow.on_success],
        on_failure=[name_of(name, "each of on_failure") for name in workflow.on_failure],
        source=(workflow.source or "").encode(errors="backslashreplace").decode(),
    )


def step_message(
    step: Step, known: TaskTypes = NO_TASK_TYPES, codec: Codec | None = None
) -> pb.Step:
    if not isinstance(step, Step):
        raise InvalidArgument(f"a step must be a Step; got {type(step).__name__}")
    try:
        message = pb.Step(
            name=name_of(step.name, "name"),
            depends_on=[name_of(name, "each of depends_on") for name in step.depends_on],
            rule=pb.StepRule.Value(wire_name(member_of(StepRule, step.rule, "rule"))),
        )
        # The default is left unset, since an app's release is known by a digest of these messages.
        if (failure := member_of(StepFailure, step.failure, "failure")) is not StepFailure.FATAL:
            message.failure = pb.StepFailure.Value(wire_name(failure))
        if unknown := step.options.keys() - RunOptions.__optional_keys__:
            names = ", ".join(StepOptions.__annotations__)
            raise InvalidArgument(f"there is no option {min(unknown)!r}; the options are {names}")
        task = checked_template(
            step.declared or step.type, step.payload, step.options, known, codec
        )
        if step.delay is not None:
            set_duration(message.delay, step.delay, "delay")
    except InvalidArgument as error:
        raise InvalidArgument(f"step {reprlib.repr(step.name)}: {error.message}") from None
    message.type, message.payload = task.type, task.payload
    message.options.CopyFrom(task.options)
    return message
