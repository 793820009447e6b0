"""`App`, which registers a program's handlers, and the task functions that submit their tasks."""

import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, update_wrapper
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

import msgspec

from raftsched import limits
from raftsched.client.clients import DEFAULT_TIMEOUT_S, BaseClient, Client
from raftsched.client.schedules.new_schedule import NewSchedule, ScheduleOptions, definition_of
from raftsched.client.settings import FileName, Settings
from raftsched.client.tasks.new_task import NewTask, checked
from raftsched.client.tasks.options import Id, RunOptions, SubmitOptions, name_of
from raftsched.client.tasks.records import Task
from raftsched.client.tasks.task_type import Arguments, TaskType, merged
from raftsched.client.transport.steps import run_async
from raftsched.client.values import codecs
from raftsched.client.values.codecs import Codec
from raftsched.client.values.signature import Mismatch, Signature
from raftsched.client.values.times import Seconds, seconds_of
from raftsched.client.workflows import new_workflow
from raftsched.client.workflows.new_workflow import NewWorkflow, Step, StepOptions
from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.worker import Handler
from raftsched.worker.application import module_name
from raftsched.worker.handler import BatchLimits, RetryOn, exception_classes
from raftsched.worker.hooks import Hook, Hooks

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class AppState(SimpleNamespace):
    """`app.state`, where lifespans put what handlers share. It takes any attribute."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"app.state has no {name!r}. What a lifespan sets is there only in a worker's process,"
            " or within raftsched.testing.cluster(app)"
        )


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
        timeout: Seconds = DEFAULT_TIMEOUT_S,
        codec: Codec | None = None,
    ) -> None:
        """Make an app. Nothing connects until the first call.

        `endpoints`, `tenant`, `token` and `tls_ca` are as for `Client`, and default to their
        RAFTSCHED_* environment variables.

        `name` tells this app's schedules and workflows from those of the tenant's other apps.
        Without one, the cluster recognises the app by its handlers and by the module that makes it.

        `timeout` is how long a submission, or any call of `app.client`, keeps retrying. A `codec`,
        such as `Encryption`, encodes payloads, results, headers, errors and logs for the cluster.
        """
        if not seconds_of(timeout, "timeout"):
            raise InvalidArgument("timeout must be more than 0")
        if codec is not None and (
            isinstance(codec, type) or not (hasattr(codec, "encode") and hasattr(codec, "decode"))
        ):
            raise InvalidArgument("codec must be an object with the methods encode and decode")
        self.name = None if name is None else name_of(name, "name")
        self.module = module_name(sys._getframe(1).f_globals)
        self.handlers: dict[str, Handler] = {}
        self.schedules: dict[str, NewSchedule] = {}
        self.workflows: dict[str, NewWorkflow] = {}
        self.task_types: dict[str, TaskType] = {}
        self.declared_in: dict[tuple[str, str], str] = {}  # the module, by kind and name
        self.state = AppState()
        self.hooks = Hooks(self.module, codec, task_types=self.task_types)
        self._timeout = timeout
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
        client = Client(**self.settings.arguments, timeout=self._timeout, codec=self.hooks.codec)
        client.operations.submit_hooks = self.hooks.submit
        client.operations.task_types = self.task_types
        return client

    @contextmanager
    def using(self, client: Client) -> Iterator[None]:
        """Within the block, submit through `client` instead, on every thread and event loop."""
        previous, self._borrowed_client = self._borrowed_client, client
        try:
            with self.applied_to(client):
                yield
        finally:
            self._borrowed_client = previous

    def applied_to(self, client: BaseClient) -> AbstractContextManager[None]:
        """Within the block, `client` uses this app's task options, submit hooks and codec."""
        return client.operations.acting_for(self.task_types, self.hooks.submit, self.hooks.codec)

    def lifespan(self, function: F, /) -> F:
        """Register a generator, `def` or `async def`, to run once in each process with handlers.

        It runs up to its `yield` before the first handler, and on from there after the last.
        """
        self.hooks.lifespans.append(Hook.of(function, "lifespan"))
        return function

    def middleware(self, function: F, /) -> F:
        """Register a generator, `def` or `async def`, to run round each attempt.

        It takes the attempt's `Context`, and runs in the handler's own thread or asyncio task. What
        the handler raises is thrown in at the `yield`. The first to be registered is the outermost.
        """
        self.hooks.middleware.append(Hook.of(function, "middleware", "ctx"))
        return function

    def on_submit(self, function: F, /) -> F:
        """Register a function to call with each `NewTask` that this app submits.

        It runs in the submitter's thread and may change the task, usually its `headers`. If it
        raises, the task is not submitted.
        """
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if not callable(function) or any(is_kind(function) for is_kind in kinds):
            raise TypeError("@app.on_submit takes a plain `def`, without `async` or `yield`")
        self.hooks.submit.append(function)
        return function

    @overload
    def task(self, function: Callable[P, R], /) -> "TaskFunction[P, R]": ...

    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        **options: Unpack[RunOptions],
    ) -> Callable[[Callable[P, R]], "TaskFunction[P, R]"]: ...

    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        """Register a function as the handler of a task type, and return it as a `TaskFunction`.

        `name` is the task type, by default the function's name. With `isolate=True` the handler
        runs in a separate process that can be killed. With `retry_on`, an exception of any other
        class makes the task a dead letter at once. The other options, such as `queue`,
        `max_attempts` and `timeout`, are the defaults for its tasks.

        `aliases` are the type's earlier names, whose tasks this handler runs too.
        """

        def register(function: Callable[P, R]) -> TaskFunction[P, R]:
            task_type = self._checked_type(function, name, options)
            task_function = TaskFunction(self, task_type, function, options, isolate, retry_on)
            self._register(task_function, aliases)
            return task_function

        if function is not None and not callable(function):
            raise TypeError(f"give the task's name by keyword: @app.task(name={function!r})")
        return register if function is None else register(function)

    @overload
    def batch(self, function: Callable[[list[T]], Any], /) -> "BatchFunction[T, Any]": ...

    @overload
    def batch(
        self,
        /,
        max_size: int = ...,
        max_wait: Seconds = ...,
        *,
        max_bytes: int = ...,
        name: str | None = None,
        aliases: Iterable[str] = (),
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        **options: Unpack[RunOptions],
    ) -> "BatchDecorator": ...

    def batch(
        self,
        /,
        max_size: int | Callable[..., Any] = limits.DEFAULT_BATCH_SIZE,
        max_wait: Seconds = limits.DEFAULT_BATCH_WAIT_US / limits.SECOND_US,
        *,
        max_bytes: int = limits.DEFAULT_BATCH_BYTES,
        name: str | None = None,
        aliases: Iterable[str] = (),
        isolate: bool = False,
        retry_on: RetryOn | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        """Register a function that handles many tasks in one call, and return a `BatchFunction`.

            @app.batch(max_size=500, max_wait=2)
            def index(docs: list[Doc]) -> list[int | Exception] | None: ...

            index.submit(doc)

        Each item is an ordinary task. The function is called once `max_size` items or `max_bytes`
        of payloads have gathered, or the first has waited for `max_wait`. It returns None, or a
        result or an exception for each item. The other arguments are as for `task`.
        """
        # Without parentheses, the function is the first argument.
        size = limits.DEFAULT_BATCH_SIZE if callable(max_size) else max_size
        batch = _checked_batch(size, max_wait, max_bytes)

        def register(function: Callable[..., Any]) -> BatchFunction[Any, Any]:
            task_type = self._checked_type(function, name, options)
            made: BatchFunction[Any, Any]
            made = BatchFunction(self, task_type, function, options, isolate, retry_on, batch)
            self._register(made, aliases)
            return made

        return register(max_size) if callable(max_size) else register

    def _checked_type(
        self, function: Callable[..., Any], name: str | None, options: RunOptions
    ) -> str:
        task_type = function.__name__ if name is None else name
        checked(NewTask(task_type, **options))  # Refuses a bad option at import.
        if (taken := self.handlers.get(task_type)) is not None:
            raise InvalidArgument(
                f"name {task_type!r} already has a handler in this app:"
                f" {_origin_of(taken.function)}. Give {_origin_of(function)} another name,"
                ' as in @app.task(name="...")'
            )
        return task_type

    def _register(self, made: "TaskFunction[..., Any]", aliases: Iterable[str]) -> None:
        old_names = self._checked_aliases(aliases, made.name)
        self.handlers[made.name] = made.handler
        self.task_types[made.name] = made
        for alias in old_names:
            self.handlers[alias] = replace(made.handler, name=alias)
            self.task_types[alias] = TaskType(alias, made.signature, made.defaults, {})

    def _checked_aliases(self, aliases: Iterable[str], task_type: str) -> list[str]:
        names: list[str] = []
        for alias in [aliases] if isinstance(aliases, str) else aliases:
            if name_of(alias, "aliases") in (*self.handlers, task_type, *names):
                raise InvalidArgument(f"alias {alias!r} already has a handler in this app")
            names.append(alias)
        return names

    def schedule(
        self,
        name: str | None = None,
        payload: Mapping[str, Any] | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Callable[["TaskFunction[P, R]"], "TaskFunction[P, R]"]:
        """Run a task on a schedule. This decorator goes above `@app.task`.

        Give `cron`, `rrule`, `every` or `after_each`. `name` is by default the task's, and
        `payload` holds the handler's arguments. A worker puts the schedule when it starts.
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


def _origin_of(function: Callable[..., Any]) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def _checked_batch(max_size: int, max_wait: Seconds, max_bytes: int) -> BatchLimits:
    if type(max_size) is not int or not 1 <= max_size <= limits.MAX_BATCH_SIZE:
        raise InvalidArgument(
            f"max_size must be a whole number from 1 to {limits.MAX_BATCH_SIZE}; got {max_size!r}"
        )
    longest_s = limits.MAX_BATCH_WAIT_US // limits.SECOND_US
    if (max_wait_s := seconds_of(max_wait, "max_wait")) > longest_s:
        raise InvalidArgument(f"max_wait must be at most {longest_s} s; got {max_wait_s:g} s")
    if type(max_bytes) is not int or max_bytes < 1:
        raise InvalidArgument(f"max_bytes must be a whole number from 1; got {max_bytes!r}")
    return BatchLimits(max_size, max_wait_s, max_bytes)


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

        Labels and headers are merged, and an option that is None is left as it was.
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
        retry_on: RetryOn | None = None,
        batch: BatchLimits | None = None,
    ) -> None:
        queue = options.get("queue") or limits.DEFAULT_QUEUE
        self.handler = Handler(
            name,
            function,
            queue,
            isolate,
            app.handlers,
            hooks=app.hooks,
            retry_on=None if retry_on is None else exception_classes(retry_on),
            batch=batch,
        )
        for parameter in self.handler.signature.parameters.values():
            if not batch and parameter.kind in (
                parameter.POSITIONAL_ONLY,
                parameter.VAR_POSITIONAL,
            ):
                raise TypeError(
                    f"{name}: a payload is passed by keyword, so {parameter} cannot be positional"
                )
        super().__init__(app, name, self.handler.signature, options, {})
        self.function = function
        update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def wait(
        self: "TaskFunction[P, Coroutine[Any, Any, T]]",
        task: Task | Id,
        timeout: Seconds | None = None,
    ) -> T: ...

    @overload
    def wait(self, task: Task | Id, timeout: Seconds | None = None) -> R: ...

    def wait(self, task: Task | Id, timeout: Seconds | None = None) -> Any:
        """Wait for a task of this type, and return its result as the handler's return annotation.

        Raises a TaskError if it ends without succeeding, and TimeoutError if `timeout` passes.
        """
        return self._result_of(self._app.client.wait(self._id_of(task), timeout))

    @overload
    async def wait_async(
        self: "TaskFunction[P, Coroutine[Any, Any, T]]",
        task: Task | Id,
        timeout: Seconds | None = None,
    ) -> T: ...

    @overload
    async def wait_async(self, task: Task | Id, timeout: Seconds | None = None) -> R: ...

    async def wait_async(self, task: Task | Id, timeout: Seconds | None = None) -> Any:
        """Like `wait`, without blocking the event loop."""
        operations = self._app.client.operations
        return self._result_of(await run_async(operations.wait(self._id_of(task), timeout)))

    def _id_of(self, task: Task | Id) -> Id:
        return task.id if isinstance(task, Task) else task

    def _result_of(self, task: Task) -> Any:
        handler = self._app.handlers.get(task.type)  # The type may be one of its aliases.
        if handler is None or handler.function is not self.function:
            raise InvalidArgument(f"task {task.id} is of type {task.type}, not {self.name}")
        data = codecs.decode(self._app.hooks.codec, task.raw_result, f"the result of {task.id}")
        if task.children is not None:
            raise InvalidArgument(
                f"task {task.id} has a result for each of its children; read them with client.wait"
            )
        try:
            return self.signature.decode_result(msgspec.Raw(data or b"null"))
        except Mismatch as error:
            message = f"the result of task {task.id}: {error}"
            raise FailedPrecondition(message, "RESULT_MISMATCH") from None


class BatchFunction(TaskFunction[[T], R]):
    """A function that `@app.batch` has registered.

    `submit` takes one item, and `wait` returns one item's result. Calling it directly runs the
    plain function, with a list.
    """

    def __call__(self, items: list[T], /) -> Any:  # type: ignore[override]
        return self.handler.function(items)


class BatchDecorator(Protocol):
    """What `App.batch` returns. Its overloads give a type checker the type of one item's result."""

    @overload
    def __call__(
        self, function: Callable[[list[T]], Coroutine[Any, Any, Sequence[R | Exception] | None]], /
    ) -> BatchFunction[T, R]: ...

    @overload
    def __call__(
        self, function: Callable[[list[T]], Sequence[R | Exception] | None], /
    ) -> BatchFunction[T, R]: ...
