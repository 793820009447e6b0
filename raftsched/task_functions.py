"""What `@app.task` and `@app.batch` return: a handler, with the methods that submit its tasks."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

import msgspec

from raftsched import limits
from raftsched.client.clients import Client
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.options import Id, RunOptions, SubmitOptions
from raftsched.client.tasks.records import Task
from raftsched.client.tasks.task_type import Arguments, TaskType, merged
from raftsched.client.transport.steps import run_async
from raftsched.client.values import codecs
from raftsched.client.values.signature import Mismatch, Signature
from raftsched.client.values.times import Seconds
from raftsched.client.workflows.new_workflow import Step, StepOptions
from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.worker import Handler
from raftsched.worker.handler import BatchLimits, RetryOn, exception_classes
from raftsched.worker.hooks import Hooks

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class _App(Protocol):
    """What a task function needs of its `App`."""

    handlers: dict[str, Handler]
    hooks: Hooks

    @property
    def client(self) -> Client: ...


class Submitter(TaskType, Generic[P]):
    """Submits tasks of one type with one set of options. `TaskFunction.options` returns one."""

    def __init__(
        self,
        app: _App,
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
        app: _App,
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
