"""`App`, which registers a program's handlers, schedules and workflows."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from raftsched import limits
from raftsched.client.clients import DEFAULT_TIMEOUT_S, BaseClient, Client
from raftsched.client.schedules.new_schedule import NewSchedule, ScheduleOptions, definition_of
from raftsched.client.settings import FileName, Settings
from raftsched.client.tasks.new_task import NewTask, checked
from raftsched.client.tasks.options import RunOptions, name_of
from raftsched.client.tasks.task_type import TaskType, merged
from raftsched.client.values.codecs import Codec
from raftsched.client.values.times import Seconds, seconds_of
from raftsched.client.workflows import new_workflow
from raftsched.client.workflows.new_workflow import NewWorkflow, Step
from raftsched.errors import InvalidArgument
from raftsched.task_functions import BatchDecorator, BatchFunction, TaskFunction
from raftsched.worker import Handler
from raftsched.worker.application import module_name
from raftsched.worker.handler import BatchLimits, RetryOn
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
