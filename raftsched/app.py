"""`App`, which registers a program's handlers, and the task functions that submit their tasks."""

import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

from raftsched import limits
from raftsched.client.clients import Client
from raftsched.client.schedules.new_schedule import NewSchedule, ScheduleOptions, definition_of
from raftsched.client.settings import FileName, Settings
from raftsched.client.tasks.new_task import NewTask, checked
from raftsched.client.tasks.options import RunOptions, SubmitOptions, name_of
from raftsched.client.tasks.records import Task
from raftsched.client.tasks.task_type import Arguments, TaskType, merged
from raftsched.client.transport.steps import run_async
from raftsched.client.values.signature import Signature
from raftsched.client.workflows import new_workflow
from raftsched.client.workflows.new_workflow import NewWorkflow, Step, StepOptions
from raftsched.errors import InvalidArgument
from raftsched.worker import Handler
from raftsched.worker.application import module_name

P = ParamSpec("P")
R = TypeVar("R")


class App:
    """A program's task handlers, with the schedules and workflows that it declares.

        app = raftsched.App()

        @app.task(max_attempts=5)
        def send_mail(to: str) -> None: ...

        send_mail.submit("someone@example.com")

    Run the handlers with `raftctl worker run MODULE:app`, or with `Worker(app)`.
    """

    def __init__(
        self,
        endpoints: str | Iterable[str] | None = None,
        *,
        tenant: str | None = None,
        token: str | None = None,
        tls_ca: FileName | None = None,
        name: str | None = None,
    ) -> None:
        """Make an app. Nothing connects until the first call.

        `endpoints`, `tenant`, `token` and `tls_ca` are as for `Client`, and default to their
        RAFTSCHED_* environment variables.

        `name` tells this app's schedules and workflows from those of the tenant's other apps.
        Without one, the cluster recognises the app by its handlers and by the module that makes it.
        """
        self.name = None if name is None else name_of(name, "name")
        self.module = module_name(sys._getframe(1).f_globals)
        self.handlers: dict[str, Handler] = {}
        self.schedules: dict[str, NewSchedule] = {}
        self.workflows: dict[str, NewWorkflow] = {}
        self.task_types: dict[str, TaskType] = {}
        self.declared_in: dict[tuple[str, str], str] = {}  # the module, by kind and name
        self._given_settings = (endpoints, tenant, token, tls_ca)
        self._borrowed_client: Client | None = None

    @cached_property
    def settings(self) -> Settings:
        """The connection settings. The environment is read on first use, not at import."""
        return Settings.resolve(*self._given_settings)

    @property
    def client(self) -> Client:
        """The client through which this app submits. Use it to read and manage tasks too."""
        return self._borrowed_client or self._own_client

    @cached_property
    def _own_client(self) -> Client:
        client = Client(**self.settings.arguments)
        client.operations.task_types = self.task_types
        return client

    @contextmanager
    def using(self, client: Client) -> Iterator[None]:
        """Within the block, submit through `client` instead, on every thread and event loop."""
        previous, self._borrowed_client = self._borrowed_client, client
        known: Any = client.operations.task_types
        client.operations.task_types = ChainMap(self.task_types, known)
        try:
            yield
        finally:
            self._borrowed_client, client.operations.task_types = previous, known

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
        """Register a function as the handler of a task type, and return it as a `TaskFunction`.

        `name` is the task type, by default the function's name. With `isolate=True` the handler
        runs in a separate process that can be killed. The other options, such as `queue`,
        `max_attempts` and `timeout`, are the defaults for its tasks.
        """

        def register(function: Callable[P, R]) -> TaskFunction[P, R]:
            task_type = function.__name__ if name is None else name
            checked(NewTask(task_type, **options))  # Refuses a bad option at import.
            if task_type in self.handlers:
                raise InvalidArgument(f"name {task_type!r} already has a handler in this app")
            task_function = TaskFunction(self, task_type, function, options, isolate)
            self.handlers[task_type] = task_function.handler
            self.task_types[task_type] = task_function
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
        """Run a task on a schedule. This decorator goes above `@app.task`.

        Give one of `cron`, `every` and `after_each`. `name` is by default the task's, and `payload`
        holds the handler's arguments. A worker creates or updates the schedule when it starts.
        """
        module = module_name(sys._getframe(1).f_globals)

        def declare(handler: TaskFunction[P, R]) -> TaskFunction[P, R]:
            if not isinstance(handler, TaskFunction):
                raise TypeError("@app.schedule(...) goes above @app.task")
            arguments = handler.signature.bind((), payload or {})
            given = merged(handler.defaults, {"source": "app"} | options)
            encoded = handler.encode(arguments, given.get("content_type"))
            self._declare(NewSchedule(name or handler.name, handler.name, encoded, **given), module)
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
        """Declare a workflow, which a worker creates or updates when it starts.

        `on_success` and `on_failure` name the workflows to start when a run ends that way. With
        `schedule`, a schedule of the same name starts its runs.
        """
        workflow = NewWorkflow(
            name, steps, on_success=on_success, on_failure=on_failure, source="app"
        )
        workflow.task_types = self.task_types
        new_workflow.definition_of(workflow)  # Refuses a bad option at import.
        if self.workflows.setdefault(name, workflow) is not workflow:
            raise InvalidArgument(f"name {name!r} already has a workflow in this app")
        module = self.declared_in["workflow", name] = module_name(sys._getframe(1).f_globals)
        if schedule is not None:
            options: Any = {"source": "app", "workflow": name} | schedule
            self._declare(NewSchedule(name, **options), module)

    def _declare(self, schedule: NewSchedule, module: str) -> None:
        definition_of(schedule)  # Refuses a bad option at import.
        if self.schedules.setdefault(schedule.name, schedule) is not schedule:
            raise InvalidArgument(f"name {schedule.name!r} already has a schedule in this app")
        self.declared_in["schedule", schedule.name] = module


class Submitter(TaskType, Generic[P]):
    """Submits tasks of one type with one set of options. `TaskFunction.options` returns one."""

    def __init__(
        self,
        app: App,
        name: str,
        signature: Signature,
        defaults: RunOptions,
        call_options: SubmitOptions,
    ) -> None:
        super().__init__(name, signature, defaults, call_options)
        self._app = app

    def options(self, **options: Unpack[SubmitOptions]) -> "Submitter[P]":
        """Return a submitter with these options on top of the present ones.

        Labels are merged, and an option that is None is left as it was.
        """
        call_options = merged(self.call_options, options)
        return Submitter(self._app, self.name, self.signature, self.defaults, call_options)

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Task:
        """Store a task that will call the handler with these arguments, and return it.

        Raises InvalidArgument if an argument would not reach the handler as an equal value.
        """
        return self._app.client.submit(self, self._arguments(args, kwargs))

    async def submit_async(self, /, *args: P.args, **kwargs: P.kwargs) -> Task:
        """Like `submit`, without blocking the event loop."""
        operations = self._app.client.operations
        return await run_async(operations.submit(self, self._arguments(args, kwargs)))

    def submit_in(self, connection: object, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """Write the task to the outbox in the transaction of `connection`, and return its id.

        A relay delivers it if the transaction commits. `connection` is one of sqlite3, psycopg 3,
        SQLAlchemy or Django, or a SQLAlchemy session. The cluster is not called.
        """
        from raftsched import outbox  # Not every build of Python has sqlite3.

        return outbox.submit_in(connection, self._app.client, self.new_task(*args, **kwargs))

    async def submit_in_async(
        self, connection: object, /, *args: P.args, **kwargs: P.kwargs
    ) -> str:
        """Like `submit_in`, for an async connection or session."""
        from raftsched import outbox

        task = self.new_task(*args, **kwargs)
        return await outbox.submit_in_async(connection, self._app.client, task)

    def new_task(self, /, *args: P.args, **kwargs: P.kwargs) -> NewTask:
        """Build a task with these arguments for `Client.submit_many`, without submitting it."""
        return NewTask(self, self._arguments(args, kwargs))

    def step(
        self,
        name: str | None = None,
        payload: Mapping[str, Any] | None = None,
        **options: Unpack[StepOptions],
    ) -> Step:
        """Build a workflow step that runs this handler.

        `name` is by default the task type. The run's parameters supply any arguments that `payload`
        lacks.
        """
        step_options = merged(merged(self.defaults, self.call_options), options)
        without_options = TaskType(self.name, self.signature, {}, {})
        return Step(name or self.name, without_options, payload, **step_options)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(self.signature.bind(args, kwargs))


class TaskFunction(Submitter[P], Generic[P, R]):
    """A function that `@app.task` has registered.

    Use `submit(...)` to have a worker run it, or `options(...).submit(...)` to say when and how.
    Calling it directly runs the plain function at once, without the cluster.
    """

    def __init__(
        self,
        app: App,
        name: str,
        function: Callable[P, R],
        options: RunOptions,
        isolate: bool = False,
    ) -> None:
        queue = options.get("queue") or limits.DEFAULT_QUEUE
        self.handler = Handler(name, function, queue, isolate, app.handlers)
        for parameter in self.handler.signature.parameters.values():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise TypeError(
                    f"{name}: a payload is passed by keyword, so {parameter} cannot be positional"
                )
        super().__init__(app, name, self.handler.signature, options, {})
        self.function = function
        update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)
