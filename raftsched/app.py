"""An application's handlers, and the typed way to submit tasks for them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, cast, overload

from raftsched import limits
from raftsched.client import new_workflow
from raftsched.client.clients import Client
from raftsched.client.new_schedule import NewSchedule, ScheduleOptions, definition_of
from raftsched.client.new_task import NewTask, checked
from raftsched.client.new_workflow import NewWorkflow, Step, StepOptions
from raftsched.client.options import RunOptions, SubmitOptions
from raftsched.client.settings import FileName, Settings
from raftsched.client.steps import run_async
from raftsched.client.task import Task
from raftsched.errors import InvalidArgument
from raftsched.worker import Handler

P = ParamSpec("P")
R = TypeVar("R")


class App:
    """Holds handlers for a worker to run, and a client to submit their tasks through."""

    def __init__(
        self,
        endpoints: str | Iterable[str] | None = None,
        *,
        tenant: str | None = None,
        token: str | None = None,
        tls_ca: FileName | None = None,
    ) -> None:
        self.handlers: dict[str, Handler] = {}
        self.schedules: dict[str, NewSchedule] = {}
        self.workflows: dict[str, NewWorkflow] = {}
        self._given_settings = (endpoints, tenant, token, tls_ca)
        self._borrowed_client: Client | None = None

    @cached_property
    def settings(self) -> Settings:
        """Resolved on first use, so that variables set after the import still count."""
        return Settings.resolve(*self._given_settings)

    @property
    def client(self) -> Client:
        return self._borrowed_client or self._own_client

    @cached_property
    def _own_client(self) -> Client:
        return Client(**self.settings.arguments)

    @contextmanager
    def using(self, client: Client) -> Iterator[None]:
        """Send the submissions of every thread and event loop through another client."""
        previous, self._borrowed_client = self._borrowed_client, client
        try:
            yield
        finally:
            self._borrowed_client = previous

    @overload
    def task(self, function: Callable[P, R], /) -> "TaskFunction[P, R]": ...

    @overload
    def task(
        self, /, *, name: str | None = None, isolate: bool = False, **options: Unpack[RunOptions]
    ) -> Callable[[Callable[P, R]], "TaskFunction[P, R]"]: ...

    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        isolate: bool = False,
        **options: Unpack[RunOptions],
    ) -> Any:
        """Make a function the handler of the task type `name`, by default its own name.

        With `isolate` it runs in a process that can be killed. The options are its tasks' defaults.
        """

        def register(function: Callable[P, R]) -> TaskFunction[P, R]:
            task_type = function.__name__ if name is None else name
            checked(NewTask(task_type, **options))  # Refuses a bad option at import.
            if task_type in self.handlers:
                raise InvalidArgument(f"name {task_type!r} already has a handler in this app")
            task_function = TaskFunction(self, task_type, function, options)
            queue = options.get("queue") or limits.DEFAULT_QUEUE
            self.handlers[task_type] = Handler(task_type, function, queue, isolate)
            return task_function

        if function is not None and not callable(function):
            raise TypeError(f"give the task's name by keyword: @app.task(name={function!r})")
        return register if function is None else register(function)

    def schedule(
        self,
        name: str | None = None,
        payload: Mapping[str, Any] | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Callable[["TaskFunction[P, R]"], "TaskFunction[P, R]"]:
        """Declare a schedule above `@app.task`. A worker puts it when it starts.

        Its name is by default the task's, and `payload` holds the handler's arguments.
        """

        def declare(handler: TaskFunction[P, R]) -> TaskFunction[P, R]:
            if not isinstance(handler, TaskFunction):
                raise TypeError("@app.schedule(...) goes above @app.task")
            given: Any = {"source": "app"} | options
            new_task: Callable[..., NewTask] = handler.options(**given).new_task
            task = new_task(**(payload or {}))
            merged: Any = {"jitter": task.jitter, **task.options}
            self._declare(NewSchedule(name or handler.name, handler.name, task.payload, **merged))
            return handler

        return declare

    def workflow(
        self,
        name: str,
        steps: Iterable[Step],
        *,
        on_success: Iterable[str] = (),
        on_failure: Iterable[str] = (),
        schedule: ScheduleOptions | None = None,
    ) -> None:
        """Declare a workflow, and a schedule of that name. A worker puts them when it starts."""
        workflow = NewWorkflow(
            name, steps, on_success=on_success, on_failure=on_failure, source="app"
        )
        new_workflow.definition_of(workflow)  # Refuses a bad option at import.
        if self.workflows.setdefault(name, workflow) is not workflow:
            raise InvalidArgument(f"name {name!r} already has a workflow in this app")
        if schedule is not None:
            options: Any = {"source": "app", "workflow": name} | schedule
            self._declare(NewSchedule(name, **options))

    def _declare(self, schedule: NewSchedule) -> None:
        definition_of(schedule)  # Refuses a bad option at import.
        if self.schedules.setdefault(schedule.name, schedule) is not schedule:
            raise InvalidArgument(f"name {schedule.name!r} already has a schedule in this app")


class Submitter(Generic[P]):
    """Submits tasks of one type with one set of options. It takes the handler's arguments."""

    def __init__(
        self, app: App, name: str, signature: inspect.Signature, options: SubmitOptions
    ) -> None:
        self.name = name
        self._app = app
        self._signature = signature
        self._options = options

    def options(self, **options: Unpack[SubmitOptions]) -> "Submitter[P]":
        """These options over the ones so far. Labels add up, and None changes nothing."""
        merged: Any = self._options | {k: v for k, v in options.items() if v is not None}
        if (inherited := self._options.get("labels")) and (added := options.get("labels")):
            merged["labels"] = {**inherited, **added}
        return Submitter(self._app, self.name, self._signature, merged)

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Task:
        return self._app.client.submit(self.name, self._payload(args, kwargs), **self._options)

    async def submit_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Task:
        payload = self._payload(args, kwargs)
        operations = self._app.client.operations
        return await run_async(operations.submit(self.name, payload, **self._options))

    def new_task(self, /, *args: P.args, **kwargs: P.kwargs) -> NewTask:
        """An item for `submit_many`."""
        return NewTask(self.name, self._payload(args, kwargs), **self._options)

    def step(
        self,
        name: str | None = None,
        payload: Mapping[str, Any] | None = None,
        **options: Unpack[StepOptions],
    ) -> Step:
        """A step for a workflow. The run's parameters fill in what `payload` lacks."""
        given: Any = options
        merged: Any = self.options(**given)._options
        return Step(name or self.name, self.name, payload, **merged)

    def _payload(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        return dict(zip(self._signature.parameters, args, strict=False)) | kwargs


class TaskFunction(Submitter[P], Generic[P, R]):
    """A handler. Calling it runs the plain function, here and now."""

    def __init__(self, app: App, name: str, function: Callable[P, R], options: RunOptions) -> None:
        signature = inspect.signature(function)
        for parameter in signature.parameters.values():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(
                    f"{name}: a payload is passed by keyword, so {parameter} cannot be positional"
                )
        super().__init__(app, name, signature, cast(SubmitOptions, options))
        self.function = function
        update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)
